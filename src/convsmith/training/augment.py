"""Augment a whole batch as tensors. Nothing here reads a value back from the device."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from convsmith.core.recipe import Recipe
from convsmith.modules.volume import stacked, unstacked


def augment(
    images: Tensor, phases: Tensor, recipe: Recipe, extremes: Tensor | None = None, grid: tuple[int, int] | None = None
) -> Tensor:
    """`phases` picks each image's mirroring, flip and turn by its lowest bits. `extremes` are black and white.

    With a `grid` of slices, each image is moved as the volume that it is.
    """
    images = _moved_volumes(images, phases, recipe, grid) if grid else _moved(images, phases, recipe)
    if recipe.colour or recipe.exposure:
        assert extremes is not None
        images = relit(images, recipe, *extremes)
    if recipe.contrast:
        images = torch.lerp(images.mean((2, 3), keepdim=True), images, 1 + _uniform(images, recipe.contrast)[:, None])
    if recipe.noise:
        images = images + recipe.noise * torch.randn_like(images)
    if recipe.cutout:
        outside_rows, outside_columns = (
            (places - _uniform(images, side / 2)).abs() > recipe.cutout * side / 2
            for places, side in zip(_places(images, *images.shape[2:]), images.shape[2:], strict=True)
        )
        images = images * (outside_rows | outside_columns)[:, None]
    return images.contiguous(memory_format=torch.channels_last)


def _uniform(images: Tensor, reach: float) -> Tensor:
    return (2 * torch.rand(len(images), 1, 1, device=images.device) - 1) * reach


def _places(images: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Of the rows and the columns, from the middle."""
    rows, columns = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (height, width))
    return rows[None, :, None], columns[None, None, :]


def _moved_volumes(images: Tensor, phases: Tensor, recipe: Recipe, grid: tuple[int, int]) -> Tensor:
    """All slices alike, and then shifted across them."""
    volumes = unstacked(images, *grid)
    volumes, depth = _moved(volumes.flatten(1, 2), phases, recipe).view_as(volumes), volumes.shape[2]
    if recipe.shift:
        slices = torch.arange(depth, device=images.device) + _uniform(images, recipe.shift * depth + 0.499).round()
        volumes = volumes.gather(2, slices.clamp(0, depth - 1).long()[..., None, None].expand_as(volumes))
    return stacked(volumes, *grid)


def _moved(images: Tensor, phases: Tensor, recipe: Recipe) -> Tensor:
    count, _, *whole = images.shape
    height, width = (max(1, round(recipe.crop * side)) for side in whole)
    uniform = partial(_uniform, images)
    if recipe.mirror or recipe.flip or recipe.turn or recipe.shift or recipe.rotate or recipe.zoom or recipe.crop < 1:
        (y, x), bits = _places(images, height, width), phases[:, None, None]
        if recipe.mirror:
            x, bits = x * (1 - 2 * (bits % 2)), bits // 2
        if recipe.flip:
            y, bits = y * (1 - 2 * (bits % 2)), bits // 2
        if recipe.turn and height == width:
            y, x = torch.where(bits % 2 == 1, x, y), torch.where(bits % 2 == 1, y, x)
        if recipe.zoom:
            scale = uniform(math.log1p(recipe.zoom)).exp()
            y, x = y * scale, x * scale
        if recipe.rotate:
            angle = uniform(math.radians(recipe.rotate))
            y, x = y * angle.cos() + x * angle.sin(), x * angle.cos() - y * angle.sin()
        if recipe.shift:  # by whole pixels, which doesn't blur
            y = y + uniform(recipe.shift * height + 0.499).round()
            x = x + uniform(recipe.shift * width + 0.499).round()
        if recipe.crop < 1:
            spare_rows, spare_columns = whole[0] - height, whole[1] - width
            y = y + ((uniform(0.5) + 0.5) * (spare_rows + 1)).floor() - spare_rows / 2
            x = x + ((uniform(0.5) + 0.5) * (spare_columns + 1)).floor() - spare_columns / 2
        grid = torch.stack(torch.broadcast_tensors(x * (2 / whole[1]), y * (2 / whole[0])), -1).expand(
            count, -1, -1, -1
        )
        mode = "bilinear" if recipe.rotate or recipe.zoom else "nearest"
        images = F.grid_sample(images, grid, mode, "reflection", align_corners=False)
    return images


def relit(images: Tensor, recipe: Recipe, black: Tensor, white: Tensor) -> Tensor:
    """Stains add up in optical density (Ruifrok and Johnston 2001), so that is where the channels are mixed."""
    count, channels = images.shape[:2]
    light = (images - black) / (white - black)
    if recipe.colour:
        mixing = recipe.colour * (2 * torch.rand(count, channels, channels, device=images.device) - 1)
        own = torch.eye(channels, device=images.device)
        density = light.clamp(min=1 / 255).log()
        light = torch.einsum("nij,njhw->nihw", own + mixing * (own + (1 - own) / channels), density).exp()
    if recipe.exposure:
        light = light * (1 + recipe.exposure * (2 * torch.rand(count, 1, 1, 1, device=images.device) - 1))
    return black + light.clamp(0, 1) * (white - black)
