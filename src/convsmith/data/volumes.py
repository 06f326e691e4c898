"""Choose how volumes are sliced and sampled: the axis, the extent in the body, and the grid of slices."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from convsmith import runtime
from convsmith.data.listing import Entry
from convsmith.data.objects import fetched
from convsmith.runtime import FORMAT_VERSION, Layout, Patch, Picture, Unreadable
from convsmith.runtime.files import is_nifti, naming_faults, opened
from convsmith.runtime.loading import volumes_in
from convsmith.runtime.medical import open_nifti
from convsmith.runtime.mosaic import axes_of

_SAMPLE = 21
_COVERED = 0.9  # of the volumes fit the extent at their own scale
_THICK = 1.5  # times the spacing across the first axis, for slices to be taken across another


def _sample(entries: list[Entry]) -> list[Entry]:
    return [entries[place] for place in np.unique(np.linspace(0, len(entries) - 1, _SAMPLE).astype(int))]


def are_nifti_volumes(entries: list[Entry]) -> bool:
    """Most of them, by their headers."""

    def is_one(entry: Entry) -> bool:
        if isinstance(entry.source, Patch):
            path = entry.source.paths[0]
            with suppress(Unreadable, runtime.MissingExtra), naming_faults(path), opened(path) as (file, head):
                return is_nifti(head) and sum(side > 1 for side in open_nifti(file).shape[:3]) == 3
        return False

    return 2 * sum(map(is_one, sample := _sample(entries))) > len(sample)


def grid_for(slices: int, height: float, width: float) -> tuple[int, int]:
    """Rows and columns of about so many slices, which together are about square."""
    square = math.sqrt(slices * width / height)
    options = range(max(1, math.ceil(square / 1.5)), max(1, math.floor(square * 1.5)) + 1)
    grids = [(rows, max(1, round(slices / rows))) for rows in options]
    return min(grids, key=lambda grid: (abs(math.prod(grid) - slices), abs(grid[0] - square)))


def volume_layout(entries: list[Entry], crop: int | None, side: int) -> tuple[Layout, list[Picture]]:
    """With no more voxels than a square of this side has pixels. Also a sample of the volumes in that layout."""

    def measured(entry: Entry) -> tuple[list[int], list[float], bool] | None:
        with suppress(Unreadable, runtime.MissingExtra):
            volume = next(volumes_in(fetched(entry.source)))
            axes = axes_of(volume, crop, getattr(entry.source, "centre", None))
            return [len(axis.places) for axis in axes], [axis.length for axis in axes], bool(volume.places)
        return None

    layout, sample = Layout(2, 1, 1, crop=crop, format_version=FORMAT_VERSION, grid=(2, 1)), _sample(entries)
    if not (found := [own for (own,) in runtime.in_parallel(measured, sample, 1) if own]):
        return layout, []  # decoding will say why
    counts, lengths, known = map(np.array, zip(*found, strict=True))
    in_mm = 2 * known.sum() > len(known)
    counts, extent = np.median(counts, 0), np.quantile(lengths[known == in_mm], _COVERED if in_mm else 0.5, 0)
    spacing = extent / counts
    axis = int((spacing * [_THICK, 1, 1]).argmax())
    (depth, *within), (deep, height, width) = (np.r_[own[axis], np.delete(own, axis)] for own in (counts, extent))
    # As many slices as make the voxels cubes, but never so many that little of each is left.
    slices = min(depth, side ** (2 / 3) * np.clip((deep**2 / (height * width)) ** (1 / 3), 0.6, 1.5))
    rows, columns = grid_for(max(2, round(slices)), height, width)
    scale = math.sqrt(min(math.prod(within), side**2 / (rows * columns)) / (height * width))
    sides = {"height": rows * max(2, round(scale * height)), "width": columns * max(2, round(scale * width))}
    placed = {"slice_axis": axis, "extent": tuple(extent.round(3).tolist()) if in_mm else None}
    layout = replace(layout, grid=(rows, columns), **sides, **placed)  # type: ignore[arg-type]

    def picture(entry: Entry) -> Picture | None:
        with suppress(Unreadable):
            return runtime.load_for(fetched(entry.source), layout)
        return None

    return layout, [own for (own,) in runtime.in_parallel(picture, sample, 1) if own]
