"""The default space: the spaces of all families, side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

from convsmith.core.work import Problem
from convsmith.spaces.base import Choose
from convsmith.spaces.networks import Candidate, NetworkSpace


class RaceSpace(NetworkSpace):
    """The first decision is which of the spaces to go on in."""

    def __init__(self, problem: Problem, spaces: Mapping[str, NetworkSpace]) -> None:
        super().__init__(problem)
        self._spaces, self.sizes = spaces, [name for space in spaces.values() for name in space.sizes]

    def design(self, choose: Choose) -> Candidate:
        return self._spaces[choose("origin", tuple(self._spaces))].design(choose)

    def starts(self) -> Sequence[Mapping[str, Any]]:
        """Each space's leading ones, then the rest."""
        starts = [
            (place >= space.leading_starts, {"origin": origin, **start})
            for origin, space in self._spaces.items()
            for place, start in enumerate(space.starts())
        ]
        return [start for _, start in sorted(starts, key=lambda pair: pair[0])]
