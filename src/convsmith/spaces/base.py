"""A space is a sequence of decisions, so every strategy works on every space."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from convsmith.core.errors import InputError
from convsmith.core.ranges import Range

T = TypeVar("T", bound=Hashable)


class Decision(NamedTuple):
    name: str  # the same choice has the same name in every candidate
    options: tuple[Any, ...]  # numbers, strings or booleans, simplest first
    state: Hashable = None  # the Q paper's state, where it differs from the name
    range: Range | None = None  # if set, the options are its grid

    def index(self, value: Any) -> int:  # type: ignore[override]
        """The place of the option that is, or lies nearest to, the value."""
        if (span := self.range) is None:
            return self.options.index(value)
        return min(range(len(self.options)), key=lambda i: abs(span.position(self.options[i]) - span.position(value)))

    def random(self, rng: Random) -> Any:
        return self.range.at(rng.random()) if self.range else rng.choice(self.options)

    def around(self, value: Any, rng: Random) -> Any:
        """The option itself, or for a range a value within about one grid step."""
        if self.range is None:
            return value
        return self.range.at(self.range.position(value) + (rng.random() - 0.5) / (len(self.options) - 1))

    def accepts(self, value: Any) -> bool:
        if self.range:
            return isinstance(value, int | float) and self.range.low <= value <= self.range.high
        return value in self.options


class Choose(Protocol):
    def __call__(self, name: str, options: Sequence[Any] | Range, state: Hashable = None) -> Any: ...


Step = tuple[Decision, Any]
Policy = Callable[[Decision, Sequence[Step]], Any]  # the next decision and the steps so far


@dataclass(frozen=True)
class Point(Generic[T]):
    steps: tuple[Step, ...]
    candidate: T

    @property
    def answers(self) -> dict[str, Any]:
        return {decision.name: value for decision, value in self.steps}


class Space(ABC, Generic[T]):
    sizes: Sequence[str] = ()  # decisions to lower, in this order, when a start breaks a limit

    @abstractmethod
    def design(self, choose: Choose) -> T:
        """Build one candidate, calling `choose` for each decision. Equal candidates count as one."""

    def allows(self, candidate: T) -> bool:
        """A candidate that breaks a limit is rejected untrained."""
        return True

    def starts(self) -> Sequence[Mapping[str, Any]]:
        """Answers known to be strong, which are tried first."""
        return ()

    def walk(self, policy: Policy) -> Point[T]:
        steps: list[Step] = []

        def choose(name: str, options: Sequence[Any] | Range, state: Hashable = None) -> Any:
            if isinstance(options, Range):
                decision = Decision(name, options.grid, state, options)
            else:
                decision = Decision(name, tuple(options), state)
            if not decision.options:
                raise InputError(f"the decision '{name}' has no options")
            if len(decision.options) == 1:
                return decision.options[0]
            steps.append((decision, policy(decision, steps)))
            return steps[-1][1]

        candidate = self.design(choose)
        return Point(tuple(steps), candidate)

    def complete(self, partial: Mapping[str, Any], rng: Random | None = None) -> Point[T]:
        """Keep the answers that still apply. The rest are random, or without `rng` the simplest."""

        def policy(decision: Decision, _: Sequence[Step]) -> Any:
            if decision.name in partial and decision.accepts(partial[decision.name]):
                return partial[decision.name]
            return decision.random(rng) if rng else decision.options[0]

        return self.walk(policy)

    def neighbours(self, point: Point[T], rng: Random) -> Iterator[Point[T]]:
        """Each point that differs in one answer."""
        answers = point.answers
        for decision, value in point.steps:
            for option in decision.options:
                if option != value or decision.range:
                    yield self.complete(answers | {decision.name: decision.around(option, rng)}, rng)

    def enumerate(self, after: Point[T] | None = None) -> Iterator[Point[T]]:
        """Every point in order, as an odometer counts."""
        point = self._next(after) if after else self.complete({})
        while point:
            yield point
            point = self._next(point)

    def _next(self, point: Point[T]) -> Point[T] | None:
        for place in reversed(range(len(point.steps))):
            decision, value = point.steps[place]
            if (following := decision.index(value) + 1) < len(decision.options):
                kept = {earlier.name: answer for earlier, answer in point.steps[:place]}
                return self.complete(kept | {decision.name: decision.options[following]})
        return None
