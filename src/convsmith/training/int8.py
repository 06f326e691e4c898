"""A frozen transformer's matrix products in int8, as the exported model computes them."""

import platform

import torch
from torch import Tensor, nn

_SMALLEST_MATRIX = 128
_TOP = 63  # of a weight: without VNNI, larger ones overflow the processor's 16-bit sums


class Int8Linear(nn.Module):
    """A scale for each token and for each output."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach().float()
        self._scales = weight.abs().amax(1).clamp(min=1e-12) / _TOP
        self._packed = torch.ops.onednn.qlinear_prepack((weight / self._scales[:, None]).round_().to(torch.int8), None)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        self._bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        steps = rows.abs().amax(1, keepdim=True).float().div_(127).add_(1e-12)
        levels = torch.addcmul(torch.tensor(128.5), rows, 1 / steps).to(torch.uint8)
        out = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 128, self._packed, self._scales, self._zeros, None, 1.0, 0, x.dtype, "none", [], ""
        )
        return torch.addcmul(self._bias.to(x.dtype), out, steps.to(x.dtype), out=out).view(*x.shape[:-1], -1)


def is_available() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]


def quantise(blocks: nn.Module) -> None:
    """Only layers that are called as modules: some attentions read their projection's weights themselves."""
    for block in list(blocks.modules()):
        if type(block).__name__ in ("Attention", "Mlp", "GluMlp", "SwiGLU"):
            for name, layer in block.named_children():
                if isinstance(layer, nn.Linear) and min(layer.weight.shape) >= _SMALLEST_MATRIX:
                    setattr(block, name, Int8Linear(layer))
