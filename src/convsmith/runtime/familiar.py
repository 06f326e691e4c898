"""Whether an image is like those that a model was trained on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

FAMILIAR = "familiar.npz"
EARLY = "early"  # leads the name of a first layer's map
LEVELS = "levels"  # the name of the distribution that needs no network
_SAMPLED_SIDE = 24


class Distribution(NamedTuple):
    """A Gaussian with a few principal axes, and one variance for all other directions."""

    centre: np.ndarray
    spread: np.ndarray
    axes: np.ndarray  # features x axes, orthonormal
    variances: np.ndarray  # along each axis, and last in any other direction
    limit: np.ndarray  # the distance beyond which an image is unfamiliar

    def distances(self, features: np.ndarray) -> np.ndarray:
        """Mahalanobis's."""
        standard = (features.reshape(len(features), -1) - self.centre) / self.spread
        along = np.square(standard @ self.axes)
        across = np.maximum(np.square(standard).sum(1) - along.sum(1), 0)
        return np.sqrt((along / self.variances[:-1]).sum(1) + across / self.variances[-1])  # type: ignore[no-any-return]


def features_name(member: int, early: bool = False) -> str:
    return f"{EARLY if early else 'features'}{member}"


def map_statistics(maps: np.ndarray) -> np.ndarray:
    """The logs of each channel's mean size and spread. From scratch, a first layer sees what later ones ignore."""
    return np.log(np.hstack([np.abs(maps).mean((2, 3)), maps.std((2, 3))]) + 0.02)


def sharpness(levels: np.ndarray) -> np.ndarray:
    """From `level_statistics`: how much neighbouring pixels bend, against how much they change."""
    return (levels[:, (3, 6)] - levels[:, (1, 4)]).mean(1)  # type: ignore[no-any-return]


def distributions_in(arrays: Mapping[str, np.ndarray]) -> dict[str, Distribution]:
    names = {key.partition(":")[0] for key in arrays if ":" in key}
    return {name: Distribution(*(arrays[f"{name}:{field}"] for field in Distribution._fields)) for name in names}


def level_statistics(pixels: np.ndarray, std: float) -> np.ndarray:
    """For NHWC images: the logs of contrast, of detail at several scales and of colourfulness, and the mean levels.

    A network learns to ignore much of this, and it is what changes with a wrong camera or a blank frame.
    """
    rows, columns = (np.arange(0, side, max(1, side // _SAMPLED_SIDE)) for side in pixels.shape[1:3])

    def sample(down: int, across: int) -> np.ndarray:
        lines = pixels[:, np.minimum(rows + down, pixels.shape[1] - 1)]
        return lines[:, :, np.minimum(columns + across, pixels.shape[2] - 1)] / np.float32(std)  # type: ignore[no-any-return]

    means = (here := sample(0, 0)).mean((1, 2), keepdims=True)
    changes = [here - means]
    for down, across in ((1, 0), (0, 1)):
        near, next_to, far = (sample(step * down, step * across) for step in (1, 2, 6))
        changes += [near - here, far - here, here + next_to - 2 * near]
    changes += [own - own.mean(3, keepdims=True) for own in (here, changes[0], changes[2])]
    sizes = np.abs(np.stack(changes, 1)).mean((2, 3, 4))
    return np.hstack([np.log(sizes + 0.005), means[:, 0, 0]])
