"""What the planner needs to know of one way to make a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from convsmith.core.architecture import Architecture
from convsmith.core.config import Config
from convsmith.core.ranges import Range
from convsmith.core.trial import builtin_family
from convsmith.core.work import Machine, Problem
from convsmith.spaces.networks import Candidate, NetworkSpace
from convsmith.spaces.tuning import Ranges

Check = Callable[[Architecture], bool]
Features = dict[str, float]
_LIGHT: dict[str, Any] = {
    "colour": (0.0, 0.15),
    "exposure": (0.0, 0.2),
}  # which differ between patients, sites and parts


@dataclass(frozen=True)
class Bounds:
    """What a ladder of sizes may use, and what it has to stay within."""

    problem: Problem
    images: int  # for training
    backbones: Sequence[str] = ()
    quick_enough: Check = bool
    small_enough: Check = bool
    limited: bool = False  # by the user

    def valid(self, architecture: Architecture) -> bool:
        return architecture.takes(self.problem.shape)

    def allow(self, architecture: Architecture) -> bool:
        return self.valid(architecture) and self.small_enough(architecture) and self.quick_enough(architecture)


class Family(ABC):
    """Subclass it, and `register` an instance."""

    name: str
    origin: str  # the default space's first decision; families that share a space share this
    fit = "convsmith.training.trial:run_trial"  # what a worker calls with the data and an assignment
    iterative = True  # it learns in steps, and gains from seeing an image again
    useful_repeats = 1.0  # the repeats of an image after which most of that gain is had
    stretch = 1.25  # on a member's planned time, where there is some to spare. It stops when it is done.
    carries_weights = False  # a new design can start from another's weights
    has_views = True  # its predictions can be averaged over mirrored images
    shows_symmetries = True  # by its answers for mirrored images. Having seen those in pretraining hides them.

    def claims(self, candidate: Candidate) -> bool:
        return builtin_family(candidate.architecture, dict(candidate.recipe).get("unfreeze", 1.0)) == self.name

    @abstractmethod
    def space(self, bounds: Bounds) -> NetworkSpace | None:
        """Its part of the default space, with its starts."""

    @abstractmethod
    def ladder(self, found: Candidate, bounds: Bounds) -> list[Candidate]:
        """Other sizes of a candidate, from the smallest up. If none is within the bounds, the smallest."""

    @abstractmethod
    def images_per_second(self, architecture: Architecture, macs: int, machine: Machine) -> float:
        """A first guess, for one thread or one card."""

    def features(self, candidate: Candidate, problem: Problem, images: float, distinct: int) -> Features:
        """The forecast's terms after training that is worth this many new images, of `distinct` in all.

        `engine/priors.json` weighs them.
        """
        return {self.name: 1.0, f"images:{self.name}": math.log(images / 1000)}

    def recipe(self, candidate: Candidate, config: Config, params: int, images: int, epochs: float) -> dict[str, Any]:
        """Its training values, where they differ from `Recipe`'s."""
        return {}

    def tuning_ranges(self, recipe: dict[str, Any]) -> Ranges:
        rate = Range(recipe["rate"] / 2.5, recipe["rate"] * 2.5, log=True)
        return {"rate": rate, "label_smoothing": (0.1, 0.2, 0.3), "contrast": (0.0, 0.2, 0.4), **_LIGHT}

    def preparation(self, problem: Problem, images: int) -> float:
        """What it does before its first step, as the number of images that it could train on in that time."""
        return 0

    def effective_images(self, seen: float, distinct: int) -> float:
        """Each repeat is worth less than the last (Muennighoff et al. 2023)."""
        repeats = max(seen / distinct - 1, 0)
        return max(min(seen, distinct), 1) * (1 - self.useful_repeats * math.expm1(-repeats / self.useful_repeats))


def can_memorise(params: int, images: int, epochs: float) -> bool:
    """Until a network has the size and the time to learn its images by heart, a harder task only holds it back."""
    return epochs > 30 and epochs * params / images > 400


def distortions(params: int, images: int, epochs: float) -> dict[str, Any]:
    """The more often an image comes round, the more it has to vary. Never cutout: it hides small defects."""
    if not can_memorise(params, images, epochs):
        return {}
    return {"shift": 0.11, "calm": 0.25} | ({"zoom": 0.15, "contrast": 0.2, "rotate": 10.0} if epochs > 60 else {})
