"""TIFF: through Pillow where that is exact, and otherwise through tifffile."""

from __future__ import annotations

from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageSequence, UnidentifiedImageError

from convsmith.runtime.pixels import (
    Picture,
    Request,
    Unreadable,
    check_size,
    flattened,
    from_pillow,
    is_opacity,
    optional_module,
    picture_of,
    upright,
    volume_error,
)

_BITS, _PHOTOMETRIC, _ORIENTATION, _SAMPLES, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 258, 262, 274, 277, 338, 339
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_PILLOWS_COMPRESSIONS = ("raw", "packbits", "tiff_", "group", "jpeg")


def read_tiff(file: BinaryIO, request: Request) -> Picture:
    try:
        image = Image.open(file, formats=["TIFF"])
        if _turn_to_only_picture(image) and _pillow_is_exact(image, request):
            return from_pillow(image, request)
    except (UnidentifiedImageError, SyntaxError):  # Pillow's words for a layout that it lacks
        pass
    file.seek(0)
    return _read_with_tifffile(file, request)


def _turn_to_only_picture(image: Any) -> bool:
    """Go to the largest page. True if any others are only previews of it."""
    areas = [page.width * page.height for page in ImageSequence.Iterator(image)]
    image.seek(areas.index(max(areas)))
    return areas.count(max(areas)) == 1


def _pillow_is_exact(image: Any, request: Request) -> bool:
    tags = image.tag_v2
    bits = tags.get(_BITS, (1,))
    if tags.get(_SAMPLES, 1) != len(image.getbands()) or "X" in image.mode:
        return False
    if not image.info["compression"].startswith(_PILLOWS_COMPRESSIONS):
        return False
    if image.mode == "F":
        return bits == (32,)
    if tags.get(_SAMPLE_FORMAT, (1,))[0] != 1:
        return False
    if max(bits) > 8:
        return bits == (16,) and tags.get(_PHOTOMETRIC) == _BLACK_IS_ZERO
    if image.mode in ("RGBA", "LA") and request.format_version >= 2:
        check_size(*image.size)
        return _EXTRA_SAMPLES in tags and is_opacity(np.asarray(image.getchannel("A")))
    return True


def _read_with_tifffile(file: BinaryIO, request: Request) -> Picture:
    with optional_module("tifffile").TiffFile(file) as tiff:
        series = max(tiff.series, key=lambda series: series.keyframe.imagewidth * series.keyframe.imagelength)
        axes, shape, page = series.axes, series.shape, series.keyframe
        if sum(other.shape == shape for other in tiff.series) > 1:
            raise volume_error(len(tiff.series))
        if axes == "QYX" and shape[2] <= 16 and shape[2] < min(shape[:2]):
            axes = "YXS"  # tifffile stores a height x width x channels array as pages unless told otherwise
        sides = {axis: side for axis, side in zip(axes, shape, strict=True) if side > 1 or axis in "YX"}
        if not set(sides) <= set("YXCS") or len(sides) > 3:
            raise volume_error(" x ".join(map(str, shape)))
        check_size(sides["Y"], sides["X"], max(1, sides.get("C", sides.get("S", 1)) // 4))
        pixels = np.moveaxis(series.asarray(), (axes.index("Y"), axes.index("X")), (0, 1))
        pixels = _as_shown(pixels.reshape(sides["Y"], sides["X"], -1), page, request)
        kind, bits = f"TIFF {pixels.shape[2]} x {pixels.dtype}", np.max(page.bitspersample)
        return picture_of(upright(pixels, page.tags.valueof(_ORIENTATION, 1)), kind, int(bits))


def _as_shown(pixels: np.ndarray, page: Any, request: Request) -> np.ndarray:
    meaning = page.photometric
    if meaning == _PALETTE:
        colours = page.colormap.T
        return (colours >> (8 if colours.max() > 255 else 0)).astype(np.uint8)[pixels[..., 0].astype(np.intp)]
    if pixels.dtype.kind == "b":
        return ~pixels if meaning == _WHITE_IS_ZERO else pixels
    if meaning not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK) and not (
        meaning == _YCBCR and page.compression == 7
    ):
        raise Unreadable(f"a TIFF in the colour space {getattr(meaning, 'name', meaning)}. Convert it to RGB")
    if pixels.dtype.kind != "u":
        return pixels
    white, current = np.iinfo(pixels.dtype).max, request.format_version >= 2
    if meaning == _WHITE_IS_ZERO:
        pixels = (2**page.bitspersample - 1 if current else white) - pixels
    if meaning == _CMYK and current:
        return np.rint((white - pixels[..., :3]) * (1 - pixels[..., 3:4] / white)).astype(pixels.dtype)
    # Writers tag any fourth channel as alpha, so its content decides.
    if page.extrasamples and page.extrasamples[-1]:
        last = pixels[..., -1]
        if last.min() == white or (current and last.any() and is_opacity(last)):
            return flattened(pixels)
    return pixels
