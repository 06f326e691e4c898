"""Pretrained networks as a space."""

from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import Any

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES, DEFAULTS, Backbone
from convsmith.core.layers import LOCAL_POOLINGS, Chain, Local, Pretrained, Resize, Shape
from convsmith.core.work import Problem
from convsmith.spaces.base import Choose
from convsmith.spaces.networks import Candidate, NetworkSpace, resize_to, side_of

_LARGE_SIDES = (320, 448, 672, 896, 1344, 1792, 2688, 3584)
_MOST_TAPS = 3
CROP_SIDE = 224  # of what a step sees of a larger image


def large_sides(problem: Problem) -> list[int]:
    """Over the usual, and up to about the size at which the images were decoded."""
    return [side for side in _LARGE_SIDES if side <= 1.1 * side_of(problem.largest)]


def sides_for(problem: Problem, backbone: Backbone) -> list[int]:
    """For a `Local` layer, which tiles what its backbone can't take whole."""
    return [*backbone.sides, *(side for side in large_sides(problem) if side > 1.3 * backbone.sides[-1])]


def backbone_layers(shape: Shape, layer: Pretrained, side: int) -> Chain:
    """The layer, after a Resize to about this side if it needs one."""
    backbone = BACKBONES[layer.name]
    rough = Architecture(resize_to(shape, side)).cost(shape).shape
    rows, columns = layer.tiles(rough) if isinstance(layer, Local) else (1, 1)
    if backbone.fixed_side:
        return Resize(rows * backbone.side, columns * backbone.side), layer
    if rows * columns == 1:
        multiple = backbone.patch or (32 if side > backbone.sides[-1] else 1)
        return (*resize_to(shape, side, multiple, backbone.smallest_side), layer)
    steps = (backbone.patch * rows, backbone.patch * columns)
    return Resize(*(step * max(1, round(length / step)) for length, step in zip(rough[1:], steps, strict=True))), layer


def frozen_layer(name: str, depth: int, taps: int = _MOST_TAPS, pooling: str = "moments") -> Pretrained:
    taps = min(taps, len(BACKBONES[name].tappable(depth)))
    return Local(name, depth, taps, pooling) if taps else Pretrained(name, depth)


def cropping(side: int) -> dict[str, float]:
    """The recipe's part for training at this side."""
    return {"crop": round(CROP_SIDE / side, 3)} if side > 1.3 * CROP_SIDE else {}


def strongest_start(problem: Problem) -> Candidate:
    space = PretrainedSpace(problem, list(DEFAULTS))
    return space.complete(space.starts()[0]).candidate


class PretrainedSpace(NetworkSpace):
    """Backbone, cut depth, resolution, how much of it is trained, and which maps of a frozen one are pooled how."""

    def __init__(self, problem: Problem, backbones: Sequence[str], limited: bool = True) -> None:
        super().__init__(problem)
        self._limited = limited
        self._backbones, self.sizes = backbones, [f"{name}.resolution" for name in backbones]
        self.leading_starts = 2 + len(problem.backbones)

    def design(self, choose: Choose) -> Candidate:
        name = choose("backbone", self._backbones)
        backbone = BACKBONES[name]
        # A frozen transformer's taps reach its shallower depths. Those alone do well only on images with near twins.
        depths = sorted(backbone.cuts, reverse=True)
        depth = choose(f"{name}.depth", depths[:1] if backbone.patch and not self._limited else depths)
        side = choose(f"{name}.resolution", sides_for(self.problem, backbone))
        tiled = backbone.tile_side and side > backbone.sides[-1]
        if unfreeze := choose("unfreeze", (0.0,) if tiled else (0.0, 0.5, 1.0)):
            layers = backbone_layers(self.problem.shape, Pretrained(name, depth), side)
            return self.ending(layers, unfreeze=unfreeze, **({} if backbone.tile_side else cropping(side)))
        layer = frozen_layer(name, depth, choose("depths", (_MOST_TAPS, 1)), choose("pooled", LOCAL_POOLINGS[:-1]))
        return self.ending(backbone_layers(self.problem.shape, layer, side), unfreeze=0.0)

    def starts(self) -> Sequence[Mapping[str, Any]]:
        """The user's own, frozen. Then frozen transformer features and a fine-tuned CNN, which each win on some kinds
        of image. Last the small networks at full resolution, whose turn comes when a limit rules the others out.
        """
        small = side_of(self.problem.shape) <= 64
        own = [BACKBONES[name] for name in self._backbones if name not in DEFAULTS]
        wanted = [
            *((backbone.name, max(backbone.cuts), median_low(backbone.sides), 0.0) for backbone in own),
            ("dinov2_small", 12, 112, 0.0),
            ("resnet18", 3, 64 if small else 96, 1.0),
            ("mobilenetv3", 4, 96 if small else 128, 0.0),
            ("mobilenetv3_small", 4, 128 if small else 224, 0.0),
            ("mobilenetv4_small", 4, 128 if small else 224, 0.0),
        ]
        return [
            {"backbone": name, f"{name}.depth": depth, f"{name}.resolution": side, "unfreeze": unfreeze}
            for name, depth, side, unfreeze in wanted
            if name in self._backbones
        ]
