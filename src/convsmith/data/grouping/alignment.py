"""Lay one image over another, and measure how much fine detail they then share.

A warp is a 2 x 3 affine matrix on coordinates (y, x) from -1 to 1. Everything works on batches of square grey images.
"""

from functools import cache

import numpy as np

from convsmith.runtime.pixels import LUMA

_CHUNK_VALUES = 2**20


@cache
def _averaging(before: int, after: int) -> np.ndarray:
    """The matrix that resizes a side by area."""
    edges = np.arange(after + 1) * before / after
    return np.diff(np.clip(edges[:, None] - np.arange(before), 0, 1), axis=0).astype(np.float32) * (after / before)


def grey_weights(channels: int) -> np.ndarray:
    # JPEG keeps brightness far better than colour.
    return LUMA if channels == 3 else np.full(channels, 1 / channels, np.float32)


def thumbnails(pixels: np.ndarray, rows: np.ndarray, side: int) -> np.ndarray:
    """Grey and square, with a mean of 0."""
    _, height, width, channels = pixels.shape
    down, across = _averaging(height, side), np.kron(_averaging(width, side), grey_weights(channels)).T
    out = np.empty((len(rows), side, side), np.float32)
    step = max(1, _CHUNK_VALUES // (height * width * channels))
    for start in range(0, len(rows), step):
        lines = pixels[rows[start : start + step]].reshape(-1, width * channels).astype(np.float32)
        out[start : start + step] = down @ (lines @ across).reshape(-1, height, side)
    out -= out.mean((1, 2), keepdims=True)
    return out


@cache
def _gaussian(side: int, sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * ((np.arange(side)[:, None] - np.arange(side)) / sigma) ** 2)
    return np.where(weights > 1e-4, weights / weights.sum(1, keepdims=True), 0).astype(np.float32)


def blurred(images: np.ndarray, sigma: float) -> np.ndarray:
    matrix = _gaussian(images.shape[-1], sigma)
    return matrix @ (images.reshape(-1, len(matrix)) @ matrix.T).reshape(images.shape)


def detail(images: np.ndarray) -> np.ndarray:
    """Band-passed, and at even contrast wherever there is any: exposure drops out, and no edge outvotes texture."""
    smooth = blurred(images, 0.6 if images.shape[1] < 48 else 1.0)  # against noise, where there are pixels to spare
    fine = smooth - blurred(smooth, 1.5)
    energy = blurred(fine * fine, 1.5)
    return fine / np.sqrt(energy + 0.01 * energy.mean((1, 2), keepdims=True) + 1e-20)


@cache
def grid(side: int) -> np.ndarray:
    """The pixels' centres, as columns of (y, x, 1)."""
    y, x = (2 * np.indices((side, side)).reshape(2, -1) + 1) / side - 1
    return np.stack([y, x, np.ones_like(y)]).astype(np.float32)


def warped(images: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image read bilinearly at its warp of the grid, flat, and which of those points lie inside it."""
    count, side, _ = images.shape
    points = (warps.reshape(-1, 3) @ grid(side) + 1).reshape(count, 2, -1) * np.float32(side / 2) - np.float32(0.5)
    near = points.clip(0, side - 1.001)
    inside = np.abs(points - near) < 0.25
    corner = np.floor(near)
    down, across = (near - corner).swapaxes(0, 1)
    place = (corner[:, 0] * side + corner[:, 1]).astype(np.intp) + np.arange(count)[:, None] * side**2
    flat = images.ravel()
    top, bottom = flat.take(place), flat[side:].take(place)
    top += across * (flat[1:].take(place) - top)
    bottom += across * (flat[side + 1 :].take(place) - bottom)
    return top + down * (bottom - top), inside[:, 0] & inside[:, 1]


def aligned(fixed: np.ndarray, moving: np.ndarray, warps: np.ndarray, steps: int) -> np.ndarray:
    """Better warps, by inverse compositional Lucas-Kanade (Baker and Matthews 2004)."""
    count, side, _ = fixed.shape
    slopes = np.stack(np.gradient(fixed, 2 / side, axis=(1, 2)), 1).reshape(count, 2, 1, -1)
    jacobian = (slopes * grid(side)).reshape(count, 6, -1)
    hessian = jacobian @ jacobian.swapaxes(1, 2)
    # Damped, since stripes say nothing about a move along them.
    hessian += np.eye(6, dtype=np.float32) * (1e-3 * np.trace(hessian, axis1=1, axis2=2) + 1e-6)[:, None, None]
    inverse, change = np.linalg.inv(hessian), np.zeros((count, 3, 3), np.float32)
    for _ in range(steps):
        seen, inside = warped(moving, warps)
        error = (seen - fixed.reshape(count, -1)) * inside
        change[:, :2] = (inverse @ (jacobian @ error[..., None])).reshape(count, 2, 3).clip(-0.2, 0.2)
        warps = warps - warps @ change
    return warps


def agreement(fixed: np.ndarray, moving: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The correlation of two details where they overlap, and the share of the frame that this rests on."""
    seen, inside = warped(moving, warps)
    first, second = fixed.reshape(len(fixed), -1) * inside, seen * inside
    energy = np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))
    return np.vecdot(first, second) / (energy + 1e-12), energy / inside.shape[1]
