"""Any space, less the candidates that break a limit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from convsmith.spaces.base import Choose, Space, T


class Limited(Space[T]):
    def __init__(self, space: Space[T], fits: Callable[[T], bool]) -> None:
        self._space, self._fits = space, fits

    def design(self, choose: Choose) -> T:
        return self._space.design(choose)

    def allows(self, candidate: T) -> bool:
        return self._space.allows(candidate) and self._fits(candidate)

    def starts(self) -> Sequence[Mapping[str, Any]]:
        return [self._shrunk(start) for start in self._space.starts()]

    def _shrunk(self, start: Mapping[str, Any]) -> Mapping[str, Any]:
        """A start that breaks a limit is made smaller in one decision, until it fits."""
        point = self.complete(start)
        sizes = [step for name in self._space.sizes for step in point.steps if step[0].name == name]
        smaller = [
            {decision.name: option} for decision, value in sizes for option in decision.options[::-1] if option < value
        ]
        tries = ({**start, **change} for change in ({}, *smaller))
        return next((answers for answers in tries if self.allows(self.complete(answers).candidate)), start)
