"""Pretrained networks, each described by profiling it (`modules/profiling.py`), and known by name once registered."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib.resources import files
from pathlib import PurePath
from typing import Any, NamedTuple

TEACHERS = ("dinov2_small", "dinov2_base")
LARGER = {"dinov2_small": "dinov2_base"}  # the sibling to move up to when time allows

_TOKENS_A_SIDE = (4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16)
_CNN_SIDES = (64, 96, 128, 160, 224)
_DENSE_EFFICIENCY = 0.7  # the share of a large matrix product's speed that ordinary layers reach
_DEPTHWISE_MACS = 800  # a depthwise layer is bound by memory: each value that it writes takes as long as this many


class Cut(NamedTuple):
    """A backbone kept up to some depth. The last two are for a square image of its `side`."""

    features: int
    params: int  # without a transformer's position embedding, which grows with the image
    macs: int
    depthwise_values: int


@dataclass(frozen=True)
class Weights:
    """Where a backbone comes from, and what timm needs to build it."""

    architecture: str
    source: str  # a repository of the Hugging Face Hub, or an absolute folder
    file: str = "model.safetensors"
    revision: str | None = None  # the repository's commit; None for a folder
    sha256: str = ""
    licence: str = "unknown"
    model_args: Mapping[str, Any] = field(default_factory=dict, hash=False)
    pretrained_cfg: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Backbone:
    name: str
    weights: Weights
    cuts: Mapping[int, Cut] = field(default_factory=dict, hash=False)  # by blocks of a transformer, or stages of a CNN
    side: int = 224  # at which it was profiled
    smallest_side: int = 32
    fixed_side: bool = False  # it takes only squares of `side`
    patch: int = 0  # vision transformers only
    params_per_token: int = 0
    params_per_channel: int = 0  # of the first convolution
    batch_norm: bool = False

    @property
    def sides(self) -> tuple[int, ...]:
        """The resolutions worth trying."""
        if self.fixed_side:
            return (self.side,)
        sides = [self.patch * n for n in _TOKENS_A_SIDE] if self.patch else _CNN_SIDES
        return tuple(side for side in sides if side >= self.smallest_side)

    @property
    def learning_rate(self) -> float:
        """For fine-tuning. Without batch norm it must be lower, and lowest for a transformer."""
        return 5e-5 if self.patch else 1.5e-3 if self.batch_norm else 5e-4

    @property
    def efficiency(self) -> float:
        """The share of a large matrix product's speed that it reaches."""
        whole = self.cuts[max(self.cuts)]
        return _DENSE_EFFICIENCY * whole.macs / (whole.macs + _DEPTHWISE_MACS * whole.depthwise_values)

    @property
    def fewest_params(self) -> int:
        return min(cut.params for cut in self.cuts.values())

    def stored(self, shareable: bool = False) -> dict[str, Any]:
        """As JSON. A model is passed on, so it gets only the name of a local folder."""
        weights = self.weights
        if shareable and weights.revision is None:
            weights = replace(weights, source=PurePath(weights.source).name)
        return asdict(replace(self, weights=weights))

    @classmethod
    def restored(cls, record: Mapping[str, Any]) -> "Backbone":
        cuts = {int(depth): Cut(*cut) for depth, cut in record["cuts"].items()}
        return cls(**{**record, "weights": Weights(**record["weights"]), "cuts": cuts})


# In the order in which they are downloaded. `python -m convsmith.modules.profiling` writes the file again.
_RECORDS = json.loads((files("convsmith.core") / "backbones.json").read_text("utf-8"))
DEFAULTS = {record["name"]: Backbone.restored(record) for record in _RECORDS}
BACKBONES = dict(DEFAULTS)


def register(backbones: Iterable[Backbone]) -> None:
    """A name holds a hash of the weights, so runs that share a process can't mean different things by it."""
    BACKBONES.update({backbone.name: backbone for backbone in backbones})


def within(names: Iterable[str], max_params: int | None) -> list[str]:
    """Those that could be part of a model of this size."""
    return [name for name in names if not max_params or BACKBONES[name].fewest_params < max_params]
