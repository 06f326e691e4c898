"""Where in an image a model finds the evidence for its answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

HEADS = "heads.npz"  # for each map, the weights with which its channels reach the logits
_HIDDEN_STEPS = 8  # to a side


def activation_heat(
    maps: Sequence[tuple[Mapping[str, Any], np.ndarray, np.ndarray]], contrast: np.ndarray, size: tuple[int, int]
) -> np.ndarray:
    """Class activation maps (Zhou et al. 2016), summed. Each map comes with its entry in model.json and its weights."""
    heat = np.zeros(size, np.float32)
    for about, values, weights in maps:
        (rows, columns), (height, width) = about["tiles"], about["grid"]
        places = values[0] if about["tokens"] else values[0].reshape(len(values[0]), -1).T  # mirrored views follow
        own = _shares(places, about.get("pooling")) @ (contrast @ weights)
        own = own.reshape(rows, columns, height, width).swapaxes(1, 2)
        heat += _spread(own.reshape(rows * height, columns * width), size)
    return heat


def _spread(cells: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Each cell as a Gaussian half a cell wide, with the mean kept. Linear interpolation peaks only at centres."""
    down, across = (
        np.exp(-2 * np.square(((np.arange(side) + 0.5) * count / side - 0.5)[:, None] - np.arange(count)))
        for side, count in zip(size, cells.shape, strict=True)
    )
    heat = down @ (cells - np.median(cells)) @ across.T / (np.pi / 2)
    return np.asarray(heat - heat.mean() + cells.mean())


def _shares(places: np.ndarray, pooling: str | None) -> np.ndarray:
    """What each place gives to the pooled features: their mean over the places is those features."""
    if pooling == "max":
        return np.asarray(len(places) * places * (np.arange(len(places))[:, None] == places.argmax(0)))
    if pooling == "moments":
        squares = np.square(places - places.mean(0))
        return np.hstack([places, squares / np.sqrt(squares.mean(0) + 1e-6)])
    return places


def occlusion_heat(evidence: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    """With no pooled map: how far the evidence falls when each part is hidden (Zeiler et al. 2014)."""
    rows, columns = (np.linspace(0, side, min(side, _HIDDEN_STEPS) + 1).astype(int) for side in image.shape[:2])
    fill, leads = image.mean((0, 1)), []
    for top, bottom in pairwise(rows):
        hidden = np.repeat(image[None].astype(np.float32), len(columns) - 1, 0)
        for own, (left, right) in zip(hidden, pairwise(columns), strict=True):
            own[top:bottom, left:right] = fill
        leads.append(evidence(hidden))
    return _spread(-np.array(leads), (len(image), image.shape[1]))
