"""Two strategies on one LSTM: a policy-gradient controller, and the Q paper's wished-for hybrid."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from convsmith.core.config import Config
from convsmith.spaces.base import Decision, Point, Space, Step
from convsmith.strategies.base import Strategy
from convsmith.strategies.qlearning import EpsilonGreedy

_TOKENS = 512  # options beyond this many share their vectors
_WIDTH = 32


class OptionScorer(nn.Module):
    """Reads the answers so far, and gives a number to each option of the next decision."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.answers = nn.Embedding(_TOKENS, _WIDTH)
            self.lstm = nn.LSTM(_WIDTH, _WIDTH, batch_first=True)
        self.options = nn.Parameter(torch.zeros(_TOKENS, _WIDTH + 1))  # the last column is a bias
        self._tokens: dict[tuple[str, Any], int] = {}  # 0 stands for the start, and for options not met yet
        self._remembered: dict[tuple[tuple[int, ...], ...], Tensor] = {}

    def meet(self, point: Point[Any]) -> None:
        """Call this before learning from a point."""
        self._remembered.clear()
        for decision, _ in point.steps:
            for option in decision.options:
                self._tokens.setdefault((decision.name, option), 1 + len(self._tokens) % (_TOKENS - 1))

    def _of(self, decision: Decision) -> list[int]:
        return [self._tokens.get((decision.name, option), 0) for option in decision.options]

    def _read(self, steps: Sequence[Step]) -> list[int]:
        return [0, *(self._of(decision)[decision.index(value)] for decision, value in steps)]

    def _score(self, read: Tensor, options: Tensor) -> Tensor:
        states = nn.functional.pad(self.lstm(self.answers(read))[0] / _WIDTH**0.5, (0, 1), value=1.0)
        return (states[..., None, :] * self.options[options]).sum(-1)

    @torch.no_grad()
    def next(self, decision: Decision, steps: Sequence[Step]) -> Tensor:
        key = read, options = tuple(self._read(steps)), tuple(self._of(decision))
        if key not in self._remembered:  # the draws of one proposal share most of their prefixes
            self._remembered[key] = self._score(torch.tensor([read]), torch.tensor([[options]]))[0, -1]
        return self._remembered[key]

    def along(self, points: Sequence[Point[Any]]) -> tuple[Tensor, Tensor, Tensor]:
        """Scores (point x step x option; -inf where there is no option), the options taken, and which steps exist."""
        length = max(len(point.steps) for point in points)
        breadth = max(len(decision.options) for point in points for decision, _ in point.steps)

        def padded(rows: list[Any], filler: Any, size: int = length) -> list[Any]:
            return rows + [filler] * (size - len(rows))

        absent = padded([0], -1, breadth)
        options = torch.tensor([padded([padded(self._of(d), -1, breadth) for d, _ in p.steps], absent) for p in points])
        read = torch.tensor([padded(self._read(point.steps[:-1]), 0) for point in points])
        taken = torch.tensor([padded([d.index(value) for d, value in point.steps], -1) for point in points])
        return (
            self._score(read, options).masked_fill(options < 0, -torch.inf),
            taken.clamp(min=0)[..., None],
            taken >= 0,
        )


class _Recurrent(Strategy):
    rate: float
    updates: int  # for each result

    def __init__(self, space: Space[Any], config: Config | None = None) -> None:
        super().__init__(space, config)
        self.network = OptionScorer(self.config.seed)
        self._optimiser = torch.optim.Adam(self.network.parameters(), self.rate, fused=True)
        self._learned = 0

    @abstractmethod
    def loss(self, ranks: Tensor, rng: Random) -> Tensor:
        """For one update, given the ranks of the results known at that time."""

    def points(self, places: Sequence[int]) -> list[Point[Any]]:
        return [self.results[place][0] for place in places]

    def catch_up(self) -> None:
        """Learn from each new result in turn, as if it had just come in."""
        while self._learned < len(self.results):
            self.network.meet(self.results[self._learned][0])
            self._learned += 1
            rng = Random(f"{self.config.seed}/learn/{self._learned}")
            ranks = torch.from_numpy(self.ranks(self._learned)).float()
            for _ in range(self.updates if self.results[0][0].steps else 0):
                self._optimiser.zero_grad()
                with torch.enable_grad():
                    self.loss(ranks, rng).backward()
                self._optimiser.step()


class Controller(_Recurrent):
    """Zoph and Le 2017: REINFORCE on the latest samples, with their mean as the baseline and an entropy bonus."""

    rate, updates = 0.03, 2
    window, entropy_bonus = 30, 0.02

    def loss(self, ranks: Tensor, rng: Random) -> Tensor:
        recent = range(len(ranks))[-self.window :]
        scores, taken, exists = self.network.along(self.points(recent))
        log_odds = scores.log_softmax(-1)
        rewards = ranks[recent.start :] ** 3
        likelihood = (log_odds.gather(-1, taken)[..., 0] * exists).sum(1)
        entropy = -((log_odds.exp() * log_odds.clamp(min=-30)).sum(-1) * exists).sum(1)
        return -((rewards - rewards.mean()) * likelihood + self.entropy_bonus * entropy).mean()

    def candidates(self, rng: Random, progress: float) -> Iterator[Point[Any]]:
        def sample(decision: Decision, steps: Sequence[Step]) -> Any:
            odds = (self.network.next(decision, steps) / temperature).softmax(0).tolist()
            return decision.around(rng.choices(decision.options, odds)[0], rng)

        self.catch_up()
        temperature = 1.0
        while True:
            yield self.space.walk(sample)
            temperature *= 1.05  # that one was a repeat


class Hybrid(_Recurrent, EpsilonGreedy):
    """Q-learning from replay, with the LSTM as the Q function: it sees the whole prefix, and generalises."""

    rate, updates = 0.02, 4
    replays = 32

    def loss(self, ranks: Tensor, rng: Random) -> Tensor:
        places = [len(ranks) - 1, *rng.choices(range(len(ranks)), k=self.replays - 1)]
        scores, taken, exists = self.network.along(self.points(places))
        expected = 0.5 + (scores.gather(-1, taken)[..., 0] * exists).sum(1)  # the tabular agent's shared update
        return (expected - ranks[places] ** 2).square().mean()

    def expected_reward(self, point: Point[Any]) -> float:
        return 0.5 + sum(self._values_along(point))

    def values(self, decision: Decision, steps: Sequence[Step]) -> Sequence[float]:
        self.catch_up()
        return self.network.next(decision, steps).tolist()
