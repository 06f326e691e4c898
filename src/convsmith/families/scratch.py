"""Networks that are designed for the data, and trained from random weights."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

from convsmith.core.architecture import Architecture
from convsmith.core.config import Config
from convsmith.core.layers import Conv, Shape, round_width
from convsmith.core.work import Machine, Problem
from convsmith.families.base import Bounds, Family, Features, distortions
from convsmith.spaces.networks import Candidate, NetworkSpace
from convsmith.spaces.staged import ModernSpace
from convsmith.spaces.tuning import Ranges

_WIDTHS = (0.5, 1, 1.5, 2, 3, 4, 6)
# Few images can't fill a very wide network. From 200 of them on, one of the usual size is always allowed.
_PARAMS_AN_IMAGE, _USUAL_PARAMS, _ENOUGH_IMAGES = 250, 300_000, 200
_LAYER_MACS = 1e5  # the fixed cost of a layer for each image, as multiply-adds


class Scratch(Family):
    name = origin = "scratch"
    useful_repeats = 30.0
    carries_weights = True

    def space(self, bounds: Bounds) -> NetworkSpace | None:
        return ModernSpace(bounds.problem)

    def ladder(self, found: Candidate, bounds: Bounds) -> list[Candidate]:
        usual = _USUAL_PARAMS * min(bounds.images / _ENOUGH_IMAGES, 1)
        most_params, rungs = max(usual, _PARAMS_AN_IMAGE * bounds.images), []
        for factor in _WIDTHS:
            wide = found.architecture.widened(factor)
            if not bounds.valid(wide):
                continue
            if factor > 1 and wide.cost(bounds.problem.shape).params > 1.5 * most_params:
                break
            rungs.append(wide if bounds.allow(wide) else widest(found.architecture, factor, bounds))
            if not bounds.quick_enough(wide):
                break
        rungs = list(filter(bounds.allow, rungs)) or rungs[:1]
        return [found._replace(architecture=rung) for rung in dict.fromkeys(rungs)]

    def images_per_second(self, architecture: Architecture, macs: int, machine: Machine) -> float:
        return machine.training_macs / (macs + _LAYER_MACS * len(list(architecture)))

    def features(self, candidate: Candidate, problem: Problem, images: float, distinct: int) -> Features:
        design, size, area = _described(candidate.architecture, problem.shape)
        # Power laws, so that each gain flattens and never turns into a loss.
        seen, size = (1 - (max(images, 200) / 20_000) ** -0.3) / 0.3, max(1 - (size / 1e6) ** -0.25, -2)
        detail = math.log(area / min(problem.shape.area, 64**2)) / 2
        return {
            "scratch": 1.0,
            "scratch.images": seen,
            "scratch.size": size,
            "scratch.size.images": size * seen,
            "scratch.detail": detail,
            "scratch.detail.images": detail * seen,  # a coarse image is quick to learn, and then has no more to give
            f"design:{design}": 1.0,
            f"head start:{design}": 1 - 0.3 * seen,  # some designs are only quick to begin
        }

    def recipe(self, candidate: Candidate, config: Config, params: int, images: int, epochs: float) -> dict[str, Any]:
        values: dict[str, Any] = {} if config.recipe.optimiser == "muon" else {"rate": 1e-3}
        if config.plan.adapt:
            values["batch"] = 128 if images * epochs > 100_000 and images > 2000 else 64
            values |= distortions(params, images, epochs)
        return values

    def tuning_ranges(self, recipe: dict[str, Any]) -> Ranges:
        return {"width": (1.0, 1.5), **super().tuning_ranges(recipe)}


@lru_cache(maxsize=4096)
def _described(architecture: Architecture, shape: Shape) -> tuple[str, float, int]:
    """The design whatever its widths, the geometric mean of its parameters and arithmetic, and the pixels."""
    design = architecture.edited(lambda layer: replace(layer, filters=8) if isinstance(layer, Conv) else layer)
    _, params, macs = architecture.cost(shape)
    return str(design), math.sqrt(max(params * macs, 1)), architecture.input_shape(shape).area


def widest(found: Architecture, factor: float, bounds: Bounds) -> Architecture:
    """Widened by the factor, or as far as the limits allow.

    Time is spent evenly over the stages, so all give way to a latency limit. Parameters sit in the widest
    layers, and do more good in the narrow early ones, so the widest give way to a size limit.
    """
    while bounds.valid(wide := found.widened(factor)) and not bounds.quick_enough(wide) and factor > 0.1:
        factor *= 0.97
    widths = {layer.filters: layer.filters for layer in wide if isinstance(layer, Conv)}
    while True:
        capped = wide.edited(lambda x: replace(x, filters=widths[x.filters]) if isinstance(x, Conv) else x)
        if not bounds.valid(capped):
            return found
        if bounds.small_enough(capped):
            return capped
        if max(widths.values(), default=0) <= 8:
            return found
        first = max(sorted(widths), key=widths.__getitem__)
        widths[first] = round_width(widths[first] - (16 if widths[first] > 32 else 8))
