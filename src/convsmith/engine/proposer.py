"""A strategy, kept in step with the trials that it proposed."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from convsmith.core.trial import Trial
from convsmith.spaces.base import Point
from convsmith.store import LEARNED, Store
from convsmith.strategies.base import Proposal, Strategy


class Proposer:
    def __init__(self, strategy: Strategy, earlier: Iterable[Trial]) -> None:
        """Replays the earlier asks and results in the order in which they happened."""
        self.strategy = strategy
        trials = [trial for trial in earlier if trial.answers is not None]
        events = [(trial.asked_after, 1, trial.id, trial) for trial in trials]
        events += [(trial.arrival, 0, trial.id, trial) for trial in trials if trial.arrival]
        for _, is_ask, _, trial in sorted(events, key=lambda event: event[:3]):
            if is_ask:
                strategy.register(Proposal(self._point(trial), trial.epsilon, tuple(trial.repeats)))
            else:
                self.tell(trial)

    def _point(self, trial: Trial) -> Point[Any]:
        return self.strategy.space.complete(trial.answers or {})

    def tell(self, trial: Trial) -> None:
        if trial.answers is not None:
            self.strategy.tell(self._point(trial), trial.result.merit)

    def record(self, store: Store) -> None:
        """What it has learned, unless another of the run's strategies had more to learn from."""
        results = len(self.strategy.results)
        if results >= store.get(LEARNED, {}).get("results", 0):
            greedy = self.strategy.greedy(tried=True)
            learned = {"results": results} | self.strategy.learned()
            store.set(greedy=greedy and str(greedy.candidate.architecture), **{LEARNED: learned})


def as_proposed(trial: Trial, proposal: Proposal) -> Trial:
    return replace(trial, answers=proposal.point.answers, epsilon=proposal.epsilon, repeats=list(proposal.repeats))
