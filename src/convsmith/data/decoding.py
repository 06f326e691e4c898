"""Decode every image once, in parallel, into one array on disk."""

import hashlib
import math
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.format import open_memmap
from PIL import Image

from convsmith import runtime
from convsmith.core.errors import InputError
from convsmith.data.listing import Entry, Skipped
from convsmith.runtime import Layout, Patch, Unreadable

LARGEST_SIDE = 224  # of a square with the same area
CACHE_BYTES = 16 * 10**9  # beyond this the default size shrinks, down to SMALLEST_SIDE
SMALLEST_SIDE = 64
_SIZE_SAMPLE = 101
_IMAGE_SUFFIXES = {"", ".dcm", ".dicom", ".ima", ".nii", ".gz", ".heic", ".heif", ".svs"}
_IMAGE_SUFFIXES |= {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif", ".jp2"}


class Sample(NamedTuple):
    """An entry that was decoded."""

    entry: Entry
    size: tuple[int, int]
    kind: str
    patient: str
    digest: int  # of its pixels


@dataclass
class Decoded:
    layout: Layout
    pixels: np.ndarray  # a row for each sample
    samples: list[Sample]
    unreadable: list[Skipped]


def digest(pixels: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:8], signed=True)


def choose_size(entries: list[Entry], crop: int | None, side: int | None) -> tuple[int, int]:
    """The typical image's shape, shrunk if it is large. Never a square forced on a strip."""
    known = [entry for entry in entries if entry.split != "test"] or entries
    picks = np.unique(np.linspace(0, len(known) - 1, _SIZE_SAMPLE).astype(int))
    sizes = [(crop, crop)] if crop else [size for i in picks if (size := _stated_size(known[i]))]
    height, width = np.sort(sizes or [(LARGEST_SIDE, LARGEST_SIDE)], axis=0)[len(sizes) // 2]
    affordable = np.clip(math.sqrt(CACHE_BYTES / 3 / len(entries)), SMALLEST_SIDE, LARGEST_SIDE)
    natural = math.sqrt(height * width)
    scale = side / natural if side else min(1.0, affordable / natural)
    return max(1, round(height * scale)), max(1, round(width * scale))


def _stated_size(entry: Entry) -> tuple[int, int] | None:
    try:
        if isinstance(entry.source, Patch):
            with open(entry.source.paths[0], "rb") as file:
                if file.read(2) == b"\xff\xd8":  # a JPEG's header is enough, and photographs are slow to decode
                    with Image.open(file) as image:
                        return image.size if image.getexif().get(274, 1) in (5, 6, 7, 8) else image.size[::-1]
        return runtime.load(entry.source, None).size
    except (Unreadable, runtime.MissingExtra, OSError, Image.DecompressionBombError):
        return None


def decoded_parts(
    entries: list[Entry], size: tuple[int, int], crop: int | None, chunk: int
) -> Iterator[tuple[list[tuple[Sample, np.ndarray]], list[Skipped]]]:
    """Chunk by chunk and in order: the images that were read, and those that couldn't be."""

    def work(entry: Entry) -> tuple[Sample, np.ndarray] | Skipped:
        try:
            picture = runtime.load(entry.source, size, crop)
        except Unreadable as error:
            return Skipped(entry.id, str(error))
        except runtime.MissingExtra as error:
            raise InputError(str(error)) from None
        return Sample(entry, picture.size, picture.kind, picture.patient, digest(picture.pixels)), picture.pixels

    for part in runtime.in_parallel(work, entries, chunk):
        yield [x for x in part if not isinstance(x, Skipped)], [x for x in part if isinstance(x, Skipped)]


def decode(entries: list[Entry], size: tuple[int, int], crop: int | None, path: Path) -> Decoded:
    cache = _Cache(path, len(entries), size)
    samples, unreadable = [], []
    chunk = int(np.clip(min(2**21 // math.prod(size), len(entries) // 32), 1, 256))
    for good, bad in decoded_parts(entries, size, crop, chunk):
        unreadable += bad
        for sample, pixels in good:
            samples.append(sample)
            cache.append(pixels, sample.entry)
    refuse_if_many(unreadable, len(samples))
    layout, pixels = cache.finish(crop)
    return Decoded(layout, pixels, samples, unreadable)


def refuse_if_many(unreadable: list[Skipped], readable: int) -> None:
    # Notes and annotation files beside the images are no sign of a broken data set.
    failed = [
        skip
        for skip in unreadable
        if not readable or "known format" not in skip.reason or Path(skip.id).suffix.lower() in _IMAGE_SUFFIXES
    ]
    if len(failed) > 0.1 * (readable + len(failed)):
        commonest = Counter(skip.reason for skip in failed).most_common(3)
        examples = [
            next(f"{skip.id}: {reason}"[:400] for skip in failed if skip.reason == reason) for reason, _ in commonest
        ]
        raise InputError(
            f"{len(failed)} of {readable + len(failed)} files are unreadable, over 10%:\n  " + "\n  ".join(examples)
        )


def _white_of(pixels: np.ndarray) -> float:
    """The least of the usual scales that holds the image. Levels in physical units stay as they are."""
    peak = pixels.max()
    if pixels.dtype == np.uint16:
        return 65535.0 if peak > 255 else 255.0
    return 1.0 if peak <= 1 else 255.0


class _Cache:
    """Starts as narrow as the first image, and widens when colour or deeper levels turn up."""

    def __init__(self, path: Path, capacity: int, size: tuple[int, int]) -> None:
        self._path, self._shape = path, (capacity, *size)
        self._rows = np.empty((0, *size, 0), np.uint8)
        self._eight_bit: list[bool] = []
        self._whites: dict[bool, set[float]] = {False: set(), True: set()}  # of the deeper images, by whether test
        self._first = ""

    def append(self, pixels: np.ndarray, entry: Entry) -> None:
        have, channels = self._rows.shape[3], pixels.shape[2]
        if have and channels != have and {have, channels} != {1, 3}:
            raise InputError(f"{entry.id} has {channels} channels, but {self._first} has {have}")
        dtype = np.promote_types(self._rows.dtype, pixels.dtype)
        if channels > have or dtype != self._rows.dtype:
            self._widen(max(have, channels), dtype)
            self._first = entry.id
        self._rows[len(self._eight_bit)] = pixels
        self._eight_bit.append(pixels.dtype == np.uint8)
        if pixels.dtype != np.uint8:
            self._whites[entry.split == "test"].add(_white_of(pixels))

    def _widen(self, channels: int, dtype: np.dtype) -> None:
        needed = math.prod(self._shape) * channels * dtype.itemsize
        if needed > (free := shutil.disk_usage(self._path.parent).free):
            raise InputError(
                f"the decoded images need {needed / 1e9:.1f} GB, and {self._path.parent} has {free / 1e9:.1f} GB "
                "free. Free some, or pass a smaller --image-size"
            )
        wider = self._path.with_suffix(".wider")
        rows = open_memmap(wider, "w+", dtype, (*self._shape, channels))
        if filled := len(self._eight_bit):
            rows[:filled] = self._rows[:filled]
        self._rows = np.asarray(rows)
        wider.replace(self._path)

    def finish(self, crop: int | None) -> tuple[Layout, np.ndarray]:
        """Bring 8-bit images to the scale of the deeper ones that they are mixed with."""
        white = max(self._whites[False] or self._whites[True] or {255.0})
        height, width, channels = self._rows.shape[1:]
        layout = Layout(height, width, channels, self._rows.dtype == np.uint8, white, crop)
        for row in np.flatnonzero(self._eight_bit) if white != 255 else ():
            self._rows[row] = self._rows[row] * (white / 255)
        return layout, self._rows[: len(self._eight_bit)]
