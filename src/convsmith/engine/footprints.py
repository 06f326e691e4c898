"""An exported model's latency and size, before it exists. Measurements correct the estimates."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import Work
from convsmith.core.layers import Conv, Shape
from convsmith.core.work import Footprint, Machine

# What else takes time, in multiply-adds. These were fitted on 56 sub-networks, whose latencies they give to about 10%.
_A_PARAMETER, _A_DEPTHWISE_VALUE, _A_LAYER, _A_PIXEL_VALUE = 18, 150, 45_000, 170
_INT8_SHARE = 0.4  # of the time of a dense layer in float32
_GRAPH_BYTES, _LAYER_BYTES = 3000, {None: 700, "weights": 700, "static": 2200, "tokens": 2200}
_FILTER_BYTES = {"weights": 7, "static": 16, "tokens": 16}  # in int8: its scales, zero points and bias
_MARGIN = 1.12  # on a measured latency, since the next measurement will differ
_LAST_MARGIN = 1.08  # the same, between a network's own timing and that of its trained twin
_REFUSED = 0.0  # as a factor


def kind_of(architecture: Architecture) -> str:
    """Networks of one kind run at a like share of the machine's speed."""
    return architecture.backbone.name if architecture.backbone else ""


class _Parts(NamedTuple):
    work: Work
    pixel_values: int  # that are scaled or resized
    filters: int
    resizing: int  # the weights of that


@lru_cache(maxsize=2**14)
def _parts(architecture: Architecture, shape: Shape) -> _Parts:
    (_, params, macs), seen = architecture.cost(shape), architecture.input_shape(shape)
    convs = [layer for layer in architecture if isinstance(layer, Conv)]
    values, layers, filters = 0, len(convs) + 3, sum(conv.filters for conv in convs)
    if backbone := architecture.backbone:
        _, _, values, layers = backbone.work(seen)
        filters += round(1.3 * math.sqrt(params * layers))  # a layer has about its filters squared
    elif architecture.is_depthwise:
        values = macs // max(conv.filters for conv in convs)
    resizing = sum(
        after * min(before, 96 + 40 * before // after) for before, after in zip(shape[1:], seen[1:], strict=True)
    )
    resized = seen != shape
    return _Parts(Work(params, macs, values, layers), shape.size + seen.size * resized, filters, resizing * resized)


@dataclass(frozen=True)
class Footprints:
    machine: Machine
    shape: Shape
    int8_allowed: bool = True
    factors: dict[str, float] = field(default_factory=dict)  # measured over estimated, by kind of network

    def _can_quantise(self, architecture: Architecture) -> bool:
        return self.int8_allowed and self.factors.get(_key(architecture, True)) != _REFUSED

    def int8_is_quicker(self, architecture: Architecture) -> bool:
        return self._can_quantise(architecture) and architecture.int8_method != "weights"

    def int8_helps(self, architecture: Architecture, too_large: bool, too_slow: bool) -> bool:
        return self._can_quantise(architecture) if too_large else too_slow and self.int8_is_quicker(architecture)

    def latency(self, architecture: Architecture, int8: bool = False, views: int = 1) -> float:
        """Seconds for one image on one thread."""
        work, pixel_values, *_ = _parts(architecture, self.shape)
        int8 = int8 and architecture.int8_method != "weights"
        dense = (views * work.macs + _A_PARAMETER * work.params) * (_INT8_SHARE if int8 else 1)
        rest = (
            views * _A_DEPTHWISE_VALUE * work.depthwise_values + _A_LAYER * work.layers + _A_PIXEL_VALUE * pixel_values
        )
        factor = self.factors.get(_key(architecture, int8)) or self.factors.get(_key(architecture, False), 1.0)
        return factor * (dense + rest) / (0.75 * self.machine.export_macs)

    def size(self, architecture: Architecture, int8: bool = False) -> int:
        """In bytes. It errs on the high side."""
        work, _, filters, resizing = _parts(architecture, self.shape)
        method = architecture.int8_method if int8 else None
        weights = work.params + _FILTER_BYTES[method] * filters if method else 4 * work.params
        size = weights + 4 * resizing + _GRAPH_BYTES * (2 + bool(resizing)) + _LAYER_BYTES[method] * work.layers
        return round(size * self.factors.get(f"{_key(architecture, int8)} size", 1.0))

    def correct(self, architecture: Architecture, measured: Footprint, limit: float | None) -> None:
        """A later timing that is slower, but well within the limit, more likely shows a busy machine."""
        key, int8 = _key(architecture, measured.int8 and architecture.int8_method != "weights"), measured.int8
        earlier, self.factors[key] = self.factors.get(key), 1.0
        self.factors[key] = _MARGIN * measured.latency / self.latency(architecture, int8)
        if earlier is not None and (earlier == _REFUSED or _LAST_MARGIN * measured.latency <= (limit or math.inf)):
            self.factors[key] = min(earlier, self.factors[key])
        if (excess := measured.size / self.size(architecture, int8)) > 1:
            key = f"{_key(architecture, int8)} size"
            self.factors[key] = self.factors.get(key, 1.0) * excess * 1.01

    def refuse_int8(self, architecture: Architecture) -> None:
        """For all of its kind."""
        self.factors[_key(architecture, True)] = _REFUSED


def _key(architecture: Architecture, int8: bool) -> str:
    return kind_of(architecture) + " int8" * int8
