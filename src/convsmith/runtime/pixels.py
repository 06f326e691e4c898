"""A decoded image, and what every reader does to one."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

FORMAT_VERSION = 2
MAX_PIXELS = 170_000_000
MAX_CHANNELS = 256
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Unreadable(ValueError):
    """This file or array can't be used as an image."""


class MissingExtra(ImportError):
    """A library that this file needs isn't installed."""


class Picture(NamedTuple):
    pixels: np.ndarray  # height, width, channels; uint8, uint16 or float32
    size: tuple[int, int]  # height and width as stored: a large JPEG's pixels may be fewer
    kind: str  # format and mode
    white: int = 0  # the top of its scale, where a file of over 8 bits tells
    patient: str = ""
    study: str = ""
    depth: int = 0  # a volume's own slices; `size` is then of one
    voxel_at: Callable[[int, int], tuple[int, ...]] | None = None  # a volume's x, y and z at a row and column of pixels


class Request(NamedTuple):
    """How a file is to be read."""

    size: tuple[int, int] | None = None  # a JPEG may be decoded smaller, down to this
    format_version: int = FORMAT_VERSION  # a model gets its images read as they were when it was trained


def optional_module(module: str, extra: str = "medical") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtra(
            f"reading it needs {module}: pip install {module.replace('_', '-')} (or, in convsmith's source folder, "
            f"pip install '.[{extra}]')"
        ) from None


def check_size(*sides: int) -> None:
    if math.prod(sides) > MAX_PIXELS:
        raise Unreadable(f"{' x '.join(map(str, sides))} is over the limit of {MAX_PIXELS:,} pixels")


def volume_error(slices: object) -> Unreadable:
    return Unreadable(
        f"a volume or a series of frames ({slices}), not one 2-D image. To train on volumes, add --volumes"
    )


def as_pixels(array: np.ndarray) -> np.ndarray:
    """Height x width x channels, as uint8, uint16 or finite float32."""
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise Unreadable(f"an array of {array.dtype} with shape {array.shape} is not an image")
    array = array[..., None] if array.ndim == 2 else array
    if array.shape[2] > MAX_CHANNELS:
        raise Unreadable(f"{array.shape[2]} channels are over the limit of {MAX_CHANNELS}")
    if array.dtype.kind == "b":
        return (array != 0) * np.uint8(255)
    if array.dtype.kind == "u" and array.itemsize <= 2:
        return array.astype(f"=u{array.itemsize}", copy=False)
    array = array.astype(np.float32, copy=False)
    if not (finite := np.isfinite(array)).all():
        if not finite.any():
            raise Unreadable("none of its pixels is a finite number")
        low, high = array[finite].min(), array[finite].max()
        array = np.nan_to_num(array, nan=low, neginf=low, posinf=high)  # NaN marks background
    return array


def picture_of(array: np.ndarray, kind: str, bits: int = 0) -> Picture:
    """`bits` is the depth that the file states."""
    pixels = as_pixels(array)
    white = 2**bits - 1 if 8 < bits < 16 and pixels.dtype == np.uint16 else 0
    if pixels.dtype == np.uint16 and not (pixels[0] % 257).any() and not (pixels % 257).any():
        white = 65535  # widened from 8 bits, however dark it is
    return Picture(pixels, (pixels.shape[0], pixels.shape[1]), kind, white)


def from_pillow(image: Image.Image, request: Request, in_place: bool = True) -> Picture:
    check_size(*image.size)
    stored, kind = image.size, f"{image.format or 'image'} {image.mode}"
    if in_place and request.size and image.format in ("JPEG", "MPO"):
        image.draft(None, (max(request.size),) * 2)
    reduced, sixteen_bit = image.size, image.mode == "I" and image.format in ("PPM", "PNG")
    image = ImageOps.exif_transpose(image, in_place=in_place) or image  # type: ignore[call-overload]
    width, height = stored if image.size == reduced else stored[::-1]
    plain = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.mode[0] in "IF":  # convert() would clip these at 255
        pixels = np.asarray(image, np.uint16 if sixteen_bit else None)
    elif image.has_transparency_data:
        pixels = flattened(np.asarray(image.convert(plain + "A")))
    else:
        pixels = np.asarray(image if image.mode == plain else image.convert(plain))
    return picture_of(pixels, kind)._replace(size=(height, width))


def is_opacity(plane: np.ndarray) -> bool:
    """What an alpha channel shows is mostly opaque, or it is the same everywhere. A measured channel is neither."""
    if plane.dtype.kind != "u":
        return False
    return bool(
        plane.min() == plane.max()
        or 2 * np.count_nonzero(plane == np.iinfo(plane.dtype).max) >= np.count_nonzero(plane)
    )


def flattened(pixels: np.ndarray) -> np.ndarray:
    """Lay an image with alpha on white, or on black if all that it shows is white."""
    white = np.iinfo(pixels.dtype).max
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() == white:
        return np.ascontiguousarray(colour)
    shown = colour[alpha[..., 0] > white // 2]
    ground = 0 if shown.size and shown.min() > 0.9 * white else white
    opacity = alpha / np.float32(white)
    return np.rint(colour * opacity + ground * (1 - opacity)).astype(pixels.dtype)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation to pixels that Pillow can't hold."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Stretch the whole image to a size, so that nothing is cropped away."""
    if pixels.shape[:2] == (height, width):
        return pixels
    whole = pixels.dtype == np.uint8 and pixels.shape[2] == 3
    planes = [pixels] if whole else np.moveaxis(pixels, 2, 0)
    exact = np.uint8 if pixels.dtype == np.uint8 else np.float32
    images = (Image.fromarray(plane.astype(exact, copy=False)) for plane in planes)
    out = np.dstack([np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)) for image in images])
    return np.rint(out).astype(np.uint16) if pixels.dtype == np.uint16 else out
