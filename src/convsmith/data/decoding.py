"""Decode every image once, in parallel, into one array on disk."""

import hashlib
import math
import os
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from convsmith import runtime
from convsmith.core.errors import InputError
from convsmith.data.files import IMAGE_SUFFIXES
from convsmith.data.listing import Entry, Skipped
from convsmith.data.objects import fetched
from convsmith.runtime import Layout, Picture, Unreadable
from convsmith.runtime.files import UNKNOWN_FORMAT
from convsmith.runtime.levels import usual_white


class Sample(NamedTuple):
    """An entry that was decoded."""

    entry: Entry
    size: tuple[int, int]
    kind: str
    patient: str
    study: str
    digest: int  # of its pixels as they were read
    depth: int = 0  # a volume's slices


@dataclass
class Decoded:
    layout: Layout
    pixels: np.ndarray  # a row for each sample
    samples: list[Sample]
    unreadable: list[Skipped]


def digest(pixels: np.ndarray, layout: Layout) -> int:
    if (
        layout.format_version > 1
        and pixels.shape[2] == 3
        and all((p == p[..., :1]).all() for p in (pixels[:, 0], pixels))
    ):
        pixels = pixels[..., 0]  # grey is the same picture, however it was saved
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:8], signed=True)


def picture_for(entry: Entry, layout: Layout) -> Picture:
    try:
        return runtime.load_for(fetched(entry.source), layout)
    except runtime.MissingExtra as error:
        raise InputError(str(error)) from None


def decode(entries: list[Entry], layout: Layout, path: Path, learn_levels: bool = False) -> Decoded:
    """Images of a given test split come last. With `learn_levels`, the others first settle the layout's levels."""
    row_shape = layout.height, layout.width, layout.channels
    dtype = np.dtype(np.uint8 if layout.eight_bit else np.float32)
    _check_room(len(entries) * math.prod(row_shape) * dtype.itemsize, path.parent)
    with path.open("wb") as file:
        writer = _Writer(file, row_shape, dtype)
        writer.add([entry for entry in entries if entry.split != "test"], layout)
        if learn_levels and writer.ranges:
            lows, highs = np.transpose(writer.ranges)
            _refuse_two_scales(writer.samples, highs)
            least_peak = min(np.maximum(highs, -lows)[highs > lows], default=0)
            layout = replace(layout, lowest=float(lows.min()), least_peak=float(least_peak), highest=float(highs.max()))
        writer.add([entry for entry in entries if entry.split == "test"], layout)
        writer.finish()
    return Decoded(layout, np.asarray(np.load(path, mmap_mode="r")), writer.samples, writer.unreadable)


def _refuse_two_scales(samples: list[Sample], peaks: np.ndarray) -> None:
    """Dark and bright images are a continuum, or are classes. Two scales leave a gap, and each is nearly filled."""
    order = np.flatnonzero(peaks > 0)[peaks[peaks > 0].argsort()]
    for gap in np.flatnonzero(peaks[order[1:]] > 4 * peaks[order[:-1]]):
        dark, bright = order[: gap + 1], order[gap + 1 :]
        (low, low_white), (high, high_white) = ((peaks[own[-1]], usual_white(peaks[own[-1]])) for own in (dark, bright))
        across_classes = all(len({samples[row].entry.label for row in own}) > 1 for own in (dark, bright))
        if across_classes and low > 0.6 * low_white > 0 and high > 0.6 * high_white > 9 * low_white:
            raise InputError(
                f"the images are on two scales of levels: {len(dark):,} reach {low:g} ({samples[dark[-1]].entry.id}), "
                f"and {len(bright):,} reach {high:g} ({samples[bright[-1]].entry.id}). Bring them to one"
            )


def _check_room(needed: int, folder: Path) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"the decoded images need {needed / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free. "
            "Free some, or pass a smaller --image-size"
        )


class _Writer:
    """An .npy file that grows by rows. NumPy pads its header so that the count can be put right at the end."""

    def __init__(self, file: BinaryIO, row_shape: tuple[int, int, int], dtype: np.dtype) -> None:
        self._file, self._row_shape, self._dtype = file, row_shape, dtype
        self.samples: list[Sample] = []
        self.unreadable: list[Skipped] = []
        self.ranges: list[tuple[float, float]] = []  # of each image, unless they are 8-bit
        self._write_header()

    def _write_header(self) -> None:
        shape = len(self.samples), *self._row_shape
        npy.write_array_header_1_0(self._file, {"descr": self._dtype.str, "fortran_order": False, "shape": shape})

    def add(self, entries: list[Entry], layout: Layout) -> None:
        def work(entry: Entry) -> tuple[Sample, np.ndarray] | Skipped:
            try:
                picture = picture_for(entry, layout)
                pixels = runtime.conformed(picture.pixels, layout, picture.white)
            except Unreadable as error:
                return Skipped(entry.id, str(error))
            if layout.eight_bit and pixels.dtype != np.uint8:
                pixels = np.rint(pixels).clip(0, 255)
            about = picture.size, picture.kind, picture.patient, picture.study
            sample = Sample(entry, *about, digest(picture.pixels, layout), picture.depth)
            return sample, np.ascontiguousarray(pixels, self._dtype)

        chunk = int(np.clip(min(2**21 // math.prod(self._row_shape[:2]), len(entries) // 32), 1, 256))
        unreadable, before = [], len(self.samples)
        for outcome in (outcome for part in runtime.in_parallel(work, entries, chunk) for outcome in part):
            if isinstance(outcome, Skipped):
                unreadable.append(outcome)
                continue
            sample, pixels = outcome
            self.samples.append(sample)
            self._file.write(pixels.data)
            if not layout.eight_bit:
                self.ranges.append((pixels.min(), pixels.max()))
        refuse_if_many(unreadable, len(self.samples) - before)
        self.unreadable += unreadable

    def finish(self) -> None:
        """On the disk before any index vouches for it."""
        self._file.seek(0)
        self._write_header()
        self._file.flush()
        os.fsync(self._file.fileno())


def refuse_if_many(unreadable: list[Skipped], readable: int) -> None:
    # Notes and annotation files beside the images are no sign of a broken data set.
    failed = [
        skip
        for skip in unreadable
        if not readable or skip.reason != UNKNOWN_FORMAT or Path(skip.id).suffix.lower() in ("", ".gz", *IMAGE_SUFFIXES)
    ]
    if len(failed) > 0.1 * (readable + len(failed)):
        commonest = Counter(skip.reason for skip in failed).most_common(3)
        examples = [
            next(f"{skip.id}: {reason}"[:400] for skip in failed if skip.reason == reason) for reason, _ in commonest
        ]
        raise InputError(
            f"{len(failed)} of {readable + len(failed)} files are unreadable, over 10%:\n  " + "\n  ".join(examples)
        )
