"""Each image's nearest others by its coarse structure, under mirroring, turning, zooming and shifting.

Images are sorted into cells around centroids, and each view of an image is compared with one cell only.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from convsmith.data.grouping.alignment import grid, warped

SIDE = 16
SYMMETRIES = 8
_FREQUENCIES = 7
_QUERIES = 400_000  # the fewer the images, the more views of each are affordable
_CELL = 256
_BLOCK = 4096


def _all_views() -> np.ndarray:
    """Warps, the likeliest first. The first eight only mirror and turn, and the very first does nothing."""
    symmetries = [np.diag([y, x])[::order] for order in (1, -1) for y in (1, -1) for x in (1, -1)]
    # Degrees, scale and shift. Each pair is tried from both sides, so half of the shifts and zooms are enough.
    changes: list[tuple[float, ...]] = [(0, 1, 0, 0), (0, 0.86, 0, 0), (12, 0.93, 0, 0), (-12, 0.93, 0, 0)]
    changes += [(0, 0.93, y, x) for y, x in ((0, 0.14), (0.14, 0), (0.12, 0.12), (0.12, -0.12))]
    changes += [(degrees, 0.9, 0, 0) for degrees in (24, -24, 36, -36)] + [(0, 0.73, 0, 0)]
    changes += [(d, 0.9, y, x) for d in (12, -12, 24, -24) for y, x in ((0, 0.14), (0.14, 0), (0, -0.14), (-0.14, 0))]
    views = []
    for degrees, scale, y, x in changes:
        cos, sin = scale * math.cos(math.radians(degrees)), scale * math.sin(math.radians(degrees))
        views += [symmetry @ np.array([[cos, -sin, y], [sin, cos, x]]) for symmetry in symmetries]
    return np.array(views, np.float32)


VIEWS = _all_views()


@cache
def _projection(view: int) -> np.ndarray:
    """From a flat thumbnail to the low frequencies of a view of it, weighted towards its middle."""
    if symmetry := view % SYMMETRIES:  # that only moves the pixels about
        y, x = np.rint((VIEWS[symmetry] @ grid(SIDE) + 1) * SIDE / 2 - 0.5).astype(int)
        return _projection(view - symmetry)[(y * SIDE + x).argsort()]
    y, x, _ = grid(SIDE)
    window = np.clip(2.6 - 2.2 * np.hypot(y, x), 0, 1)  # a turned copy has other corners
    pairs = [(u, v) for u in range(_FREQUENCIES) for v in range(_FREQUENCIES) if 0 < math.hypot(u, v) < _FREQUENCIES]
    waves = np.array([np.cos(u * (y + 1) * np.pi / 2) * np.cos(v * (x + 1) * np.pi / 2) for u, v in pairs])
    waves = window * (waves - np.average(waves, 1, window)[:, None])
    # Pictures have most of their energy in the lowest frequencies, which would otherwise decide alone.
    waves *= np.hypot(*np.transpose(pairs))[:, None] / np.linalg.norm(waves, axis=1, keepdims=True)
    impulses = np.eye(SIDE**2, dtype=np.float32).reshape(-1, SIDE, SIDE)
    return (warped(impulses, np.tile(VIEWS[view], (SIDE**2, 1, 1)))[0] @ waves.T).astype(np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-20)


def _blocks(places: np.ndarray) -> list[np.ndarray]:
    return np.array_split(places, 1 + len(places) // _BLOCK)


def _by_cell(cells: np.ndarray, count: int) -> list[np.ndarray]:
    return np.split(cells.argsort(kind="stable"), np.bincount(cells, minlength=count).cumsum()[:-1])


class Matches(NamedTuple):
    """For each query, its nearest image."""

    images: np.ndarray
    views: np.ndarray
    partners: np.ndarray
    similarities: np.ndarray  # cosines


class Index:
    def __init__(self, thumbnails: np.ndarray) -> None:
        self._flat = thumbnails.reshape(len(thumbnails), -1)
        self.points = self._described(np.arange(len(thumbnails)), 0)
        self.views = SYMMETRIES * int(np.clip(_QUERIES // SYMMETRIES // len(thumbnails), 1, len(VIEWS) // SYMMETRIES))
        count = min(len(thumbnails) // _CELL, round(1.5 * math.sqrt(len(thumbnails))))
        self._centroids = self._clustered(count) if count > 4 else self.points[:1]
        self._cells = self._filled()

    def _described(self, images: np.ndarray, view: int) -> np.ndarray:
        return np.concatenate([_unit(self._flat[part] @ _projection(view)) for part in _blocks(images)])

    def _clustered(self, count: int) -> np.ndarray:
        """A few rounds of spherical k-means, on a sample."""
        sample = self.points[np.random.default_rng(0).permutation(len(self.points))[: 40 * count]]
        centroids = sample[:count].copy()
        for _ in range(3):
            np.add.at(centroids, (sample @ centroids.T).argmax(1), sample)
            centroids = _unit(centroids)
        return centroids

    def _filled(self) -> list[np.ndarray]:
        """Each image lies in its two nearest cells, so that a border seldom parts it from its copy."""
        everything, cells = np.arange(len(self.points)), []
        if len(self._centroids) == 1:
            return [everything]
        for part in _blocks(everything):
            nearness = self.points[part] @ self._centroids.T
            first = nearness.argmax(1)
            nearness[np.arange(len(part)), first] = -2
            cells.append(np.stack([first, nearness.argmax(1)], 1))
        return [places // 2 for places in _by_cell(np.concatenate(cells).ravel(), len(self._centroids))]

    def _cell_of(self, queries: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [(queries[part] @ self._centroids.T).argmax(1) for part in _blocks(np.arange(len(queries)))]
        )

    def nearest(self, images: np.ndarray, clusters: np.ndarray) -> Matches:
        """For each view of these images, the nearest image of another cluster."""
        found = []
        for views in np.array_split(np.arange(self.views), min(self.views, 1 + len(images) * self.views // 2**17)):
            queries = np.concatenate([self._described(images, view) for view in views])
            owners = np.tile(images, len(views))
            partners, similarities = owners.copy(), np.full(len(queries), -2, np.float32)
            for members, asking in zip(self._cells, _by_cell(self._cell_of(queries), len(self._cells)), strict=True):
                for part in _blocks(asking) if len(members) else ():
                    nearness = queries[part] @ self.points[members].T
                    np.putmask(nearness, clusters[owners[part], None] == clusters[members], -2)
                    best = nearness.argmax(1)
                    partners[part], similarities[part] = members[best], nearness[np.arange(len(part)), best]
            found.append((owners, views.repeat(len(images)), partners, similarities))
        return Matches(*map(np.concatenate, zip(*found, strict=True)))

    def crowds(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For each image the nearest others as they lie, and their cosines. -2 fills up where there are too few."""
        queries, images = self.points, np.arange(len(self.points))
        crowds, similarities = images[:, None].repeat(size, 1), np.full((len(images), size), -2, np.float32)
        for members, asking in zip(self._cells, _by_cell(self._cell_of(queries), len(self._cells)), strict=True):
            for part in _blocks(asking) if len(asking) else ():
                nearness = queries[part] @ self.points[members].T
                np.putmask(nearness, images[part, None] == members, -2)
                for rank in range(min(size, len(members))):
                    best = np.arange(len(part)), nearness.argmax(1)
                    crowds[part, rank], similarities[part, rank] = members[best[1]], nearness[best]
                    nearness[best] = -2
        return crowds, similarities
