"""Bayesian optimisation with a Gaussian process: algorithm 1 of the Bayes paper."""

from collections.abc import Iterator
from itertools import islice
from random import Random
from typing import Any

import numpy as np

from convsmith.core.config import Bayes, Config
from convsmith.spaces.base import Point, Space
from convsmith.strategies.base import Strategy

_PARENTS = 5
_STRANGERS = 100
_CLIMBS = 2


def acquisition(settings: Bayes, gain: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """The worth of trying points whose mean lies `gain` above the best so far."""
    from scipy.special import ndtr

    z = gain / deviation
    if settings.acquisition == "ucb":
        return gain + settings.exploration * deviation
    if settings.acquisition == "pi":
        return ndtr(z)
    return gain * ndtr(z) + deviation * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)


class ModelBased(Strategy):
    draws = None

    def __init__(self, space: Space[Any], config: Config | None = None) -> None:
        super().__init__(space, config)
        self._surrogate: Any = None

    @property
    def informed(self) -> bool:
        return len(self.results) >= self.config.bayes.initial

    def learned(self) -> dict[str, Any]:
        return {"predictions": self._surrogate.left_out()} if self._surrogate else {}

    def predictor(self) -> Any:
        # Imported late: scikit-learn takes most of a second, which a short search may never need to spend.
        from convsmith.strategies.surrogate import Surrogate

        self._surrogate = self._surrogate or Surrogate(self)
        return self._surrogate.predictor()


class BayesianSearch(ModelBased):
    def candidates(self, rng: Random, progress: float) -> Iterator[Point[Any]]:
        """The acquisition function is maximised over valid points: random ones, and climbs from the best."""
        if not self.informed:
            if self._starts and self.results:  # beside a strong start, a random point teaches little
                neighbours = list(self.space.neighbours(self.best(1)[0], rng))
                yield from rng.sample(neighbours, len(neighbours))
            return
        predict = self.predictor()
        worth: dict[Any, tuple[float, Point[Any]]] = {}
        fresh, parents = list(islice(self.random_points(rng), _STRANGERS)), self.best(_PARENTS)
        ranked: list[Point[Any]] = []
        for _ in range(1 + _CLIMBS):
            fresh += [point for parent in parents for point in self.space.neighbours(parent, rng)]
            fresh = [p for p in fresh if self.is_new(p) and p.candidate not in worth and self.space.allows(p.candidate)]
            if fresh:
                values = acquisition(self.config.bayes, *predict(fresh))
                worth |= {point.candidate: (value, point) for value, point in zip(values, fresh, strict=True)}
            ranked = [point for _, point in sorted(worth.values(), key=lambda pair: -pair[0])]
            fresh, parents = [], ranked[:2]
        yield from ranked
