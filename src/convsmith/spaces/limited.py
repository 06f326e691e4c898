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
        return self._space.starts()
