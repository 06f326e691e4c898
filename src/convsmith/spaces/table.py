"""The space of `optimize`: a dict of independent choices."""

from collections.abc import Iterable, Mapping
from typing import Any

from convsmith.core.errors import InputError
from convsmith.core.ranges import Range
from convsmith.spaces.base import Choose, Space


class TableSpace(Space[tuple[Any, ...]]):
    """Options may be any objects, so the decisions see a stand-in for each."""

    def __init__(self, choices: Mapping[str, Iterable[Any] | Range]) -> None:
        self._options: dict[str, tuple[Any, ...] | Range] = {}
        self._objects: dict[str, dict[Any, Any]] = {}
        for name, options in choices.items():
            if isinstance(options, Range):
                self._options[name] = options
                continue
            if isinstance(options, str) or not isinstance(options, Iterable):
                raise InputError(f"the space's '{name}' must be a list of options or a Range")
            # A set's order differs between processes, and the same seed must give the same search.
            listed = sorted(options, key=repr) if isinstance(options, set | frozenset) else options
            self._objects[name] = {}
            for place, option in enumerate(listed):
                if isinstance(option, int | float) and not isinstance(option, bool):
                    self._objects[name].setdefault(option, option)
                elif not any(_same(option, known) for known in self._objects[name].values()):
                    self._objects[name][f"#{place}"] = option
            self._options[name] = tuple(self._objects[name])

    def design(self, choose: Choose) -> tuple[Any, ...]:
        return tuple(choose(name, options) for name, options in self._options.items())

    def values(self, candidate: tuple[Any, ...]) -> dict[str, Any]:
        pairs = zip(self._options, candidate, strict=True)
        return {name: self._objects[name][answer] if name in self._objects else answer for name, answer in pairs}


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and (a == b) is True)
