"""A quicker training pass through plain convolutions, for a card. The weights and the arithmetic stay the same."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convsmith.modules.basic import SameConv
from convsmith.modules.network import Network

_MULTIPLE = 8  # of channels; with any other count, cuDNN pads and trims every map itself


class _ConvRelu(torch.autograd.Function):
    """The bias and the ReLU are applied as the map is written, which saves two passes over it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: list[int], padding: list[int]) -> Tensor:
        if x.is_cuda:
            out = torch.cudnn_convolution_relu(x, weight, bias, stride, padding, (1, 1), 1)
        else:
            out = F.conv2d(x, weight, bias, stride, padding).relu_()
        ctx.save_for_backward(x, weight, out)
        ctx.geometry = stride, padding, (1, 1), False, (0, 0), 1
        return out

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, out = ctx.saved_tensors
        slope = torch.ops.aten.threshold_backward(slope, out, 0)
        wanted = ctx.needs_input_grad[0], True, False
        for_x, for_weight, _ = torch.ops.aten.convolution_backward(slope, x, weight, None, *ctx.geometry, wanted)
        # The sum over the images is a product with ones: a plain sum into so few values leaves most of the card idle.
        rows = slope.permute(0, 2, 3, 1).flatten(1)
        for_bias = (rows.new_ones(1, len(rows)) @ rows).view(-1, slope.shape[1]).sum(0)
        return for_x, for_weight, for_bias, None, None


class _MaxPool(torch.autograd.Function):
    """Backwards, each output adds to the one input that it came from. torch searches every input's windows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pool: Any) -> Tensor:
        out, ctx.sources = F.max_pool2d_with_indices(
            x, pool.kernel_size, pool.stride, pool.padding, ceil_mode=pool.ceil_mode
        )
        ctx.shape = x.shape
        return out

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        count, channels, height, width = ctx.shape
        sources, slope = (maps.permute(0, 2, 3, 1).flatten(1, 2) for maps in (ctx.sources, slope))
        for_x = slope.new_zeros(count, height * width, channels).scatter_add_(1, sources, slope)
        return for_x.unflatten(1, (height, width)).permute(0, 3, 1, 2), None


def _padded(maps: Tensor, *amounts: int) -> Tensor:
    return F.pad(maps, amounts).contiguous(memory_format=torch.channels_last) if any(amounts) else maps


def _convolved(conv: SameConv, x: Tensor, dtype: torch.dtype) -> Tensor:
    assert conv.bias is not None
    x = _padded(x.to(dtype), *conv.odd_pixels, 0, -x.shape[1] % _MULTIPLE)
    spare = -conv.out_channels % _MULTIPLE
    weight = _padded(conv.weight.to(dtype), 0, 0, 0, 0, 0, x.shape[1] - conv.in_channels, 0, spare)
    bias = F.pad(conv.bias, (0, spare)) if spare else conv.bias
    return _ConvRelu.apply(x, weight, bias.to(dtype), conv.stride, conv.padding)


def classify(network: Network, images: Tensor, dtype: torch.dtype) -> Tensor:
    """As `network.classify`. Maps carry spare channels of zeros from one convolution or pool to the next."""
    x, channels = images, images.shape[1]
    for layer in network.layers:
        if isinstance(layer, nn.Sequential) and list(map(type, layer)) == [SameConv, nn.ReLU]:
            conv: Any = layer[0]
            x, channels = _convolved(conv, x, dtype), conv.out_channels
        elif isinstance(layer, nn.MaxPool2d):
            x = _MaxPool.apply(x, layer)
        else:
            x = layer(x if x.shape[1] == channels else x[:, :channels])
            channels = x.shape[1]
    return x.flatten(1)
