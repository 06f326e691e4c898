"""Images for people to look at, with or without a heat map."""

import base64
import io

import numpy as np
from PIL import Image

_COLD, _HOT = np.array([255, 215, 0]), np.array([225, 20, 20])


def picture(pixels: np.ndarray, size: tuple[int, int], heat: np.ndarray | None = None) -> Image.Image:
    """At this width and height. Heat over its median shows from yellow to red."""
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, 2)
    if pixels.dtype != np.uint8:
        low, high = np.quantile(pixels, (0.005, 0.995), axis=(0, 1))
        pixels = (255 * ((pixels - low) / (high - low + 1e-12)).clip(0, 1)).astype(np.uint8)
    image = Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)
    if heat is None:
        return image
    middle = np.median(heat[::4, ::4])
    share = Image.fromarray((255 * ((heat - middle) / (heat.max() - middle + 1e-12)).clip(0, 1)).astype(np.uint8))
    share = share.resize(size, Image.Resampling.BILINEAR)
    steps = np.linspace(0, 1, 256)
    colours = share.convert("P")
    colours.putpalette((_COLD + steps[:, None] * (_HOT - _COLD)).astype(np.uint8).tobytes())
    return Image.composite(colours.convert("RGB"), image, share.point(np.rint(150 * steps**1.5).astype(int).tolist()))


def fitted_size(height: int, width: int, longest: int) -> tuple[int, int]:
    scale = longest / max(height, width)
    return max(1, round(scale * width)), max(1, round(scale * height))


def thumbnail(pixels: np.ndarray, longest: int, heat: np.ndarray | None = None) -> str:
    picture(pixels, fitted_size(len(pixels), pixels.shape[1], longest), heat).save(
        file := io.BytesIO(), "JPEG", quality=85
    )
    return data_url("image/jpeg", file.getvalue())


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
