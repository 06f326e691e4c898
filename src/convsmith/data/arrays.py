"""Images that come as arrays: in memory, or in an .npz."""

import math
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from convsmith.core.errors import InputError
from convsmith.data.files import check_unpacked_size
from convsmith.data.grouping.ids import names_a_subject
from convsmith.data.listing import Entry, Form, Listing, as_text, check_count, stem_of, words_of
from convsmith.data.split_names import split_in, splits_of
from convsmith.runtime import MAX_CHANNELS, MAX_PIXELS, Patch
from convsmith.runtime.loading import file_bytes

_IN_MEMORY_BYTES = 2**28
_ANY = Form()
_PLAINLY_CHANNELS = 4, 16  # at most, before and after the height and the width

# The words in a key, as in our `images`, Keras's `x_train` and MedMNIST's `train_images`.
_IMAGES, _LABELS, _GROUPS = _ROLES = ("images", "x"), ("labels", "y"), ("groups",)


class Arrays(NamedTuple):
    """Labelled images in memory. `images` is one array, or a list of arrays, PIL images, paths or files."""

    images: Any
    labels: Any = None
    groups: Any = None
    split: str = ""


def list_arrays(parts: list[Arrays], place: object, form: Form = _ANY) -> Listing:
    listing = Listing()
    for images, labels, groups, split in parts:
        images = images if hasattr(images, "__len__") else list(images)
        check_count(len(listing.entries) + len(images), place)
        names = [_names(values, len(images), place, what) for what, values in (("labels", labels), ("groups", groups))]
        rows = zip(image_sources(images, place, form), *names, strict=True)
        listing.entries += [
            Entry(str(i), source, label, group, split, listed_group=group)
            for i, (source, label, group) in enumerate(rows, len(listing.entries))
        ]
    if not listing.entries:
        raise InputError(f"{place}: it holds no images")
    return listing


def image_sources(images: Any, place: object, form: Form = _ANY) -> list[Any]:
    """One source for each image, as the runtime takes them. Volumes stay as they are."""
    images = _detached(images)
    if hasattr(images, "__array__"):
        if (array := np.asarray(images)).dtype.kind not in "OUS":
            return list(_channels_last(array, place, form))
        if array.shape[1:] not in ((), (1,)):
            raise InputError(f"{place}: give one column of images, not a table with the shape {array.shape}")
        images = array.ravel()
    return [image_source(image, place, form) for image in images]


def _detached(value: Any) -> Any:
    """A tensor may be on a GPU, or part of a gradient's graph."""
    return value.detach().cpu() if hasattr(value, "detach") else value


def image_source(image: Any, place: object, form: Form) -> Any:
    if isinstance(image, dict) and {"bytes", "path"} & set(image):  # how Hugging Face and Parquet store an image
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str | os.PathLike):
        return Patch((os.fspath(image),))
    if hasattr(image, "getexif") or isinstance(image, bytes | bytearray | memoryview):
        return image if hasattr(image, "getexif") else bytes(image)
    if image is None or (isinstance(image, float) and math.isnan(image)):
        return b""
    try:
        return (
            file_bytes(image)
            if hasattr(image, "read")
            else _channels_last(np.asarray(_detached(image))[None], place, form)[0]
        )
    except ValueError as error:  # also of a closed file
        raise InputError(str(error) if isinstance(error, InputError) else f"{place}: {error}") from None


def _channels_last(images: np.ndarray, place: object, form: Form) -> np.ndarray:
    if images.dtype.kind not in "buif" or images.ndim < 3:
        raise InputError(f"{place}: images must be numbers, N x height x width [x channels], not {images.shape}")
    channels, volumes, _ = form
    if volumes:
        if images.ndim not in (4, 5):
            raise InputError(f"{place}: volumes must be N x depth x height x width [x channels], not {images.shape}")
        return images
    if images.ndim == 3:
        return images[..., None]
    first, middle, last = images.shape[1:4]
    if images.ndim > 4 or min(first, last) > MAX_CHANNELS:
        raise InputError(f"{place}: the shape {images.shape} holds volumes, not 2-D images. Add --volumes")
    if volumes is None and first > _PLAINLY_CHANNELS[0] and not last <= min(_PLAINLY_CHANNELS[1], max(first - 1, 4)):
        raise InputError(
            f"{place}: the shape {images.shape} may hold volumes, or images with many channels. Add --volumes for "
            "N x depth x height x width, or --no-volumes"
        )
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
    try:
        array = np.asanyarray(_detached(values))
    except ValueError:  # lists of labels
        array = np.array(list(map(as_text, values)))
    if array.ndim == 2 and array.shape[1] > 1:
        if array.dtype.kind in "buif" and not np.isin(array, (0, 1)).all():
            raise InputError(f"{place}: {what} has several values an image. Give one, or a column of 0 and 1 for each")
        rows = map(np.flatnonzero, array) if array.dtype.kind in "buif" else array
        array = np.array([as_text(row.tolist()) for row in rows])
    if array.size != count or array.shape[:1] != (count,):
        raise InputError(f"{place}: {count} images, but {what} has the shape {array.shape}")
    # NumPy turns a NaN among strings into this word.
    return [name * (name != "nan") for name in map(as_text, array.ravel().tolist())]


def is_npz(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return path.suffix.lower() == ".npz"  # so that a damaged one is called that
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def read_npz(path: Path, scratch: Path | None = None, labelled: bool = True) -> list[Arrays]:
    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(sum(member.file_size for member in archive.infolist()), path)
            members, parts = archive.namelist(), list[Arrays]()
            for split, names in _by_split(members).items():
                if labelled and _LABELS not in names and not (parts and split == "test"):
                    key = stem_of(names[_IMAGES])
                    missing = re.sub("(?i)images|x", lambda word: _LABELS[len(word[0]) == 1], key, count=1)
                    raise InputError(f"{path}: it has '{key}' but no '{missing}'")
                images, labels, groups = (_read(archive, names[r], scratch) if r in names else None for r in _ROLES)
                parts.append(Arrays(images, labels, groups, split))
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"{path}: not a readable .npz: {error}") from None
    if not parts:
        raise InputError(
            f"{path}: it needs the arrays 'images' and 'labels', and has: {', '.join(map(stem_of, members))[:300]}"
        )
    return parts


def _by_split(members: list[str]) -> dict[str, dict[tuple[str, ...], str]]:
    """The members that hold each split's images, labels and groups."""
    splits = splits_of(stem_of(name) for name in members)
    found: dict[str, dict[tuple[str, ...], str]] = {split: {} for split in ("", "train", "val", "test")}
    for name in sorted(members, key=len):
        words = [word for word in words_of(stem_of(name)) if not split_in(word)]
        for role in _ROLES:
            if (len(words) == 1 and words[0] in role) or (role == _GROUPS and names_a_subject(" ".join(words))):
                found[splits[stem_of(name)]].setdefault(role, name)
    return {split: names for split, names in found.items() if _IMAGES in names}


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
        check_unpacked_size(size, place, scratch or Path(tempfile.gettempdir()))
        with tempfile.TemporaryFile(dir=scratch) as file:
            shutil.copyfileobj(stream, file, 2**22)
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r", shape=shape, order="F" if fortran else "C"))
