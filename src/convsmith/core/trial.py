"""One training of one candidate, as the store keeps it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Local, Pretrained, Subnetwork

Stage = Literal["find", "tune", "finish"]
State = Literal["running", "done", "stopped", "failed"]


@dataclass(frozen=True)
class Fidelity:
    """How much training a trial gets. It ends at the epochs or the seconds, whichever comes first."""

    epochs: float
    seconds: float | None = None
    least_steps: int = 4  # taken even when the seconds have run out
    val_images: int | None = None  # score on this many at most
    folds: int = 1
    threads: int = 1
    sharing: int = 1  # trials on its card, itself included
    refit: bool = False
    patience: int = 0
    stop_hopeless: bool = False
    test_time_augmentation: bool = False  # score with the recipe's mirrored views averaged
    distilled: bool = False  # it also learns to predict the teacher's features
    live_images: int = 0  # of each batch, that the teacher sees as they were augmented
    warm_start: int | None = None  # the trial whose weights it starts with


@dataclass(frozen=True)
class Result:
    state: State = "running"
    score: float | None = None  # the run's metric on validation images, or for regression R squared
    merit: float | None = None  # what trials are ranked by
    scored_on: int = 0  # validation images
    seconds: float = 0.0
    images: int = 0  # trained on, counting repeats
    images_per_second: float = 0.0
    curve: list[tuple[float, float]] = field(default_factory=list)  # epoch, training loss
    symmetries: list[str] | None = None  # those that left the predictions as good as before
    error: str | None = None
    views_dropped: bool = False  # the mirrored views didn't earn their latency


@dataclass(frozen=True)
class Trial:
    stage: Stage
    architecture: str
    recipe: dict[str, Any]
    fidelity: Fidelity
    params: int
    macs: int
    latency_ms: float  # estimated
    id: int = 0
    round: int = 0  # each extension of a run, and each export, is a new round
    parent: int | None = None
    decided: dict[str, Any] = field(default_factory=dict)  # the part of the recipe that the search chose
    result: Result = Result()
    ended: float = 0.0  # on the run's clock
    family: str = ""  # by default the built-in one, as in runs that didn't store it
    reason: str = ""  # why the scheduler started it
    int8: bool = False  # it needs that to meet a limit, and `latency_ms` counts on it
    size: int = 0  # of its ONNX file, estimated; 0 in runs that didn't store it
    planned_images: int = 0  # that it was expected to train on

    # What a strategy needs to be rebuilt after a resume.
    answers: dict[str, Any] | None = None
    epsilon: float | None = None
    repeats: list[int] = field(default_factory=list)
    asked_after: int = 0  # how many results had come in
    arrival: int = 0  # this result's place among them, from 1

    def __post_init__(self) -> None:
        if not self.family:
            object.__setattr__(self, "family", _family_of_text(self.architecture, self.recipe.get("unfreeze", 1.0)))

    @property
    def merit(self) -> float:
        return -math.inf if self.result.merit is None else self.result.merit

    @property
    def size_mb(self) -> float:
        return (self.size or 4 * self.params) / 1e6

    @property
    def scored(self) -> bool:
        return self.result.merit is not None

    @property
    def test_time_flips(self) -> list[list[int]]:
        """The views whose logits are averaged, each as the NCHW axes that it reverses."""
        views: list[list[int]] = [[]]
        for symmetry, axis in (("mirror", 3), ("flip", 2)):
            if self.fidelity.test_time_augmentation and self.recipe[symmetry] and not self.result.views_dropped:
                views += [[*view, axis] for view in views]
        return views


def pareto_front(trials: Iterable[Trial]) -> list[Trial]:
    """The find trials that no faster one beats, fastest first."""
    found = [(trial.result.score, trial) for trial in trials if trial.stage == "find"]
    front, best = [], -math.inf
    for score, trial in sorted(found, key=lambda pair: (pair[1].latency_ms, -(pair[0] or 0))):
        if score is not None and score > best:
            front.append(trial)
            best = score
    return front


def builtin_family(architecture: Architecture, unfreeze: float) -> str:
    """Only a network whose one trained layer is the last can be fitted on features that are computed once."""
    if not architecture.backbone:
        return "volumetric" if architecture.volume else "scratch"
    frozen = not unfreeze and isinstance(architecture.layers[-2], Pretrained)
    if isinstance(architecture.backbone, Subnetwork):
        return "subnetwork" if frozen else "healed"
    if frozen and isinstance(architecture.backbone, Local) and architecture.backbone.pooling == "attention":
        return "local"
    return "frozen" if frozen else "fine-tuned"


@lru_cache(maxsize=4096)
def _family_of_text(architecture: str, unfreeze: float) -> str:
    if not any(name in architecture for name in ("Pretrained", "Local", "Subnetwork", "Volume")):  # parsing is slow
        return "scratch"
    return builtin_family(Architecture.parse(architecture), unfreeze)
