"""Augment a whole batch as tensors. Nothing here reads a value back from the device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from convsmith.core.recipe import Recipe


def augment(images: Tensor, phases: Tensor, recipe: Recipe, extremes: Tensor | None = None) -> Tensor:
    """`phases` picks each image's mirroring, flip and turn by its lowest bits. `extremes` are black and white."""
    count, _, *whole = images.shape
    height, width = (max(1, round(recipe.crop * side)) for side in whole)

    def uniform(reach: float) -> Tensor:
        return (2 * torch.rand(count, 1, 1, device=images.device) - 1) * reach

    rows = torch.arange(height, device=images.device)[None, :, None] - (height - 1) / 2
    columns = torch.arange(width, device=images.device)[None, None, :] - (width - 1) / 2
    if recipe.mirror or recipe.flip or recipe.turn or recipe.shift or recipe.rotate or recipe.zoom or recipe.crop < 1:
        y, x, bits = rows, columns, phases[:, None, None]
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
    if recipe.colour or recipe.exposure:
        assert extremes is not None
        images = _relit(images, recipe, *extremes)
    if recipe.contrast:
        images = torch.lerp(images.mean((2, 3), keepdim=True), images, 1 + uniform(recipe.contrast)[:, None])
    if recipe.noise:
        images = images + recipe.noise * torch.randn_like(images)
    if recipe.cutout:
        outside_rows = (rows - uniform(height / 2)).abs() > recipe.cutout * height / 2
        outside_columns = (columns - uniform(width / 2)).abs() > recipe.cutout * width / 2
        images = images * (outside_rows | outside_columns)[:, None]
    return images.contiguous(memory_format=torch.channels_last)


def _relit(images: Tensor, recipe: Recipe, black: Tensor, white: Tensor) -> Tensor:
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
