"""Networks in three dimensions, trained from random weights."""

from convsmith.core.work import Problem
from convsmith.families.base import Bounds, Features
from convsmith.families.scratch import Scratch
from convsmith.spaces.networks import Candidate, NetworkSpace
from convsmith.spaces.volumes import VolumeSpace


class Volumetric(Scratch):
    name = origin = "volumetric"
    carries_weights = False
    # Mirroring an image of slices also reorders them, which only a network in two dimensions can ignore.
    has_views = shows_symmetries = False

    def space(self, bounds: Bounds) -> NetworkSpace | None:
        return VolumeSpace(bounds.problem) if bounds.problem.grid else None

    def features(self, candidate: Candidate, problem: Problem, images: float, distinct: int) -> Features:
        return super().features(candidate, problem, images, distinct) | {self.name: 1.0}
