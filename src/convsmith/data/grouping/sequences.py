"""Frames of a video, bursts and slices: neighbours in the files' order that look far more alike than others do."""

import numpy as np

from convsmith.data.splits import Pairs

_NEARER = 0.3  # a next frame's distance, as a share of that of the class's other images
_LEAST_CORRELATION = 0.6
_CONTROLS = 5
_LEAST_SHARE = 0.1  # of the neighbours, for the order to count as one of time
_BEYOND_CHANCE = 2.5


def find_sequences(small: np.ndarray, labels: np.ndarray, order: np.ndarray) -> Pairs:
    """`small` holds thumbnails, and `order` the places among them, as their files are numbered."""
    flat = small.reshape(len(small), -1)
    norms = np.linalg.norm(flat, axis=1)
    first, second = order[:-1], order[1:]

    def distances(others: np.ndarray) -> np.ndarray:
        parts = np.array_split(np.arange(len(first)), 1 + len(first) // 4096)
        products = np.concatenate([np.vecdot(flat[first[part]], flat[others[part]]) for part in parts])
        return 1 - products / (norms[first] * norms[others])

    rng, by_class, counts = np.random.default_rng(0), labels.argsort(kind="stable"), np.bincount(labels)
    starts, sizes = (counts.cumsum() - counts)[labels[second]], counts[labels[second]]
    by_chance, *controls = (distances(by_class[starts + rng.integers(sizes)]) for _ in range(1 + _CONTROLS))
    bound = np.minimum(_NEARER * np.sort(controls, axis=0)[-2], 1 - _LEAST_CORRELATION)
    linked, expected = distances(second) < bound, np.count_nonzero(by_chance < bound)
    if linked.sum() <= max(_LEAST_SHARE * len(linked), _BEYOND_CHANCE * expected + 10):
        return []
    return list(zip(first[linked].tolist(), second[linked].tolist(), strict=True))
