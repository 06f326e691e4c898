"""Fit an attention head on a frozen backbone's maps, which wait in a file so that memory needn't hold them."""

import math
import os
import tempfile
import time
from typing import IO

import numpy as np
import torch
from torch import Tensor, nn

from convsmith.core.architecture import Architecture
from convsmith.core.layers import ATTENTION_HEADS, ATTENTION_UNITS
from convsmith.core.recipe import Recipe
from convsmith.core.work import Assignment, TrainingData, fewest_probe_images
from convsmith.modules.local import LocalBackbone
from convsmith.modules.network import Network
from convsmith.modules.pooling import Attention
from convsmith.tasks import task_of
from convsmith.training.hardware import autocast, device
from convsmith.training.heads import standardising
from convsmith.training.losses import LOSSES
from convsmith.training.probe import Probe, held_out_logits, order_for, passes
from convsmith.training.sampling import batches

_BATCH, _RATE, _WEIGHT_DECAY = 16, 5e-3, 0.05
_EPOCHS, _USUAL_STEPS, _FEWEST_STEPS = 10, 200, 100
_FINISH_STEPS = 600  # if there is time: finding the few places that matter takes most of the usual steps
_READING_SHARE = 0.75  # of the time
_SCALING_IMAGES = 8


class _Maps:
    """Standardised, in half precision."""

    def __init__(self, file: IO[bytes], first: Tensor) -> None:
        self._file, self._shape, self.count = file, first.shape[1:], 0
        self.centre, self.spread = standardising(first.flatten(0, 1).float())

    def add(self, places: Tensor) -> None:
        self._file.write(((places - self.centre) / self.spread).half().contiguous().cpu().numpy().data)
        self.count += len(places)

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        out = np.empty((len(rows), *self._shape), np.float16)
        for row, own in zip(rows.tolist(), out, strict=True):
            self._file.seek(row * own.nbytes)
            self._file.readinto(own.data)  # type: ignore[attr-defined]
        return torch.from_numpy(out).to(device())


def fit_attention(data: TrainingData, job: Assignment, deadline: float | None) -> Probe:
    """The finish fits a head without each fold. Their average is steadier than one, and each is scored on its own."""
    began, recipe = time.monotonic(), Recipe(**job.trial.recipe)
    torch.manual_seed(job.seed)
    network, order = Network(Architecture.parse(job.trial.architecture), data.problem), order_for(data, job)
    backbone = network.layers[0]
    assert isinstance(backbone, LocalBackbone)
    with tempfile.TemporaryFile(dir=os.path.dirname(data.path)) as file:
        with torch.no_grad():
            read = passes(network, backbone.places, data, order, recipe, job.pass_share)
            first = [next(read)]
            while sum(map(len, first)) < min(_SCALING_IMAGES, len(order)):
                first.append(next(read))
            maps = _Maps(file, torch.cat(first))
            maps.add(torch.cat(first))
            for places in read:
                maps.add(places)
                late = deadline and time.monotonic() > began + _READING_SHARE * (deadline - began)
                if late and maps.count >= fewest_probe_images(data.problem.classes):
                    break
        order, heads = order[: maps.count], ATTENTION_HEADS if job.trial.fidelity.refit else 1
        attention, linear = _fitted(data, order, maps, heads, recipe, job, deadline)
        with torch.no_grad(), autocast(recipe.precision):
            parts = np.array_split(np.arange(len(order)), math.ceil(len(order) / _BATCH))
            features = torch.cat([attention.summed(maps[part].float()).float() for part in parts])
    every, folds = linear(features).detach().cpu().numpy(), data.folds[order]
    logits = np.where((folds < heads)[:, None], every[np.arange(len(order)), folds % heads], np.nan)
    copies = ATTENTION_HEADS // heads
    weight = attention.hidden.weight / maps.spread
    tensors = {
        "layers.0.attention.hidden.weight": weight.repeat(copies, 1),
        "layers.0.attention.hidden.bias": (attention.hidden.bias - weight @ maps.centre).repeat(copies),
        "layers.0.attention.query": attention.query.repeat(copies, 1),
        "layers.1.weight": linear.weight.permute(2, 0, 1).flatten(1).repeat(1, copies) / ATTENTION_HEADS,
        "layers.1.bias": linear.bias.mean(0),
    }
    return Probe(tensors, held_out_logits(data, order, logits), order, features.flatten(1).repeat(1, copies))


class _Classifiers(nn.Module):
    """One for each head."""

    def __init__(self, heads: int, classes: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(ATTENTION_UNITS)
        self.weight = nn.Parameter(torch.empty(heads, ATTENTION_UNITS, classes).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(heads, classes))

    def forward(self, features: Tensor) -> Tensor:
        return torch.einsum("nhu,huc->nhc", features, self.weight) + self.bias


def _fitted(
    data: TrainingData,
    order: np.ndarray,
    maps: _Maps,
    heads: int,
    recipe: Recipe,
    job: Assignment,
    deadline: float | None,
) -> tuple[Attention, _Classifiers]:
    """Head k never learns from fold k."""
    labels, folds, task = data.labels[order], data.folds[order], task_of(data.problem, job.metric)
    truth = torch.from_numpy(task.for_loss(data.truth[order])).to(device())
    taught = torch.from_numpy(folds[:, None] != np.arange(heads)).to(device())
    attention, linear = Attention(len(maps.centre), heads), _Classifiers(heads, data.problem.classes)
    trained = nn.ModuleList([attention, linear]).to(device())
    optimiser = torch.optim.AdamW(trained.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    usable = np.flatnonzero((folds > 0) | (heads > 1))
    wanted = _FINISH_STEPS if deadline and job.trial.stage == "finish" else _USUAL_STEPS
    steps, began = max(wanted, _EPOCHS * len(usable) // _BATCH), time.monotonic()
    for step, (rows, _) in enumerate(batches(usable, labels, min(_BATCH, len(usable)), recipe.balance, job.seed)):
        by_clock = (time.monotonic() - began) / max(deadline - began, 1e-3) if deadline else 0
        if (share := max(step / steps, min(by_clock, step / _FEWEST_STEPS))) >= 1:
            break
        optimiser.param_groups[0]["lr"] = _RATE * (1 - share)
        with autocast(recipe.precision):
            features = attention.summed(maps[rows.numpy()].float())
        logits, rows = linear(features.float()).flatten(0, 1), rows.to(device())
        losses = LOSSES[task.loss](logits, truth[rows].repeat_interleave(heads, 0), 0.0)
        (losses * taught[rows].flatten()).sum().backward()
        optimiser.step()
        optimiser.zero_grad()
    return attention, linear
