"""Score a sub-network without training it: a closed-form head on a sample of images, with whole folds held out.

Candidates share their first blocks, so a worker keeps what it has computed.
"""

import time
from collections import OrderedDict
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES
from convsmith.core.layers import POOLINGS, Shape, Subnetwork
from convsmith.core.work import Assignment, Outcome, TrainingData
from convsmith.modules.backbone import Inheriting
from convsmith.modules.pooling import pooled
from convsmith.modules.subnetwork import Block, block_inputs, blocks_of, edited
from convsmith.tasks import task_of
from convsmith.training import trial
from convsmith.training.hardware import device, hardware, number_type
from convsmith.training.heads import held_out, linear_kernel, standardising
from convsmith.training.images import Images
from convsmith.training.inheriting import fitting_images
from convsmith.training.probe import reading_order

_KEPT_BYTES = 400 * 2**20
_RIDGE = 0.5  # against the mean square of a standardised feature

Steps = tuple[Subnetwork.Step, ...]


def run_trial(data: TrainingData, job: Assignment) -> Outcome:
    """Only the find stage screens. A later one fits the head on all images."""
    if job.trial.stage != "find":
        return trial.run_trial(data, job)
    began = time.monotonic()
    with trial.named_faults():
        hardware()
        torch.set_num_threads(job.trial.fidelity.threads)
        screen = _screen_for(data, job)
        sample = screen.sample
        features = screen.features(Architecture.parse(job.trial.architecture))
        targets = task_of(data.problem, job.metric).dense(data.truth[sample])
        given = data.labels[sample], data.folds[sample], job.trial.recipe["balance"]
        outputs = held_out_outputs(features, targets, *given)
    result = trial.scored(data, outputs, sample, job)
    seconds = time.monotonic() - began
    speed = len(sample) / seconds if screen.computed_all else 0.0
    return Outcome(replace(result, images=len(sample), seconds=seconds, images_per_second=speed))


def held_out_outputs(
    features: Tensor, targets: np.ndarray, labels: np.ndarray, folds: np.ndarray, balance: float
) -> np.ndarray:
    centre, spread = standardising(features)
    x, counts = (features - centre) / spread, np.bincount(labels).clip(min=1)
    weighted = torch.from_numpy(targets * (counts / counts.mean())[labels, None] ** -balance).to(x.dtype).to(x.device)
    return held_out(linear_kernel(x), x.new_full((len(x),), _RIDGE), weighted, folds)[0]


class Screen:
    """The validation images have no part in it, so they stay fit to judge the winners."""

    def __init__(self, data: TrainingData, images: int, precision: str) -> None:
        self._data, self._type, self.sample = data, number_type(precision), reading_order(data, 0)[:images]
        self._kept: OrderedDict[object, Tensor] = OrderedDict()
        self._whole, self._inputs, self._block = cache(self._load), cache(self._fitting_inputs), cache(self._build)

    def _load(self, name: str) -> tuple[Inheriting, list[Block]]:
        backbone, problem = BACKBONES[name], self._data.problem
        return Inheriting(backbone, problem.shape, problem), blocks_of(backbone.weights, problem.shape.channels, True)

    def _fitting_inputs(self, name: str) -> list[Tensor]:
        scaling, blocks = self._whole(name)
        return block_inputs(blocks, scaling.cpu().rescaled(fitting_images(self._data)))

    def _build(self, name: str, step: Subnetwork.Step) -> Block:
        inputs = self._inputs(name)[step.block] if step.hidden else None
        block = edited(self._whole(name)[1][step.block], step, inputs).folded()
        return block.to(device(), self._type, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def features(self, architecture: Architecture) -> Tensor:
        layer, shape = architecture.backbone, architecture.input_shape(self._data.problem.shape)
        assert isinstance(layer, Subnetwork)
        steps = tuple(step._replace(tapped=False) for step in layer.steps)

        def key(place: int, what: str) -> object:
            """A block shows the same features whether or not the network ends with it."""
            own = steps[place] if what == "map" else steps[place]._replace(last=False)
            return layer.name, shape, steps[:place], own, what

        wanted = [key(place, layer.pooling) for place, step in enumerate(layer.steps) if step.tapped]
        found = {name: self._kept[name] for name in wanted if name in self._kept}
        self.computed_all = False  # only then does its time say how fast the network is
        if len(found) < len(wanted):
            first = min(p for p in range(len(steps)) if key(p, layer.pooling) in set(wanted) - found.keys())
            start = max((place + 1 for place in range(first) if key(place, "map") in self._kept), default=0)
            maps = self._recall(key(start - 1, "map")) if start else None
            made = {key(*where): tensor for where, tensor in self._run(layer.name, shape, steps, start, maps).items()}
            found, self.computed_all = found | made, not start
            self._keep(made)
        return torch.cat([found[name] for name in wanted], 1).float()

    def _run(
        self, name: str, shape: Shape, steps: Steps, start: int, maps: Tensor | None
    ) -> dict[tuple[int, str], Tensor]:
        """A few images at a time, so that each map is still in the processor's cache for the next block."""
        backbone, blocks = BACKBONES[name], [self._block(name, step) for step in steps[start:]]
        scaling, given = self._whole(name)[0].to(device()), self._images(shape) if maps is None else maps
        parts: dict[tuple[int, str], list[Tensor]] = {}
        size = 2 * hardware().feature_batch(shape.area)
        for x in given.split(size):
            if maps is None:
                x = scaling.rescaled(x).to(self._type, memory_format=torch.channels_last)
            for place, block in enumerate(blocks, start):
                x, features = block(x)
                if steps[place].block >= backbone.strided_blocks[-3] - 1 and not steps[place].last:
                    parts.setdefault((place, "map"), []).append(x)
                if steps[place].block in backbone.strided_blocks or steps[place].block in backbone.depths:
                    for pooling in POOLINGS:
                        parts.setdefault((place, pooling), []).append(pooled(features, pooling).flatten(1))
        return {where: torch.cat(tensors) for where, tensors in parts.items()}

    def _images(self, shape: Shape) -> Tensor:
        if shape in self._kept:
            return self._recall(shape)
        data = self._data
        reader = Images(data.path, data.rows[self.sample], data.problem, shape)
        images = torch.cat([reader[part].to(self._type) for part in torch.arange(len(self.sample)).split(16)])
        self._keep({shape: images})
        return images

    def _recall(self, key: object) -> Tensor:
        self._kept.move_to_end(key)
        return self._kept[key]

    def _keep(self, tensors: dict[object, Tensor]) -> None:
        self._kept.update(tensors)
        spare = _KEPT_BYTES - sum(tensor.nbytes for tensor in self._kept.values())
        while spare < 0:
            spare += self._kept.popitem(last=False)[1].nbytes


_screens: dict[object, Screen] = {}


def _screen_for(data: TrainingData, job: Assignment) -> Screen:
    settings = job.trial.planned_images, job.trial.recipe["precision"]
    if (key := (data.path, data.rows.tobytes(), settings)) not in _screens:
        _screens.clear()
        _screens[key] = Screen(data, *settings)
    return _screens[key]
