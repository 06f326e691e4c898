"""Q-learning with an epsilon schedule and experience replay: section 3 of the Q paper."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

from convsmith.core.config import Config, QLearning
from convsmith.spaces.base import Decision, Point, Space, Step
from convsmith.strategies.base import Proposal, Strategy


def scheduled_epsilon(settings: QLearning, progress: float) -> float:
    progress, final = min(max(progress, 0.0), 1.0), settings.final_epsilon
    if settings.schedule == "table":
        models = progress * sum(count for _, count in settings.table) + 1e-6
        return next(
            (epsilon for epsilon, count in settings.table if (models := models - count) < 0), settings.table[-1][0]
        )
    if settings.schedule == "exponential":
        return float(final**progress)
    return 1 - (1 - final) * (min(4 * progress, 1) if settings.schedule == "fast" else progress)


class EpsilonGreedy(Strategy):
    """Takes each decision at random with chance epsilon, and otherwise by its value."""

    def values(self, decision: Decision, steps: Sequence[Step]) -> Sequence[float]:
        raise NotImplementedError

    def epsilon(self, progress: float) -> float:
        return round(scheduled_epsilon(self.config.qlearning, progress), 4)

    def act(self, rng: Random, epsilon: float) -> Point[Any]:
        def policy(decision: Decision, steps: Sequence[Step]) -> Any:
            if rng.random() < epsilon:
                return decision.random(rng)
            values = self.values(decision, steps)
            top = max(values)
            ties = [option for option, value in zip(decision.options, values, strict=True) if value == top]
            return decision.around(rng.choice(ties), rng)

        return self.space.walk(policy)

    def candidates(self, rng: Random, progress: float) -> Iterator[Point[Any]]:
        epsilon = self.epsilon(progress)
        for _ in range(20):
            yield self.act(rng, epsilon)
        while True:  # everything near the greedy choice has been tried, so look further out
            epsilon += 0.02
            yield self.act(rng, epsilon)


class _Move(NamedTuple):
    values: dict[Any, float]  # the Q table's row for the state
    action: Any
    options: tuple[Any, ...]


class TabularQ(EpsilonGreedy):
    def __init__(self, space: Space[Any], config: Config | None = None) -> None:
        super().__init__(space, config)
        self.settings = self.config.qlearning
        self.table: dict[Hashable, dict[Any, float]] = defaultdict(dict)
        self.memory: list[int] = []  # places in `results`; a repeat is listed again
        self._episodes: list[list[_Move]] = []
        self._episode_of: dict[Hashable, int] = {}

    def _state(self, decision: Decision) -> Hashable:
        return (decision.name, decision.state) if self.settings.state == "layer" else decision.name

    def values(self, decision: Decision, steps: Sequence[Step]) -> Sequence[float]:
        row = self.table[self._state(decision)]
        return [row.get(option, self.settings.initial_q) for option in decision.options]

    def register(self, proposal: Proposal) -> None:
        self.memory += [self._episode_of[self.proposed[place].candidate] for place in proposal.repeats]
        super().register(proposal)

    def tell(self, point: Point[Any], score: float | None) -> None:
        super().tell(point, score)
        newest = self._episode_of[point.candidate] = len(self._episodes)
        self._episodes.append(
            [_Move(self.table[self._state(d)], d.options[d.index(value)], d.options) for d, value in point.steps]
        )
        self.memory.append(newest)
        rewards = self._rewards()
        rng = Random(f"{self.config.seed}/replay/{newest}")
        for episode in (newest, *rng.choices(self.memory, k=self.settings.replays)):
            self._learn(self._episodes[episode], float(rewards[episode]))

    def _rewards(self) -> Any:
        if self.settings.reward == "rank":
            return self.ranks() ** 4  # only the best matter, so the rest are pressed together
        worst = min(0.0, *(score for _, score in self.results if score > -math.inf), 0.0)
        return [max(score, worst) for _, score in self.results]

    def _learn(self, episode: list[_Move], reward: float) -> None:
        """From the last step to the first. Only the last has a reward."""
        settings, target = self.settings, reward
        alpha, initial = settings.alpha, settings.initial_q
        for values, action, options in reversed(episode):
            values[action] = (1 - alpha) * values.get(action, initial) + alpha * target
            if settings.target == "bellman":
                target = max([values.get(option, initial) for option in options])
            target *= settings.gamma
