"""A Gaussian process that predicts a point's rank from its answers."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from convsmith.spaces.base import Decision, Point
from convsmith.strategies.base import Strategy

_FITTED_ON = 120  # points for the length scales, whose cost grows with their cube
_CONDITIONED_ON = 1000
_USUAL_LENGTH, _USUAL_NOISE = 6.0, 0.02
_SPAN = 12.0  # of a range, where two options lie about 1 apart

Features = dict[Hashable, float]


@lru_cache(maxsize=2**14, typed=True)
def _step_features(decision: Decision, value: Any) -> Features:
    if decision.range:
        return {decision.name: _SPAN * decision.range.position(value)}
    features: Features = {(decision.name, value): 1.0}
    # Numbers may be sizes or mere codes. With both readings, the length scales decide.
    if len(decision.options) > 5 and all(type(option) in (int, float) for option in decision.options):
        features[decision.name] = _SPAN / 2 * sorted(decision.options).index(value) / (len(decision.options) - 1)
    return features


def encode(points: Sequence[Point[Any]], columns: dict[Hashable, int]) -> np.ndarray:
    """A row for each point. `columns` gains the features that it lacks."""
    cells = [
        (row, columns.setdefault(key, len(columns)), amount)
        for row, point in enumerate(points)
        for step in point.steps
        for key, amount in _step_features(*step).items()
    ]
    matrix = np.zeros((len(points), max(len(columns), 1)))
    for row, column, amount in cells:
        matrix[row, column] = amount
    return matrix


def _spread(ranks: np.ndarray, most: int) -> np.ndarray:
    """At most this many places: the best half of them, and the rest evenly from the others."""
    order = (-ranks).argsort(kind="stable")
    if len(order) <= most:
        return order
    return np.concatenate([order[: most // 2], order[np.linspace(most // 2, len(order) - 1, most // 2).astype(int)]])


def _targets(ranks: np.ndarray) -> np.ndarray:
    """Mean 0 and variance 1. Ranks, since a few failed networks would otherwise be all that the model sees."""
    return (ranks - 0.5) * math.sqrt(12)


class Surrogate:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._fitted_at = 0
        self._lengths: dict[Hashable, float] = {}
        self._signal, self._noise = 1.0, _USUAL_NOISE

    def predictor(self) -> Callable[[Sequence[Point[Any]]], tuple[np.ndarray, np.ndarray]]:
        """A function from points to their means and deviations, less the mean of the best result so far."""
        pending = self._strategy.pending
        known, targets, columns, lengths, inputs = self._conditioning(pending, _CONDITIONED_ON)
        process = GaussianProcessRegressor(self._kernel, alpha=self._noise, optimizer=None)
        believed = process.fit(inputs[: len(known)], targets).predict(inputs)
        if pending:  # believe the mean at each pending point, which leaves no doubt to explore there
            process.fit(inputs, np.concatenate([targets, believed[len(known) :]]))

        def predict(points: Sequence[Point[Any]]) -> tuple[np.ndarray, np.ndarray]:
            seen, unseen = np.hsplit(encode(points, dict(columns)), [len(lengths)])
            rows = np.column_stack([seen / lengths, np.linalg.norm(unseen, axis=1) / _USUAL_LENGTH])
            mean, deviation = process.predict(rows, return_std=True)
            return mean - believed.max(), np.maximum(deviation, 1e-9)

        return predict

    def left_out(self) -> list[list[float]]:
        """For each result its rank from 0 to 1, and the mean and deviation that the others predict for that."""
        _, targets, _, _, inputs = self._conditioning([], _FITTED_ON)
        precision = np.linalg.inv(self._kernel(inputs) + self._noise * np.eye(len(inputs)))
        variances = 1 / precision.diagonal()
        columns = np.stack([targets, targets - precision @ targets * variances, np.sqrt(variances)], 1)
        return (columns / math.sqrt(12) + [0.5, 0.5, 0]).round(4).tolist()

    @property
    def _kernel(self) -> Any:
        return ConstantKernel(self._signal) * Matern(nu=2.5)

    def _conditioning(
        self, pending: list[Point[Any]], most: int
    ) -> tuple[list[Point[Any]], np.ndarray, dict[Hashable, int], np.ndarray, np.ndarray]:
        """The known points, their targets, the features' columns and lengths, and the rows of those and the pending."""
        self._fit_kernel()
        ranks = self._strategy.ranks()
        kept = _spread(ranks, most)
        known = [self._strategy.results[place][0] for place in kept]
        columns: dict[Hashable, int] = {}
        inputs = encode(known + pending, columns)
        lengths = np.array([self._lengths.get(key, _USUAL_LENGTH) for key in columns] or [1.0])
        # One more column takes in all the features that no known point has.
        return known, _targets(ranks)[kept], columns, lengths, np.pad(inputs / lengths, ((0, 0), (0, 1)))

    def _fit_kernel(self) -> None:
        """Refit only at set counts of results, so that a resumed run has the same model."""
        count = 2
        while (following := math.ceil(count * 1.15)) <= len(self._strategy.results):
            count = following
        if count == self._fitted_at:
            return
        ranks = self._strategy.ranks(count)
        kept = _spread(ranks, _FITTED_ON)
        columns: dict[Hashable, int] = {}
        inputs = encode([self._strategy.results[place][0] for place in kept], columns)
        lengths = np.full(inputs.shape[1], _USUAL_LENGTH)
        kernel = ConstantKernel(1.0) * Matern(lengths, nu=2.5) + WhiteKernel(_USUAL_NOISE)
        process = GaussianProcessRegressor(kernel, optimizer=_most_probable).fit(inputs, _targets(ranks)[kept])
        self._signal, *fitted, self._noise = np.exp(process.kernel_.theta).tolist()
        self._lengths, self._fitted_at = dict(zip(columns, fitted, strict=False)), count


def _most_probable(loss: Callable[..., Any], start: np.ndarray, bounds: Any) -> tuple[np.ndarray, float]:
    """Fit the kernel under a log-normal prior around its starting values: the points are few."""
    width = 0.7

    def with_prior(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(theta, eval_gradient=True)
        return value + ((theta - start) ** 2).sum() / (2 * width**2), gradient + (theta - start) / width**2

    limits = [(value - 4, value + 4) for value in start]
    fit = minimize(with_prior, start, jac=True, method="L-BFGS-B", bounds=limits, options={"maxfun": 15, "ftol": 1e-4})
    return fit.x, fit.fun
