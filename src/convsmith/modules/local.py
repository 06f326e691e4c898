"""A backbone's maps at several depths, over an image of any size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convsmith.core.backbones import BACKBONES
from convsmith.core.layers import Local, Shape
from convsmith.core.work import Problem
from convsmith.modules.backbone import Inheriting, body_of, maps_of
from convsmith.modules.basic import sides_of
from convsmith.modules.pooling import Attention, Pooling


class LocalBackbone(Inheriting):
    def __init__(self, layer: Local, shape: Shape, problem: Problem, load: bool) -> None:
        about = BACKBONES[layer.name]
        super().__init__(about, shape, problem)
        self._depths, self._tiles = layer.depths, layer.tiles(shape)
        tile = Shape(shape.channels, shape.height // self._tiles[0], shape.width // self._tiles[1])
        self.body = body_of(about, layer.depths, tile, load)
        self._has_token = layer.token_features > 0
        grid = (tile.height // about.patch, tile.width // about.patch) if about.patch else (0, 0)
        self.attention = Attention(sum(layer.channels)) if layer.pooling == "attention" else None
        self.poolings, column = nn.ModuleList(), layer.token_features
        if self.attention:
            self.poolings.append(Pooling("mean", 0, grid, self._tiles))
            return
        for channels in layer.channels:
            self.poolings.append(Pooling(layer.pooling, column, grid, self._tiles))
            column += channels * (1 + (layer.pooling == "moments"))

    def forward(self, images: Tensor) -> Tensor:
        if self.attention:
            return self.poolings[0](self.attention(self.places(images)))  # type: ignore[no-any-return]
        maps, token = self._maps(images)
        if self._tiles != (1, 1):
            maps = [self._whole(own) for own in maps]
        parts = [pooling(own) for pooling, own in zip(self.poolings, maps, strict=True)]
        if token is not None:
            parts.insert(0, (token if self._tiles == (1, 1) else self._whole(token[:, None]).mean(1))[..., None, None])
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def places(self, images: Tensor) -> Tensor:
        """N x places x channels: the maps side by side, on the coarsest one's grid."""
        maps, _ = self._maps(images)
        if not self.is_transformer:
            *finer, last = maps
            pooled = (F.avg_pool2d(own, 2 ** (len(finer) - place), ceil_mode=True) for place, own in enumerate(finer))
            _, height, width = sides_of(last)
            maps = [*(own[:, :, :height, :width] for own in pooled), last]
        return self._whole(torch.cat(maps, 2 if self.is_transformer else 1))

    def _maps(self, images: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """For each tile. Also the last class token, if there is one."""
        x, (rows, columns) = self.rescaled(images), self._tiles
        if rows * columns > 1:
            channels, height, width = sides_of(x)
            x = x.reshape(-1, channels, rows, height // rows, columns, width // columns).permute(0, 2, 4, 1, 3, 5)
            x = x.reshape(-1, channels, height // rows, width // columns)
        if not self.is_transformer:
            maps = maps_of(self.body, x)
            for pooling, own in zip(reversed(self.poolings), reversed(maps), strict=False):
                pooling.grid = sides_of(own)[1:]  # type: ignore[assignment]  # CNNs differ in how they round
            return maps, None
        tokens = _tokens_at(self.body, x, self._depths)
        return [own[:, self.body.num_prefix_tokens :] for own in tokens], tokens[-1][:, 0] if self._has_token else None

    def _whole(self, maps: Tensor) -> Tensor:
        """All the places of an image's tiles in one row."""
        places = maps if maps.ndim == 3 else maps.flatten(2).transpose(1, 2)
        count, channels = sides_of(places)
        return places.reshape(-1, self._tiles[0] * self._tiles[1] * count, channels)


def _tokens_at(body: Any, images: Tensor, depths: tuple[int, ...]) -> list[Tensor]:
    """Through hooks, since timm's transformers differ in what they pass to their blocks."""
    earlier: list[Tensor] = []
    blocks = (body.blocks[depth - 1] for depth in depths[:-1])
    hooks = [block.register_forward_hook(lambda _block, _inputs, out: earlier.append(out)) for block in blocks]
    try:
        last = body.forward_features(images)
    finally:
        for hook in hooks:
            hook.remove()
    return [*map(body.norm, earlier), last]
