"""Bring an image to the channels and the scale of levels that a model was trained on, or refuse it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from convsmith.runtime.pixels import LUMA, Unreadable, flattened, is_opacity

OVERSHOOT = 1.1  # interpolation and noise take a few pixels past the top of their scale
_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)


@dataclass(frozen=True)
class Layout:
    """The form in which a model takes its images. The defaults are those of format 1."""

    height: int
    width: int
    channels: int
    eight_bit: bool = True
    white: float = 255.0  # the level that an 8-bit image's 255 stands for; 0 if the training images don't tell
    crop: int | None = None
    format_version: int = 1  # of the rules by which files are read
    # Of the training images, where they have over 8 bits:
    lowest: float | None = None
    least_peak: float | None = None  # the least of their largest absolute levels
    highest: float | None = None
    # For volumes, whose slices are laid side by side as one image:
    grid: tuple[int, int] | None = None  # rows and columns of slices
    slice_axis: int = 0  # of a volume's three, across which it is sliced
    extent: tuple[float, float, float] | None = None  # in mm along those three, if the training volumes tell

    def __post_init__(self) -> None:
        for name in ("grid", "extent"):  # JSON has only lists
            object.__setattr__(self, name, getattr(self, name) and tuple(getattr(self, name)))


def usual_white(peak: float) -> int:
    """The least of the usual scales that holds this level, or 0."""
    return next((white for white in _USUAL_WHITES if peak <= OVERSHOOT * white), 0)


def is_fractions(pixels: np.ndarray) -> bool:
    return bool(pixels.dtype == np.float32 and pixels.min() >= 1 - OVERSHOOT and pixels.max() <= OVERSHOOT)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    if pixels.shape[-1] == 4 and channels in (1, 3) and is_opacity(pixels[..., 3]):
        pixels = flattened(pixels)
    have = pixels.shape[-1]
    if have == channels:
        return pixels
    if (have, channels) == (1, 3):
        return pixels.repeat(3, -1)
    if (have, channels) == (3, 1):
        grey = pixels @ LUMA[:, None]
        return grey if pixels.dtype == np.float32 else np.rint(grey).astype(pixels.dtype)
    raise Unreadable(f"it has {have} channels where {channels} are expected")


def conformed(pixels: np.ndarray, layout: Layout, white: int = 0) -> np.ndarray:
    """`white` is the top of the image's own scale, if its file tells."""
    pixels = with_channels(pixels, layout.channels)
    if layout.eight_bit:
        return pixels if pixels.dtype == np.uint8 else pixels * np.float32(255 / _evident_white(pixels, white))
    if pixels.dtype == np.uint8:
        if not layout.white:
            raise Unreadable("it has 8-bit levels, and those of the training images have no scale to convert them to")
        return pixels * np.float32(layout.white / 255)
    if layout.least_peak is None:
        return pixels
    if layout.white and layout.least_peak > 4 * OVERSHOOT and is_fractions(pixels):
        return pixels * np.float32(layout.white)
    _check_range(pixels, layout, white)
    return pixels


def _evident_white(pixels: np.ndarray, stated: int) -> int:
    """A dark image on a long scale and a bright one on a short scale look alike, so those are refused."""
    low, high = pixels.min(), pixels.max()
    if pixels.dtype == np.uint16:
        if 65535 in (stated, usual_white(high)):
            return 65535
        if stated and high > stated / 4:
            return stated
    elif is_fractions(pixels):
        return 1
    elif low >= -0.5 and high <= 255.5:
        return 255
    raise Unreadable(
        f"its levels run from {low:g} to {high:g}, on a scale that it doesn't tell, and the training images "
        "are 8-bit. Convert it as those were"
    )


def _check_range(pixels: np.ndarray, layout: Layout, stated: int) -> None:
    if layout.lowest is None or layout.least_peak is None or layout.highest is None:
        return
    low, high = float(pixels.min()), float(pixels.max())  # an unsigned level can't be negated
    span = max(layout.highest, layout.white) - layout.lowest
    outside = (pixels > layout.lowest + 2 * span) | (pixels < layout.lowest - span / 8 - abs(layout.lowest))
    too_dark = low < high and max(high, -low) < layout.least_peak / 4 and not 0 < stated == layout.white
    if too_dark or outside.mean() > 0.05:
        raise Unreadable(
            f"its levels run from {low:g} to {high:g}, and those of the training images from {layout.lowest:g} "
            f"to {layout.highest:g}. Bring it to that scale"
        )
