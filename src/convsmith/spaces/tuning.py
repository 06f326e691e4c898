"""The tune stage's space: one network, with its widths and training values open."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from convsmith.core import layers as L
from convsmith.core.architecture import Architecture
from convsmith.core.config import checked
from convsmith.core.errors import InputError, suggestion
from convsmith.core.ranges import Range
from convsmith.core.recipe import Recipe
from convsmith.spaces.base import Choose, Space
from convsmith.spaces.networks import Candidate

Ranges = Mapping[str, Sequence[Any] | Range]
_OF_THE_NETWORK = ("width", "filters1", "kernel", "dense", "dropout")


class TuningSpace(Space[Candidate]):
    def __init__(self, winner: Candidate, ranges: Ranges) -> None:
        self._winner, self._ranges = winner, ranges

    def design(self, choose: Choose) -> Candidate:
        architecture, recipe = self._winner.architecture, dict(self._winner.recipe)
        for name, options in self._ranges.items():
            value = choose(name, options)
            if name in Recipe.model_fields:
                recipe[name] = value
            else:
                architecture = _with_value(architecture, name, value)
        return Candidate(architecture, tuple(recipe.items()))


def check_ranges(ranges: Ranges) -> None:
    """Refuse a wrong name or value now, and not when the find stage is over."""
    example = Architecture.parse("Conv(8,3,1) Dense(8) Softmax(2)")
    for name, options in ranges.items():
        for value in options.grid if isinstance(options, Range) else options:
            if name in Recipe.model_fields:
                try:
                    checked(Recipe, {name: value})
                except InputError as error:
                    raise InputError(f"tune.{str(error).removeprefix('--')}") from None
            elif isinstance(value, str) or value < 0:
                raise InputError(f"tune.{name}: {value!r} is not a size or a rate")
            else:
                _with_value(example, name, value)


def _with_value(architecture: Architecture, name: str, value: float) -> Architecture:
    if name == "width":
        return architecture.widened(value)
    if name == "kernel":
        return architecture.edited(lambda x: replace(x, kernel=round(value)) if isinstance(x, L.Conv) else x)
    if name == "dense":
        return architecture.edited(lambda x: L.Dense(round(value)) if isinstance(x, L.Dense) else x)
    if name == "dropout":
        dropout = L.Dropout(round(value, 3))
        if not any(isinstance(layer, L.Dropout) for layer in architecture):
            return Architecture((*architecture.layers[:-1], dropout, architecture.layers[-1]))
        return architecture.edited(lambda x: dropout if isinstance(x, L.Dropout) else x)
    if match := re.fullmatch(r"filters(\d+)", name):
        return _with_block_filters(architecture, int(match[1]), round(value))
    raise InputError(f"tune: nothing is called '{name}'. {suggestion(name, [*_OF_THE_NETWORK, *Recipe.model_fields])}")


def _with_block_filters(architecture: Architecture, wanted: int, filters: int) -> Architecture:
    """A new block begins wherever the map shrinks."""
    block, begun = 1, False

    def edit(layer: L.Layer) -> L.Layer:
        nonlocal block, begun
        if begun and getattr(layer, "stride", 1) * getattr(layer, "pool", 1) > 1:
            block, begun = block + 1, False
        if not isinstance(layer, L.Conv):
            return layer
        begun = True
        return replace(layer, filters=filters) if block == wanted else layer

    return architecture.edited(edit)
