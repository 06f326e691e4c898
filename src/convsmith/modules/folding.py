"""Train layers whose batch norms have fixed statistics, without a pass over each output for the norm."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FixedNormRow(nn.Sequential):
    """In training, each norm scales its convolution's weights instead of its output. The gradients are the same."""

    def _pairs(self) -> Iterator[tuple[nn.Conv2d, nn.BatchNorm2d]]:
        return ((a, b) for a, b in pairwise(self) if isinstance(a, nn.Conv2d) and isinstance(b, nn.BatchNorm2d))

    def freeze_wide_depthwise(self) -> None:
        """oneDNN has no quick gradient for them, so their few weights would take a third of a step."""
        for conv, norm in self._pairs():
            if conv.groups > 1 and conv.kernel_size[0] > 3:
                conv.requires_grad_(False)
                norm.requires_grad_(False)

    def forward(self, input: Tensor) -> Tensor:
        x, norms = input, dict(self._pairs()) if self.training else {}
        for layer in self:
            if layer in norms:
                x = _normed(layer, norms[layer], x)
            elif layer not in norms.values():
                x = layer(x)
        return x


def _normed(conv: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    bias = torch.addcmul(norm.bias, scale, -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean)
    # In bfloat16, oneDNN takes a hundred times as long for this kind's gradient.
    exact = x.is_cpu and x.dtype == torch.bfloat16 and x.requires_grad and conv.groups > 1 and conv.stride != (1, 1)
    with torch.autocast("cpu", enabled=False) if exact else nullcontext():
        weight = conv.weight * scale.view(-1, 1, 1, 1)
        out = F.conv2d(x.float() if exact else x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    return out.to(x.dtype) if exact else out
