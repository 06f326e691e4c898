"""Which images each step trains on."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def batches(
    indices: np.ndarray,
    labels: np.ndarray,
    size: int,
    balance: float,
    seed: int,
    first_step: int = 0,
    where: torch.device | str = "cpu",
) -> Iterator[Tensor]:
    """Full batches without end, each 2 x size: the images' indices, and a count that sets each one's mirroring.

    The count goes up by one each epoch, so an image is seen from all sides in turn, which beats random flips.
    A batch may span two epochs, so none is ever too small for batch norm.
    """
    phases = np.random.default_rng(seed).integers(8, size=len(indices))
    odds = np.bincount(labels[indices])[labels[indices]] ** -float(balance)
    shares = np.cumsum(odds / odds.sum())
    epoch, skipped = divmod(first_step * size, len(indices))
    waiting = torch.empty(2, 0, dtype=torch.long, device=where)
    while True:
        rng = np.random.default_rng([seed, epoch])
        # Evenly spaced draws: with no balancing, that is each image exactly once.
        offset = rng.random() if balance else 0.5
        drawn = shares.searchsorted((np.arange(len(indices)) + offset) / len(indices)).clip(max=len(indices) - 1)
        order = rng.permutation(drawn)[skipped:]
        fresh = torch.from_numpy(np.stack([indices[order], phases[order] + epoch]))
        *full, waiting = torch.cat([waiting, fresh.to(where)], 1).split(size, 1)
        yield from full
        epoch, skipped = epoch + 1, 0
