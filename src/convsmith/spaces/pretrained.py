"""Pretrained networks as a space."""

from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import Any

from convsmith.core.backbones import BACKBONES, DEFAULTS
from convsmith.core.layers import Chain, Pretrained, Resize, Shape
from convsmith.core.work import Problem
from convsmith.spaces.base import Choose
from convsmith.spaces.networks import Candidate, NetworkSpace, resize_to, side_of


def backbone_layers(shape: Shape, name: str, depth: int, side: int) -> Chain:
    backbone = BACKBONES[name]
    if backbone.fixed_side:
        return Resize(side, side), Pretrained(name, depth)
    return (*resize_to(shape, side, backbone.patch or 1, backbone.smallest_side), Pretrained(name, depth))


def strongest_start(problem: Problem) -> Candidate:
    space = PretrainedSpace(problem, list(DEFAULTS))
    return space.complete(space.starts()[0]).candidate


class PretrainedSpace(NetworkSpace):
    """Backbone, cut depth, resolution, and how much of it is trained."""

    def __init__(self, problem: Problem, backbones: Sequence[str]) -> None:
        super().__init__(problem)
        self._backbones, self.sizes = backbones, [f"{name}.resolution" for name in backbones]
        self.leading_starts = 2 + len(problem.backbones)

    def design(self, choose: Choose) -> Candidate:
        name = choose("backbone", self._backbones)
        backbone = BACKBONES[name]
        depth = choose(f"{name}.depth", sorted(backbone.cuts, reverse=True))
        side = choose(f"{name}.resolution", backbone.sides)
        unfreeze = choose("unfreeze", (0.0, 0.5, 1.0))
        return self.ending(backbone_layers(self.problem.shape, name, depth, side), unfreeze=unfreeze)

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
