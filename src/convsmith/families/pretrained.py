"""Pretrained networks: frozen under a linear head, or fine-tuned."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES, LARGER, Backbone
from convsmith.core.config import Config
from convsmith.core.layers import Local, Pretrained
from convsmith.core.work import Machine, Problem
from convsmith.families.base import Bounds, Family, Features, distortions
from convsmith.spaces.networks import Candidate, NetworkSpace, side_of
from convsmith.spaces.pretrained import CROP_SIDE, PretrainedSpace, backbone_layers, frozen_layer, sides_for

_FINE_TUNING = {"optimiser": "adamw", "head_boost": 10, "batch": 32, "warmup": 0.15, "label_smoothing": 0.1}


def backbone_of(architecture: Architecture) -> Pretrained:
    layer = architecture.backbone
    assert layer
    return layer


def _cut(layer: Pretrained, name: str, depth: int) -> Pretrained:
    return frozen_layer(name, depth, layer.taps, layer.pooling) if isinstance(layer, Local) else Pretrained(name, depth)


class OnBackbone(Family):
    origin = "pretrained"
    shows_symmetries = False
    passes: float  # what learning from an image costs, in forward passes

    def space(self, bounds: Bounds) -> NetworkSpace | None:
        return PretrainedSpace(bounds.problem, bounds.backbones, bounds.limited) if bounds.backbones else None

    def ladder(self, found: Candidate, bounds: Bounds) -> list[Candidate]:
        """Each resolution, also uncut and of a larger sibling. Under a limit, each is cut until it meets it."""
        layer, shape, layers = backbone_of(found.architecture), bounds.problem.shape, found.architecture.layers
        head, rungs, smallest = layers[layers.index(layer) + 1 :], [found.architecture], found.architecture
        for name in (layer.name, *(name for name in bounds.backbones if name == LARGER.get(layer.name))):
            backbone = BACKBONES[name]
            for deepest, side in product((layer.depth, max(backbone.cuts)), self._sides(found, bounds, backbone)):
                depths = sorted((depth for depth in backbone.cuts if depth <= deepest), reverse=True)
                cuts = (Architecture((*backbone_layers(shape, _cut(layer, name, d), side), *head)) for d in depths)
                for cut in filter(bounds.valid, cuts):
                    rungs.append(cut)
                    if bounds.allow(cut):
                        break
                    smallest = min(smallest, cut, key=lambda network: network.cost(shape).macs)
        allowed = sorted(filter(bounds.allow, dict.fromkeys(rungs)), key=lambda rung: rung.cost(shape).macs)
        return [found._replace(architecture=rung) for rung in allowed or [smallest]]

    def _sides(self, found: Candidate, bounds: Bounds, backbone: Backbone) -> Sequence[int]:
        """Enlarging helps a frozen network most, since it can't learn to use smaller parts."""
        if isinstance(found.architecture.backbone, Local):
            return sides_for(bounds.problem, backbone)
        if "crop" in dict(found.recipe):  # its share suits only its own side
            return ()
        most = max(168, 2 * side_of(bounds.problem.shape), backbone.sides[0])
        return [side for side in backbone.sides if side <= most]

    def images_per_second(self, architecture: Architecture, macs: int, machine: Machine) -> float:
        return BACKBONES[backbone_of(architecture).name].efficiency * machine.inference_macs / macs / self.passes

    def features(self, candidate: Candidate, problem: Problem, images: float, distinct: int) -> Features:
        layer = backbone_of(candidate.architecture)
        backbone, name = BACKBONES[layer.name], self.name
        side = side_of(candidate.architecture.input_shape(problem.shape))
        if self.iterative:  # it must learn each class, so with few classes its curve flattens sooner
            images *= 10 / problem.classes
        # Power laws, so that each gain flattens.
        coarse = 112 / max(side, 32) - 1
        seen = (1 - (max(images, 50) / 1000) ** -0.3) / 0.3
        terms = {
            "pretrained": 1.0,
            name: 1.0,
            f"{name}.images": seen,
            f"{name}.coarse": coarse,
            f"{name}.coarse.images": coarse * seen,
            "transformer": float(bool(backbone.patch)),
            "transformer.coarse": coarse * bool(backbone.patch),
            "transformer.images": seen * bool(backbone.patch),
            "transformer.cut" if backbone.patch else f"{name}.cut": 1 - layer.share,
            f"backbone:{layer.name}": 1.0,
            f"backbone.coarse:{layer.name}": coarse,
        }
        if side > 1.3 * CROP_SIDE:
            terms["detail"] = 1 - CROP_SIDE / side
        if isinstance(layer, Local) and (layer.taps, layer.pooling) != (3, "moments"):
            terms[f"pooling:{layer.taps},{layer.pooling}"] = 1.0
        # In its first steps, a new head is still noise.
        return terms | ({"fine-tuned.first steps": 600 / max(images, 150)} if self.iterative else {})

    def recipe(self, candidate: Candidate, config: Config, params: int, images: int, epochs: float) -> dict[str, Any]:
        rate = BACKBONES[backbone_of(candidate.architecture).name].learning_rate
        return _FINE_TUNING | {"rate": rate} | (distortions(params, images, epochs) if config.plan.adapt else {})


class Frozen(OnBackbone):
    name = "frozen"
    iterative = False
    passes = 1.0


class FineTuned(OnBackbone):
    name = "fine-tuned"
    useful_repeats = 10.0
    passes = 4.0
