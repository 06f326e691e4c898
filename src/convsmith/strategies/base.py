"""Ask and tell. A strategy is a function of its seed and of the events so far, in their order."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from random import Random
from typing import Any

import numpy as np

from convsmith.core.config import Config
from convsmith.spaces.base import Point, Space

_RANDOM_DRAWS = 300
_LONGEST_SCAN = 3000


@dataclass(frozen=True)
class Proposal:
    point: Point[Any]
    epsilon: float | None = None
    repeats: tuple[int, ...] = ()  # earlier proposals, by their place, that were drawn again on the way


class Strategy(ABC):
    """Subclass it, and write `candidates`. It proposes points of `space`, and `config` has the seed and its section."""

    draws: int | None = 100  # of its own, before it falls back on random ones
    uses_starts = True
    exhaustive = True  # when it has no candidate of its own left, it goes on with any other

    def __init__(self, space: Space[Any], config: Config | None = None) -> None:
        self.space, self.config = space, config or Config()
        self.proposed: list[Point[Any]] = []
        self.results: list[tuple[Point[Any], float]] = []  # in the order told; a failure is -inf
        self._places: dict[Hashable, int] = {}
        self._told: set[Hashable] = set()
        self._starts = [space.complete(answers) for answers in space.starts()] if self.uses_starts else []

    @abstractmethod
    def candidates(self, rng: Random, progress: float) -> Iterator[Point[Any]]:
        """Points in order of preference. The first that is new and allowed is proposed.

        Anything that this changes in the strategy must follow from `results` alone, or a resumed run would differ.
        """

    def epsilon(self, progress: float) -> float | None:
        return None

    def greedy(self, tried: bool = False) -> Point[Any] | None:
        """What the learned policy would pick with no exploration, of all points or of those `tried`.

        None if there is no such policy, or too few results to have learned it from.
        """
        return None

    def learned(self) -> dict[str, Any]:
        """Its view of the results, as JSON for the report."""
        return {}

    def ask(
        self, progress: float, worthwhile: Callable[[Any], bool] | None = None, patience: int = 1, last: bool = False
    ) -> Proposal | None:
        """The next point to try, or None when none is left. `progress` runs from 0 to 1.

        It also gives up once `worthwhile` has refused every start and `patience` other candidates. The `last` trial
        goes to the greedy policy, if that is still untried.
        """
        return next(self.proposals(progress, worthwhile, patience, last), None)

    def proposals(
        self, progress: float, worthwhile: Callable[[Any], bool] | None = None, patience: int = 1, last: bool = False
    ) -> Iterator[Proposal]:
        """As `ask`, and then on down the same order of preference."""
        refused: set[Hashable] = set()
        rng = Random(f"{self.config.seed}/{len(self.proposed)}")
        repeats: list[int] = []

        def own() -> Iterator[Point[Any]]:
            for point in islice(self.candidates(rng, progress), self.draws):
                if point.candidate in self._told:
                    repeats.append(self._places[point.candidate])
                yield point

        by_chance = islice(self.random_points(rng), _RANDOM_DRAWS)
        in_order = islice(self.space.enumerate(), len(self.proposed) + _LONGEST_SCAN)
        answer = filter(None, [self.greedy()] if last else ())
        for point in chain(answer, self._starts, own(), *((by_chance, in_order) if self.exhaustive else ())):
            if self.is_new(point) and point.candidate not in refused and self.space.allows(point.candidate):
                if worthwhile and not worthwhile(point.candidate):
                    refused.add(point.candidate)
                    if len(refused - {start.candidate for start in self._starts}) >= patience:
                        return
                    continue
                proposal = Proposal(point, self.epsilon(progress), tuple(repeats))
                self.register(proposal)
                repeats.clear()
                yield proposal

    def register(self, proposal: Proposal) -> None:
        """Note a proposal. A resumed run calls this in place of `ask`."""
        self._places[proposal.point.candidate] = len(self.proposed)
        self.proposed.append(proposal.point)

    def tell(self, point: Point[Any], score: float | None) -> None:
        """Higher is better. None, or a score that isn't finite, is a failure."""
        self._told.add(point.candidate)
        self.results.append((point, score if score is not None and math.isfinite(score) else -math.inf))

    def is_start(self, candidate: Hashable) -> bool:
        return any(start.candidate == candidate for start in self._starts)

    def is_new(self, point: Point[Any]) -> bool:
        return point.candidate not in self._places

    @property
    def pending(self) -> list[Point[Any]]:
        return [point for point in self.proposed if point.candidate not in self._told]

    def random_points(self, rng: Random) -> Iterator[Point[Any]]:
        while True:
            yield self.space.complete({}, rng)

    def ranks(self, count: int | None = None) -> np.ndarray:
        """The first `count` results' ranks among themselves, between 0 and 1. Ties share a rank."""
        scores = np.array([score for _, score in self.results[:count]])
        ordered = np.sort(scores)
        return (ordered.searchsorted(scores) + ordered.searchsorted(scores, "right")) / (2 * len(scores))

    def best(self, count: int) -> list[Point[Any]]:
        return [point for point, _ in sorted(self.results, key=lambda result: -result[1])[:count]]
