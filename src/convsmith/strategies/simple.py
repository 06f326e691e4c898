"""The strategies that need no model: random, grid and regularised evolution."""

from collections.abc import Iterator
from random import Random
from typing import Any

from convsmith.spaces.base import Point
from convsmith.strategies.base import Strategy


class RandomSearch(Strategy):
    def candidates(self, rng: Random, progress: float) -> Iterator[Point[Any]]:
        return self.random_points(rng)


class StartsAlone(Strategy):
    """A control: what the plan makes of the space's strong starts, with no search."""

    exhaustive = False

    def candidates(self, rng: Random, progress: float) -> Iterator[Point[Any]]:
        if not self.results and not any(self.space.allows(start.candidate) for start in self._starts):
            yield from self.random_points(rng)  # or there would be no model


class Grid(Strategy):
    draws = 20_000
    uses_starts = False

    def candidates(self, rng: Random, progress: float) -> Iterator[Point[Any]]:
        return self.space.enumerate(self.proposed[-1] if self.proposed else None)

    def random_points(self, rng: Random) -> Iterator[Point[Any]]:
        """Only for when limits rule out a long stretch of the grid, so these stay on it."""
        while True:
            yield self.space.walk(lambda decision, _: rng.choice(decision.options))


class Evolution(Strategy):
    """Real et al. 2019: mutate the best of a sample of the population, in which the oldest die."""

    population = 20
    sample = 10
    founders = 10

    def candidates(self, rng: Random, progress: float) -> Iterator[Point[Any]]:
        living = self.results[-self.population :]
        while len(living) >= self.founders:
            parent, _ = max(rng.sample(living, self.sample), key=lambda result: result[1])
            decision, value = rng.choice(parent.steps)
            others = [option for option in decision.options if option != value or decision.range]
            yield self.space.complete(parent.answers | {decision.name: decision.around(rng.choice(others), rng)}, rng)
