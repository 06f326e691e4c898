"""Every setting of a run, checked before any work starts."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from convsmith.core.errors import InputError, suggestion
from convsmith.core.ranges import Range
from convsmith.core.recipe import Recipe, Settings, Share

DEFAULT_BUDGET = 600.0
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = rf"(\d+\.?\d*|\.\d+)\s*({'|'.join(sorted(_SECONDS, key=len, reverse=True))})\s*"


def seconds(value: object) -> float:
    """Read `90s`, `10m`, `1h30m` or `2ms`. A bare number is seconds."""
    text = str(value).strip().lower()
    try:
        if re.fullmatch(f"(?:{_PART})+", text):
            total = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))
        else:
            total = float(text)
    except ValueError:
        total = math.nan
    if not 0 < total < math.inf:
        raise InputError(f"'{value}' is not a length of time above zero, such as 90s, 10m, 2h or 2ms")
    return total


def size_in_bytes(value: object) -> int:
    """Read `250KB`, `2MB` or `1MiB`. A bare number is bytes."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmg])(i?))?b?", str(value).strip().lower())
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmg".index(match[2] or " ")) if match else 0
    if size < 1:
        raise InputError(f"'{value}' is not a size above zero, such as 250KB or 2MB")
    return size


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise InputError(f"'{text}' is not a regular expression: {error}") from None


def _merges(value: Any) -> Any:
    """Accept the command line's `new=old,old` beside a table of the same."""
    if not isinstance(value, str | list | tuple):
        return value
    merges = {}
    for text in [value] if isinstance(value, str) else value:
        name, _, parts = str(text).partition("=")
        if not parts:
            raise InputError(f"write '{text}' as new=old,old")
        merges[name.strip()] = [part.strip() for part in parts.split(",")]
    return merges


Duration = Annotated[float, BeforeValidator(seconds)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Target = Annotated[float, Field(gt=0, lt=1)]
Counts = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
Metric = Literal["accuracy", "balanced_accuracy", "auc", "f1", "mean_average_precision", "mae", "rmse"]


class Plan(Settings):
    """How the time is spent. Epochs that aren't given are sized to the budget."""

    find_share: Share | None = None  # of the budget, for short trials; by default while they are worth their time
    tune_share: Share | None = None  # for longer trials of the best few; the finish gets the rest
    find_epochs: PositiveFloat | None = None  # of each trial in that stage; the budget still cuts it off
    tune_epochs: PositiveFloat | None = None
    finish_epochs: PositiveFloat | None = None
    copies: PositiveInt = 1  # augmented copies of each image in one of those epochs, and in one of `patience`
    tune_ratio: NonNegativeFloat = 0.25  # tune trials for each find trial, when trials are counted
    screened: NonNegativeInt = 400  # the most sub-networks that are screened after the strong starts
    carry: bool = True  # a new design from scratch starts from the first one's weights, and gets a shorter trial
    promote: bool = True  # give the best few of the find stage longer training
    stop_hopeless: bool = True  # stop a trial whose loss is at chance halfway
    smooth_score: bool = True  # rank by the metric and the Brier score together
    parsimony: NonNegativeFloat = 0.0  # score that a candidate must gain to be worth twice the size
    parsimony_by: Literal["macs", "params"] = "macs"
    adapt: bool = True  # fit augmentation and class weights to the data
    grow: bool = True  # size the finished network to the time left
    distil: bool = True  # under a limit, let a large pretrained network teach the small one
    ensemble: PositiveInt = 8  # the most networks that a model averages
    refit: bool = True  # end the finish by training on the validation images too
    patience: NonNegativeInt = 0  # end the finish after this many epochs without gain; 0: never
    train_further: bool | None = None  # the finish goes on from the best weights; by default if it has no set epochs

    def passes(self, stage: str) -> float | None:
        """Through the training images, where the stage's epochs are given."""
        epochs: float | None = getattr(self, f"{stage}_epochs")
        return epochs and epochs * self.copies


class QLearning(Settings):
    """For the strategies `qlearning` and `hybrid`."""

    alpha: Share = 0.5  # the learning rate of the values
    gamma: Share = 1.0  # the discount, under the Bellman update
    replays: PositiveInt = 100  # episodes replayed after each result
    initial_q: float = 0.5  # the value of an action that was never taken
    state: Literal["decision", "layer"] = "decision"  # the decision alone, or with the last layer
    reward: Literal["rank", "score"] = "rank"  # a result's rank among the others, or the score itself
    update: Literal["shared", "bellman"] = "shared"  # shared: an episode's values add up to its reward
    near_best: Share = 0.8  # the share of exploiting episodes that change one decision of the best so far
    jitter: NonNegativeFloat = 0.05  # noise on the values when acting, so that a close second gets its turn
    schedule: Literal["fast", "table", "linear", "exponential"] = "fast"  # how epsilon falls over the run
    final_epsilon: Annotated[float, Field(gt=0, le=1)] = 0.05  # where it ends
    # pairs of epsilon and models, kept in proportion
    table: Annotated[tuple[tuple[Share, PositiveInt], ...], Field(min_length=1)] = (
        (1.0, 1500),
        *((epsilon, 100) for epsilon in (0.9, 0.8, 0.7)),
        *((epsilon, 150) for epsilon in (0.6, 0.5, 0.4, 0.3, 0.2, 0.1)),
    )


class Bayes(Settings):
    """For the strategy `bayes`."""

    acquisition: Literal["ei", "pi", "ucb"] = "ei"  # expected improvement, its probability, or an upper bound
    exploration: NonNegativeFloat = 1.5  # standard deviations, for ucb
    initial: Annotated[int, Field(ge=2)] = 8  # results before the first model is fitted


class Layers(Settings):
    """What the papers' spaces choose from."""

    filters: Counts = (32, 36, 48, 64)  # of a convolution
    kernels: Counts = (3, 4, 5)  # sides of a convolution
    # pairs of kernel and stride
    pools: Annotated[tuple[tuple[PositiveInt, PositiveInt], ...], Field(min_length=1)] = ((2, 2), (3, 2), (5, 3))
    depth: PositiveInt = 4  # the most layers
    dense: Counts = (512, 256, 128)  # units of a dense layer
    dense_layers: NonNegativeInt = 2  # the most of those
    dropout: Fraction = 0.5  # its highest rate


class Planted(Settings):
    """Random images, labelled by a random network."""

    teacher: str = "Conv(4,3,1) Conv(4,3,1) Pool(3,2) Softmax(4)"  # in the text notation
    side: PositiveInt = 8  # of an image, in pixels
    samples: Annotated[int, Field(ge=10)] = 64_000  # images
    noise: NonNegativeFloat = 0.0  # the variance added to the teacher's outputs
    centred: bool = True  # give each class's output mean 0, and all together variance 1


class DataOptions(Settings):
    """All that decides how data is read and split."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0  # for the split and the search
    task: Literal["classification", "multilabel", "regression"] | None = None  # by default the first, if it fits
    volumes: bool | None = None  # arrays, TIFF stacks and DICOM series are volumes. False: an array has channels.
    test: str | None = None  # other DATA, which is the whole test split
    test_fraction: Fraction | None = None  # by default 0.2, and at most 5,000 images
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None  # of what the test split leaves
    group_pattern: Annotated[str, AfterValidator(_pattern)] | None = None  # its first capture in a path is the group
    guess_groups: Literal["all", "names", "pixels", "none"] = "all"  # what may show that images are related
    label_pattern: Annotated[str, AfterValidator(_pattern)] | None = None  # its first capture in a path is the label
    path_column: str | None = None  # a table's headers, where they aren't recognised
    label_column: str | None = None
    group_column: str | None = None
    merge: Annotated[dict[str, list[str]], BeforeValidator(_merges)] = {}  # a new class, and those that it joins
    crop: PositiveInt | None = None  # the side of a patch around a manifest's x and y, and z
    image_size: Annotated[int, Field(ge=4, le=4096)] | None = None  # decode to the area of this square
    originals: str | None = None  # a folder that holds a named set's original files
    planted: Planted = Planted()


class Config(DataOptions):
    """Each field is an option of the commands, a Python keyword and a key of the config file."""

    budget: Duration | None = None  # wall clock for the whole job
    trials: PositiveInt | None = None  # distinct candidates of the find stage
    preset: Literal["qpaper", "metaqnn", "bayespaper"] | None = None  # a paper's values for the other settings
    strategy: str = "bayes"  # what proposes the candidates
    space: str = "auto"  # which candidates exist
    architecture: str | None = None  # train this one network
    metric: Metric | None = None  # by default the task's first, or balanced accuracy for lopsided classes
    normal: Annotated[str | None, BeforeValidator(lambda v: v if v is None else str(v))] = (
        None  # the class of sound parts or healthy cases
    )
    sensitivity: Target | None = None  # the share of the other images that must be called something else
    target_accuracy: Target | None = None  # images are flagged as unsure until the rest are this accurate
    folds: Annotated[int, Field(ge=2, le=20)] | None = None  # of an outer cross-validation, with a search in each
    max_params: PositiveInt | None = None  # a hard limit on the model
    max_latency: Duration | None = None  # a hard limit, for one image on one thread of this machine
    max_size: Annotated[int, BeforeValidator(size_in_bytes)] | None = None  # a hard limit on the ONNX file, in bytes
    int8: bool = True  # the model may be quantised, where that costs little on validation or a limit needs it
    pretrained: bool = True  # let the default backbones race and teach
    # timm names, hf-hub: ids or folders that join the race
    backbone: Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = ()
    workers: PositiveInt | None = None  # processes; by default one for each core
    device: Literal["cpu", "cuda", "mps"] | None = None  # by default a GPU if there is one
    ray: str | None = None  # a cluster's address
    private: bool = False  # keep images, file names and group ids out of the report
    plan: Plan = Plan()
    recipe: Recipe = Recipe()
    qlearning: QLearning = QLearning()
    bayes: Bayes = Bayes()
    layers: Layers = Layers()
    # what the tune stage varies, in place of the usual values
    tune: dict[str, Annotated[list[bool | int | float | str], Field(min_length=1)] | Range] | None = None

    @property
    def limited(self) -> bool:
        return bool(self.max_params or self.max_latency or self.max_size)

    @property
    def most_params(self) -> int | None:
        """By either limit: a parameter takes at least a byte."""
        return min(filter(None, (self.max_params, self.max_size)), default=None)

    def stored(self) -> dict[str, Any]:
        """As JSON. The recipe keeps only what was set, since the plan fills in the rest."""
        return self.model_dump(mode="json") | {"recipe": self.recipe.model_dump(mode="json", exclude_unset=True)}


S = TypeVar("S", bound=Settings)


def checked(kind: type[S], values: Mapping[str, Any]) -> S:
    """Build settings, or refuse them with one line that names the first wrong one."""
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        error = failure.errors()[-1 if failure.errors()[0]["loc"][0] == "tune" else 0]
    path = [str(part) for part in error["loc"]]
    name = "--" + path[0].replace("_", "-") if len(path) == 1 else ".".join(path[:2])
    if error["type"] == "extra_forbidden":
        owner: Any = kind if len(path) == 1 else kind.model_fields[path[0]].annotation
        raise InputError(f"no setting '{'.'.join(path)}'. {suggestion(path[-1], owner.model_fields)}")
    if error["type"] == "literal_error":
        choices = re.findall(r"'(\w+)'", error["ctx"]["expected"])
        raise InputError(f"{name}: '{error['input']}' is unknown. {suggestion(error['input'], choices)}")
    if error["type"] == "value_error":
        raise InputError(f"{name}: {error['ctx']['error']}")
    raise InputError(f"{name}: {error['msg'].lower()}, not {error['input']!r}")
