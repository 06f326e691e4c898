"""From a map to one vector."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convsmith.core.layers import ATTENTION_HEADS, ATTENTION_UNITS
from convsmith.modules.basic import sides_of


class Pooling(nn.Module):
    """Takes NCHW maps, or N x places x channels, in which the places of `tiles` follow each other, each a `grid`.

    An exported model's heat maps are made from what these see, so each knows the `column` of the network's features at
    which its output begins.
    """

    def __init__(
        self, kind: str, column: int = 0, grid: tuple[int, int] = (0, 0), tiles: tuple[int, int] = (1, 1)
    ) -> None:
        super().__init__()
        self.kind, self.column, self.grid, self.tiles = kind, column, grid, tiles

    def forward(self, maps: Tensor) -> Tensor:
        return pooled(maps, self.kind)


def pooled(maps: Tensor, kind: str) -> Tensor:
    """As a 1x1 map. `moments` gives each channel's mean, and then its standard deviation."""
    places = (2, 3) if maps.ndim == 4 else (1,)
    if kind == "max":
        out = F.max_pool2d(maps, sides_of(maps)[1:]) if maps.ndim == 4 else maps.amax(1, keepdim=True)
    else:
        out = maps.mean(places, keepdim=True)
    if kind == "moments":
        centred = maps - out
        spread = ((centred * centred).mean(places, keepdim=True) + 1e-6).sqrt()
        out = torch.cat([out, spread], 1 if maps.ndim == 4 else 2)
    return out if maps.ndim == 4 else out.flatten(1)[..., None, None]


class Attention(nn.Module):
    """A small network at each place, with outputs weighted by a learned softmax over the places (Ilse et al. 2018).

    Its heads are independent. The mean of its output over the places is their weighted sum.
    """

    def __init__(self, channels: int, heads: int = ATTENTION_HEADS) -> None:
        super().__init__()
        self.heads, self.hidden = heads, nn.Linear(channels, heads * ATTENTION_UNITS)
        bound = 1 / math.sqrt(ATTENTION_UNITS)
        self.query = nn.Parameter(torch.empty(heads, ATTENTION_UNITS).uniform_(-bound, bound))

    def forward(self, places: Tensor) -> Tensor:
        count = sides_of(places)[0]
        hidden = self.hidden(places).relu().reshape(-1, count, self.heads, ATTENTION_UNITS)
        weights = (hidden * self.query).sum(3, keepdim=True).softmax(1)
        return (hidden * (weights * count)).reshape(-1, count, self.hidden.out_features)  # type: ignore[no-any-return]

    def summed(self, places: Tensor) -> Tensor:
        """N x heads x units, by products that needn't write the weighted places."""
        hidden = self.hidden(places).relu()
        weights = (hidden @ torch.block_diag(*self.query).T).transpose(1, 2).softmax(2)
        return (weights @ hidden).unflatten(2, (self.heads, -1)).diagonal(0, 1, 2).transpose(1, 2)  # type: ignore[no-any-return]
