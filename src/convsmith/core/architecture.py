"""A network as an immutable value with a text form: `Conv(64,3,1) Pool(3,2) Softmax(10)`."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from convsmith.core import layers as L
from convsmith.core.backbones import BACKBONES
from convsmith.core.errors import InputError, suggestion

_KINDS = {
    name.lower(): kind
    for name, kind in vars(L).items()
    if isinstance(kind, type) and issubclass(kind, L.Layer) and kind not in (L.Layer, L.Block)
}
_DEEPEST_NESTING = 20


@dataclass(frozen=True)
class Architecture:
    layers: L.Chain

    @classmethod
    def parse(cls, text: str) -> "Architecture":
        """Read the notation. Letter case, spaces and commas between layers don't matter."""
        tokens = deque(re.findall(r"[()|]|[^\s(),|]+", text))
        layers = _read_chain(tokens, 0)
        if tokens:
            raise InputError(f"architecture '{text}': unexpected '{tokens[0]}'")
        return cls(layers)

    def __str__(self) -> str:
        return L.chain_text(self.layers)

    def __iter__(self) -> Iterator[L.Layer]:
        return L.walk(self.layers)

    def cost(self, shape: L.Shape) -> L.Cost:
        return L.chain_cost(self.layers, shape)

    @property
    def members(self) -> list["Architecture"]:
        """The networks of an ensemble, or this one alone."""
        first = self.layers[0]
        return list(map(Architecture, first.branches)) if isinstance(first, L.Ensemble) else [self]

    @classmethod
    def ensemble(cls, members: list["Architecture"]) -> "Architecture":
        return members[0] if len(members) == 1 else cls((L.Ensemble(tuple(m.layers for m in members)),))

    @property
    def backbone(self) -> L.Pretrained | None:
        return next((layer for layer in self if isinstance(layer, L.Pretrained)), None)

    @property
    def volume(self) -> L.Volume | None:
        return next((layer for layer in self.layers if isinstance(layer, L.Volume)), None)

    @property
    def is_transformer(self) -> bool:
        return bool(self.backbone and BACKBONES[self.backbone.name].patch)

    @property
    def is_depthwise(self) -> bool:
        """In any of its layers."""
        cuts = BACKBONES[self.backbone.name].cuts.values() if self.backbone else ()
        return any(cut.depthwise_values for cut in cuts) or any(isinstance(layer, L.Separable) for layer in self)

    @property
    def takes_any_size(self) -> bool:
        """Its weights don't depend on the image's size, so it can be trained on crops."""
        if self.backbone:
            return not BACKBONES[self.backbone.name].tile_side
        return not self.volume and any(isinstance(layer, L.GlobalAvg) for layer in self.layers)

    @property
    def int8_method(self) -> Literal["tokens", "weights", "static"]:
        """Depthwise layers lose much with int8 activations, and gain little speed, so only their weights shrink."""
        return "tokens" if self.is_transformer else "weights" if self.is_depthwise else "static"

    def input_shape(self, shape: L.Shape) -> L.Shape:
        """What its first real layer sees of images of this shape."""
        return L.chain_cost(self.layers[:1], shape).shape if isinstance(self.layers[0], L.Resize) else shape

    def edited(self, edit: Callable[[L.Layer], L.Layer]) -> "Architecture":
        """A copy with `edit` applied to every layer that isn't a block."""

        def apply(layer: L.Layer) -> L.Layer:
            if isinstance(layer, L.Block):
                return replace(layer, branches=tuple(tuple(map(apply, chain)) for chain in layer.branches))
            return edit(layer)

        return Architecture(tuple(map(apply, self.layers)))

    def widened(self, factor: float) -> "Architecture":
        def scale(layer: L.Layer) -> L.Layer:
            if not isinstance(layer, L.Conv):
                return layer
            return replace(layer, filters=L.round_width(layer.filters * factor))

        return self if factor == 1 else self.edited(scale)

    def takes(self, shape: L.Shape) -> bool:
        """False if its layers don't fit together. An edit can do that to a block whose width another layer fixes."""
        try:
            self.cost(shape)
        except InputError:
            return False
        return True

    def check(self, shape: L.Shape, classes: int) -> None:
        """Refuse a network that can't classify images of this shape."""
        for member in self.members:
            *body, last = member.layers
            if last != L.Softmax(classes):
                raise InputError(f"the architecture must end in Softmax({classes}): one output for each class or value")
            for place, layer in enumerate(L.walk(tuple(body))):
                leads = place == 0 or (place == 1 and isinstance(body[0], L.Resize))
                if isinstance(layer, L.Softmax | L.Ensemble) or (isinstance(layer, L.Resize) and place):
                    raise InputError(f"{layer} can't stand in the middle of a network")
                if isinstance(layer, L.Pretrained | L.Whiten | L.Volume) and not leads:
                    raise InputError(f"{layer} must come first, or straight after Resize")
        if len(self.layers) > 1 and isinstance(self.layers[0], L.Ensemble):
            raise InputError("nothing may follow Ensemble(...)")
        self.cost(shape)


def _read_chain(tokens: deque[str], nesting: int) -> L.Chain:
    if nesting > _DEEPEST_NESTING:
        raise InputError(f"architecture: blocks nest more than {_DEEPEST_NESTING} deep")
    layers = []
    while tokens and tokens[0].lower() in _KINDS:
        layers.append(_read_layer(tokens, nesting))
    if tokens and tokens[0][0].isalpha():
        raise InputError(f"architecture: no layer '{tokens[0]}'. {suggestion(tokens[0], _KINDS)}")
    if not layers:
        raise InputError("architecture: expected a layer, such as Conv(64,3,1)")
    return tuple(layers)


def _read_layer(tokens: deque[str], nesting: int) -> L.Layer:
    kind = _KINDS[tokens.popleft().lower()]
    arguments: list[Any] = []
    if _take(tokens, "("):
        if issubclass(kind, L.Block):
            branches = [_read_chain(tokens, nesting + 1)]
            while _take(tokens, "|"):
                branches.append(_read_chain(tokens, nesting + 1))
            arguments.append(tuple(branches))
        while tokens and tokens[0] not in "()|":
            arguments.append(_scalar(tokens.popleft()))
        if not _take(tokens, ")"):
            raise InputError(f"architecture: {kind.__name__}( lacks its closing bracket")
    try:
        return kind(*arguments)
    except TypeError:
        names = ",".join(field.name for field in fields(kind))
        raise InputError(f"architecture: write {kind.__name__}({names})") from None


def _take(tokens: deque[str], expected: str) -> bool:
    return bool(tokens) and tokens[0] == expected and bool(tokens.popleft())


def _scalar(token: str) -> int | float | str:
    for number in (int, float):
        with suppress(ValueError):
            return number(token)
    return token.lower()
