"""Run a trained network on images outside any trial: for an outer fold's score, and for the list of suspect labels."""

import math
import time

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load

from convsmith.core.architecture import Architecture
from convsmith.core.recipe import Recipe
from convsmith.core.trial import Trial
from convsmith.core.work import ImageFeatures, TrainingData
from convsmith.modules.network import trained_network
from convsmith.tasks import Task
from convsmith.training.hardware import hardware
from convsmith.training.heads import held_out, linear_kernel, standardising
from convsmith.training.probe import completed_features
from convsmith.training.trial import named_faults

_CHUNK, _RIDGE = 1200, 0.2  # images that share a head, so that the time grows only with their number


@torch.no_grad()
def logits_for(
    data: TrainingData, trial: Trial, weights: bytes, known: ImageFeatures | None, threads: int
) -> tuple[np.ndarray, ImageFeatures]:
    """Of all the data's images, with their features in the plain view."""
    with named_faults():
        hardware()
        torch.set_num_threads(threads)
        network = trained_network(Architecture.parse(trial.architecture), data.problem, load(weights))
        order, recipe = np.arange(len(data.rows)), Recipe(**trial.recipe)
        views = [
            completed_features(network, data, order, recipe, None if view else known, view=view)[1].cpu()
            for view in trial.test_time_flips
        ]
        logits = F.linear(torch.stack(views).mean(0), *network.layers[-1].parameters())
    return logits.numpy(), ImageFeatures(data.rows, views[0].numpy())


@torch.no_grad()
def cross_validated(
    data: TrainingData, task: Task, trial: Trial, weights: bytes, known: ImageFeatures | None, seconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """The images that there is time for, and for each the logits of a new head that wasn't fitted on its fold."""
    with named_faults():
        deadline = time.monotonic() + seconds
        hardware()
        torch.set_num_threads(1)
        network = trained_network(Architecture.parse(trial.architecture), data.problem, load(weights))
        order = np.random.default_rng(0).permutation(len(data.rows))
        order, features = completed_features(network, data, order, Recipe(**trial.recipe), known, deadline)
        centre, spread = standardising(features := features.cpu())
        classes, logits = data.problem.classes, []
        targets = torch.from_numpy(task.dense(data.truth[order]))
        for rows in np.array_split(np.arange(len(order)), math.ceil(len(order) / max(_CHUNK, 4 * classes))):
            kernel = linear_kernel((features[rows] - centre) / spread)
            logits.append(held_out(kernel, torch.full((len(rows),), _RIDGE), targets[rows], data.folds[order[rows]])[0])
    return order, np.concatenate(logits)
