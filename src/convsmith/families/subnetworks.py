"""Sub-networks of pretrained CNNs: scored as they are in a fraction of a second, and then healed by training."""

import math
from typing import Any

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES
from convsmith.core.config import Config
from convsmith.core.work import Machine, Problem, head_start_images
from convsmith.families.base import Bounds, Features
from convsmith.families.pretrained import FineTuned, Frozen, OnBackbone, backbone_of
from convsmith.spaces.networks import Candidate, NetworkSpace
from convsmith.spaces.subnetworks import SubnetworkSpace, resized, sides_for

_HEALING = (("unfreeze", 0.7),)  # the first blocks take most of the time, and have least to learn
_BLOCK_SECONDS = 6e-5  # for each image
_DISTORTIONS = {"zoom": 0.3, "shift": 0.12, "contrast": 0.2, "rotate": 10.0, "calm": 0.15}


class _OnSubnetwork(OnBackbone):
    origin = "subnetwork"

    def space(self, bounds: Bounds) -> NetworkSpace | None:
        usable = any(BACKBONES[name].blocks for name in bounds.backbones)
        return SubnetworkSpace(bounds.problem, bounds.backbones, bounds.allow) if usable else None

    def ladder(self, found: Candidate, bounds: Bounds) -> list[Candidate]:
        """Lower resolutions leave time for more images. Each may be healed, or not."""
        shape, body = bounds.problem.shape, found.architecture.layers[-2:]
        rungs = [found.architecture, *(Architecture((*resized(shape, side), *body)) for side in sides_for(shape))]
        rungs = sorted(dict.fromkeys(rungs), key=lambda rung: rung.cost(shape).macs)
        # Further down than one step, its score says little, so only a limit may take it there.
        allowed = list(filter(bounds.allow, rungs)) or rungs[:1]
        allowed = allowed[max(min(rungs.index(found.architecture), len(allowed)) - 1, 0) :]
        return [Candidate(rung, recipe) for rung in allowed for recipe in dict.fromkeys((_HEALING, found.recipe))]

    def features(self, candidate: Candidate, problem: Problem, images: float, distinct: int) -> Features:
        """As its whole backbone would do frozen, but for what its own score shows, and for what healing adds."""
        fitted_on = min(images + self.iterative * head_start_images(problem.classes), distinct)
        whole = Frozen().features(candidate, problem, fitted_on, distinct)
        terms = whole | {"frozen.cut": 0.0, f"subnetwork:{backbone_of(candidate.architecture)}": 1.0}
        return terms | ({"healing": math.log1p(images / 3000)} if self.iterative else {})


class Inherited(_OnSubnetwork, Frozen):
    name = "subnetwork"
    fit = "convsmith.training.screening:run_trial"


class Healed(_OnSubnetwork, FineTuned):
    name = "healed"
    passes = 3.0

    def images_per_second(self, architecture: Architecture, macs: int, machine: Machine) -> float:
        """On a processor, the steps of so small a network are mostly the fixed cost of its layers."""
        seconds = 1 / super().images_per_second(architecture, macs, machine)
        fixed = 0 if machine.cards else _BLOCK_SECONDS * machine.python_slowness * backbone_of(architecture).depth
        return 1 / (seconds + fixed)

    def preparation(self, problem: Problem, images: int) -> float:
        return min(head_start_images(problem.classes), images) / self.passes

    def recipe(self, candidate: Candidate, config: Config, params: int, images: int, epochs: float) -> dict[str, Any]:
        """It starts from a fitted head, and with fixed statistics, so it needs and bears only a low rate."""
        values = super().recipe(candidate, config, params, images, epochs) | {"rate": 3e-4, "head_boost": 3}
        # It fits its images within a few epochs, and then learns only from their variations.
        return values | (_DISTORTIONS if config.plan.adapt and epochs > 4 else {})
