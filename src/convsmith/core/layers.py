"""Layers as values: their text form, output shape, parameters and multiply-adds."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from convsmith.core.backbones import BACKBONES, Work
from convsmith.core.errors import InputError, suggestion

CELL_OPERATIONS = ("skip", "none", "pool", "conv1", "conv3")
UNSTRIDED, POOLINGS = ("none", "stem", "last"), ("mean", "max")
LOCAL_POOLINGS = ("moments", *POOLINGS, "attention")
ATTENTION_HEADS, ATTENTION_UNITS = 5, 48  # a head for each fold
CELL_EDGES = ((0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3))


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def size(self) -> int:
        return self.channels * self.area

    def strided(self, stride: int, channels: int | None = None) -> "Shape":
        """The output under SAME padding."""
        return Shape(channels or self.channels, -(-self.height // stride), -(-self.width // stride))


class Cost(NamedTuple):
    shape: Shape
    params: int = 0
    macs: int = 0


@dataclass(frozen=True)
class Layer:
    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and not (isinstance(value, int) and value >= 1):
                raise InputError(f"{self}: {field.name} must be a whole number from 1 up")

    def __str__(self) -> str:
        arguments = ",".join(_text(getattr(self, field.name)) for field in fields(self))
        return f"{type(self).__name__}({arguments})" if arguments else type(self).__name__

    def cost(self, shape: Shape) -> Cost:
        return Cost(shape)


Chain = tuple[Layer, ...]


def _text(value: object) -> str:
    return " | ".join(map(chain_text, value)) if isinstance(value, tuple) else str(value)


def chain_text(chain: Chain) -> str:
    return " ".join(map(str, chain))


def chain_cost(chain: Chain, shape: Shape) -> Cost:
    params = macs = 0
    for layer in chain:
        shape, more_params, more_macs = layer.cost(shape)
        params, macs = params + more_params, macs + more_macs
    return Cost(shape, params, macs)


def shapes_along(chain: Chain, shape: Shape) -> list[Shape]:
    """Each layer's input, and then the last one's output."""
    return list(accumulate(chain, lambda given, layer: layer.cost(given).shape, initial=shape))


def walk(chain: Chain) -> Iterator[Layer]:
    """Every layer, those inside blocks too."""
    for layer in chain:
        yield layer
        for branch in layer.branches if isinstance(layer, Block) else ():
            yield from walk(branch)


def _total(shape: Shape, costs: list[Cost]) -> Cost:
    return Cost(shape, sum(cost.params for cost in costs), sum(cost.macs for cost in costs))


@dataclass(frozen=True)
class Conv(Layer):
    """Convolution and ReLU."""

    filters: int
    kernel: int
    stride: int = 1

    def cost(self, shape: Shape) -> Cost:
        out = shape.strided(self.stride, self.filters)
        weights = shape.channels * self.kernel**2 * self.filters
        return Cost(out, weights + self.filters, weights * out.area)


@dataclass(frozen=True)
class Unit(Conv):
    """Convolution, max pooling, batch norm and ReLU. Pooling first makes the last two cheaper."""

    pool: int = 1

    def cost(self, shape: Shape) -> Cost:
        out, params, macs = super().cost(shape)
        return Cost(out.strided(self.pool), params + self.filters, macs)


@dataclass(frozen=True)
class Separable(Unit):
    """A depthwise convolution, and then a Unit with a 1x1 kernel."""

    def cost(self, shape: Shape) -> Cost:
        mixed, weights = shape.strided(self.stride), shape.channels * self.kernel**2
        out, params, macs = Unit(self.filters, 1, 1, self.pool).cost(mixed)
        return Cost(out, params + weights, macs + weights * mixed.area)


@dataclass(frozen=True)
class Whiten(Layer):
    """A fixed convolution that decorrelates the training images' patches, with both signs, and ReLU."""

    kernel: int
    stride: int = 1

    def cost(self, shape: Shape) -> Cost:
        patch = shape.channels * self.kernel**2
        return Conv(2 * min(patch, max(16, shape.channels)), self.kernel, self.stride).cost(shape)


@dataclass(frozen=True)
class Pool(Layer):
    kernel: int
    stride: int

    def cost(self, shape: Shape) -> Cost:
        return Cost(shape.strided(self.stride))


@dataclass(frozen=True)
class Resize(Layer):
    height: int
    width: int

    def cost(self, shape: Shape) -> Cost:
        return Cost(Shape(shape.channels, self.height, self.width))


@dataclass(frozen=True)
class GlobalAvg(Layer):
    def cost(self, shape: Shape) -> Cost:
        return Cost(Shape(shape.channels, 1, 1))


@dataclass(frozen=True)
class GlobalMax(GlobalAvg):
    pass


@dataclass(frozen=True)
class Dropout(Layer):
    rate: float

    def __post_init__(self) -> None:
        if not (isinstance(self.rate, int | float) and 0 <= self.rate < 1):
            raise InputError(f"{self}: the rate must be at least 0 and below 1")


@dataclass(frozen=True)
class Softmax(Layer):
    """The linear layer that gives one score to each class."""

    units: int

    def cost(self, shape: Shape) -> Cost:
        return Cost(Shape(self.units, 1, 1), (shape.size + 1) * self.units, shape.size * self.units)


@dataclass(frozen=True)
class Dense(Layer):
    """A fully connected layer and ReLU."""

    units: int

    def cost(self, shape: Shape) -> Cost:
        return Softmax(self.units).cost(shape)


@dataclass(frozen=True)
class Cell(Layer):
    """NAS-Bench-201's cell: four nodes, an operation on each edge, summed at each node."""

    edge_0_1: str
    edge_0_2: str
    edge_1_2: str
    edge_0_3: str
    edge_1_3: str
    edge_2_3: str

    def __post_init__(self) -> None:
        for name in self.operations:
            if name not in CELL_OPERATIONS:
                raise InputError(f"{self}: no operation '{name}'. {suggestion(name, CELL_OPERATIONS)}")

    @property
    def operations(self) -> list[str]:
        return [getattr(self, field.name) for field in fields(self)]

    def cost(self, shape: Shape) -> Cost:
        kernels = [int(name[-1]) for name in self.operations if name.startswith("conv")]
        return _total(shape, [Unit(shape.channels, kernel).cost(shape) for kernel in kernels])


@dataclass(frozen=True)
class Pretrained(Layer):
    """A backbone up to some depth, pooled to one vector."""

    name: str
    depth: int

    def cost(self, shape: Shape) -> Cost:
        if (backbone := BACKBONES.get(self.name)) is None:
            raise InputError(f"{self}: no such backbone. {suggestion(self.name, BACKBONES)}")
        if self.depth not in backbone.cuts:
            raise InputError(f"{self}: the depth must be one of {list(backbone.cuts)}")
        features, params, macs, _ = backbone.cuts[self.depth]
        if backbone.fixed_side and shape[1:] != (backbone.side,) * 2:
            raise InputError(f"{self} needs Resize({backbone.side},{backbone.side}) before it")
        if min(shape[1:]) < backbone.smallest_side:
            raise InputError(f"{self} needs {backbone.smallest_side} pixels a side: put a Resize before it")
        if backbone.patch:
            if shape.height % backbone.patch or shape.width % backbone.patch:
                raise InputError(f"{self} needs sides that are multiples of {backbone.patch}: use Resize")
            params += shape.area // backbone.patch**2 * backbone.params_per_token
        if shape.channels != 1:  # grey is repeated as red, green and blue
            params += (shape.channels - 3) * backbone.params_per_channel
        return Cost(Shape(features, 1, 1), params, macs * shape.area // backbone.side**2)

    @property
    def share(self) -> float:
        """Of the backbone's depth."""
        return self.depth / max(BACKBONES[self.name].cuts)

    def work(self, shape: Shape) -> Work:
        backbone, (_, params, macs) = BACKBONES[self.name], self.cost(shape)
        values = backbone.cuts[self.depth].depthwise_values * shape.area // backbone.side**2
        return Work(params, macs, values, round(self.share * (sum(b.whole.layers for b in backbone.blocks) or 60)))


@dataclass(frozen=True)
class Local(Pretrained):
    """A backbone's maps at its last `taps` depths, each pooled over all places. A transformer sees tiles.

    `moments` is each channel's mean and standard deviation. `attention` is a small network that weights the places.
    """

    taps: int = 1
    pooling: str = "mean"

    @property
    def depths(self) -> tuple[int, ...]:
        return BACKBONES[self.name].tappable(self.depth)[-self.taps :]

    @property
    def channels(self) -> list[int]:
        return [BACKBONES[self.name].channels_at(depth) for depth in self.depths]

    @property
    def token_features(self) -> int:
        """Of a transformer's last class token, which come first."""
        return (BACKBONES[self.name].cuts[self.depth].features - self.channels[-1]) * (self.pooling != "attention")

    def tiles(self, shape: Shape) -> tuple[int, int]:
        side = BACKBONES[self.name].tile_side
        if not side or shape.area <= 1.3 * side**2:
            return 1, 1
        return max(1, round(shape.height / side)), max(1, round(shape.width / side))

    def cost(self, shape: Shape) -> Cost:
        if self.name not in BACKBONES:
            return super().cost(shape)
        rows, columns = self.tiles(shape)
        if shape.height % rows or shape.width % columns:
            raise InputError(f"{self} needs sides that make {rows} by {columns} equal tiles: use Resize")
        _, params, macs = super().cost(Shape(shape.channels, shape.height // rows, shape.width // columns))
        if len(self.depths) < self.taps or self.pooling not in LOCAL_POOLINGS:
            raise InputError(f"{self}: give up to {len(self.depths)} taps, and a pooling of {LOCAL_POOLINGS}")
        macs, channels = macs * rows * columns, sum(self.channels)
        if self.pooling != "attention":
            return Cost(Shape(self.token_features + channels * (1 + (self.pooling == "moments")), 1, 1), params, macs)
        units, stride = ATTENTION_HEADS * ATTENTION_UNITS, BACKBONES[self.name].patch or 2 ** (self.depth + 1)
        return Cost(
            Shape(units, 1, 1), params + (channels + 2) * units, macs + channels * units * shape.area // stride**2
        )


@dataclass(frozen=True)
class Subnetwork(Pretrained):
    """A pretrained CNN's stem and first `depth` blocks, of which the last only shows its features.

    `widths` is w and then a digit for each block between those two: the eighths of its hidden channels that stay, or
    0 to skip it. `unstrided` names a stride of 2 that becomes 1. `taps` counts the depths whose features are pooled:
    the last, and then the first block of each stage before it.
    """

    widths: str
    unstrided: str = "none"
    taps: int = 1
    pooling: str = "mean"

    class Step(NamedTuple):
        block: int
        hidden: int  # channels, or 0 for all
        unstrided: bool
        tapped: bool
        last: bool

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        backbone = BACKBONES.get(self.name)
        if backbone is None or not backbone.blocks:
            names = [name for name, known in BACKBONES.items() if known.blocks]
            raise InputError(f"{self}: no such backbone has sub-networks. {suggestion(self.name, names)}")
        if self.depth >= len(backbone.blocks) or not re.fullmatch(f"w[0-8]{{{self.depth - 1}}}", str(self.widths)):
            most = len(backbone.blocks) - 1
            raise InputError(f"{self}: give a depth up to {most}, then w and one digit fewer than that, from 0 to 8")
        if self.unstrided not in UNSTRIDED or self.pooling not in POOLINGS:
            raise InputError(f"{self}: unstrided is one of {UNSTRIDED}, and pooling one of {POOLINGS}")
        strided = [block for block in backbone.strided_blocks if block < self.depth]
        tapped, steps = strided[::-1][: self.taps - 1], []
        unstrided = {"none": [], "stem": [0], "last": strided[-1:]}[self.unstrided]
        for block, digit in enumerate(map(int, f"8{self.widths[1:]}8")):
            facts, last = backbone.blocks[block], block == self.depth
            if digit < 8 and not (facts.hidden if digit else facts.residual):
                raise InputError(f"{self}: block {block} can't be {'narrowed' if digit else 'skipped'}")
            if digit:
                hidden = min(round_width(facts.hidden * digit / 8), facts.hidden) % facts.hidden if digit < 8 else 0
                steps.append(self.Step(block, hidden, block in unstrided, last or block in tapped, last))
        return tuple(steps)

    @property
    def share(self) -> float:
        return self.depth / (len(BACKBONES[self.name].blocks) - 1)

    @property
    def removed(self) -> float:
        """The share of the backbone's parameters that it does without."""
        backbone = BACKBONES[self.name]
        whole = sum(block.whole.params for block in backbone.blocks[:-1]) + backbone.blocks[-1].stump.params
        return 1 - self.work(Shape(3, backbone.side, backbone.side)).params / whole

    @cached_property
    def tap_channels(self) -> list[int]:
        blocks = BACKBONES[self.name].blocks
        # A MobileNet's features are its hidden channels.
        narrowed = {step.block: step.hidden for step in self.steps if blocks[step.block].stump.layers}
        return [narrowed.get(s.block) or blocks[s.block].features for s in self.steps if s.tapped]

    def cost(self, shape: Shape) -> Cost:
        params, macs, *_ = self.work(shape)
        return Cost(Shape(sum(self.tap_channels), 1, 1), params, macs)

    def work(self, shape: Shape) -> Work:
        return _subnetwork_work(self, shape)


@lru_cache(maxsize=2**14)
def _subnetwork_work(layer: Subnetwork, shape: Shape) -> Work:
    steps, backbone = layer.steps, BACKBONES[layer.name]
    params = (shape.channels - 3) * backbone.params_per_channel * (shape.channels != 1)
    macs = values = layers = 0.0
    usual = Shape(3, backbone.side, backbone.side)
    for step in steps:
        facts = backbone.blocks[step.block]
        work: Sequence[float] = facts.stump if step.last else facts.whole
        if step.hidden:
            kept = (step.hidden - 8) / (facts.hidden - 8)
            work = [least + kept * (most - least) for least, most in zip(facts.narrowest, work, strict=True)]
        if not step.last:  # most of a block's work is at its output's size
            shape, usual = shape.strided(facts.stride // (1 + step.unstrided)), usual.strided(facts.stride)
        area = shape.area / usual.area
        params, macs, values, layers = (
            params + round(work[0]),
            macs + area * work[1],
            values + area * work[2],
            layers + work[3],
        )
    return Work(params, round(macs), round(values), round(layers))


def round_width(filters: float) -> int:
    """Vector units and tensor cores are fastest on multiples of 16, or failing that 8."""
    step = 16 if filters >= 28 else 8
    return max(8, step * round(filters / step))


@dataclass(frozen=True)
class Block(Layer):
    """A layer made of chains of layers."""

    branches: tuple[Chain, ...]

    def _only_branch(self) -> Chain:
        if len(self.branches) != 1:
            raise InputError(f"{self}: give one chain of layers, with no '|'")
        return self.branches[0]

    def _same_map(self, *shapes: Shape) -> None:
        if len({shape[1:] for shape in shapes}) > 1:
            raise InputError(f"{self}: the maps that it joins differ in size")


@dataclass(frozen=True)
class Residual(Block):
    """Adds its input to its output, through a 1x1 convolution if the widths differ."""

    def cost(self, shape: Shape) -> Cost:
        out, params, macs = chain_cost(self._only_branch(), shape)
        self._same_map(shape, out)
        projection = shape.channels * out.channels * (shape.channels != out.channels)
        return Cost(out, params + projection, macs + projection * out.area)


@dataclass(frozen=True)
class Parallel(Block):
    """Runs each branch on the input, and stacks their channels."""

    def cost(self, shape: Shape) -> Cost:
        costs = [chain_cost(branch, shape) for branch in self.branches]
        self._same_map(*(cost.shape for cost in costs))
        return _total(costs[0].shape._replace(channels=sum(c.shape.channels for c in costs)), costs)


@dataclass(frozen=True)
class Densely(Block):
    """Each branch sees the input and the outputs of all branches before it."""

    def cost(self, shape: Shape) -> Cost:
        costs = []
        for branch in self.branches:
            costs.append(chain_cost(branch, shape))
            self._same_map(shape, costs[-1].shape)
            shape = shape._replace(channels=shape.channels + costs[-1].shape.channels)
        return _total(shape, costs)


@dataclass(frozen=True)
class Recurrent(Block):
    """Adds its body's output to its input, several times with the same filters."""

    times: int

    def cost(self, shape: Shape) -> Cost:
        body = self._only_branch()
        out, params, macs = chain_cost(body, shape)
        if out != shape or not all(isinstance(layer, Conv) for layer in body):
            raise InputError(f"{self}: the body must be Conv or Unit layers that keep the input's shape")
        # Each pass has batch norms of its own, since the statistics differ between passes.
        norms = sum(2 * layer.filters for layer in body if isinstance(layer, Unit))
        return Cost(shape, params + (self.times - 1) * norms, self.times * macs)


@dataclass(frozen=True)
class Volume(Block):
    """Units in three dimensions, on an image that is `rows` by `columns` slices. Its output has the same grid.

    Strides and pools leave the depth alone while that is much smaller than a slice's side.
    """

    rows: int
    columns: int

    def steps(self, shape: Shape) -> Iterator[tuple[Unit, list[tuple[int, int, int]], list[Shape]]]:
        """For each unit, the strides and the output of its convolution and of its pool. `channels` are the slices."""
        if shape.height % self.rows or shape.width % self.columns:
            raise InputError(f"{self} needs sides that make {self.rows} by {self.columns} equal slices: use Resize")
        shape = Shape(self.rows * self.columns, shape.height // self.rows, shape.width // self.columns)
        for unit in self._only_branch():
            if type(unit) is not Unit or unit.kernel % 2 == 0:
                raise InputError(f"{self}: the body must be Unit layers with odd kernels")
            strides, shapes = [], []
            for step in (unit.stride, unit.pool):
                strides.append((across := step if 3 * shape.channels**2 > shape.area else 1, step, step))
                shapes.append(shape := shape.strided(step, -(-shape.channels // across)))
            yield unit, strides, shapes

    def cost(self, shape: Shape) -> Cost:
        params, macs, channels = 0, 0, shape.channels
        for unit, _, (convolved, pooled) in self.steps(shape):
            weights, channels = channels * unit.kernel**3 * unit.filters, unit.filters
            params, macs = params + weights + 2 * channels, macs + weights * convolved.size
            out = Shape(channels, self.rows * pooled.height, self.columns * pooled.width)
        return Cost(out, params, macs)


@dataclass(frozen=True)
class Ensemble(Block):
    """Whole networks whose scores are averaged."""

    def cost(self, shape: Shape) -> Cost:
        costs = [chain_cost(branch, shape) for branch in self.branches]
        return _total(costs[0].shape, costs)
