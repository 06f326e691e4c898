"""From probabilities to a label and a flag."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

UNSURE, UNFAMILIAR = "unsure", "unfamiliar"


@dataclass(frozen=True)
class Rule:
    """Its methods take one row of probabilities, or many."""

    class_weights: np.ndarray
    normal: int | None = None  # a class that is named only when its probability is over `normal_above`
    normal_above: float = 0.0
    sure_from: float = 0.0  # the least confidence that isn't flagged

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> Rule:
        """`about` is the content of model.json."""
        classes, decision = about["classes"], about.get("decision", {})
        normal = classes.index(decision["normal"]) if "normal" in decision else None
        weights = np.array(about.get("class_weights", [1.0] * len(classes)))
        return cls(weights, normal, decision.get("normal_above", 0.0), decision.get("sure_from", 0.0))

    def votes(self, probabilities: np.ndarray) -> np.ndarray:
        """The label is the class with the largest."""
        votes = probabilities * self.class_weights
        if self.normal is not None:
            allowed = probabilities[..., self.normal] > self.normal_above
            votes[..., self.normal] = np.where(allowed, votes[..., self.normal], -1e-9)
        return votes

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return np.take_along_axis(probabilities, self.votes(probabilities).argmax(-1)[..., None], -1)[..., 0]

    def unsure(self, probabilities: np.ndarray) -> np.ndarray:
        return self.confidence(probabilities) < self.sure_from
