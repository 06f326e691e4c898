"""Intervals and paired tests for any score that can weight its images."""

from typing import Any

import numpy as np

from convsmith import metrics
from convsmith.tasks.base import Weighted

_MOST_VALUES = 10**8  # that all resamples together may touch
_BLOCK = 25


def weighted_mean(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    return weights @ values / weights.sum(1)


class Resampled:
    """`point` has each score, and `draws` its values when the clusters are drawn again."""

    def __init__(self, scores: Weighted, clusters: np.ndarray, width: int = 1) -> None:
        members, rng = np.unique(clusters, return_inverse=True)[1], np.random.default_rng(0)
        count = members.max() + 1
        blocks = int(np.clip(_MOST_VALUES / (len(members) * width), 100, metrics.RESAMPLES)) // _BLOCK
        self.point = {name: own[0] for name, own in scores(np.ones((1, len(members)))).items()}
        parts = [scores(rng.multinomial(count, [1 / count] * count, _BLOCK)[:, members] * 1.0) for _ in range(blocks)]
        self.draws = {name: np.concatenate([part[name] for part in parts]) for name in self.point}
        self._count, self._quantile = count, metrics.student_quantile(members)
        self.units = float(metrics.effective_count(np.bincount(members).astype(np.float64)))

    def share(self, name: str, column: int | None = None, units: float = np.inf) -> list[float] | None:
        """The interval of a score between 0 and 1."""
        point, draws = (own[..., column] if column is not None else own for own in (self.point[name], self.draws[name]))
        return metrics.share_interval(float(point), draws, min(max(units, 1), self.units), self._quantile)

    def spread(self, name: str) -> float:
        draws = self.draws[name]
        return float(np.std(draws[np.isfinite(draws)])) if np.isfinite(draws).any() else 0.0

    def positive(self, name: str) -> list[float] | None:
        """That of an error, which is even on a log scale."""
        if not np.isfinite(value := float(self.point[name])):
            return None
        reach = np.exp(min(self._quantile * self.spread(name) / value, 20)) if value > 0 else 1.0
        return [float(value / reach), float(value * reach)]

    def summary(self, intervals: dict[str, list[float] | None]) -> dict[str, Any]:
        return {name: metrics.number(self.point[name]) for name in intervals} | {"intervals": intervals}


def paired(first: Weighted, second: Weighted, clusters: np.ndarray, metric: str, width: int = 1) -> dict[str, Any]:
    from scipy.special import stdtr

    def both(weights: np.ndarray) -> dict[str, np.ndarray]:
        a, b = (scores(weights)[metric] for scores in (first, second))
        return {"a": a, "b": b, "difference": a - b}

    found = Resampled(both, clusters, 2 * width)
    gap, spread = float(found.point["difference"]), found.spread("difference")
    p = 2 * float(stdtr(max(found._count - 1, 1), -abs(gap) / spread)) if spread else 1.0
    interval = [gap - found._quantile * spread, gap + found._quantile * spread]
    return {name: float(own) for name, own in found.point.items()} | {"interval": interval, "p": p, "metric": metric}
