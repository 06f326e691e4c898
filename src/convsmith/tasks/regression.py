"""A number for each image, with a conformal prediction interval."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convsmith import metrics
from convsmith.core.errors import InputError
from convsmith.runtime.decision import ValueRule
from convsmith.tasks.base import Answered, Calibration, Task, Weighted
from convsmith.tasks.resampling import Resampled, paired, weighted_mean

COVERAGE = 0.9
HUBER = 0.3  # standard deviations, within which the absolute error is rounded off
_MOST_GRADES, _STRATA, _FOLDS = 12, 5, 5
_MISSING = ("", "na", "n/a", "nan", "null", "none", "-", "?")
_IMAGES_A_KNOT = 25
_REACH = 10  # times the range of the held-out logits, to which the curve goes on as a line


def grades_in(truth: np.ndarray) -> np.ndarray | None:
    """The values, if they are few and come up again."""
    values = np.unique(truth)
    return values if 1 < len(values) <= min(_MOST_GRADES, len(truth) / 3) else None


def _line(z: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """By least squares, and never falling."""
    slope = max(float((z - z.mean()) @ truth / (len(z) * z.var() + 1e-12)), 1e-9)
    return slope, float(truth.mean() - slope * z.mean())


def _heights(z: np.ndarray, truth: np.ndarray, knots: np.ndarray, median: bool) -> np.ndarray:
    """At the knots, of the broken line through the truth's means or medians. The latter by reweighted least squares."""
    basis = np.stack([np.interp(z, knots, row) for row in np.eye(len(knots))], 1)
    heights = straight = np.polyval(_line(z, truth), knots)
    for _ in range(25 if median else 1):
        weights = 1 / np.maximum(np.abs(truth - basis @ heights), 0.01 * truth.std() + 1e-12) if median else 1 + 0 * z
        pull = 0.1 * np.quantile(weights, 0.25)  # for a knot with no image near it
        gram = basis.T @ (weights[:, None] * basis) + pull * np.eye(len(knots))
        heights = np.linalg.solve(gram, basis.T @ (weights * truth) + pull * straight)
    return heights


def _knots(z: np.ndarray, count: int) -> np.ndarray:
    """Where the images are, and also across the gaps between them."""
    even = np.linspace(z.min() - 1e-3, z.max() + 1e-3, count)
    return (np.quantile(z, np.linspace(0, 1, count)) + even) / 2


def _covered(outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
    slack = 1e-6 * np.abs(truth)  # the model computes in float32
    return (outputs[:, 1] - slack <= truth) & (truth <= outputs[:, 2] + slack)


def _weighted(outputs: np.ndarray, truth: np.ndarray) -> Weighted:
    value = outputs[:, 0].astype(np.float64)
    centred, grades = truth - truth.mean(), grades_in(truth)

    def scores(weights: np.ndarray) -> dict[str, np.ndarray]:
        def mean(values: np.ndarray) -> np.ndarray:
            return weighted_mean(weights, values)

        squared = mean((value - truth) ** 2)
        found = {"mae": mean(np.abs(value - truth)), "rmse": np.sqrt(squared)}
        found["unexplained"] = metrics.ratio(squared, mean(centred**2) - mean(centred) ** 2 - 1e-9 * truth.var())
        found["coverage"] = mean(_covered(outputs, truth))
        found["disagreement"] = np.full(len(weights), np.nan)
        if grades is not None:
            a, b = (np.searchsorted((grades[1:] + grades[:-1]) / 2, own) for own in (truth, value))
            found["disagreement"] = metrics.ratio(mean((a - b) ** 2), mean(a**2) + mean(b**2) - 2 * mean(a) * mean(b))
        return found

    return scores


@dataclass(frozen=True)
class Curve(Calibration):
    """Broken lines from the logit to the value, and to the reach of its interval. Grades stay within their `bounds`."""

    scale: float
    knots: np.ndarray
    values: np.ndarray
    reaches: np.ndarray
    bounds: tuple[float, float] | None
    unit: float  # the targets' standard deviation

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        value, reach = (np.interp(self.scale * logits[:, 0], self.knots, own) for own in (self.values, self.reaches))
        return np.stack([value, value - reach, value + reach], 1).clip(*self.bounds or (-np.inf, np.inf))

    def about(self) -> dict[str, Any]:
        curve = {name: getattr(self, name).tolist() for name in ("knots", "values", "reaches")}
        return {"task": Regression.name, "curve": curve | {"bounds": self.bounds}, "unit": self.unit}


class Regression(Task):
    name = "regression"
    metrics = ("mae", "rmse")
    has_classes = False

    @classmethod
    def spelled(cls, labels: Sequence[str], ids: Sequence[str], splits: Sequence[str]) -> list[str]:
        commas = [label for label in labels if "," in label]
        if commas and (
            any("." in label for label in labels)
            or all(re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", own) for own in commas)
        ):
            raise InputError(f"the comma in the label '{commas[0][:80]}' may mark thousands or decimals. Use 1234.5")

        def number(label: str, name: str) -> str:
            try:
                if abs(value := float(label.replace(",", ".").replace("\u2212", "-"))) < 1e30:
                    return repr(value)
            except ValueError:
                pass
            raise InputError(f"{name}: its label '{label[:80]}' is not a number, which --task regression needs")

        return ["" if own.lower() in _MISSING else number(own, name) for own, name in zip(labels, ids, strict=True)]

    @classmethod
    def names_in(cls, label: str) -> list[str]:
        return ["value"]

    @classmethod
    def encoded(cls, labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
        return np.array(labels, np.float64)

    @classmethod
    def label(cls, truth: Any, classes: Sequence[str]) -> float:
        return float(f"{truth:.10g}")

    @classmethod
    def strata(cls, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
        values = np.unique(truth[known])
        if grades_in(truth[known]) is None:  # by quantiles, and never all in one
            count = int(np.clip(known.sum() // 20, 2, _STRATA))
            edges = np.quantile(truth[known], np.linspace(0, 1, count + 1)[1:-1], method="lower")
            return np.unique(np.minimum(edges, values[-2:][0])).searchsorted(truth)
        return np.searchsorted((values[1:] + values[:-1]) / 2, truth)

    @classmethod
    def stratum_name(cls, truth: np.ndarray, classes: Sequence[str]) -> str:
        return f"the values from {truth.min():.4g} to {truth.max():.4g}" if np.ptp(truth) else f"the value {truth[0]:g}"

    @classmethod
    def counts(cls, truth: np.ndarray, classes: int) -> np.ndarray:
        return np.array([len(truth)])

    @classmethod
    def scaling_of(cls, truth: np.ndarray) -> tuple[float, float]:
        return float(truth.mean()), float(truth.std()) or 1.0

    @classmethod
    def plain_rule(cls, classes: Sequence[str]) -> ValueRule:
        return ValueRule(classes)

    @property
    def loss(self) -> str:
        return "huber" if self.metric == "mae" else "squared"

    def dense(self, truth: np.ndarray) -> np.ndarray:
        return self._standard(truth)[:, None].astype(np.float32)

    def for_loss(self, truth: np.ndarray) -> np.ndarray:
        return self.dense(truth)

    def _standard(self, truth: np.ndarray) -> np.ndarray:
        return (truth - self.scaling[0]) / self.scaling[1]

    def guessing_loss(self, truth: np.ndarray, balance: float, smoothing: float) -> float:
        standard = self._standard(truth)
        if self.loss == "squared":
            return float(standard.var())
        away = np.abs(standard - np.median(standard))
        return float(np.where(away < HUBER, away**2 / (2 * HUBER), away - HUBER / 2).mean())

    def scale(self, logits: np.ndarray, truth: np.ndarray) -> float:
        return _line(logits[:, 0].astype(np.float64), self._standard(truth))[0]

    def _misses(self, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Of the best straight line, in standard deviations of the truth."""
        z, standard = logits[:, 0].astype(np.float64), self._standard(truth)
        return (np.polyval(_line(z, standard), z) - standard) / (standard.std() or 1)

    def losses(self, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return self._misses(logits, truth) ** 2 / (2 * len(truth))

    def score(self, logits: np.ndarray, truth: np.ndarray) -> float:
        """R squared, since an error has no scale that is the same for all data."""
        return 1 - float(np.mean(self._misses(logits, truth) ** 2))

    def merit(self, logits: np.ndarray, truth: np.ndarray) -> float:
        misses, guessed = self._misses(logits, truth), np.abs(self._misses(0 * logits, truth)).mean() + 1e-12
        squared = float(np.mean(misses**2))
        return 1 - (squared + (float(np.abs(misses).mean() / guessed) if self.metric == "mae" else squared)) / 4

    def guessing_error(self, truth: np.ndarray, smooth: bool = True) -> float:
        return 0.5 if smooth else 1.0

    def calibrate(self, logits: np.ndarray, truth: np.ndarray, balance: float) -> Curve:
        """The median errs least in absolute terms, and the mean in squares. More knots must earn their place.

        The interval is split conformal (Lei et al. 2018), on residuals that are scaled by their usual size there.
        """
        grades, (centre, unit), median = grades_in(truth), self.scaling, self.metric == "mae"
        scale, y = self.scale(logits, truth[: len(logits)]), self._standard(truth[: len(logits)])
        z, folds = scale * logits[:, 0].astype(np.float64), np.random.default_rng(0).permutation(len(y)) % _FOLDS

        def misses(count: int) -> np.ndarray:
            knots, found = _knots(z, count), y.copy()
            for held in (folds == fold for fold in range(min(_FOLDS, len(y)) * (len(y) > 2))):
                heights = np.maximum.accumulate(_heights(z[~held], y[~held], knots, median))
                found[held] -= np.interp(z[held], knots, heights)
            return np.abs(found)

        tried = {count: misses(count) for count in (2, 4, 6, 9) if count == 2 or len(y) >= _IMAGES_A_KNOT * count}
        count = min(tried, key=lambda own: np.mean(tried[own] ** (2 - median)) * (1 + 0.002 * own))
        knots, coarse, away = _knots(z, count), _knots(z, int(np.clip(len(y) // 100, 1, 4))), tried[count]
        heights = np.maximum.accumulate(_heights(z, y, knots, median))
        usual = np.maximum(_heights(z, away, coarse, False), 0.25 * away.mean() + 1e-9)
        ratios = np.sort(away / np.interp(z, coarse, usual))
        factor = ratios[min(math.ceil(COVERAGE * (len(y) + 1)), len(y)) - 1]
        # The scale gives the best straight line a slope of 1.
        beyond = _REACH * max(np.ptp(z), 1) * np.array([-1, 1])
        knots, heights = (np.r_[own[0] + beyond[0], own, own[-1] + beyond[1]] for own in (knots, heights))
        every = np.unique(np.r_[knots, coarse].round(4))
        values, reaches = np.interp(every, knots, heights), factor * np.interp(every, coarse, usual)
        bounds = None if grades is None else (float(grades[0]), float(grades[-1]))
        return Curve(scale, every, centre + unit * values, unit * reaches, bounds, max(unit, 1e-3 * abs(centre)))

    def suspicion(self, logits: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The score is 0.5 where the label lies twice as far away as the interval reaches."""
        curve = self.calibrate(logits, truth, 0)
        value = curve.outputs(logits)[:, 0]
        ratios = np.abs(value - truth) / (np.interp(curve.scale * logits[:, 0], curve.knots, curve.reaches) + 1e-30)
        return value.round(4 - math.floor(math.log10(curve.unit))), ratios / (ratios + 2)

    def evaluate(self, found: Answered, classes: Sequence[str]) -> dict[str, Any]:
        truth, drawn = found.truth, Resampled(_weighted(found.outputs, found.truth), found.clusters)
        scores = drawn.summary(
            {name: drawn.positive(name) for name in self.metrics} | {"coverage": drawn.share("coverage")}
        )
        for name, rest in (("r2", "unexplained"), ("kappa", "disagreement")):
            bounds, scores[name] = drawn.positive(rest), metrics.number(1 - drawn.point[rest])
            scores["intervals"][name] = bounds and [1 - bounds[1], 1 - bounds[0]]
        baselines = {"mae": float(np.abs(truth - truth.mean()).mean()), "rmse": float(truth.std())}
        scores |= {"interval_width": float(np.mean(found.outputs[:, 2] - found.outputs[:, 1])), "baselines": baselines}
        return scores | {
            "images": len(truth),
            "metric": self.metric,
            "baseline": baselines[self.metric],
            "per_class": {},
        }

    def paired(self, first: Answered, second: Answered) -> dict[str, Any]:
        a, b = (_weighted(own.outputs, first.truth) for own in (first, second))
        return paired(a, b, first.clusters, self.metric)

    def errors(self, found: Answered) -> np.ndarray:
        """A mistake lies outside its interval."""
        away = np.abs(found.outputs[:, 0] - found.truth)
        return np.where(_covered(found.outputs, found.truth), -1 / (away + 1e-30), away)
