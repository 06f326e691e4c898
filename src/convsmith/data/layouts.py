"""Choose the size, channels and scale of levels in which a model takes its images. A given test split has no say."""

import math
from collections import Counter
from dataclasses import replace
from statistics import mode
from typing import NamedTuple

import numpy as np
from PIL import Image

from convsmith import runtime
from convsmith.data.listing import Entry
from convsmith.data.objects import fetched
from convsmith.data.volumes import are_nifti_volumes, volume_layout
from convsmith.runtime import FORMAT_VERSION, Layout, Patch, Picture, Unreadable
from convsmith.runtime.levels import OVERSHOOT, is_fractions, usual_white

LARGEST_SIDE = 224  # of a square with the same area
CACHE_BYTES = 16 * 10**9  # beyond this the default size shrinks, down to SMALLEST_SIDE
SMALLEST_SIDE = 64
_LEAST_DETAIL = 1.7  # times the side: less isn't worth decoding again
_SAMPLE = 101
_STRAYS = 0.1  # deep images that are rarer than this don't make a set deep


class _Glance(NamedTuple):
    size: tuple[int, int]
    channels: int
    levels: tuple[float, float] | None = None  # lowest and highest, unless it is 8-bit
    stated_white: int = 0
    fractions: bool = False


def choose_layout(entries: list[Entry], crop: int | None, side: int | None, volumes: bool | None = None) -> Layout:
    known = [entry for entry in entries if entry.split != "test"] or entries
    if volumes or (volumes is None and are_nifti_volumes(known)):
        layout, pictures = volume_layout(known, crop, side or LARGEST_SIDE)
        seen = list(map(_glance_at, pictures))
        return _with_levels(replace(layout, channels=mode([own.channels for own in seen] or [1])), seen)
    picks = {int(i): None for i in np.linspace(0, len(known) - 1, _SAMPLE)}
    seen = [own for part in runtime.in_parallel(lambda i: _glance(known[i], crop), picks, 4) for own in part if own]
    # A class that the sample missed may be the only one in colour.
    missed = {entry.label: entry for entry in known}
    for pick in picks:
        missed.pop(known[pick].label, None)
    counts = Counter(own.channels for own in seen)
    counts.update(own.channels for entry in list(missed.values())[:_SAMPLE] if (own := _glance(entry, crop)))
    if counts[3]:
        counts[3] += counts.pop(1, 0)
    channels = max(counts, key=counts.__getitem__, default=3)

    eight_bit = not _deep(seen)
    # The typical image's shape, shrunk if it is large. Never a square forced on a strip.
    height, width = np.sort([own.size for own in seen] or [(LARGEST_SIDE, LARGEST_SIDE)], axis=0)[len(seen) // 2]
    pixel_bytes = max(3, channels * (1 if eight_bit else 4))
    affordable = np.clip(math.sqrt(CACHE_BYTES / pixel_bytes / len(known)), SMALLEST_SIDE, LARGEST_SIDE)
    natural = math.sqrt(height * width)
    scale = side / natural if side else min(1.0, affordable / natural)
    shape = max(1, round(height * scale)), max(1, round(width * scale)), channels
    return _with_levels(Layout(*shape, crop=crop, format_version=FORMAT_VERSION), seen)


def _deep(seen: list[_Glance]) -> list[_Glance]:
    deep = [own for own in seen if own.levels]
    return deep if len(deep) > _STRAYS * len(seen) else []


def _with_levels(layout: Layout, seen: list[_Glance]) -> Layout:
    if not (deep := _deep(seen)):
        return layout
    white, least_peak = _scale_of(deep)
    return replace(layout, eight_bit=False, white=white, least_peak=least_peak)


def detail_layout(layout: Layout, sizes: list[tuple[int, int]], pixels: float) -> Layout | None:
    """A larger size for the same images, up to their own, if that many `pixels` in all allow a worthwhile one."""
    height, width = np.sort(sizes, axis=0)[len(sizes) // 2].tolist()
    rows, columns = layout.grid or (1, 1)
    area, own = layout.height * layout.width, rows * height * columns * width
    pixels = min(pixels, CACHE_BYTES / layout.channels / (1 if layout.eight_bit else 4))
    # A half, a quarter or an eighth of its own, since a JPEG is decoded straight to those.
    halvings = max(math.ceil(math.log(own * len(sizes) / pixels, 4) - 0.1), 0) if pixels else math.inf
    if math.sqrt(own / area) / 2**halvings < _LEAST_DETAIL:
        return None
    if layout.grid:  # in the proportions of the body, and not of its voxels
        scale = math.sqrt(own / area)
        height, width = scale * layout.height / rows, scale * layout.width / columns
    return replace(
        layout, height=rows * math.ceil(height / 2**halvings), width=columns * math.ceil(width / 2**halvings)
    )


def _glance(entry: Entry, crop: int | None) -> _Glance | None:
    try:
        if isinstance(entry.source, Patch) and len(entry.source.paths) == 1 and not crop:
            with open(entry.source.paths[0], "rb") as file:
                if file.read(2) == b"\xff\xd8":  # a JPEG's header is enough, and photographs are slow to decode
                    with Image.open(file) as image:
                        size = image.size if image.getexif().get(274, 1) in (5, 6, 7, 8) else image.size[::-1]
                        return _Glance(size, 1 if image.mode == "L" else 3)
        return _glance_at(runtime.load(fetched(entry.source), None, crop))
    except (Unreadable, runtime.MissingExtra, OSError, Image.DecompressionBombError):
        return None


def _glance_at(picture: Picture) -> _Glance:
    pixels, size, _, white, *_ = picture
    if pixels.dtype == np.uint8:
        return _Glance(size, pixels.shape[2])
    return _Glance(size, pixels.shape[2], (float(pixels.min()), float(pixels.max())), white, is_fractions(pixels))


def _scale_of(deep: list[_Glance]) -> tuple[float, float]:
    """The level that stands for white, or 0 where none plainly does. And the darkest image's peak."""
    others = [own for own in deep if not own.fractions]
    if len(others) > _STRAYS * len(deep) and all(own.levels and own.levels[1] > 16 * OVERSHOOT for own in others):
        deep = others  # the fractions are of their scale
    lows, peaks = np.transpose([own.levels or (0, 0) for own in deep])
    low, peak = np.quantile(lows, 0.05), np.quantile(peaks, 0.95)  # a few hot pixels change nothing
    white = 65535 if all(own.stated_white == 65535 for own in deep) else usual_white(peak)
    # Levels that are signed, or that leave most of a long scale unused, are measurements: 8-bit ones can't be matched.
    plain = low >= (1 - OVERSHOOT) * white and (
        peak > white / (8 if white <= 255 else 2) or deep[0].stated_white == 65535
    )
    return float(white * plain), float(peaks.min())
