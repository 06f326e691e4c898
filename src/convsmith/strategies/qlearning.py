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

_LOOK_AHEADS = 20  # episodes near the best steps, beside the neighbours of the best results
_SNAPSHOT_GROWTH = 1.6  # of the number of results, from one record of the policy to the next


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

    def __init__(self, space: Space[Any], config: Config | None = None) -> None:
        super().__init__(space, config)
        self._policies: list[tuple[int, dict[str, Any]]] = []  # the greedy answers after so many results

    def values(self, decision: Decision, steps: Sequence[Step]) -> Sequence[float]:
        raise NotImplementedError

    def epsilon(self, progress: float) -> float:
        return round(scheduled_epsilon(self.config.qlearning, progress), 4)

    def greedy(self, tried: bool = False) -> Point[Any] | None:
        """It needs as many results as there are values to choose among on its way."""
        point = self._greedy(tried) if self.results else None
        return point if point and len(self.results) >= sum(len(step[0].options) for step in point.steps) else None

    def _greedy(self, tried: bool) -> Point[Any]:
        """A step's value is only its share of the reward, so whole episodes are compared.

        One that was tried is worth its reward, which is where replay would take it if the state were the whole prefix.
        """
        best, rng = self.best(3), Random(self.config.seed)
        if tried:
            return best[0]
        hopeful = [self.act(rng, 0.0, jitter) for jitter in np.linspace(0, 0.3, _LOOK_AHEADS)]
        hopeful += [point for parent in best for point in self.space.neighbours(parent, rng)]
        worth = [(float(max(self._rewards())), best[0])]
        for point in filter(self.is_new, hopeful):
            if self.space.allows(point.candidate):
                worth.append((self.expected_reward(point), point))
        return max(worth, key=lambda pair: pair[0])[1]

    def expected_reward(self, point: Point[Any]) -> float:
        raise NotImplementedError

    def _rewards(self) -> Sequence[float] | np.ndarray:
        return self.ranks() ** 2  # differences among the best matter most

    def _values_along(self, point: Point[Any]) -> list[float]:
        steps = point.steps
        return [self.values(own, steps[:place])[own.index(value)] for place, (own, value) in enumerate(steps)]

    def tell(self, point: Point[Any], score: float | None) -> None:
        super().tell(point, score)
        self.learn()
        if len(self.results) >= _SNAPSHOT_GROWTH * (self._policies[-1][0] if self._policies else 0):
            self._policies.append((len(self.results), self._greedy(False).answers))

    def learn(self) -> None:
        """From the newest result."""

    def learned(self) -> dict[str, Any]:
        steps = self._greedy(True).steps if self.results else ()
        values = [
            {"decision": own.name, "options": own.options, "values": self.values(own, steps[:place]), "taken": value}
            for place, (own, value) in enumerate(steps)
        ]
        return {"values": values, "policies": self._policies}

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
                untried, jitter = filter(self.is_new, self.space.neighbours(best, rng)), self.settings.jitter
                yield from sorted(untried, key=lambda own: -self.expected_reward(own) - rng.gauss(0, jitter))
        yield from super().candidates(rng, progress)

    def _greedy(self, tried: bool) -> Point[Any]:
        """Under the Bellman update, a value holds the later steps already."""
        if self.settings.update != "bellman":
            return super()._greedy(tried)
        if tried:
            return max((point for point, _ in self.results), key=self._values_along)
        return self.act(Random(self.config.seed), 0.0)

    def expected_reward(self, point: Point[Any]) -> float:
        return self.settings.initial_q + self._gain(self._moves(point))

    def _moves(self, point: Point[Any]) -> list[_Move]:
        return [_Move(self.table[self._state(d)], d.options[d.index(value)], d.options) for d, value in point.steps]

    def _gain(self, episode: list[_Move]) -> float:
        """How far its steps' values have risen, in all."""
        initial = self.settings.initial_q
        return sum([values.get(action, initial) - initial for values, action, _ in episode])

    def register(self, proposal: Proposal) -> None:
        self.memory += [self._episode_of[self.proposed[place].candidate] for place in proposal.repeats]
        super().register(proposal)

    def learn(self) -> None:
        point, _ = self.results[-1]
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
            return super()._rewards()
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
