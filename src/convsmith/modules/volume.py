"""Convolutions in three dimensions, on a volume that comes as an image of its slices."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convsmith.core.layers import Shape, Volume
from convsmith.modules.basic import sides_of


def unstacked(images: Tensor, rows: int, columns: int) -> Tensor:
    """From NCHW to N x C x slices x height x width."""
    channels, height, width = sides_of(images)
    tiles = images.reshape(-1, channels, rows, height // rows, columns, width // columns).transpose(3, 4)
    return tiles.reshape(-1, channels, rows * columns, height // rows, width // columns)


def stacked(volumes: Tensor, rows: int, columns: int) -> Tensor:
    channels, _, height, width = sides_of(volumes)
    tiles = volumes.reshape(-1, channels, rows, columns, height, width).transpose(3, 4)
    return tiles.reshape(-1, channels, rows * height, columns * width)


class _Conv3d(nn.Conv2d):
    """Its filters are kept in four dimensions, so that the optimiser and the memory format treat them as any others."""

    def __init__(self, channels: int, filters: int, kernel: int, strides: tuple[int, int, int]) -> None:
        super().__init__(channels * kernel, filters, kernel, bias=False)
        self.strides = strides

    def forward(self, input: Tensor) -> Tensor:
        kernel = self.kernel_size[0]
        weight = self.weight.reshape(self.out_channels, -1, kernel, kernel, kernel)
        return F.conv3d(input, weight, None, self.strides, kernel // 2)


class VolumeNetwork(nn.Module):
    def __init__(self, layer: Volume, shape: Shape) -> None:
        super().__init__()
        self._grid, self.units, channels = (layer.rows, layer.columns), nn.Sequential(), shape.channels
        for unit, (strides, pool), (_, out) in layer.steps(shape):
            self.units.append(_Conv3d(channels, unit.filters, unit.kernel, strides))
            self.units.extend([nn.MaxPool3d(pool, pool, ceil_mode=True)] if unit.pool > 1 else [])
            self.units.extend([nn.BatchNorm3d(unit.filters, momentum=0.3), nn.ReLU(inplace=True)])
            channels, depth = unit.filters, out.channels
        # Each slice gets the last map at its own depth, so that pooling and heat maps work as for any image.
        slices = layer.rows * layer.columns
        self.register_buffer("nearest", ((torch.arange(slices) + 0.5) * depth / slices).long(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        volumes = unstacked(images, *self._grid)
        if not torch.onnx.is_in_onnx_export():
            volumes = volumes.contiguous(memory_format=torch.channels_last_3d)
        return stacked(self.units(volumes).index_select(2, self.nearest), *self._grid)
