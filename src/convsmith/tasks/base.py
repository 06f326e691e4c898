"""All that depends on what is predicted: targets, head, loss, metrics, stratification and calibration.

An image's *label* is its text, and *truth* is the array of all labels. *Logits* are a network's last layer, *outputs*
are the exported model's, and *votes* are what the model's rule makes of those.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from convsmith import metrics
from convsmith.core.trial import Trial
from convsmith.runtime.decision import Rule

Weighted = Callable[[np.ndarray], dict[str, np.ndarray]]  # from rows of weights on the images to each row's scores


class Calibration(ABC):
    scale: float  # on the logits, before the rest

    @abstractmethod
    def outputs(self, logits: np.ndarray) -> np.ndarray:
        """As `modules/links.py` computes them inside the exported model."""

    @abstractmethod
    def about(self) -> dict[str, Any]:
        """Its entries in model.json."""


@dataclass(frozen=True)
class Answered:
    """A model's answers for labelled images."""

    outputs: np.ndarray
    votes: np.ndarray
    truth: np.ndarray
    clusters: np.ndarray  # images that share a number are resampled together
    groups: np.ndarray | None = None  # their names
    flags: dict[str, np.ndarray] = field(default_factory=dict)  # for each flag, which images got it

    def __getitem__(self, rows: np.ndarray) -> "Answered":
        arrays = (own[rows] for own in (self.outputs, self.votes, self.truth, self.clusters))
        groups = None if self.groups is None else self.groups[rows]
        return Answered(*arrays, groups, {name: own[rows] for name, own in self.flags.items()})  # type: ignore[call-arg, arg-type]


@dataclass(frozen=True)
class Task(ABC):
    metric: str
    outputs: int = 0  # of the head
    scaling: tuple[float, float] = (0.0, 1.0)  # of the targets: see `scaling_of`

    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]  # that may be optimised
    several: ClassVar[bool] = False  # labels an image
    has_classes: ClassVar[bool] = True

    # Targets

    @classmethod
    def spelled(cls, labels: Sequence[str], ids: Sequence[str], splits: Sequence[str]) -> Sequence[str]:
        """Each label in one spelling, or empty where it is missing."""
        return labels

    @classmethod  # noqa: B027
    def check(cls, labels: Sequence[str], asked_for: bool) -> None:
        """Refuse labels that this task can't learn, or that were likelier meant for another."""

    @classmethod
    @abstractmethod
    def names_in(cls, label: str) -> list[str]:
        """The classes that a label names, each of which has an output."""

    @classmethod
    def renamed(cls, label: str, names: dict[str, str]) -> str:
        return names.get(label, label)

    @classmethod
    @abstractmethod
    def encoded(cls, labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
        """The truth."""

    @classmethod
    @abstractmethod
    def label(cls, truth: Any, classes: Sequence[str]) -> str | float:
        """Of one image's truth."""

    @classmethod
    @abstractmethod
    def strata(cls, truth: np.ndarray, known: np.ndarray) -> np.ndarray:
        """A number for each image, by which splits are balanced. Only the `known` images may shape the strata."""

    @classmethod
    def stratum_name(cls, truth: np.ndarray, classes: Sequence[str]) -> str:
        """From the truth of its images."""
        return str(cls.label(truth[0], classes))

    @classmethod
    @abstractmethod
    def counts(cls, truth: np.ndarray, classes: int) -> np.ndarray:
        """The images of each class."""

    @classmethod
    def scaling_of(cls, truth: np.ndarray) -> tuple[float, float]:
        return 0.0, 1.0

    @classmethod
    def default_metric(cls, truth: np.ndarray) -> str:
        return cls.metrics[0]

    @classmethod
    @abstractmethod
    def plain_rule(cls, classes: Sequence[str]) -> Rule:
        """Its kind of rule, with nothing fitted."""

    # Training

    @property
    @abstractmethod
    def loss(self) -> str:
        """Its name in `training/losses.py`."""

    @property
    def balance(self) -> float:
        """How evenly the strata are drawn."""
        return 0.0

    @abstractmethod
    def dense(self, truth: np.ndarray) -> np.ndarray:
        """Images x outputs, for a head that is fitted by least squares."""

    @abstractmethod
    def for_loss(self, truth: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def guessing_loss(self, truth: np.ndarray, balance: float, smoothing: float) -> float:
        """The training loss of a network that ignores the images."""

    # Scoring logits

    @abstractmethod
    def scale(self, logits: np.ndarray, truth: np.ndarray) -> float:
        """The factor that makes them neither too bold nor too timid."""

    @abstractmethod
    def losses(self, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Each image's share of a squared loss that is at most about 1 in all, for logits that have their `scale`."""

    @abstractmethod
    def score(self, logits: np.ndarray, truth: np.ndarray) -> float:
        """A trial's. It is at most 1, and higher is better."""

    @abstractmethod
    def merit(self, logits: np.ndarray, truth: np.ndarray) -> float:
        """The same, but steadier on few images."""

    @abstractmethod
    def guessing_error(self, truth: np.ndarray, smooth: bool = True) -> float:
        """One less the merit, or else the score, of a model that ignores the images."""

    def effective_images(self, truth: np.ndarray) -> float:
        return max(len(truth), 1)

    def has_learned(self, logits: np.ndarray, truth: np.ndarray, share: float | None = None) -> bool:
        """This share of the way from guessing to perfection, or by default more than luck would."""
        gain = 1 - (1 - self.merit(logits, truth)) / self.guessing_error(truth)
        return gain > (1 / np.sqrt(len(truth)) if share is None else share)

    def harmed(self, before: np.ndarray, after: np.ndarray, truth: np.ndarray) -> bool:
        """Whether the second logits are worse by more than chance, and by enough to matter."""
        scale = self.scale(before, truth)
        first, second = (self.losses(scale * logits, truth) for logits in (before, after))
        gaps, room = second - first, self.guessing_error(truth) - first.sum()
        return bool(gaps.sum() > max(2.3 * gaps.std() * np.sqrt(len(gaps)), 0.05 * room))

    def views_earn_their_latency(self, plain: np.ndarray, viewed: np.ndarray, truth: np.ndarray, trial: Trial) -> bool:
        """From the logits without and with the trial's mirrored views."""
        before, after = (self.losses(self.scale(own, truth) * own, truth) for own in (plain, viewed))
        latency = trial.latency_ms / 1000
        return metrics.earns_its_latency(before, after, latency, len(trial.test_time_flips) * latency)

    def harm_of_noise(self, noise: np.ndarray, logits: np.ndarray, truth: np.ndarray) -> float:
        """The share by which the loss rises when the rows of `noise` are added to the logits in turn.

        The noise may come from few images, and from ones that were trained on. Both signs are tried, to cancel luck.
        """
        noise = np.resize(noise, logits.shape)
        plain, *noisy = (self.losses(logits + sign * noise, truth).sum() for sign in (0, 1, -1))
        return float((np.mean(noisy) - plain) / (plain + 0.005))

    @abstractmethod
    def calibrate(self, logits: np.ndarray, truth: np.ndarray, balance: float) -> Calibration:
        """From held-out logits of the first images of `truth`, by networks that were trained with this balance."""

    @abstractmethod
    def suspicion(self, logits: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each image a likelier truth, and a score from 0 to 1. Over 0.5, the model doubts the label."""

    # Scoring a model

    @abstractmethod
    def evaluate(self, found: Answered, classes: Sequence[str]) -> dict[str, Any]:
        """All scores with their 95% intervals, and the headline's baseline."""

    @abstractmethod
    def paired(self, first: Answered, second: Answered) -> dict[str, Any]:
        """The first's score less the second's on the same images, with its interval and p-value."""

    @abstractmethod
    def errors(self, found: Answered) -> np.ndarray:
        """For each image how surely it is wrong: over 0 for a mistake, and least for the surest right answer."""
