"""Q-learning with an epsilon schedule and experience replay: section 3 of the Q paper."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import count
from random import Random
from typing import Any, NamedTuple

import numpy as np

from convsmith.core.config import Config, QLearning
from convsmith.spaces.base import Decision, Point, Space, Step
from convsmith.strategies.base import Proposal, Strategy


def scheduled_epsilon(settings: QLearning, progress: float) -> float:
    progress, final = min(max(progress, 0.0), 1.0), settings.final_epsilon
    if settings.schedule == "table":
        models = progress * sum(length for _, length in settings.table) + 1e-6
        for epsilon, length in settings.table:
            if (models := models - length) < 0:
                return epsilon
        return settings.table[-1][0]
    if settings.schedule == "exponential":
        return float(final**progress)
    return 1 - (1 - final) * (min(4 * progress, 1) if settings.schedule == "fast" else progress)


class EpsilonGreedy(Strategy):
    """Takes each decision at random with chance epsilon, and otherwise by its value."""

    def values(self, decision: Decision, steps: Sequence[Step]) -> Sequence[float]:
        raise NotImplementedError

    def epsilon(self, progress: float) -> float:
        return round(scheduled_epsilon(self.config.qlearning, progress), 4)

    def greedy(self) -> Point[Any]:
        return self.act(Random(self.config.seed), 0.0)

    def act(self, rng: Random, epsilon: float, jitter: float = 0.0) -> Point[Any]:
        def policy(decision: Decision, steps: Sequence[Step]) -> Any:
            if rng.random() < epsilon:
                return decision.random(rng)
            values = [value + rng.gauss(0, jitter) for value in self.values(decision, steps)]
            top = max(values)
            ties = [option for option, value in zip(decision.options, values, strict=True) if value == top]
            return decision.around(rng.choice(ties), rng)

        return self.space.walk(policy)

    def candidates(self, rng: Random, progress: float) -> Iterator[Point[Any]]:
        """Each further draw means that the last was a repeat, so it looks further from the greedy choice."""
        epsilon, jitter = self.epsilon(progress), self.config.qlearning.jitter
        for draw in count():
            yield self.act(rng, epsilon + 0.02 * max(0, draw - 20), jitter * 1.15**draw)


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

    def candidates(self, rng: Random, progress: float) -> Iterator[Point[Any]]:
        """A table can't see that decisions interact, so some episodes follow the best one with one change."""
        if self.results and rng.random() < self.settings.near_best * (1 - self.epsilon(progress)):
            for best in self.best(3):
                untried = filter(self.is_new, self.space.neighbours(best, rng))
                yield from sorted(untried, key=lambda point: -self._worth(point) - rng.gauss(0, self.settings.jitter))
        yield from super().candidates(rng, progress)

    def _worth(self, point: Point[Any]) -> float:
        return self._gain(self._moves(point))

    def _moves(self, point: Point[Any]) -> list[_Move]:
        return [_Move(self.table[self._state(d)], d.options[d.index(value)], d.options) for d, value in point.steps]

    def _gain(self, episode: list[_Move]) -> float:
        """How far its steps' values have risen, in all."""
        initial = self.settings.initial_q
        return sum([values.get(action, initial) - initial for values, action, _ in episode])

    def register(self, proposal: Proposal) -> None:
        self.memory += [self._episode_of[self.proposed[place].candidate] for place in proposal.repeats]
        super().register(proposal)

    def tell(self, point: Point[Any], score: float | None) -> None:
        super().tell(point, score)
        newest = self._episode_of[point.candidate] = len(self._episodes)
        self._episodes.append(self._moves(point))
        self.memory.append(newest)
        rewards = self._rewards()
        rng = Random(f"{self.config.seed}/replay/{newest}")
        learn = self._bellman if self.settings.update == "bellman" else self._shared
        for episode in (newest, *rng.choices(self.memory, k=self.settings.replays)):
            learn(self._episodes[episode], float(rewards[episode]))

    def _rewards(self) -> Sequence[float] | np.ndarray:
        if self.settings.reward == "rank":
            return self.ranks() ** 2  # differences among the best matter most
        worst = min([0.0, *(score for _, score in self.results if score > -math.inf)])
        return [max(score, worst) for _, score in self.results]

    def _bellman(self, episode: list[_Move], reward: float) -> None:
        """The paper's update, from the last step to the first. Only the last has a reward."""
        alpha, initial, target = self.settings.alpha, self.settings.initial_q, reward
        for values, action, options in reversed(episode):
            values[action] = (1 - alpha) * values.get(action, initial) + alpha * target
            target = self.settings.gamma * max([values.get(option, initial) for option in options])

    def _shared(self, episode: list[_Move], reward: float) -> None:
        """The steps' values add up to the reward, so that none is blamed for what another did."""
        initial = self.settings.initial_q
        error = reward - initial - self._gain(episode)
        for values, action, _ in episode:
            values[action] = values.get(action, initial) + self.settings.alpha * error / len(episode)
