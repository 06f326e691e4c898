"""A frozen backbone: compute its features once, then fit only the head."""

import copy
import time
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convsmith import metrics
from convsmith.core.architecture import Architecture
from convsmith.core.layers import Subnetwork
from convsmith.core.recipe import Recipe
from convsmith.core.work import Assignment, TrainingData, fewest_probe_images, head_fitting_macs, head_start_images
from convsmith.modules.network import Network
from convsmith.modules.subnetwork import SubnetworkBackbone
from convsmith.training.hardware import device, hardware, number_type
from convsmith.training.images import images_of
from convsmith.training.inheriting import network_for

_PENALTIES = (1.0, 0.1, 0.01)  # on the squared weights of standardised features, against the mean loss
_MOST_FEATURE_VALUES = 2**26
_FITTING_SPEED = 4e10  # multiply-adds a second


class Probe(NamedTuple):
    head: dict[str, Tensor]
    logits: np.ndarray  # of the first validation images
    indices: np.ndarray  # of the images that it had time for
    features: Tensor  # of those


def fit_probe(data: TrainingData, job: Assignment, deadline: float | None) -> Probe:
    fidelity = job.trial.fidelity
    architecture = Architecture.parse(job.trial.architecture)
    network = network_for(architecture, data)
    # A sub-network's weights were fitted to the data, so they go with the head.
    body = copy.deepcopy(network.state_dict()) if isinstance(architecture.backbone, Subnetwork) else {}
    order = reading_order(data, fidelity.val_images)
    order = order[: max(fewest_probe_images(data.problem.classes), round(fidelity.epochs * len(order)))]
    features = features_of(network, data, order, Recipe(**job.trial.recipe), deadline, job.pass_share)
    probe = fit_head(data, job, order[: len(features)], features)
    return probe._replace(head=body | {f"layers.{len(network.layers) - 1}.{k}": t for k, t in probe.head.items()})


def start_head(network: Network, data: TrainingData, train: np.ndarray, recipe: Recipe) -> None:
    """Fit a sub-network's head before it is healed: a random one would push good features about (Kumar et al. 2022)."""
    backbone, head = network.layers
    order = reading_order(data, 0)
    order = order[np.isin(order, train)][: head_start_images(data.problem.classes)]
    features = features_of(copy.deepcopy(network), data, order, recipe, None)
    centre, spread = standardising(features)
    labels = torch.from_numpy(data.labels[order]).to(features.device)
    fitted = _logistic((features - centre) / spread, labels, _class_weights(data, labels, recipe.balance), 0.1, None)
    values = {"running_mean": centre, "running_var": spread.square()}
    backbone.norm.load_state_dict(values, strict=False)  # type: ignore[union-attr]
    head.load_state_dict({"weight": fitted[:, :-1], "bias": fitted[:, -1]})


def _class_weights(data: TrainingData, labels: Tensor, balance: float) -> Tensor:
    """The images were read with rare classes first, so these weight them back to what the recipe asks for."""
    counts = labels.bincount(minlength=data.problem.classes).clamp(min=1)
    wanted = torch.from_numpy(np.bincount(data.labels, minlength=len(counts))) ** (1 - balance)
    return wanted.float().to(labels.device) / counts


def standardising(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's centre and spread. One that hardly varies is mostly rounding, and isn't blown up."""
    spread, centre = torch.std_mean(features, 0, correction=0)
    return centre, spread + 0.1 * spread.mean() + 1e-8


def fit_head(data: TrainingData, job: Assignment, order: np.ndarray, features: Tensor) -> Probe:
    """On the device that has the features."""
    balance, where = Recipe(**job.trial.recipe).balance, features.device
    labels = torch.from_numpy(data.labels[order]).to(where)
    held_out = torch.from_numpy(data.folds[order] == 0).to(where)
    centre, spread = standardising(features[~held_out])
    given, features = features, (features - centre) / spread

    def fitted(rows: Tensor, penalty: float, start: Tensor | None) -> Tensor:
        return _logistic(features[rows], labels[rows], _class_weights(data, labels[rows], balance), penalty, start)

    tried = []
    head = None
    for penalty in _PENALTIES:
        head = fitted(~held_out, penalty, head)
        logits = F.linear(features[held_out], head[:, :-1], head[:, -1]).cpu().numpy()
        tried.append((metrics.merit(logits, labels[held_out].cpu().numpy(), job.metric), penalty, head, logits))
    _, penalty, head, logits = max(tried, key=lambda attempt: attempt[0])
    if job.trial.fidelity.refit:
        head = fitted(torch.ones_like(held_out), penalty, head)
    weight = head[:, :-1] / spread
    return Probe({"weight": weight, "bias": head[:, -1] - weight @ centre}, logits, order, given)


def reading_order(data: TrainingData, most_val: int | None) -> np.ndarray:
    """Time may run out anywhere, so validation images are mixed in from the start, and rare classes come early."""
    val, train = np.flatnonzero(data.folds == 0)[:most_val], np.flatnonzero(data.folds > 0)
    counts = np.bincount(data.labels[train])[data.labels[train]]
    train = train[(np.arange(len(train)) * np.sqrt(counts)).argsort(kind="stable")]
    count = np.arange(len(val))
    val_turns = np.maximum(1.5 * count, 4 * count - 200)  # 2 in 5, then 1 in 5
    turns = np.concatenate([val_turns, np.arange(len(train))])
    return np.concatenate([val, train])[turns.argsort(kind="stable")]


@torch.no_grad()
def features_of(
    network: Network,
    data: TrainingData,
    order: np.ndarray,
    recipe: Recipe,
    deadline: float | None,
    pass_share: float = 1.0,
) -> Tensor:
    precision = number_type(recipe.precision)
    for module in network.layers:
        if isinstance(module, SubnetworkBackbone):
            module.fold()
    body: nn.Module = network.layers[:-1].eval()
    body.to(device(), precision, hardware().copies_safely, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = images_of(data, network.shape)
    batch = max(1, int(pass_share * hardware().feature_batch(network.shape.area)))
    parts: list[Tensor] = []
    least, done = fewest_probe_images(data.problem.classes), 0
    for indices in torch.from_numpy(order).split(batch):
        before = time.monotonic()
        parts.append(body(images[indices].to(precision, memory_format=torch.channels_last)).flatten(1).float())
        if deadline:
            hardware().synchronise()  # or the deadline would be held against work that is only queued
        done += len(indices)
        values = done * parts[0].shape[1]
        still_needed = (
            time.monotonic()
            - before
            + head_fitting_macs(done, parts[0].shape[1], data.problem.classes) / _FITTING_SPEED
        )
        if values > _MOST_FEATURE_VALUES or (deadline and done >= least and time.monotonic() + still_needed > deadline):
            break
    return torch.cat(parts)


def _logistic(features: Tensor, labels: Tensor, class_weights: Tensor, penalty: float, start: Tensor | None) -> Tensor:
    """Multinomial logistic regression. The last column of the result is the bias."""
    shape = (len(class_weights), features.shape[1] + 1)
    head = (features.new_zeros(shape) if start is None else start.clone()).requires_grad_()
    solver = torch.optim.LBFGS(
        [head], max_iter=30, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        head.grad = None
        logits = F.linear(features, head[:, :-1], head[:, -1])
        total = F.cross_entropy(logits, labels, class_weights) + penalty / 2 * head[:, :-1].square().sum()
        total.backward()
        return total.detach()

    solver.step(loss)
    return head.detach()
