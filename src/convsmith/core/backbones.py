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


class Work(NamedTuple):
    """The last two are for a square image of the backbone's `side`."""

    params: int
    macs: int
    depthwise_values: int
    layers: int


class BlockFacts(NamedTuple):
    """One block of a CNN that sub-networks can be cut from."""

    stride: int
    hidden: int  # channels, or 0 if it can't be narrowed
    residual: bool  # it can be skipped
    features: int  # that it shows to a head
    whole: Work
    narrowest: Work  # with 8 hidden channels; other widths lie on the line between the two
    stump: Work  # only what its features need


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
    blocks: tuple[BlockFacts, ...] = field(default=(), hash=False)  # from the stem on, for the CNNs that allow it
    channels: tuple[int, ...] = ()  # of each stage's map, or a transformer's one width

    def tappable(self, depth: int) -> tuple[int, ...]:
        """The depths up to this one whose maps can be pooled. A description of an earlier release knows no others."""
        if not self.channels:
            return ()
        return tuple(own for own in (sorted(self.cuts) if self.patch else range(len(self.channels))) if own <= depth)

    def channels_at(self, depth: int) -> int:
        return self.channels[0 if self.patch else depth]

    @property
    def tile_side(self) -> int:
        """A transformer's time grows with the square of its tokens, so a large image is cut up. 0: it needn't be."""
        return self.side if self.fixed_side else self.patch * _TOKENS_A_SIDE[-1]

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
        if self.blocks:  # the shallowest sub-network, without the blocks that it can skip
            kept = [block for block in self.blocks[: self.depths[0]] if not block.residual]
            return sum(block.narrowest.params for block in kept) + self.blocks[self.depths[0]].stump.params
        return min(cut.params for cut in self.cuts.values())

    @property
    def strided_blocks(self) -> list[int]:
        """After the stem. Each begins a stage."""
        return [place for place, block in enumerate(self.blocks) if place and block.stride > 1]

    @property
    def depths(self) -> range:
        """The blocks at which a sub-network may end: those of the last two stages."""
        return range(self.strided_blocks[-2], len(self.blocks))

    def stored(self, shareable: bool = False) -> dict[str, Any]:
        """As JSON. A model is passed on, so it gets only the name of a local folder."""
        weights = self.weights
        if shareable and weights.revision is None:
            weights = replace(weights, source=PurePath(weights.source).name)
        return asdict(replace(self, weights=weights))

    @classmethod
    def restored(cls, record: Mapping[str, Any]) -> "Backbone":
        cuts = {int(depth): Cut(*cut) for depth, cut in record["cuts"].items()}
        blocks = tuple(BlockFacts(*row[:4], *(Work(*work) for work in row[4:])) for row in record.get("blocks", ()))  # type: ignore[call-arg]
        parts = {"weights": Weights(**record["weights"]), "cuts": cuts, "blocks": blocks}
        return cls(**{**record, **parts, "channels": tuple(record.get("channels", ()))})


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
