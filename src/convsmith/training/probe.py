"""A frozen backbone: compute its features once, then fit only the head."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Local, Subnetwork
from convsmith.core.recipe import Recipe
from convsmith.core.work import (
    Assignment,
    ImageFeatures,
    TrainingData,
    fewest_probe_images,
    head_fitting_macs,
    head_start_images,
)
from convsmith.modules.network import Network
from convsmith.modules.subnetwork import SubnetworkBackbone
from convsmith.tasks import Task, task_of
from convsmith.training import int8
from convsmith.training.hardware import device, hardware, number_type
from convsmith.training.heads import Head, by_descent, fit_head, standardising
from convsmith.training.images import images_of
from convsmith.training.inheriting import network_for

_FITTING_SPEED = 3e10  # multiply-adds a second, on one thread


class Probe(NamedTuple):
    head: dict[str, Tensor]
    logits: np.ndarray  # see `held_out_logits`
    indices: np.ndarray  # of the images that it had time for
    features: Tensor  # of those
    views_dropped: bool = False


def fit_probe(data: TrainingData, job: Assignment, deadline: float | None) -> Probe:
    trial, recipe = job.trial, Recipe(**job.trial.recipe)
    architecture, task = Architecture.parse(trial.architecture), task_of(data.problem, job.metric)
    network, order = network_for(architecture, data), order_for(data, job)
    # A sub-network's weights were fitted to the data, so they go with the head.
    body = copy.deepcopy(network.state_dict()) if isinstance(architecture.backbone, Subnetwork) else {}
    read = len(order)
    order, features = completed_features(network, data, order, recipe, job.known, deadline, job.pass_share)

    def fitted(features: Tensor) -> tuple[Head, np.ndarray]:
        head = fit_head(data, order, features, task, recipe.balance, trial.fidelity.refit, _main(architecture))
        return head, held_out_logits(data, order, head.logits)

    (head, logits), (_, *views), dropped = fitted(features), trial.test_time_flips, True
    total = features.clone() if views and len(order) == read else None
    for view in views if total is not None else ():
        more = features_of(network, data, order, recipe, deadline, job.pass_share, view)
        total = total.add_(more) if total is not None and len(more) == read else None
        if total is None:
            break
    if total is not None:  # the head is linear, so averaging the features is averaging the logits
        viewed = fitted(total.div_(len(views) + 1))
        if task.views_earn_their_latency(logits, viewed[1], data.truth[: len(logits)], trial):
            (head, logits), features, dropped = viewed, total, False
    last = f"layers.{len(network.layers) - 1}"
    tensors = body | {f"{last}.weight": head.weight, f"{last}.bias": head.bias}
    return Probe(tensors, logits, order, features, dropped and bool(views))


def _main(architecture: Architecture) -> np.ndarray | None:
    """The class token and the last map's means. On photographs of things, the other features mostly add noise."""
    if not isinstance(layer := architecture.backbone, Local):
        return None
    *earlier, last = layer.channels
    each = 1 + (layer.pooling == "moments")
    return np.repeat([True, False, True, False], [layer.token_features, each * sum(earlier), last, (each - 1) * last])


def held_out_logits(data: TrainingData, order: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """In the data's own order: of all images if each has them, and otherwise of the first validation images."""
    if len(order) == len(data.rows) and np.isfinite(logits).all():
        return logits[order.argsort()]  # type: ignore[no-any-return]
    return logits[data.folds[order] == 0]  # type: ignore[no-any-return]


def start_head(network: Network, data: TrainingData, task: Task, train: np.ndarray, recipe: Recipe) -> None:
    """Fit a sub-network's head before it is healed: a random one would push good features about (Kumar et al. 2022)."""
    backbone, head = network.layers
    order = reading_order(data, 0)
    order = order[np.isin(order, train)][: head_start_images(data.problem.classes)]
    features = features_of(copy.deepcopy(network), data, order, recipe, None)
    centre, spread = standardising(features)
    fitted = by_descent(data, order, (features - centre) / spread, task, recipe.balance, 0.1)
    values = {"running_mean": centre, "running_var": spread.square()}
    backbone.norm.load_state_dict(values, strict=False)  # type: ignore[union-attr]
    head.load_state_dict({"weight": fitted[:, :-1], "bias": fitted[:, -1]})


def reading_order(data: TrainingData, most_val: int | None) -> np.ndarray:
    """Time may run out anywhere, so validation images are mixed in from the start, and rare classes come early."""
    val, train = np.flatnonzero(data.folds == 0)[:most_val], np.flatnonzero(data.folds > 0)
    counts = np.bincount(data.labels[train])[data.labels[train]]
    train = train[(np.arange(len(train)) * np.sqrt(counts)).argsort(kind="stable")]
    count = np.arange(len(val))
    val_turns = np.maximum(1.5 * count, 4 * count - 200)  # 2 in 5, then 1 in 5
    turns = np.concatenate([val_turns, np.arange(len(train))])
    return np.concatenate([val, train])[turns.argsort(kind="stable")]


def order_for(data: TrainingData, job: Assignment) -> np.ndarray:
    fidelity = job.trial.fidelity
    order = reading_order(data, fidelity.val_images)
    return order[: max(fewest_probe_images(data.problem.classes), round(fidelity.epochs * len(order)))]


def passes(
    network: Network,
    body: Callable[[Tensor], Tensor],
    data: TrainingData,
    order: np.ndarray,
    recipe: Recipe,
    pass_share: float = 1.0,
) -> Iterator[Tensor]:
    """What a part of the network makes of each batch. The network is left fit for nothing else."""
    precision, backbone = number_type(recipe.precision), network.layers[0]
    if isinstance(backbone, SubnetworkBackbone):
        backbone.fold()
    if getattr(backbone, "is_transformer", False) and recipe.precision == "auto" and hardware().reads_in_int8():
        int8.quantise(backbone)
    network.layers[:-1].eval().to(device(), precision, hardware().copies_safely, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = images_of(data, network.shape)
    batch = max(1, int(pass_share * hardware().feature_batch(network.shape.area)))
    for indices in torch.from_numpy(order).split(batch):
        yield body(images[indices].to(precision, memory_format=torch.channels_last))


def completed_features(
    network: Network,
    data: TrainingData,
    order: np.ndarray,
    recipe: Recipe,
    known: ImageFeatures | None,
    deadline: float | None = None,
    pass_share: float = 1.0,
    view: Sequence[int] = (),
) -> tuple[np.ndarray, Tensor]:
    """Those that are known, and as many others as there is time for, with the part of `order` that they are of."""
    if not known or not (have := np.isin(data.rows[order], known.rows)).any():
        features = features_of(network, data, order, recipe, deadline, pass_share, view)
        return order[: len(features)], features
    features, by_row = torch.empty(len(order), known.features.shape[1]), known.rows.argsort()
    places = by_row[known.rows[by_row].searchsorted(data.rows[order[have]])]
    features[np.flatnonzero(have)] = torch.from_numpy(known.features[places]).float()
    if len(missing := np.flatnonzero(~have)):
        more = features_of(network, data, order[missing], recipe, deadline, pass_share, view, int(have.sum()))
        features[missing[: len(more)]], have[missing[: len(more)]] = more.cpu(), True
    val = data.folds[order] == 0
    have[val] = np.logical_and.accumulate(have[val])  # a score is of the first validation images
    return order[have], features[np.flatnonzero(have)].to(device())


@torch.no_grad()
def features_of(
    network: Network,
    data: TrainingData,
    order: np.ndarray,
    recipe: Recipe,
    deadline: float | None,
    pass_share: float = 1.0,
    view: Sequence[int] = (),
    done: int = 0,
) -> Tensor:
    """Of as many images as leave time to fit a head on them and `done` others. A view lists the axes to reverse."""
    parts: list[Tensor] = []
    body, classes, before = network.layers[:-1], data.problem.classes, time.monotonic()
    speed = _FITTING_SPEED * torch.get_num_threads() * hardware().fitting_speed_up
    for part in passes(network, lambda x: body(x.flip(list(view)) if view else x), data, order, recipe, pass_share):
        parts.append(part.flatten(1).float())
        if deadline:
            hardware().synchronise()  # or the deadline would be held against work that is only queued
        done, width, now = done + len(part), parts[0].shape[1], time.monotonic()
        still_needed, before = now - before + head_fitting_macs(done, width, classes) / speed, now
        late = deadline and done >= fewest_probe_images(classes) and now + still_needed > deadline
        if late or done * width > hardware().most_feature_values:
            break
    return torch.cat(parts)
