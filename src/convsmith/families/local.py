"""Local features: for classes that a small part of a large image decides, such as a crack."""

import math

from convsmith.core.architecture import Architecture
from convsmith.core.work import Problem
from convsmith.families.base import Bounds, Features
from convsmith.families.pretrained import Frozen, backbone_of
from convsmith.spaces.local import SMALLEST_SIDE, LocalSpace
from convsmith.spaces.networks import Candidate, NetworkSpace, side_of
from convsmith.spaces.pretrained import backbone_layers


class Attended(Frozen):
    name = origin = "local"
    passes = 1.3  # with its head's training
    stretch = 2.5  # its heads gain from further steps
    has_views = False

    def space(self, bounds: Bounds) -> NetworkSpace | None:
        usable = bounds.backbones and side_of(bounds.problem.largest) >= SMALLEST_SIDE
        return LocalSpace(bounds.problem, bounds.backbones) if usable else None

    def ladder(self, found: Candidate, bounds: Bounds) -> list[Candidate]:
        layer, shape, head = backbone_of(found.architecture), bounds.problem.shape, found.architecture.layers[-1]
        sides = LocalSpace(bounds.problem, [layer.name]).sides(layer.name)
        rungs = [found.architecture, *(Architecture((*backbone_layers(shape, layer, side), head)) for side in sides)]
        rungs = sorted(filter(bounds.valid, dict.fromkeys(rungs)), key=lambda rung: rung.cost(shape).macs)
        return [found._replace(architecture=rung) for rung in list(filter(bounds.allow, rungs)) or rungs[:1]]

    def preparation(self, problem: Problem, images: int) -> float:
        return 40  # the fewest steps of its heads

    def features(self, candidate: Candidate, problem: Problem, images: float, distinct: int) -> Features:
        """It has no term of the other pretrained families: where it wins, they do badly."""
        layer, side = backbone_of(candidate.architecture), side_of(candidate.architecture.input_shape(problem.shape))
        return {
            "local": 1.0,
            "local.images": (1 - (max(images, 50) / 200) ** -0.3) / 0.3,
            "local.coarse": 1 - math.sqrt(side / 320) if side < 320 else 320 / side - 1,
            f"local:{layer.name},{layer.depth}": 1.0,
        }
