"""One class for each image."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convsmith import metrics
from convsmith.core.errors import InputError
from convsmith.runtime.decision import ClassRule
from convsmith.tasks.base import Answered, Calibration, Task

IMBALANCE = 5  # the ratio of the largest class to the smallest from which accuracy misleads
_BALANCE = {"accuracy": 0.0, "f1": 0.5, "balanced_accuracy": 1.0, "auc": 0.5}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?")
_MANY_FRACTIONS, _MANY_NUMBERS = 20, 100


@dataclass(frozen=True)
class Shares(Calibration):
    """Probabilities are softmax(scale * logits + offsets). The label is their largest product with `class_weights`."""

    scale: float
    offsets: np.ndarray
    class_weights: np.ndarray

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        return metrics.softmax(self.scale * logits + self.offsets)

    def about(self) -> dict[str, Any]:
        named = {"class_offsets": self.offsets.tolist(), "class_weights": self.class_weights.tolist()}
        return {"task": Classification.name, **named}


class Classification(Task):
    name = "classification"
    metrics = ("accuracy", "balanced_accuracy", "auc", "f1")

    @classmethod
    def check(cls, labels: Sequence[str], asked_for: bool) -> None:
        if asked_for:
            return
        counts, otherwise = Counter(labels), "If each is a class of its own, add --task classification"
        parts = {label: [part.strip() for part in re.split("[;|]", label)] for label in counts}
        uses = Counter(part for own in parts.values() for part in set(own))
        for label, own in parts.items():
            if re.fullmatch(r"\[.*,.*\]", label) or (len(own) > 1 and all(uses[part] > 1 for part in own)):
                raise InputError(
                    f"some images have several labels, such as '{label[:80]}'. Add --task multilabel. {otherwise}"
                )
        if len(counts) > _MANY_FRACTIONS and all(map(_NUMBER.fullmatch, counts)):
            # Classes may be numbered too, but with whole numbers that each come up again.
            lone = len(counts) >= _MANY_NUMBERS and 5 * sum(count == 1 for count in counts.values()) > len(counts)
            if lone or not all(float(label.replace(",", ".")).is_integer() for label in counts):
                raise InputError(f"the labels are {len(counts):,} distinct numbers. Add --task regression. {otherwise}")

    @classmethod
    def names_in(cls, label: str) -> list[str]:
        return [label]

    @classmethod
    def encoded(cls, labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
        number = {name: k for k, name in enumerate(classes)}
        return np.array([number[label] for label in labels])

    @classmethod
    def label(cls, truth: Any, classes: Sequence[str]) -> str:
        return classes[int(truth)]

    @classmethod
    def strata(cls, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
        return truth

    @classmethod
    def counts(cls, truth: np.ndarray, classes: int) -> np.ndarray:
        return np.bincount(truth, minlength=classes)

    @classmethod
    def default_metric(cls, truth: np.ndarray) -> str:
        counts = np.bincount(truth)
        return "balanced_accuracy" if counts.max() >= IMBALANCE * counts[counts > 0].min() else "accuracy"

    @classmethod
    def plain_rule(cls, classes: Sequence[str]) -> ClassRule:
        return ClassRule(classes, np.ones(len(classes)))

    @property
    def loss(self) -> str:
        return "cross_entropy"

    @property
    def balance(self) -> float:
        return _BALANCE[self.metric]

    def dense(self, truth: np.ndarray) -> np.ndarray:
        return (truth[:, None] == np.arange(self.outputs)).astype(np.float32)

    def for_loss(self, truth: np.ndarray) -> np.ndarray:
        return truth

    def guessing_loss(self, truth: np.ndarray, balance: float, smoothing: float) -> float:
        odds = (self.counts(truth, self.outputs) + 1e-9) ** (1 - balance)
        targets = (1 - smoothing) * odds / odds.sum() + smoothing / len(odds)
        return float(-targets @ np.log(targets))

    def scale(self, logits: np.ndarray, truth: np.ndarray) -> float:
        return metrics.inverse_temperature(logits, truth, self.metric)

    def losses(self, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return metrics.brier_losses(metrics.softmax(logits), truth, self.metric)

    def score(self, logits: np.ndarray, truth: np.ndarray) -> float:
        return metrics.score(metrics.softmax(logits.astype(np.float64)), truth, self.metric)

    def merit(self, logits: np.ndarray, truth: np.ndarray) -> float:
        return metrics.merit(logits, truth, self.metric)

    def guessing_error(self, truth: np.ndarray, smooth: bool = True) -> float:
        counts = np.bincount(truth)
        weights = counts if self.metric == "accuracy" else counts > 0
        shares = weights / weights.sum()
        error = 0.5 if self.metric == "auc" else 1 - shares.max()
        return max(float((error + (1 - shares @ shares) / 2) / 2 if smooth else error), 1e-3)

    def effective_images(self, truth: np.ndarray) -> float:
        """Where classes count alike, the smallest decide."""
        if self.metric == "accuracy" or not len(truth):
            return super().effective_images(truth)
        counts = np.unique(truth, return_counts=True)[1]
        return float(len(counts) ** 2 / (1 / counts).sum())

    def has_learned(self, logits: np.ndarray, truth: np.ndarray, share: float | None = None) -> bool:
        chance = 1 / len(np.unique(truth))
        lead = math.sqrt(chance * (1 - chance) / len(truth)) if share is None else share * (1 - chance)
        return metrics.score(logits, truth, "balanced_accuracy") >= chance + lead

    def harmed(self, before: np.ndarray, after: np.ndarray, truth: np.ndarray) -> bool:
        """McNemar's test on the whole, and on each class, since one pair of classes may be mirror images."""
        before, after = (logits.argmax(1) == truth for logits in (before, after))
        lost, gained = np.bincount(truth, before & ~after), np.bincount(truth, after & ~before)
        overall = lost.sum() - gained.sum() > max(2.3 * np.sqrt(lost.sum() + gained.sum()), 0.03 * before.sum())
        loss = lost - gained
        most_of_a_class = (loss > 0.6 * np.bincount(truth, before)) & (loss > 2.6 * np.sqrt(lost + gained))
        return bool(overall or most_of_a_class.any())

    def calibrate(self, logits: np.ndarray, truth: np.ndarray, balance: float) -> Shares:
        """Probabilities follow the classes' real shares, while the label still serves the metric.

        Drawing classes evenly takes their log shares out of the logits. How much of that to put back is fitted beside
        the temperature, since label smoothing and memorising change it. With few images it stays near `balance`.
        """
        from scipy.optimize import minimize

        labels, shares = truth[: len(logits)], np.maximum(self.counts(truth, logits.shape[1]), 0.5) / len(truth)
        log_shares = np.log(shares) - np.log(shares).mean()
        weights = shares[labels] / np.bincount(labels)[labels]  # a given validation split may have other shares
        weights *= len(labels) / weights.sum()
        features = np.stack([logits - logits.mean(1, keepdims=True), np.broadcast_to(log_shares, logits.shape)])
        # Platt's softened targets, as in `metrics.inverse_temperature`. Both features have mean 0 over the classes.
        targets = (1 - 1 / (len(labels) + 2)) * features[:, np.arange(len(labels)), labels] @ weights
        start = np.array([1.0, balance])

        def loss(factors: np.ndarray) -> tuple[float, np.ndarray]:
            scores, away = np.tensordot(factors, features, 1), factors - start
            value = weights @ np.logaddexp.reduce(scores, axis=1) - factors @ targets + away @ away / 2
            return value, (features * metrics.softmax(scores)).sum(2) @ weights - targets + away

        scale, restored = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(0.01, None), (None, None)]).x
        probabilities = metrics.softmax(scale * logits + restored * log_shares)
        # From the label that the networks were trained for, to Bayes's rule. That rests on the calibration, which is
        # poor for a weak model, so validation decides, and a tie leaves the label alone.
        own = 0 if self.metric == "accuracy" else restored + self.balance - balance
        powers = np.linspace(own, self.balance, 1 if self.metric == "auc" else 3)
        options = [(shares.max() / shares) ** power for power in powers]
        class_weights = max(options, key=lambda option: metrics.score(probabilities * option, labels, self.metric))
        return Shares(float(scale), restored * log_shares, class_weights)

    def suspicion(self, logits: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest other class, and by how much it leads the label."""
        probabilities = metrics.softmax(metrics.inverse_temperature(logits, truth) * logits.astype(np.float64))
        own = probabilities[np.arange(len(truth)), truth]
        probabilities[np.arange(len(truth)), truth] = -1
        return probabilities.argmax(1), (1 + probabilities.max(1) - own) / 2

    def evaluate(self, found: Answered, classes: Sequence[str]) -> dict[str, Any]:
        given = found.clusters, found.groups, found.votes, self.metric
        return metrics.evaluate(found.outputs, found.truth, classes, *given)

    def paired(self, first: Answered, second: Answered) -> dict[str, Any]:
        both = (first.outputs, first.votes), (second.outputs, second.votes)
        return metrics.paired(*both, first.truth, first.clusters, self.metric)

    def errors(self, found: Answered) -> np.ndarray:
        said = found.votes.argmax(1)
        confidence = found.outputs[np.arange(len(said)), said] + 1e-9
        return np.where(said == found.truth, -confidence, confidence)
