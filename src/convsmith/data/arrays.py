"""Images that come as arrays: in memory, or in an .npz."""

import math
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from convsmith.core.errors import InputError
from convsmith.data.listing import Entry, Listing, check_count, clean
from convsmith.runtime import MAX_CHANNELS, MAX_PIXELS, Patch

MAX_UNPACKED_BYTES = 500 * 10**9
_IN_MEMORY_BYTES = 2**28

# The keys of images, labels and groups, and the split that they hold: ours, Keras's and MedMNIST's.
_KEYS = [
    ("images", "labels", "groups", ""),
    ("x", "y", "groups", ""),
    *((f"x_{s}", f"y_{s}", f"groups_{s}", s) for s in ("train", "val", "test")),
    *((f"{s}_images", f"{s}_labels", f"{s}_groups", s) for s in ("train", "val", "test")),
]


class Arrays(NamedTuple):
    """Labelled images in memory. `images` is one array, or a list of arrays, PIL images or paths."""

    images: Any
    labels: Any = None
    groups: Any = None
    split: str = ""


def list_arrays(parts: list[Arrays], place: object, channels: int | None = None) -> Listing:
    listing = Listing()
    for images, labels, groups, split in parts:
        check_count(len(listing.entries) + len(images), place)
        names = [_names(values, len(images), place, what) for what, values in (("labels", labels), ("groups", groups))]
        rows = zip(image_sources(images, place, channels), *names, strict=True)
        listing.entries += [
            Entry(str(i), source, label, group, split)
            for i, (source, label, group) in enumerate(rows, len(listing.entries))
        ]
    if not listing.entries:
        raise InputError(f"{place}: it holds no images")
    return listing


def image_sources(images: Any, place: object, channels: int | None = None) -> list[Any]:
    """One source for each image, as the runtime takes them. `channels` settles a doubtful axis order."""
    if hasattr(images, "__array__") and np.asarray(images).dtype.kind not in "OUS":
        return list(_channels_last(np.asarray(images), place, channels))
    return [_source(image, place, channels) for image in images]


def _source(image: Any, place: object, channels: int | None) -> Any:
    if isinstance(image, str | Path):
        return Patch((str(image),))
    return image if hasattr(image, "getexif") else _channels_last(np.asarray(image)[None], place, channels)[0]


def _channels_last(images: np.ndarray, place: object, channels: int | None) -> np.ndarray:
    if images.dtype.kind not in "buif" or images.ndim < 3:
        raise InputError(f"{place}: images must be numbers, N x height x width [x channels], not {images.shape}")
    if images.ndim == 3:
        return images[..., None]
    first, middle, last = images.shape[1:4]
    if images.ndim > 4 or (first == middle == last > 4 and last != channels) or min(first, last) > MAX_CHANNELS:
        raise InputError(f"{place}: the shape {images.shape} holds volumes, not 2-D images")
    if (first == channels) != (last == channels):
        leading = first == channels
    elif min(first, last) <= 4 or middle not in (first, last):
        leading = first < last
    else:
        leading = middle == last != first
    return np.moveaxis(images, 1, 3) if leading else images


def _names(values: Any, count: int, place: object, what: str) -> list[str]:
    if values is None:
        return [""] * count
    array = np.asarray(values)
    if array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "buif":
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise InputError(f"{place}: {what} has several values an image. Each image must have one class")
        array = array.argmax(1)
    if array.size != count or array.shape[:1] != (count,):
        raise InputError(f"{place}: {count} images, but {what} has the shape {array.shape}")
    return [_name(value) for value in array.ravel().tolist()]


def _name(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    return "" if value is None else clean(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def is_npz(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return path.suffix.lower() == ".npz"  # so that a damaged one is called that
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def read_npz(path: Path, scratch: Path | None = None, labelled: bool = True) -> list[Arrays]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path}: it unpacks to over the limit of {MAX_UNPACKED_BYTES / 1e9:g} GB")
            members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
            parts = []
            for *keys, split in _KEYS:
                if keys[0] in members and labelled and keys[1] not in members:
                    raise InputError(f"{path}: it has '{keys[0]}' but no '{keys[1]}'")
                if keys[0] in members:
                    arrays = [_read(archive, members[key], scratch) if key in members else None for key in keys]
                    parts.append(Arrays(arrays[0], arrays[1], arrays[2], split))
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"{path}: not a readable .npz: {error}") from None
    if not parts:
        raise InputError(f"{path}: it needs the arrays 'images' and 'labels', and has: {', '.join(members)[:300]}")
    return parts


def _read(archive: zipfile.ZipFile, name: str, scratch: Path | None) -> np.ndarray:
    place = f"{archive.filename}: '{name.removesuffix('.npy')}'"
    with archive.open(name) as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject:
            raise InputError(f"{place} holds pickled objects, which could run code. Save it as numbers or strings")
        if not shape or size > archive.getinfo(name).file_size:
            raise InputError(f"{place} is damaged, or is not a list: its shape is {shape}")
        check_count(shape[0], place)
        if math.prod(sorted(shape[1:])[-2:]) > MAX_PIXELS:
            raise InputError(f"{place}: its shape {shape} is over the limit of {MAX_PIXELS:,} pixels an image")
        if size <= _IN_MEMORY_BYTES:
            return np.frombuffer(stream.read(size), dtype).reshape(shape, order="F" if fortran else "C")
        if size > shutil.disk_usage(scratch or tempfile.gettempdir()).free:
            raise InputError(f"{place} unpacks to {size / 1e9:.1f} GB, more than the disk has free")
        with tempfile.TemporaryFile(dir=scratch) as file:
            shutil.copyfileobj(stream, file, 2**22)
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r", shape=shape, order="F" if fortran else "C"))
