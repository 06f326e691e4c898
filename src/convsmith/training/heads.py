"""Linear heads on features that are computed once."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from convsmith.core.work import MOST_RIDGE_IMAGES, TrainingData
from convsmith.tasks import Task
from convsmith.training.losses import LOSSES

_PENALTIES = (1.0, 0.1, 0.01)  # on the squared weights of standardised features, against the mean loss
_RIDGES = (0.25, 1.5, 0.04)  # against the mean square of a standardised feature
_MAIN_SHARE = 0.9
_FOLD_PENALTY, _MOST_FOLD_MACS = 0.2, 10**8  # of one pass: then all folds take a few seconds


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor
    logits: np.ndarray  # for each image, from a head that wasn't fitted on its fold. NaN where there is none.


def standardising(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's centre and spread. One that hardly varies is mostly rounding, and isn't blown up."""
    spread, centre = torch.std_mean(features, 0, correction=0)
    return centre, spread + 0.1 * spread.mean() + 1e-8


def image_weights(data: TrainingData, order: np.ndarray, balance: float) -> Tensor:
    """The images were read with rare classes first, so these weight them back to what the recipe asks for."""
    labels = data.labels[order]
    weights = np.bincount(data.labels)[labels] ** (1 - balance) / np.bincount(labels)[labels]
    return torch.from_numpy(weights / weights.mean()).float()


def fit_head(
    data: TrainingData,
    order: np.ndarray,
    features: Tensor,
    task: Task,
    balance: float,
    refit: bool,
    main: np.ndarray | None = None,
) -> Head:
    """For the images `order`, on the device that has their features. `refit`: on the validation images too.

    Ridge regression does better on few images, and cross-validates for free. Its cost grows with their cube. It also
    finds out whether the `main` features should count for more than the others.
    """
    centre, spread = standardising(features[torch.from_numpy(data.folds[order] > 0)])
    given = data, order, (features - centre).div_(spread), task, balance, refit
    head, logits = _by_ridge(*given, main) if len(order) <= MOST_RIDGE_IMAGES else _by_own_loss(*given)
    affordable = len(order) <= MOST_RIDGE_IMAGES and features.numel() * max(task.outputs, 16) < _MOST_FOLD_MACS
    if task.several and refit and affordable:  # least squares is pulled about by a label's many plain negatives
        both = (head, logits), _over_folds(*given[:-1])
        head, logits = max(both, key=lambda own: task.score(own[1], data.truth[order]))
    weight = head[:, :-1] / spread
    return Head(weight, head[:, -1] - weight @ centre, logits)


def linear_kernel(x: Tensor) -> Tensor:
    return (x @ x.T).div_(x.shape[1]).add_(1)  # the one is the intercept


def held_out(kernel: Tensor, ridge: Tensor, targets: Tensor, folds: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """What ridge regression says of each fold when it is fitted on the others. One inverse gives them all.

    Also each image's coefficients in a fit on all. An image's `ridge` falls with its weight.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel + ridge.diag()))
    dual, outputs = inverse @ targets, targets.clone()
    for fold in np.unique(folds):
        rows = torch.from_numpy(np.flatnonzero(folds == fold)).to(kernel.device)
        outputs[rows] -= torch.linalg.solve(inverse[rows[:, None], rows], dual[rows])
    return outputs.cpu().numpy(), dual


def _by_ridge(
    data: TrainingData, order: np.ndarray, x: Tensor, task: Task, balance: float, refit: bool, main: np.ndarray | None
) -> tuple[Tensor, np.ndarray]:
    where = torch.device("cpu") if x.is_mps else x.device  # which lacks these solvers
    truth, folds, ridges = data.truth[order], data.folds[order], 1 / image_weights(data, order, balance).to(where)
    targets = torch.from_numpy(task.dense(truth)).to(where, x.dtype)
    main = np.ones(x.shape[1], bool) if main is None else main
    parts = [torch.from_numpy(np.flatnonzero(part)).to(x.device) for part in (main, ~main) if part.any()]
    kernels = [linear_kernel(x[:, part]).to(where) for part in parts]

    @cache
    def tried(strength: float, share: float) -> tuple[float, np.ndarray, Tensor]:
        """`share` of the kernel is the main features'."""
        logits, dual = held_out(torch.lerp(kernels[-1], kernels[0], share), strength * ridges, targets, folds)
        return task.merit(logits, truth), logits, dual

    # From the middle, one thing at a time: each try takes an inverse.
    even, (strength, *others) = float(main.mean()), _RIDGES
    share = max({even, max(even, _MAIN_SHARE)}, key=lambda share: tried(strength, share)[0])
    for other in others:
        if tried(other, share)[0] > tried(strength, share)[0]:
            strength = other
            break
    _, logits, dual = tried(strength, share)
    if not refit:
        rows = torch.from_numpy(np.flatnonzero(folds > 0)).to(where)
        kernel = torch.lerp(kernels[-1], kernels[0], share) + (strength * ridges).diag()
        solved = torch.cholesky_solve(targets[rows], torch.linalg.cholesky(kernel[rows[:, None], rows]))
        dual = torch.zeros_like(dual).index_copy_(0, rows, solved)
    dual = dual.to(x.device)
    scales = torch.from_numpy(np.where(main, share / main.sum(), (1 - share) / max((~main).sum(), 1))).to(x.dtype)
    return torch.cat([dual.T @ x * scales.to(x.device), dual.sum(0)[:, None]], 1), logits


def _by_own_loss(
    data: TrainingData, order: np.ndarray, x: Tensor, task: Task, balance: float, refit: bool
) -> tuple[Tensor, np.ndarray]:
    val = data.folds[order] == 0
    train_x, val_x, head, tried = x[torch.from_numpy(~val)], x[torch.from_numpy(val)], None, []
    for penalty in _PENALTIES:
        head = by_descent(data, order[~val], train_x, task, balance, penalty, head)
        logits = F.linear(val_x, head[:, :-1], head[:, -1]).cpu().numpy()
        tried.append((task.merit(logits, data.truth[order[val]]), penalty, head, logits))
    _, penalty, head, logits = max(tried, key=lambda attempt: attempt[0])
    every = np.full((len(x), logits.shape[1]), np.nan, np.float32)
    every[val] = logits
    return by_descent(data, order, x, task, balance, penalty, head) if refit else head, every


def _over_folds(
    data: TrainingData, order: np.ndarray, x: Tensor, task: Task, balance: float
) -> tuple[Tensor, np.ndarray]:
    """The mean of heads that each leave a fold out."""
    heads, logits = [], np.empty((len(x), task.outputs), np.float32)
    for held in (data.folds[order] == fold for fold in np.unique(data.folds[order])):
        heads.append(head := by_descent(data, order[~held], x[torch.from_numpy(~held)], task, balance, _FOLD_PENALTY))
        logits[held] = F.linear(x[torch.from_numpy(held)], head[:, :-1], head[:, -1]).cpu().numpy()
    return torch.stack(heads).mean(0), logits


def by_descent(
    data: TrainingData,
    order: np.ndarray,
    features: Tensor,
    task: Task,
    balance: float,
    penalty: float,
    start: Tensor | None = None,
) -> Tensor:
    """A linear head under the task's own loss, such as logistic regression. Its last column is the bias."""
    truth = torch.from_numpy(task.for_loss(data.truth[order])).to(features.device)
    weights, shape = (
        image_weights(data, order, balance).to(features) / len(order),
        (task.outputs, features.shape[1] + 1),
    )
    head = (features.new_zeros(shape) if start is None else start.clone()).requires_grad_()
    solver = torch.optim.LBFGS(
        [head], max_iter=30, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        head.grad = None
        logits = F.linear(features, head[:, :-1], head[:, -1])
        total = LOSSES[task.loss](logits, truth, 0.0) @ weights + penalty / 2 * head[:, :-1].square().sum()
        total.backward()
        return total.detach()

    solver.step(loss)
    return head.detach()
