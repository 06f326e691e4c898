"""Each image's training loss, by the name that its task gives."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from convsmith.tasks.regression import HUBER


def _cross_entropy(logits: Tensor, truth: Tensor, smoothing: float) -> Tensor:
    return F.cross_entropy(logits, truth, reduction="none", label_smoothing=smoothing)


def _binary_cross_entropy(logits: Tensor, truth: Tensor, _: float) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, truth, reduction="none").sum(1)


def _huber(logits: Tensor, truth: Tensor, _: float) -> Tensor:
    return F.smooth_l1_loss(logits, truth, reduction="none", beta=HUBER).sum(1)


def _squared(logits: Tensor, truth: Tensor, _: float) -> Tensor:
    return (logits - truth).square().sum(1)


LOSSES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
    "huber": _huber,
    "squared": _squared,
}
