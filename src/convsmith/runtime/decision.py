"""From a model's outputs to its answer and a flag."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

UNSURE, UNFAMILIAR = "unsure", "unfamiliar"


class Rule(ABC):
    """`votes` and `unsure` take one row of outputs or many, and the other methods one."""

    classes: Sequence[str]
    unit = 1.0  # of the outputs

    @abstractmethod
    def votes(self, outputs: np.ndarray) -> np.ndarray:
        """One for each class. The largest is the class that the answer is most about."""

    @abstractmethod
    def answer(self, votes: np.ndarray) -> str | float: ...

    def unsure(self, outputs: np.ndarray) -> np.ndarray:
        return np.zeros(outputs.shape[:-1], bool)

    def columns(self) -> list[str]:
        """Of a table of predictions, between the id and the flag."""
        return ["label", "confidence", *(f"p_{name}" for name in self.classes)]

    def cells(self, outputs: np.ndarray, votes: np.ndarray) -> list[str | float]:
        odds = [self._confidence(outputs, votes), *outputs.tolist()]
        return [self.answer(votes), *(round(value, 6) for value in odds)]

    def _confidence(self, outputs: np.ndarray, votes: np.ndarray) -> float:
        return float(outputs[votes.argmax()])

    @abstractmethod
    def logits(self, outputs: np.ndarray) -> np.ndarray:
        """About what the outputs were made from."""

    @abstractmethod
    def contrast(self, outputs: np.ndarray, votes: np.ndarray) -> np.ndarray:
        """Weights on the logits, whose sum is the evidence for the answer."""


@dataclass(frozen=True)
class ClassRule(Rule):
    """The outputs are probabilities, and the answer is the class with the largest vote."""

    classes: Sequence[str]
    class_weights: np.ndarray
    normal: int | None = None  # a class that is named only when its probability is over `normal_above`
    normal_above: float = 0.0
    sure_from: float = 0.0  # the least confidence that isn't flagged

    def votes(self, outputs: np.ndarray) -> np.ndarray:
        votes = outputs * self.class_weights
        if self.normal is not None:
            allowed = outputs[..., self.normal] > self.normal_above
            votes[..., self.normal] = np.where(allowed, votes[..., self.normal], -1e-9)
        return votes

    def answer(self, votes: np.ndarray) -> str:
        return self.classes[int(votes.argmax())]

    def confidence(self, outputs: np.ndarray) -> np.ndarray:
        return np.take_along_axis(outputs, self.votes(outputs).argmax(-1)[..., None], -1)[..., 0]

    def unsure(self, outputs: np.ndarray) -> np.ndarray:
        return self.confidence(outputs) < self.sure_from

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        return np.log(outputs.clip(1e-30))  # type: ignore[no-any-return]

    def contrast(self, outputs: np.ndarray, votes: np.ndarray) -> np.ndarray:
        """The class less its rivals, by how likely each is."""
        rivals = outputs.astype(np.float64) + 1e-30
        rivals[said := int(votes.argmax())] = 0
        return np.eye(1, len(rivals), said)[0] - rivals / rivals.sum()


@dataclass(frozen=True)
class LabelRule(Rule):
    """The outputs are probabilities, and the answer is every label that reaches its threshold."""

    classes: Sequence[str]
    thresholds: np.ndarray

    def votes(self, outputs: np.ndarray) -> np.ndarray:
        return outputs - self.thresholds

    def answer(self, votes: np.ndarray) -> str:
        return ";".join(self.classes[k] for k in np.flatnonzero(votes >= 0).tolist())

    def _confidence(self, outputs: np.ndarray, votes: np.ndarray) -> float:
        """In the least certain of its choices."""
        return float(np.where(votes >= 0, outputs, 1 - outputs).min())

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        odds = outputs.astype(np.float64).clip(1e-5, 1 - 1e-5)
        return np.log(odds / (1 - odds))  # type: ignore[no-any-return]

    def contrast(self, outputs: np.ndarray, votes: np.ndarray) -> np.ndarray:
        """For the labels that it gives, or else for the nearest."""
        return (votes >= min(votes.max(), 0)).astype(np.float64)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class ValueRule(Rule):
    """The outputs are the value, and the ends of its 90% prediction interval."""

    classes: Sequence[str]
    unit: float = 1.0

    def votes(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[..., :1]

    def answer(self, votes: np.ndarray) -> float:
        return float(f"{votes[0]:.7g}")

    def columns(self) -> list[str]:
        return ["value", "low", "high"]

    def cells(self, outputs: np.ndarray, votes: np.ndarray) -> list[str | float]:
        return list(map(self.answer, outputs[:, None]))

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[..., :1].astype(np.float64) / self.unit

    def contrast(self, outputs: np.ndarray, votes: np.ndarray) -> np.ndarray:
        """For a higher value."""
        return np.ones(1)


def rule_of(about: Mapping[str, Any]) -> Rule:
    """`about` is the content of model.json."""
    classes, decision = about["classes"], about.get("decision", {})
    if about.get("task") == "regression":
        return ValueRule(classes, about["unit"])
    if about.get("task") == "multilabel":
        return LabelRule(classes, np.array(about["thresholds"]))
    normal = classes.index(decision["normal"]) if "normal" in decision else None
    weights = np.array(about.get("class_weights", [1.0] * len(classes)))
    return ClassRule(classes, weights, normal, decision.get("normal_above", 0.0), decision.get("sure_from", 0.0))
