"""Modules that torch lacks: TensorFlow's SAME padding, whitening, and a resize that exports exactly."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convsmith.core.layers import Shape

_BAND = 32  # output pixels


def per_channel(images: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    """`images * gain + offset`, where those are C x 1 x 1."""
    if torch.onnx.is_in_onnx_export():
        return images * gain + offset
    if images.is_cpu and images.stride(1) == 1:  # as whole rows, since a loop over three channels isn't vectorised
        rows = torch.stack([gain, offset]).expand(-1, -1, 1, images.shape[3])
        gain, offset = rows.contiguous(memory_format=torch.channels_last).split(1)
    return torch.addcmul(offset, images, gain)


def sides_of(batch: Tensor) -> list[int]:
    """All but the batch's, as plain numbers. The exporter would otherwise write nodes that compute them."""
    return [int(side) for side in batch.shape[1:]]


def same_padding(shape: Shape, kernel: int, stride: int) -> list[tuple[int, int]]:
    """Before and after, for height and width. The odd pixel goes after."""
    totals = (max((-(-side // stride) - 1) * stride + kernel - side, 0) for side in shape[1:])
    return [(total // 2, total - total // 2) for total in totals]


class SameConv(nn.Conv2d):
    def __init__(
        self, shape: Shape, filters: int, kernel: int, stride: int = 1, bias: bool = True, groups: int = 1
    ) -> None:
        (top, bottom), (left, right) = same_padding(shape, kernel, stride)
        super().__init__(shape.channels, filters, kernel, stride, (top, left), bias=bias, groups=groups)
        self.odd_pixels = (0, right - left, 0, bottom - top)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(F.pad(input, self.odd_pixels) if any(self.odd_pixels) else input)


def same_pool(shape: Shape, kernel: int, stride: int) -> nn.Module:
    (top, bottom), (left, right) = same_padding(shape, kernel, stride)
    if (top, left) == (bottom, right):
        return nn.MaxPool2d(kernel, stride, (top, left))
    if kernel >= stride > 1 and min(shape[1:]) >= kernel:
        # Here alone, rounding up adds exactly the odd pixel, and saves a padded copy.
        return nn.MaxPool2d(kernel, stride, (top, left), ceil_mode=True)
    return nn.Sequential(nn.ConstantPad2d((left, right, top, bottom), -torch.inf), nn.MaxPool2d(kernel, stride))


class Whitening(SameConv):
    """Projects each patch on the principal axes of the training patches, at unit variance (Page 2019, Jordan 2024)."""

    def __init__(self, shape: Shape, filters: int, kernel: int, stride: int) -> None:
        super().__init__(shape, filters, kernel, stride)
        self.requires_grad_(False)

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        size = self.kernel_size[0]
        images = F.pad(images.float(), (0, max(size - images.shape[3], 0), 0, max(size - images.shape[2], 0)))
        patches = F.unfold(images, size, stride=size).transpose(0, 1).flatten(1)
        products = patches @ patches.T
        products = products.cpu() if products.is_mps else products  # which has no float64
        variances, axes = torch.linalg.eigh(products.double() / patches.shape[1])
        kept = self.out_channels // 2
        filters = (axes / (variances.clamp(min=0) + 5e-4).sqrt()).T[-kept:].reshape(kept, -1, size, size)
        self.weight.copy_(torch.cat([filters, -filters]))
        assert self.bias is not None
        self.bias.zero_()

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).relu_()


class Resizing(nn.Module):
    """Antialiased resizing as matrix products, which ONNX Runtime computes just as PyTorch does."""

    def __init__(self, shape: Shape, height: int, width: int) -> None:
        super().__init__()
        self.down, self.across = (
            nn.ModuleList(_bands(*sides)) for sides in zip(shape[1:], (height, width), strict=True)
        )

    def forward(self, images: Tensor) -> Tensor:
        rows = [band.matrix @ images[:, :, band.span] for band in self.down]  # type: ignore[operator, index]
        images = torch.cat(rows, 2) if len(rows) > 1 else rows[0]
        columns = [images[..., band.span] @ band.matrix.T for band in self.across]  # type: ignore[operator, index]
        return torch.cat(columns, 3) if len(columns) > 1 else columns[0]


class _Band(nn.Module):
    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        used = matrix.abs().sum(0).nonzero()
        self.span = slice(int(used[0]), int(used[-1]) + 1)
        self.register_buffer("matrix", matrix[:, self.span].clone(), persistent=False)


def _bands(before: int, after: int) -> list[_Band]:
    """A large image's matrix is nearly all zeros, and would take as long as a small network. So it is cut in bands."""
    mode = "bicubic" if after > before else "bilinear"
    eye = torch.eye(before, device="cpu")[None, None]
    matrix = F.interpolate(eye, (after, before), mode=mode, antialias=True)[0, 0]
    return list(map(_Band, matrix.split(_BAND if before > 3 * _BAND else after)))


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Linear(nn.Linear):
    """A linear layer on the flattened map, whose output is a 1x1 map."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1).flatten(1))[..., None, None]
