"""The values that travel between the coordinator and its workers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from convsmith.core.backbones import Backbone, register
from convsmith.core.layers import Shape
from convsmith.core.trial import Result, Trial

if TYPE_CHECKING:
    from numpy import ndarray

MOST_RIDGE_IMAGES = 2500
FAMILIAR_IMAGES = 500  # whose features show what is familiar


@dataclass(frozen=True)
class Problem:
    """What a network has to be told about the data."""

    shape: Shape
    classes: int  # or whatever else the last layer has an output for
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    eight_bit: bool = False
    backbones: tuple[Backbone, ...] = ()  # the user's own
    detail: Shape | None = None  # a larger size at which the images were decoded too
    task: str = "classification"
    target_scaling: tuple[float, float] = (0.0, 1.0)
    grid: tuple[int, int] | None = None  # each image is a volume's slices, in so many rows and columns

    @property
    def largest(self) -> Shape:
        return self.detail or self.shape

    def for_input(self, shape: Shape) -> Problem:
        """At the decoded size from which a network's input is made. Rounding may take that a little over the usual."""
        return (
            replace(self, shape=self.detail, detail=None)
            if self.detail and shape.area > 1.3 * self.shape.area
            else self
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker learns the user's backbones as the data reaches it."""
        vars(self).update(state)
        register(self.backbones)


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The images that a search may learn from. The test split is not among them."""

    problem: Problem
    path: str  # an NHWC .npy file
    rows: ndarray  # into that file, ordered so that any first part has its share of every class
    labels: ndarray  # the classes, or another task's strata
    folds: ndarray  # fold 0 is the validation split
    detail_path: str | None = None  # the same rows at the problem's `detail`
    targets: ndarray | None = None  # where they aren't the labels

    @property
    def truth(self) -> ndarray:
        return self.labels if self.targets is None else self.targets

    def source_for(self, shape: Shape) -> TrainingData:
        if (problem := self.problem.for_input(shape)) is self.problem or not self.detail_path:
            return self
        return replace(self, problem=problem, path=self.detail_path, detail_path=None)


@dataclass(frozen=True)
class Machine:
    """One worker's speed, on one thread or one card."""

    device: str = "cpu"
    cards: int = 0
    training_macs: float = 2e10  # forward multiply-adds trained a second, for a small CNN
    inference_macs: float = 4e10  # a second, for large matrix products in the training precision
    export_macs: float = 4e10  # the same in float32 on the CPU, as the exported model runs
    python_slowness: float = 1.0  # scales the estimates for export and report
    workers_a_card: int = 0  # they take turns on it, so each has that share of its speed while all are busy
    bfloat16: bool = False  # it trains in that


@dataclass(frozen=True, eq=False)
class Teacher:
    """A large network, and what it makes of some of the training data's images."""

    indices: ndarray
    features: ndarray
    axes: ndarray | None = None  # which map the network's own features to those
    architecture: str = ""
    weights: bytes | None = None  # None: its backbone's own


class ImageFeatures(NamedTuple):
    """What a network's last layer sees of some images, or the statistics of an `early` map."""

    rows: ndarray  # into the decoded file
    features: ndarray
    early: bool = False


@dataclass(frozen=True)
class Assignment:
    trial: Trial
    seed: int
    metric: str
    smooth_score: bool = True
    complexity_penalty: float = 0.0  # taken off its merit
    record: float = -math.inf  # a trial that beats this merit sends its weights back
    check_symmetries: bool = False
    pause_after: float = 30.0  # seconds, after which it sends a checkpoint back instead
    checkpoint: bytes | None = None
    weights: bytes | None = None  # to start from
    donor: str | None = None  # the architecture that those weights belong to, if it is another
    teacher: Teacher | None = None
    spare_seconds: float = 0.0  # from the trial's end to its stage's cut-off: an upload to the card may use them
    pass_share: float = 1.0  # of the usual batch in which images are scored or probed
    known: ImageFeatures | None = None  # which needn't be computed again
    progress_path: str | None = None  # a file in which it keeps its latest epoch and loss


class DeviceError(Exception):
    """The worker's process can't compute on its card, now or later."""


@dataclass(frozen=True)
class Outcome:
    result: Result
    logits: ndarray | None = None  # on the first validation images
    weights: bytes | None = None
    checkpoint: bytes | None = None
    features: ImageFeatures | None = None
    unrefitted: bytes | None = None  # the weights from before the validation images were trained on


@dataclass(frozen=True)
class Member:
    """One network of a delivered model."""

    trial: Trial
    weights_path: str | None  # None: untrained
    scale: float = 1.0  # of its logits: its weight in the ensemble over its temperature


@dataclass(frozen=True)
class Footprint:
    """Of an ONNX file."""

    latency: float  # seconds, for one image on one thread
    size: int  # bytes
    int8: bool = False


def useful_threads(macs_a_step: float, depthwise: bool) -> int:
    """With less than a billion multiply-adds each, threads spend their time waiting for each other.

    A depthwise network's time goes on moving values, and is about ten times what its multiply-adds say.
    """
    return 1 + int(macs_a_step * (10 if depthwise else 1) // 10**9)


def fewest_probe_images(classes: int) -> int:
    """A frozen backbone reads these even if the time has run out: with fewer, its score would be mostly chance."""
    return max(200, 5 * classes)


def head_start_images(classes: int) -> int:
    """A sub-network's head is fitted on these before it is healed."""
    return 3 * fewest_probe_images(classes)


def head_fitting_macs(images: int, features: int, classes: int) -> int:
    """For three penalties: a kernel and its inverses, or up to 60 passes forwards and backwards for each."""
    if images <= MOST_RIDGE_IMAGES:
        return images**2 * (features + 3 * images)
    return 3 * 60 * 2 * images * features * max(classes, 16)
