"""The error that a candidate would have after any amount of training, with its uncertainty.

It is a Bayesian linear model of the log odds of the error, as a share of the error of guessing. Each family names
its terms, `priors.json` has what they were worth on other data, and each result of this run corrects them.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from convsmith.families.base import Features

# A term's mean and standard deviation. One that isn't listed takes those of its kind: the part up to its colon.
PRIORS: dict[str, Sequence[float]] = json.loads((files("convsmith.engine") / "priors.json").read_text("utf-8"))
_UNKNOWN = (0.0, 1.0)
_SAMPLING = 0.4  # of the binomial variance: merit is steadier than a count, and all trials share the same images


@dataclass(frozen=True)
class Observation:
    features: Features
    error: float | None  # None: it is still running, so it will narrow the forecast, but can't move it yet
    scored_on: int


def log_odds(error: float, scored_on: int, ceiling: float) -> tuple[float, float]:
    """With its sampling variance. Half an image either way keeps a flawless or a useless score finite."""
    count = max(scored_on, 1) * ceiling
    share = min((min(max(error / ceiling, 0), 1) * count + 0.5) / (count + 1), 0.97)
    return math.log(share / (1 - share)), min(_SAMPLING * (1 - share * ceiling) / (count * share * (1 - share) ** 2), 1)


def log_error(odds: np.ndarray) -> np.ndarray:
    """As a share of the error of guessing."""
    return -np.logaddexp(0, -odds)


class Forecast:
    def __init__(
        self, observations: Sequence[Observation], ceiling: float, priors: Mapping[str, Sequence[float]] = PRIORS
    ) -> None:
        self.ceiling, self._priors = ceiling, priors
        self.names = {name: 0 for seen in observations for name in seen.features}
        self.names = {name: place for place, name in enumerate(self.names)}
        self.mean, spread = self._prior(list(self.names))
        covariance = np.diag(spread**2)
        for seen in sorted(observations, key=lambda seen: seen.error is None):
            row = self._rows([seen.features], self.names)[0]
            expected, reach = float(row @ self.mean), covariance @ row
            odds = expected if seen.error is None else log_odds(seen.error, seen.scored_on, ceiling)[0]
            variance = row @ reach + self.noise(odds, seen.scored_on)
            self.mean = self.mean + reach * (odds - expected) / variance
            covariance -= np.outer(reach, reach) / variance
        self.root = np.linalg.cholesky(covariance + 1e-9 * np.eye(len(covariance)))

    def noise(self, odds: float, scored_on: int) -> float:
        """The variance of one result about the model: its sample of images, its seed, and what the model misses."""
        error = self.ceiling * math.exp(log_error(np.array(odds)))
        return log_odds(error, scored_on, self.ceiling)[1] + self._priors["noise"][1] ** 2

    def __call__(self, queries: Sequence[Features]) -> tuple[np.ndarray, np.ndarray]:
        """Each query's expected log odds, and a matrix whose product with its transpose is their covariance."""
        unseen = [name for name in dict.fromkeys(name for query in queries for name in query) if name not in self.names]
        rows = self._rows(queries, self.names | {name: place for place, name in enumerate(unseen, len(self.names))})
        known, new = np.split(rows, [len(self.names)], 1)
        mean, spread = self._prior(unseen)
        return known @ self.mean + new @ mean, np.hstack([known @ self.root, new * spread])

    def _prior(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        pairs = [self._priors.get(name) or self._priors.get(name.partition(":")[0] + ":", _UNKNOWN) for name in names]
        mean, spread = np.array(pairs, float).reshape(-1, 2).T
        return mean, spread

    @staticmethod
    def _rows(queries: Sequence[Features], places: Mapping[str, int]) -> np.ndarray:
        rows = np.zeros((len(queries), len(places)))
        for row, query in zip(rows, queries, strict=True):
            row[[places[name] for name in query]] = list(query.values())
        return rows
