"""Progressive search, after Liu et al. 2018: simple to complex, with a predictor that picks what to expand."""

from collections.abc import Iterator
from itertools import islice
from random import Random
from typing import Any

from convsmith.spaces.base import Point
from convsmith.strategies.bayes import ModelBased

_BEAM = 24
_GROWN_BY = 0.3  # the progress at which every decision is open


class Progressive(ModelBased):
    """At level n, the first n decisions are open and the rest take their simplest option."""

    def candidates(self, rng: Random, progress: float) -> Iterator[Point[Any]]:
        deepest = max(len(point.steps) for point in islice(self.random_points(rng), 20))
        level = 1 + int(deepest * progress / _GROWN_BY)
        predict = self.predictor() if self.informed else None
        beam = [self.space.complete({})]
        for depth in range(deepest):
            grown = list(
                {child.candidate: child for point in beam for child in self._expanded(point, depth, rng)}.values()
            )
            rng.shuffle(grown)
            if predict:
                mean, deviation = predict(grown)
                grown = [grown[place] for place in (-mean - deviation).argsort(kind="stable")]
            if depth + 1 >= min(level, deepest):  # once a level is used up, the next one opens
                yield from grown
            beam = grown[:_BEAM]

    def _expanded(self, point: Point[Any], depth: int, rng: Random) -> list[Point[Any]]:
        if depth >= len(point.steps):
            return [point]
        fixed = {decision.name: value for decision, value in point.steps[:depth]}
        decision, _ = point.steps[depth]
        return [self.space.complete(fixed | {decision.name: decision.around(o, rng)}) for o in decision.options]
