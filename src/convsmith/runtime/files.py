"""Read an image file by its content, whatever its name."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError

from convsmith.runtime.medical import read_dicom, read_nifti
from convsmith.runtime.pixels import (
    MAX_PIXELS,
    MissingExtra,
    Picture,
    Request,
    Unreadable,
    check_size,
    flattened,
    from_pillow,
    optional_module,
    picture_of,
    upright,
    volume_error,
)
from convsmith.runtime.tiff import read_tiff

ORDINARY_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
UNKNOWN_FORMAT = "not an image in a known format"
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_DICOM_STARTS = (b"\x08\0\x05\0", b"\x08\0\x08\0", b"\x08\0\x16\0", b"\x08\0\0\0")


def read(source: str | os.PathLike[str] | bytes, request: Request = Request()) -> Picture:  # noqa: B008
    """`source` is a path, or a file's bytes."""
    with naming_faults(source), opened(source) as (file, head):
        return _reader_for(head)(file, request)


@contextmanager
def opened(source: str | os.PathLike[str] | bytes) -> Iterator[tuple[BinaryIO, bytes]]:
    """And its first bytes. A file object, since Pillow 13 scrambles some rotated TIFFs that it opens by path."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        head = file.read(352)
        file.seek(0)
        yield file, head


@contextmanager
def naming_faults(source: object) -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except MissingExtra as error:
        raise MissingExtra(f"{'the bytes' if isinstance(source, bytes) else source}: {error}") from None
    except FileNotFoundError:
        raise Unreadable("no such file") from None
    except UnidentifiedImageError:
        raise Unreadable(UNKNOWN_FORMAT) from None
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise all kinds of errors on damaged files
        raise Unreadable(f"damaged or unsupported: {getattr(error, 'strerror', None) or error}") from None


def is_dicom(head: bytes) -> bool:
    return head[128:132] == b"DICM" or head[:4] in _DICOM_STARTS


def is_nifti(head: bytes) -> bool:
    return head[:2] == b"\x1f\x8b" or head[344:348] == b"n+1\0" or head[4:8] == b"n+2\0"


def is_tiff(head: bytes) -> bool:
    return head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _reader_for(head: bytes) -> Callable[[BinaryIO, Request], Picture]:
    if not head:
        raise Unreadable("the file is empty")
    if is_dicom(head):
        return read_dicom
    if is_nifti(head):
        return read_nifti
    if is_tiff(head):
        return read_tiff
    if head[:4] == b"\x89PNG" and head[24:25] == b"\x10" and head[25:26] != b"\0":
        return _read_deep_png
    if head[4:8] == b"ftyp" and head[8:12] in _HEIC_BRANDS and b"avif" not in head[:40]:
        return _read_heic
    return _read_ordinary


def _read_ordinary(file: BinaryIO, request: Request) -> Picture:
    image = Image.open(file, formats=ORDINARY_FORMATS)
    check_size(*image.size)
    if image.format != "MPO" and (frames := getattr(image, "n_frames", 1)) > 1:  # MPO: a phone's JPEG with a preview
        raise volume_error(frames)
    return from_pillow(image, request)


def _read_deep_png(file: BinaryIO, _: Request) -> Picture:
    image = Image.open(file)
    check_size(*image.size)
    orientation = image.getexif().get(274, 1)
    file.seek(0)
    pixels = optional_module("imagecodecs").png_decode(file.read())
    pixels = flattened(pixels) if pixels.shape[2] in (2, 4) else pixels
    return picture_of(upright(pixels, orientation), "PNG 16-bit colour")


def _read_heic(file: BinaryIO, request: Request) -> Picture:
    return from_pillow(optional_module("pillow_heif", "heic").HeifImageFile(file), request)
