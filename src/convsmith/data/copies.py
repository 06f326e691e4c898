"""Find resized and re-saved copies, in time that grows as n log n.

A copy lies much nearer to its original than other images do. Parts on a production line are near each
other too, so a pair counts only if it also shares the fine detail that its look-alikes lack.
"""

import math
from collections.abc import Iterator

import numpy as np

from convsmith.runtime import resized

_THUMBNAIL = 8
_TREES = 4
_LEAF = 256
_CROWD = 8  # the look-alikes that a pair is compared with
_NEARER = 0.6  # a copy's distance, as a share of the crowd's
_DETAIL_SIDE = 64
_SHARED_DETAIL = 0.75
_ALIKE, _SHARED_NOISE = 0.7, 0.9
_LOCAL_DIFFERENCE = 0.3  # of the image's range


def find_copies(pixels: np.ndarray, rows: np.ndarray, sizes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Pairs among `rows`, which hold no exact duplicates. `sizes` are the files' own, for every row of `pixels`."""
    thumbnails = _thumbnails(pixels, rows)
    suspects: dict[tuple[int, int], np.ndarray] = {}
    rng = np.random.default_rng(0)
    for _ in range(_TREES if len(rows) > _LEAF else 1):
        for leaf in _leaves(thumbnails, rng):
            for first, second, crowd in _suspects(thumbnails[leaf]):
                a, b = sorted((int(rows[leaf[first]]), int(rows[leaf[second]])))
                suspects.setdefault((a, b), rows[leaf[crowd]])
    return [(a, b) for (a, b), crowd in suspects.items() if _confirmed(pixels, a, b, crowd, sizes)]


def _averaging(side: int) -> np.ndarray:
    """The matrix that shrinks a side to the thumbnail's by area."""
    fine = np.eye(side, dtype=np.float32).repeat(_THUMBNAIL, 0)
    return fine.reshape(_THUMBNAIL, side, side).mean(1)


def _grey_weights(channels: int) -> np.ndarray:
    # JPEG keeps brightness far better than colour.
    return np.array([0.299, 0.587, 0.114] if channels == 3 else [1 / channels] * channels, np.float32)


def _thumbnails(pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    _, height, width, channels = pixels.shape
    down, across = _averaging(height), np.kron(_averaging(width), _grey_weights(channels)).T
    parts = np.array_split(rows, 1 + len(rows) * pixels[0].size // 2**20)
    small = [down @ (pixels[part].reshape(-1, height, width * channels).astype(np.float32) @ across) for part in parts]
    thumbnails = np.concatenate(small).reshape(len(rows), -1)
    return np.asarray(thumbnails - thumbnails.mean(1, keepdims=True))  # saving can shift all levels a little


def _leaves(points: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halve the points along random directions until each part is small."""
    levels = math.ceil(math.log2(len(points) / _LEAF)) if len(points) > _LEAF else 0
    projections = points @ rng.normal(size=(points.shape[1], levels)).astype(np.float32)
    parts = [np.arange(len(points))]
    for level in range(levels):
        parts = [half for part in parts for half in np.array_split(part[projections[part, level].argsort()], 2)]
    return (part for part in parts if len(part) > 2)


def _suspects(points: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    centred = points.astype(np.float64) - points.mean(0)
    norms = (centred**2).sum(1)
    squared = norms[:, None] + norms - 2 * centred @ centred.T
    np.fill_diagonal(squared, np.inf)
    crowd_size = min(_CROWD, len(points) - 2)
    crowd_distance = np.partition(squared, crowd_size, axis=1)[:, crowd_size]
    # Two images can be each other's nearest and still be far apart, so their own contrast bounds it too.
    contrast = points.var(1) * points.shape[1]
    bound = np.minimum(_NEARER**2 * crowd_distance, 0.1 * contrast)
    for first, second in np.argwhere(np.triu(squared < np.minimum(bound, bound[:, None]))):
        nearest = squared[first].argsort()[: 2 * crowd_size]
        yield first, second, nearest[squared[first, nearest] >= bound[first]][:crowd_size]


def _blurred(images: np.ndarray) -> np.ndarray:
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1)] + [(0, 0)] * (images.ndim - 3), "edge")
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return (rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]) / 9


def _likeness(grey: np.ndarray) -> float:
    """The first image's typical correlation with the crowd."""
    centred = grey.reshape(len(grey), -1) - grey.mean((1, 2))[:, None]
    directions = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-12)
    return float(np.median(directions[2:] @ directions[0]))


def _confirmed(pixels: np.ndarray, a: int, b: int, crowd: np.ndarray, sizes: list[tuple[int, int]]) -> bool:
    # Compare at a size that both files hold, and coarsely enough that the way of resizing doesn't show.
    shared = np.min([sizes[a], sizes[b], pixels.shape[1:3]], axis=0)
    scale = min(_DETAIL_SIDE / math.sqrt(shared.prod()), 1 if sizes[a] == sizes[b] else 0.6)
    height, width = np.maximum(np.rint(shared * scale), np.minimum(shared, 8)).astype(int)
    images = np.array([resized(pixels[row], height, width) for row in (a, b, *crowd)], np.float32)
    span = np.ptp(images[:2])
    if np.abs(_blurred(images[:1] - images[1:2])).max() > _LOCAL_DIFFERENCE * span:
        return False  # a mark that only one of them has
    grey = images @ _grey_weights(images.shape[3])
    detail = grey - _blurred(grey)
    # Among look-alikes, two may lie in the same place by chance. Only the finest detail, the noise, tells them apart.
    among_alike = len(crowd) > 2 and _likeness(grey) > _ALIKE
    detail = detail - _blurred(detail) if among_alike else detail
    own = detail[:2] - (np.median(detail[2:], axis=0) if len(crowd) > 2 else 0)
    # Squashed, so that a few strong edges in the same place can't outvote noise that differs everywhere.
    first, second = np.tanh(own / (3 * np.median(np.abs(own)) + span / 200 + 1e-12)).reshape(2, -1)
    return bool(
        first @ second
        > (_SHARED_NOISE if among_alike else _SHARED_DETAIL) * np.linalg.norm(first) * np.linalg.norm(second)
    )
