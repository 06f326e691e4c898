"""Linear heads on features that are computed once."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from convsmith import metrics
from convsmith.core.work import MOST_RIDGE_IMAGES, TrainingData

_PENALTIES = (1.0, 0.1, 0.01)  # on the squared weights of standardised features, against the mean loss
_RIDGES = (0.25, 1.5, 0.04)  # against the mean square of a standardised feature
_MAIN_SHARE = 0.9


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor
    logits: np.ndarray  # for each image, from a head that wasn't fitted on its fold. NaN where there is none.


def standardising(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's centre and spread. One that hardly varies is mostly rounding, and isn't blown up."""
    spread, centre = torch.std_mean(features, 0, correction=0)
    return centre, spread + 0.1 * spread.mean() + 1e-8


def class_weights(data: TrainingData, labels: Tensor, balance: float) -> Tensor:
    """The images were read with rare classes first, so these weight them back to what the recipe asks for."""
    counts = labels.bincount(minlength=data.problem.classes).clamp(min=1)
    wanted = torch.from_numpy(np.bincount(data.labels, minlength=len(counts))) ** (1 - balance)
    return wanted.float().to(labels.device) / counts


def fit_head(
    data: TrainingData,
    order: np.ndarray,
    features: Tensor,
    metric: str,
    balance: float,
    refit: bool,
    main: np.ndarray | None = None,
) -> Head:
    """For the images `order`, on the device that has their features. `refit`: on the validation images too.

    Ridge regression does better on few images, and cross-validates for free. Its cost grows with their cube. It also
    finds out whether the `main` features should count for more than the others.
    """
    labels, folds = torch.from_numpy(data.labels[order]).to(features.device), data.folds[order]
    centre, spread = standardising(features[torch.from_numpy(folds > 0)])
    given = data, (features - centre).div_(spread), labels, folds, metric, balance, refit
    head, logits = _by_ridge(*given, main) if len(order) <= MOST_RIDGE_IMAGES else _by_logistic(*given)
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
    data: TrainingData,
    x: Tensor,
    labels: Tensor,
    folds: np.ndarray,
    metric: str,
    balance: float,
    refit: bool,
    main: np.ndarray | None,
) -> tuple[Tensor, np.ndarray]:
    where = torch.device("cpu") if x.is_mps else x.device  # which lacks these solvers
    weights, targets = class_weights(data, labels, balance)[labels].to(where), F.one_hot(labels, data.problem.classes)
    ridges, targets = weights.mean() / weights, targets.to(where, x.dtype)
    main = np.ones(x.shape[1], bool) if main is None else main
    parts = [torch.from_numpy(np.flatnonzero(part)).to(x.device) for part in (main, ~main) if part.any()]
    kernels = [linear_kernel(x[:, part]).to(where) for part in parts]

    @cache
    def tried(strength: float, share: float) -> tuple[float, np.ndarray, Tensor]:
        """`share` of the kernel is the main features'."""
        logits, dual = held_out(torch.lerp(kernels[-1], kernels[0], share), strength * ridges, targets, folds)
        return metrics.merit(logits, labels.cpu().numpy(), metric), logits, dual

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


def _by_logistic(
    data: TrainingData, x: Tensor, labels: Tensor, folds: np.ndarray, metric: str, balance: float, refit: bool
) -> tuple[Tensor, np.ndarray]:
    val = torch.from_numpy(folds == 0).to(x.device)
    train_x, train_labels, head, tried = x[~val], labels[~val], None, []
    for penalty in _PENALTIES:
        head = logistic(train_x, train_labels, class_weights(data, train_labels, balance), penalty, head)
        logits = F.linear(x[val], head[:, :-1], head[:, -1]).cpu().numpy()
        tried.append((metrics.merit(logits, labels[val].cpu().numpy(), metric), penalty, head, logits))
    _, penalty, head, logits = max(tried, key=lambda attempt: attempt[0])
    every = np.full((len(x), logits.shape[1]), np.nan, np.float32)
    every[folds == 0] = logits
    return logistic(x, labels, class_weights(data, labels, balance), penalty, head) if refit else head, every


def logistic(features: Tensor, labels: Tensor, weights: Tensor, penalty: float, start: Tensor | None) -> Tensor:
    """Multinomial logistic regression, with a weight for each class. The last column of the result is the bias."""
    shape = (len(weights), features.shape[1] + 1)
    head = (features.new_zeros(shape) if start is None else start.clone()).requires_grad_()
    solver = torch.optim.LBFGS(
        [head], max_iter=30, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        head.grad = None
        logits = F.linear(features, head[:, :-1], head[:, -1])
        total = F.cross_entropy(logits, labels, weights) + penalty / 2 * head[:, :-1].square().sum()
        total.backward()
        return total.detach()

    solver.step(loss)
    return head.detach()
