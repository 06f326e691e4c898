"""Frozen maps under a learned attention over their places, as a space."""

from collections.abc import Mapping, Sequence
from typing import Any

from convsmith.core.backbones import BACKBONES
from convsmith.core.layers import Local
from convsmith.core.work import Problem
from convsmith.spaces.base import Choose
from convsmith.spaces.networks import Candidate, NetworkSpace, side_of
from convsmith.spaces.pretrained import backbone_layers, sides_for

SMALLEST_SIDE = 160  # below it, a map has too few places for one to hide among the others
_FIRST_BACKBONE, _FIRST_SIDE = "mobilenetv3", 320  # quick enough for a first trial at a high resolution


class LocalSpace(NetworkSpace):
    """Backbone, depth and resolution. Middle depths have the fine grid that small marks need."""

    def __init__(self, problem: Problem, backbones: Sequence[str]) -> None:
        super().__init__(problem)
        self._backbones = backbones
        self.sizes = [f"local.{name}.resolution" for name in backbones]

    def sides(self, name: str) -> list[int]:
        sides = sides_for(self.problem, BACKBONES[name])
        return [side for side in sides if SMALLEST_SIDE <= side <= 1.1 * side_of(self.problem.largest)] or sides[-1:]

    def design(self, choose: Choose) -> Candidate:
        name = choose("local.backbone", self._backbones)
        depth = choose(f"local.{name}.depth", sorted(BACKBONES[name].cuts))
        layer = Local(name, depth, min(2, len(BACKBONES[name].tappable(depth))), "attention")
        side = choose(f"local.{name}.resolution", self.sides(name))
        return self.ending(backbone_layers(self.problem.shape, layer, side), unfreeze=0.0)

    def starts(self) -> Sequence[Mapping[str, Any]]:
        name = _FIRST_BACKBONE if _FIRST_BACKBONE in self._backbones else self._backbones[0]
        side = min(self.sides(name), key=lambda side: abs(side - _FIRST_SIDE))
        return [{"local.backbone": name, f"local.{name}.resolution": side}]
