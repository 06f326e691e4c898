"""The start of the find stage, where a limit binds: hundreds of sub-networks, each scored without training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from convsmith.core.trial import Fidelity, Trial
from convsmith.core.work import fewest_probe_images
from convsmith.engine import parameters
from convsmith.engine.context import PlanningContext
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.proposer import Proposer, as_proposed
from convsmith.engine.schedulers import COUNTED, NOTHING_LEFT, OUT_OF_TIME, has_fixed_stages
from convsmith.families import SCREENED, is_screened
from convsmith.spaces.base import Space
from convsmith.spaces.limited import Limited
from convsmith.spaces.networks import Candidate
from convsmith.strategies.base import Proposal, Strategy

_UNTIMED_SECONDS = 600  # the budget by which the sample is sized when there is none
_SPEED_SHARE = 0.2  # of a large matrix product's, that a small CNN reaches
_FEWEST_TRIALS = 4  # for each worker: no candidate may be so costly that fewer would fit


@dataclass
class Screener:
    context: PlanningContext
    dispatcher: Dispatcher
    strategy: type[Strategy]

    @property
    def alone(self) -> bool:
        """No other candidates follow."""
        return self.context.config.space == SCREENED.origin

    @cached_property
    def _usable(self) -> float | None:
        end = self.dispatcher.round.end
        return end and max(end - self.dispatcher.clock() - self.context.costs.closing, 1e-3)

    @cached_property
    def _earlier(self) -> list[Trial]:
        return list(filter(is_screened, self.dispatcher.history.trials.values()))

    @property
    def _seconds(self) -> float:
        share = self.context.config.plan.find_share or parameters.ONLY_SCREEN_SHARE
        share = max(share, parameters.COUNTED_SHARE * bool(self.dispatcher.round.trials))
        return (self._usable or math.inf) * (share if self.alone else parameters.SCREEN_SHARE)

    @property
    def _images(self) -> int:
        """The same for a whole run, or the scores wouldn't compare."""
        if self._earlier:
            return self._earlier[0].planned_images
        wanted = min(
            parameters.SCREEN_SCALE * math.sqrt(self._usable or _UNTIMED_SECONDS), parameters.MOST_SCREEN_IMAGES
        )
        return min(
            max(round(wanted), fewest_probe_images(self.context.data.problem.classes)), self.context.train_images
        )

    def space(self) -> Space[Candidate] | None:
        context = self.context
        if self.alone:
            return context.screened_space()
        if has_fixed_stages(context.config, self.dispatcher.round) or self._images > parameters.MOST_SCREEN_IMAGES:
            return None
        macs = _SPEED_SHARE * context.costs.machine.inference_macs * self._seconds / _FEWEST_TRIALS / self._images
        space = context.screened_space(macs)
        return space if space and space.starts() else None

    def run(self) -> str | None:
        """Returns why it ended, or None if it had nothing to do."""
        context, dispatcher, clock = self.context, self.dispatcher, self.dispatcher.clock
        if (whole := self.space()) is None:
            return None
        space = Limited(whole, lambda found: context.within_limits(found.architecture))
        proposer = Proposer(self.strategy(space, context.config), self._earlier)
        own = [trial for trial in self._earlier if trial.round == dispatcher.round.number]
        count = dispatcher.round.trials or len(whole.starts()) + context.config.plan.screened
        fidelity, images = context.among(context.workers, Fidelity(1)), self._images
        # A resumed run goes on with the share that is left.
        start = clock() - sum(trial.result.seconds for trial in own) / context.workers
        started, reason, batch = len(own), NOTHING_LEFT, iter(list[Proposal]())

        def next_trial() -> Trial | None:
            nonlocal started, reason, batch
            progress = max((clock() - start) / self._seconds, started / count)
            if started and progress >= 1:
                reason = COUNTED if started >= count else OUT_OF_TIME
                return None
            if (proposal := next(batch, None)) is None:
                batch = self._batch(proposer.strategy, 1.0 if len(own) < len(self._earlier) else progress)
                if (proposal := next(batch, None)) is None:
                    return None
            started += 1
            trial = context.trial("find", proposal.point.candidate, fidelity)
            return as_proposed(replace(trial, planned_images=images, reason="Screening it takes a moment."), proposal)

        dispatcher.run("find", next_trial, on_result=proposer.tell)
        proposer.record(dispatcher.history.store)
        return reason

    def _batch(self, strategy: Strategy, progress: float) -> Iterator[Proposal]:
        """Without a budget each comes from its own ranking, so that a resumed run makes the same."""
        return islice(strategy.proposals(progress), parameters.SCREEN_BATCH if self.context.timed else 1)
