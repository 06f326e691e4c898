"""Modules that join chains of layers."""

import torch
from torch import Tensor, nn

from convsmith.core.layers import CELL_EDGES


class Residual(nn.Module):
    def __init__(self, body: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = body
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.body(x)


class Parallel(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class Densely(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        for branch in self:
            x = torch.cat([x, branch(x)], 1)
        return x


class Recurrent(nn.ModuleList):
    def __init__(self, passes: list[nn.Module]) -> None:
        super().__init__(passes)
        for later in passes[1:]:
            for first, other in zip(passes[0].modules(), later.modules(), strict=True):
                if isinstance(first, nn.Conv2d) and isinstance(other, nn.Conv2d):
                    other.weight, other.bias = first.weight, first.bias

    def forward(self, x: Tensor) -> Tensor:
        state = x
        for body in self:
            state = x + body(state)
        return state


class Cell(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        nodes = {0: x}
        for (source, target), operation in zip(CELL_EDGES, self, strict=True):
            out = operation(nodes[source])
            nodes[target] = nodes[target] + out if target in nodes else out
        return nodes[3]
