"""Any number of labels for each image, each with a probability and a threshold of its own."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convsmith import metrics
from convsmith.core.errors import InputError
from convsmith.runtime.decision import LabelRule
from convsmith.tasks.base import Answered, Calibration, Task, Weighted
from convsmith.tasks.resampling import Resampled, paired

NO_LABEL = ";"  # an empty text would be a missing label
MOST_LABELS = 1000
_SLOPE_PRIOR = 2.0  # holds a rare label's slope near the shared one


def _without_flags(labels: Sequence[str]) -> Sequence[str]:
    """Lists such as [0, 1, 1], all of one length, stand for the places of their ones."""
    rows = {label: re.split(r"[\s,]+", label[1:-1].strip()) for label in set(labels) - {"", NO_LABEL}}
    flags = all(label[0] == "[" and set(row) <= {"0", "1", "0.0", "1.0"} for label, row in rows.items())
    if not flags or len({len(row) for row in rows.values()}) != 1 or all(len(set(r)) == len(r) for r in rows.values()):
        return labels
    return [";".join(str(k) for k, flag in enumerate(rows.get(label, ())) if flag[0] == "1") for label in labels]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _platt(logits: np.ndarray, truth: np.ndarray, shared: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Slopes and offsets by Newton's method (Platt 1999): one slope for all labels, or each one's near the `shared`."""
    centre, positives = logits.mean(0, dtype=np.float64), truth.sum(0)
    unit = (logits - centre).std() + 1e-9
    x = (logits - centre) / unit
    targets = np.where(truth, (positives + 1) / (positives + 2), 1 / (len(truth) - positives + 2))
    start = (shared or 0) * unit
    slopes, offsets = np.full(len(centre), start), np.log(targets.mean(0) / (1 - targets.mean(0)))
    for _ in range(15):
        odds = _sigmoid(slopes * x + offsets)
        curve, miss = odds * (1 - odds) + 1e-6, odds - targets
        total, mixed = curve.sum(0), (curve * x).sum(0)
        gradient = (miss * x).sum(0) - mixed / total * miss.sum(0)
        hessian = (curve * x * x).sum(0) - mixed**2 / total
        if shared is None:
            step = gradient.sum() / (hessian.sum() + 1e-6)
        else:
            step = (gradient + _SLOPE_PRIOR * (slopes - start)) / (hessian + _SLOPE_PRIOR)
        step = np.minimum(np.clip(step, -1.5, 1.5), slopes - 1e-3)
        slopes, offsets = slopes - step, offsets - np.clip((miss.sum(0) - mixed * step) / total, -1.5, 1.5)
    return slopes / unit, offsets - slopes * centre / unit


def ranked(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For one label and each row of weights: the true and the false positives at each distinct score, from the top."""
    order = (-scores).argsort(kind="stable")
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    hits, all_ = (np.cumsum(own, 1)[:, ends] for own in (weights[:, order] * truth[order], weights[:, order]))
    return hits, all_ - hits


def _weighted(probabilities: np.ndarray, said: np.ndarray, truth: np.ndarray) -> Weighted:
    def scores(weights: np.ndarray) -> dict[str, np.ndarray]:
        precisions, areas = [], []
        for own, wanted in zip(probabilities.T, truth.T, strict=True):
            hits, false = ranked(own, wanted, weights)
            new_hits, new_false = (np.diff(part, prepend=0) for part in (hits, false))
            precisions.append(metrics.ratio((new_hits * hits / (hits + false).clip(1e-9)).sum(1), hits[:, -1]))
            areas.append(metrics.ratio((new_false * (hits - new_hits / 2)).sum(1), hits[:, -1] * false[:, -1]))
        actual, named, right = (weights @ part for part in (truth, said, truth & said))
        each = {
            "average_precision": np.stack(precisions, 1),
            "label_auc": np.stack(areas, 1),
            "label_f1": np.where(actual > 0, metrics.ratio(2 * right, actual + named), np.nan),
        }
        macro = dict(zip(Multilabel.metrics, map(metrics.macro, each.values()), strict=True))
        exact = weights @ (said == truth).all(1) / weights.sum(1)
        rates = {"precision": metrics.ratio(right, named), "recall": metrics.ratio(right, actual), "exact_match": exact}
        return each | macro | rates

    return scores


@dataclass(frozen=True)
class Thresholds(Calibration):
    """Probabilities are sigmoid(gains * scale * logits + offsets)."""

    scale: float
    gains: np.ndarray
    offsets: np.ndarray
    thresholds: np.ndarray

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        return _sigmoid(self.scale * self.gains * logits + self.offsets)

    def about(self) -> dict[str, Any]:
        named = {"class_gains": self.gains, "class_offsets": self.offsets, "thresholds": self.thresholds}
        return {"task": Multilabel.name} | {name: values.tolist() for name, values in named.items()}


class Multilabel(Task):
    name = "multilabel"
    metrics = ("mean_average_precision", "auc", "f1")
    several = True

    @classmethod
    def spelled(cls, labels: Sequence[str], ids: Sequence[str], splits: Sequence[str]) -> list[str]:
        """A split in which no image has any label is one whose labels are withheld."""
        separator = ";" if any(";" in label.strip(";") for label in labels) else "|"
        labels = _without_flags(labels)
        spelled, labelled = [], defaultdict[str, bool](bool)
        for label, split in zip(labels, splits, strict=True):
            listed = label.startswith("[") and label.endswith("]")
            parts = label[1:-1].split(",") if listed else label.strip(";").split(separator)
            spelled.append(cls._joined({part.strip().strip("'\"" * listed) for part in parts}))
            labelled[split] |= spelled[-1] != NO_LABEL
        return [label * labelled[split] for label, split in zip(spelled, splits, strict=True)]

    @staticmethod
    def _joined(names: set[str]) -> str:
        return ";".join(sorted(names - {""})) or NO_LABEL

    @classmethod
    def check(cls, labels: Sequence[str], asked_for: bool) -> None:
        names = {name for label in set(labels) for name in cls.names_in(label)}
        if len(names) > MOST_LABELS:
            raise InputError(f"the data has {len(names):,} labels, over the limit of {MOST_LABELS:,}")
        parts = [set(re.split(r"[\s,'\"]+", name)) for name in names]
        run_together = sum(len(own) > 1 and own <= names for own in parts) > 0
        one_each = NO_LABEL not in labels and len(names) > 1 and not all(map(str.isdigit, names))
        if names >= set(labels) - {NO_LABEL} and (run_together or one_each):
            raise InputError(
                "no image has more than one label. In a table, join an image's labels with ';', or give each label a "
                "column of 0 and 1. If they are classes, leave out --task multilabel"
            )

    @classmethod
    def names_in(cls, label: str) -> list[str]:
        return list(filter(None, label.split(";")))

    @classmethod
    def renamed(cls, label: str, names: dict[str, str]) -> str:
        return cls._joined({names.get(name, name) for name in cls.names_in(label)})

    @classmethod
    def encoded(cls, labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
        number, truth = {name: k for k, name in enumerate(classes)}, np.zeros((len(labels), len(classes)), bool)
        for row, label in zip(truth, labels, strict=True):
            row[[number[name] for name in cls.names_in(label)]] = True
        return truth

    @classmethod
    def label(cls, truth: Any, classes: Sequence[str]) -> str:
        return ";".join(classes[k] for k in np.flatnonzero(truth).tolist())

    @classmethod
    def strata(cls, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
        """By each image's rarest label, which is the likeliest to be missed by a split. 0 is for no label."""
        counts = truth[known].sum(0)
        rarest_first = np.flatnonzero(counts)[counts[counts > 0].argsort(kind="stable")]
        ordered = truth[:, rarest_first]
        return np.where(ordered.any(1), 1 + ordered.argmax(1), 0)

    @classmethod
    def stratum_name(cls, truth: np.ndarray, classes: Sequence[str]) -> str:
        return cls.label(truth.all(0), classes) or "no label"

    @classmethod
    def counts(cls, truth: np.ndarray, classes: int) -> np.ndarray:
        return truth.sum(0)

    @classmethod
    def plain_rule(cls, classes: Sequence[str]) -> LabelRule:
        return LabelRule(classes, np.full(len(classes), 0.5))

    @property
    def loss(self) -> str:
        return "binary_cross_entropy"

    def dense(self, truth: np.ndarray) -> np.ndarray:
        return truth - np.float32(0.5)

    def for_loss(self, truth: np.ndarray) -> np.ndarray:
        return truth.astype(np.float32)

    def guessing_loss(self, truth: np.ndarray, balance: float, smoothing: float) -> float:
        shares = truth.mean(0).clip(1e-9, 1 - 1e-9)
        return float(-(shares * np.log(shares) + (1 - shares) * np.log1p(-shares)).sum())

    def scale(self, logits: np.ndarray, truth: np.ndarray) -> float:
        return float(_platt(logits, truth)[0][0])

    def losses(self, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Brier's, with each label measured against its own guess."""
        slopes, offsets = _platt(logits, truth)
        variances = truth.var(0)
        weights = metrics.ratio(np.ones(len(variances)), 2 * len(truth) * np.count_nonzero(variances) * variances)
        return np.square(_sigmoid(slopes * logits + offsets) - truth) @ np.nan_to_num(weights)

    def score(self, logits: np.ndarray, truth: np.ndarray) -> float:
        said = truth  # only F1 depends on it
        if self.metric == "f1":
            calibration = self.calibrate(logits, truth, 0)
            said = calibration.outputs(logits) >= calibration.thresholds
        return float(np.nan_to_num(_weighted(logits, said, truth)(np.ones((1, len(truth))))[self.metric][0], nan=0.5))

    def merit(self, logits: np.ndarray, truth: np.ndarray) -> float:
        return (self.score(logits, truth) + 1 - float(self.losses(logits, truth).sum())) / 2

    def _baseline(self, truth: np.ndarray, metric: str) -> float:
        shares = truth.mean(0)[truth.any(0)] if truth.any() else np.zeros(1)
        return float({"auc": 0.5, "f1": (2 * shares / (1 + shares)).mean()}.get(metric, shares.mean()))

    def guessing_error(self, truth: np.ndarray, smooth: bool = True) -> float:
        error = 1 - self._baseline(truth, self.metric)
        return max((error + 0.5) / 2 if smooth else error, 1e-3)

    def harmed(self, before: np.ndarray, after: np.ndarray, truth: np.ndarray) -> bool:
        """Also for any one label, since two may be each other's mirror images."""
        if super().harmed(before, after, truth):
            return True
        first, second = (
            _weighted(own, truth, truth)(np.ones((1, len(truth))))["label_auc"][0] for own in (before, after)
        )
        chance = 1 / np.sqrt(np.minimum(truth.sum(0), (~truth).sum(0)).clip(1))
        return bool((first - second > np.maximum(0.6 * (first - 0.5), chance)).any())

    def calibrate(self, logits: np.ndarray, truth: np.ndarray, balance: float) -> Thresholds:
        """The best threshold for F1 is half of the best F1 (Lipton et al. 2014), which is steadier than its place."""
        truth = truth[: len(logits)]
        scale = self.scale(logits, truth)
        (slopes, offsets), best = _platt(logits, truth, scale), []
        for own, wanted in zip(logits.T, truth.T, strict=True):
            hits, false = ranked(own, wanted, np.ones((1, len(truth))))
            best.append((2 * hits / (hits + false + wanted.sum())).max() if wanted.any() else 1.0)
        return Thresholds(scale, slopes / scale, offsets, np.array(best) / 2)

    def suspicion(self, logits: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels with the most doubtful one changed, and the probability of that change."""
        doubt = np.abs(self.calibrate(logits, truth, 0).outputs(logits) - truth)
        return truth ^ (doubt.argmax(1)[:, None] == np.arange(truth.shape[1])), doubt.max(1)

    def evaluate(self, found: Answered, classes: Sequence[str]) -> dict[str, Any]:
        truth, said = found.truth, found.votes >= 0
        drawn, counts = Resampled(_weighted(found.outputs, said, truth), found.clusters, len(classes)), truth.sum(0)
        units = np.count_nonzero(counts) ** 2 / max((1 / counts[counts > 0]).sum(), 1e-9)  # as many, weighted alike
        intervals = {name: drawn.share(name, units=units) for name in self.metrics}
        scores = drawn.summary(intervals | {"exact_match": drawn.share("exact_match")})
        metric = self.metric if intervals[self.metric] else "exact_match"  # no image has any label

        def about(k: int) -> dict[str, Any]:
            row: dict[str, Any] = {"images": int(counts[k])}
            for name, units in (("precision", said[:, k].sum()), ("recall", counts[k])):
                row |= {name: metrics.number(drawn.point[name][k]), f"{name}_interval": drawn.share(name, k, units)}
            others = ("average_precision", "label_auc", "label_f1")
            return row | {name.removeprefix("label_"): metrics.number(drawn.point[name][k]) for name in others}

        baseline = self._baseline(truth, metric) if metric == self.metric else 1.0
        per_class = {name: about(k) for k, name in enumerate(classes)}
        return scores | {"images": len(truth), "metric": metric, "baseline": baseline, "per_class": per_class}

    def paired(self, first: Answered, second: Answered) -> dict[str, Any]:
        a, b = (_weighted(own.outputs, own.votes >= 0, first.truth) for own in (first, second))
        metric = self.metric if (first.truth.any(0) & ~first.truth.all(0)).any() else "exact_match"
        return paired(a, b, first.clusters, metric, first.truth.shape[1])

    def errors(self, found: Answered) -> np.ndarray:
        doubt = np.abs(found.outputs - found.truth).max(1)
        return np.where(((found.votes >= 0) != found.truth).any(1), doubt + 1e-9, doubt - 1 - found.truth.any(1))
