"""A volume as one image: turned to a standard orientation, resampled by its spacing, with its slices side by side."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from convsmith.runtime.levels import Layout
from convsmith.runtime.pixels import Picture, Unreadable
from convsmith.runtime.volume_files import Volume


class Axis(NamedTuple):
    """One of a volume's, as it is after turning."""

    stored: int  # which it is in the file
    indices: np.ndarray  # of the voxels along it, in the file
    places: np.ndarray  # of their middles, from the middle of all

    @property
    def length(self) -> float:
        return float(np.ptp(self.places)) * len(self.places) / (len(self.places) - 1)


def axes_of(volume: Volume, crop: int | None = None, centre: Sequence[float] | None = None) -> list[Axis]:
    """Towards the head, the back and the left, where the file tells. A crop is a cube of that many finest voxels."""
    shape = volume.voxels.shape[:3]
    places = volume.places or [np.arange(side, dtype=float) for side in shape]
    steps = [float(np.median(np.diff(own))) for own in places]
    towards = np.eye(3) if volume.directions is None else volume.directions
    towards = towards / np.linalg.norm(towards, axis=1, keepdims=True)
    axes = []
    for goal, stored in enumerate(max(permutations(range(3)), key=lambda own: np.abs(towards[own, range(3)]).sum())):
        indices, own = np.arange(shape[stored]), places[stored]
        if crop and centre:
            if len(centre) < 3 or not 0 <= centre[2 - stored] <= shape[stored]:
                raise Unreadable(f"the point {tuple(centre)} is no x, y and z within its {shape[::-1]} voxels")
            reach = max(crop * min(steps) / steps[stored], 2)
            offsets = np.arange(round(reach)) - (round(reach) - 1) / 2
            indices, own = centre[2 - stored] + offsets, offsets * steps[stored] * reach / round(reach)  # type: ignore[assignment]
        own = own - (own[0] + own[-1]) / 2
        axes.append(
            Axis(stored, indices, own) if towards[stored, goal] > 0 else Axis(stored, indices[::-1], -own[::-1])
        )
    return axes


def _resampling(axis: Axis, side: int, length: float, stored: int) -> tuple[np.ndarray, np.ndarray]:
    """For each new voxel its weights on the `stored` ones, and its index among them. Outside, it has no weights."""
    step = length / side
    wanted, reach = (np.arange(side) - (side - 1) / 2) * step, max(step, axis.length / len(axis.places))
    # Several samples across each new voxel, so that nothing between two of them is missed.
    spread = np.linspace(-1, 1, 2 * int(np.ceil(step * len(axis.places) / axis.length - 0.01)) + 1)[1:-1]
    at = np.interp(wanted[:, None] + reach * spread, axis.places, axis.indices).clip(0, stored - 1)
    shares = (1 - np.abs(spread)) / (1 - np.abs(spread)).sum()
    weights = np.einsum("wsi,s->wi", (1 - np.abs(at[..., None] - np.arange(stored))).clip(0), shares)
    inside = np.abs(wanted) <= axis.length / 2 + step / 4
    return (weights * inside[:, None]).astype(np.float32), at[:, len(spread) // 2]


def mosaics_of(volumes: Iterable[Volume], layout: Layout, centre: Sequence[float] | None = None) -> Iterator[Picture]:
    """For the channels of one body. The first sets the field of view.

    One that is smaller than the layout's extent keeps its scale, and is padded. A larger one is shrunk.
    """
    shape, field = None, None
    for volume in volumes:
        shape, axes = shape or volume.voxels.shape[:3], axes_of(volume, layout.crop, centre)
        if layout.crop and not centre and max(shape) != layout.crop:
            raise Unreadable(f"a crop of {layout.crop} voxels needs a point: give a manifest with x, y and z columns")
        if layout.crop and volume.voxels.shape[:3] != shape:
            raise Unreadable("its files differ in shape, so one point can't serve them all")
        lengths = np.array([axis.length for axis in axes])
        if volume.places:
            field = lengths = np.maximum(lengths, layout.extent or 0) if field is None else field
        yield _mosaic(volume, axes, lengths, layout)


def _mosaic(volume: Volume, axes: list[Axis], lengths: np.ndarray, layout: Layout) -> Picture:
    assert layout.grid
    rows, columns = layout.grid
    order = [layout.slice_axis, *(goal for goal in range(3) if goal != layout.slice_axis)]
    sides = rows * columns, layout.height // rows, layout.width // columns
    voxels, lowest, sources = volume.voxels, volume.voxels.min((0, 1, 2)).astype(np.float32), {}
    voxels = voxels.transpose(*(axes[goal].stored for goal in order), 3) - lowest
    for place, (goal, side) in enumerate(zip(order, sides, strict=True)):
        axis = axes[goal]
        weights, indices = _resampling(axis, side, lengths[goal], voxels.shape[place])
        voxels, sources[axis.stored] = (
            np.moveaxis(np.tensordot(weights, voxels, (1, place)), 0, place),
            (place, indices),
        )
    pixels = (voxels + lowest).reshape(rows, columns, *voxels.shape[1:]).swapaxes(1, 2)
    pixels = pixels.reshape(layout.height, layout.width, -1)
    if volume.voxels.dtype != np.float32:
        pixels = np.rint(pixels).astype(volume.voxels.dtype)

    def voxel_at(row: int, column: int) -> tuple[int, ...]:
        (down, y), (across, x) = divmod(row, sides[1]), divmod(column, sides[2])
        where = down * columns + across, y, x
        return tuple(round(indices[where[place]]) for place, indices in map(sources.__getitem__, (2, 1, 0)))

    depth, height, width = (len(axes[goal].places) for goal in order)
    return volume.about._replace(pixels=pixels, size=(height, width), depth=depth, voxel_at=voxel_at)
