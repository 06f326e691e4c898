"""From any source of an image to a picture of a given size."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from convsmith.runtime.files import read
from convsmith.runtime.levels import Layout
from convsmith.runtime.mosaic import mosaics_of
from convsmith.runtime.pixels import FORMAT_VERSION, Picture, Request, Unreadable, from_pillow, picture_of, resized
from convsmith.runtime.quota import CORES
from convsmith.runtime.volume_files import Volume, read_volume, volume_of

A = TypeVar("A")
B = TypeVar("B")


class Patch(NamedTuple):
    """Files that stack as channels, and optionally the point (x, y), or in a volume (x, y, z), around which to crop."""

    paths: tuple[str, ...]
    centre: tuple[float, ...] | None = None


def _cropped(pixels: np.ndarray, centre: tuple[float, ...], side: int) -> np.ndarray:
    height, width = pixels.shape[:2]
    x, y = (math.floor(value + 0.5) for value in centre[:2])
    if not (0 <= x <= width and 0 <= y <= height):
        raise Unreadable(f"the point x={centre[0]:g}, y={centre[1]:g} lies outside its {width} x {height} pixels")
    offsets = np.arange(side) - side // 2
    return pixels[np.ix_((y + offsets).clip(0, height - 1), (x + offsets).clip(0, width - 1))]


def file_bytes(file: Any) -> bytes:
    """All of an open file, also if something has read it before, as web frameworks do with an upload."""
    if getattr(file, "seekable", bool)():
        file.seek(0)
    if not isinstance(getattr(file, "encoding", None), str):
        return bytes(file.read())
    raise Unreadable("it is open as text. Open it with 'rb', to read bytes")


def load(
    source: Any, size: tuple[int, int] | None, crop: int | None = None, format_version: int = FORMAT_VERSION
) -> Picture:
    """A path, Patch, file's bytes, open file, PIL image or array as a picture, of this size if one is given."""
    request = Request(None if crop else size, format_version)
    if isinstance(source, str | os.PathLike | Patch):
        paths, centre = source if isinstance(source, Patch) else ((os.fspath(source),), None)
        pictures = [read(path, request) for path in paths]
        if crop and centre:
            pictures = [p._replace(pixels=_cropped(p.pixels, centre, crop), size=(crop, crop)) for p in pictures]
        elif crop and pictures[0].size != (crop, crop):
            raise Unreadable(f"a crop of {crop} pixels needs a point: give a manifest with x and y columns")
    elif isinstance(source, Image.Image):
        pictures = [from_pillow(source, request, in_place=False)]
    elif isinstance(source, bytes | bytearray) or hasattr(source, "read"):
        pictures = [read(file_bytes(source) if hasattr(source, "read") else bytes(source), request)]
    else:
        array = np.asarray(source)
        pictures = [picture_of(array, f"array of {array.dtype}")]
    return _stacked(pictures, size or pictures[0].size)


def load_for(source: Any, layout: Layout) -> Picture:
    """At the layout's size, with its levels and channels still as they were read."""
    size = layout.height, layout.width
    if not layout.grid:
        return load(source, size, layout.crop, layout.format_version)
    return _stacked(list(mosaics_of(volumes_in(source), layout, getattr(source, "centre", None))), size)


def volumes_in(source: Any) -> Iterator[Volume]:
    """One, or for a Patch one for each of its files."""
    if isinstance(source, str | os.PathLike | Patch):
        yield from map(read_volume, source.paths if isinstance(source, Patch) else [source])
    elif isinstance(source, bytes | bytearray) or hasattr(source, "read"):
        yield read_volume(file_bytes(source) if hasattr(source, "read") else bytes(source))
    else:
        yield volume_of(array := np.asarray(source), f"array of {array.dtype}")


def _stacked(pictures: list[Picture], size: tuple[int, int]) -> Picture:
    planes = [resized(picture.pixels, *size) for picture in pictures]
    if len(planes) == 1:
        return pictures[0]._replace(pixels=planes[0])
    # A grey file counts as one channel, however it was saved.
    planes = [p[..., :1] if p.shape[2] == 3 and (p == p[..., :1]).all() else p for p in planes]
    return pictures[0]._replace(pixels=np.dstack(planes))


def in_parallel(work: Callable[[A], B], items: Iterable[A], chunk: int) -> Iterator[list[B]]:
    """Chunks of results in order, computed on all cores and never far ahead of the reader."""
    remaining = iter(items)
    ahead: deque[Future[list[B]]] = deque()
    with ThreadPoolExecutor(CORES) as threads:
        try:
            while part := list(islice(remaining, chunk)):
                ahead.append(threads.submit(lambda part: list(map(work, part)), part))
                if len(ahead) > 2 * CORES:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            threads.shutdown(cancel_futures=True)
