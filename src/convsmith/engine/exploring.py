"""The find and tune stages: short trainings of many candidates, then longer ones for the promising."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from convsmith.core.backbones import BACKBONES, DEFAULTS
from convsmith.core.layers import Layer, Resize, Whiten
from convsmith.core.trial import Fidelity, Stage, Trial
from convsmith.data.splits import FOLDS
from convsmith.engine.context import PlanningContext, candidate_of
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.finishing import Finisher
from convsmith.engine.jobs import Job
from convsmith.engine.parameters import CARRIED_SHARE, CONFIRM_SHARE, FEWEST_IMAGES, MOST_STRETCH, MOST_VETOES
from convsmith.engine.proposer import Proposer, as_proposed
from convsmith.engine.schedulers import COUNTED, NOTHING_LEFT, OUT_OF_TIME, Judge, Scheduler
from convsmith.engine.standings import Standings, symmetries
from convsmith.families import FAMILIES, SCREENED, is_screened
from convsmith.spaces.base import Space
from convsmith.spaces.limited import Limited
from convsmith.spaces.networks import Candidate
from convsmith.spaces.pretrained import backbone_layers
from convsmith.spaces.tuning import TuningSpace
from convsmith.strategies.base import Strategy

_FEWEST_SCORED = 32
_SMALL_VALIDATION = 300  # below this, the tune stage cross-validates if it can afford to
_NOTHING_WORTH_IT = "no further trial was expected to gain as much as its time would in the finish"


def _is_fixed(layer: Layer) -> bool:
    return isinstance(layer, Resize | Whiten)


def time_factor(cost: float) -> float:
    """Speed counts for less in a long training than in a short one, so a costlier network's trial is longer."""
    return min(max(math.sqrt(cost), 0.5), 1.7)


@dataclass
class Explorer:
    """Each stage returns why it ended."""

    context: PlanningContext
    dispatcher: Dispatcher
    scheduler: Scheduler
    strategy: type[Strategy]
    finisher: Callable[[], Finisher]

    def find(self, whole: Space[Candidate]) -> str:
        context, scheduler, history = self.context, self.scheduler, self.dispatcher.history
        thrifty, count = True, scheduler.count("find")
        space = Limited(
            whole, lambda found: context.within_limits(found.architecture) and (not thrifty or self._affordable(found))
        )
        proposer = Proposer(self.strategy(space, context.config), earlier := self._trained("find"))
        strategy, extended = proposer.strategy, any(trial.round < scheduler.round.number for trial in earlier)

        def propose(progress: float) -> Trial | None:
            nonlocal thrifty
            # An extension goes on from where the schedule ended, and doesn't explore afresh.
            progress = 1.0 if extended else progress
            trial = self._ask("find", strategy, progress, last=bool(count and progress > 1 - 1.5 / count))
            if trial is None and thrifty and (count or not history.trials):
                thrifty = False  # a slow candidate is better than none
                trial = self._ask("find", strategy, progress)
            return trial

        reason = self._run("find", scheduler.began, propose, proposer)
        proposer.record(history.store)
        return reason

    def confirm(self, starts: int) -> None:
        """Fit the best screened candidates properly. Only then can they be compared with others, or delivered.

        The best of the first `starts` is among them, since it wasn't picked from many.
        """
        context, history, number = self.context, self.dispatcher.history, self.scheduler.round.number
        ranked = list(filter(is_screened, Standings(context, history, only="find").finalists()))
        first = [trial for trial in list(filter(is_screened, history.trials.values()))[:starts] if trial.scored]
        if first and (start := max(first, key=lambda trial: trial.merit)) not in ranked[:2]:
            ranked = [ranked[0], start, *(trial for trial in ranked[1:] if trial is not start)]
        best = [trial for trial in ranked if context.within_limits(candidate_of(trial).architecture)]
        done, scheduler = {trial.parent for trial in history.of("tune")}, self.scheduler
        end = scheduler.began + CONFIRM_SHARE * (scheduler.usable or 0)

        def trials() -> Iterator[Trial]:
            for place, trial in enumerate(best):
                job, seconds = self._sized("tune", candidate_of(trial), trial.id)
                seconds = scheduler.seconds("find") if context.timed else seconds
                if (
                    place >= max(context.workers, 2 * context.timed)
                    and self.dispatcher.clock() + min(seconds, job.most_seconds) / 2 > end
                ):
                    return
                if trial.id not in done:
                    yield job.trial(seconds, "It is among the best that were screened.")

        if any(trial.round == number for trial in best[: context.workers]):
            self.dispatcher.run("tune", partial(next, trials(), None), scheduler.round.end)

    def tune(self) -> str | None:
        context, scheduler, history = self.context, self.scheduler, self.dispatcher.history
        config, earlier = context.config, self._trained("tune", scheduler.round.number)
        ranked = Standings(context, history, only="find").finalists()
        finalists = [trial for trial in ranked if FAMILIES[trial.family].iterative]
        if not finalists or scheduler.count("tune") == 0:
            return None
        # A resumed stage goes on with the network that it began to vary.
        varied = [history.trials[trial.parent] for trial in earlier if trial.answers is not None and trial.parent]
        winner = (varied or finalists)[0]
        most = 1 if config.tune else max(2, math.ceil(2 / 3 * (scheduler.count("tune") or len(finalists))))
        done = {trial.parent for trial in earlier if trial.answers is None}
        waiting = [trial for trial in finalists[:most] if trial.id not in done] if config.plan.promote else []
        ranges = config.tune or FAMILIES[winner.family].tuning_ranges(winner.recipe)
        if config.architecture:  # the user fixed the network, so only its training is tuned
            ranges = {name: options for name, options in ranges.items() if name in winner.recipe}
        space = Limited(
            TuningSpace(candidate_of(winner), ranges), lambda found: context.bounds.allow(found.architecture)
        )
        proposer = Proposer(self.strategy(space, config), earlier)

        def propose(progress: float) -> Trial | None:
            judge = self._judge()
            offers = [(*judge(*(sized := self._sized("tune", candidate_of(t), t.id))), sized, t) for t in waiting]
            if offers and (best := max(offers, key=lambda offer: offer[0]))[0] >= 1:
                _, reason, (job, seconds), parent = best
                waiting.remove(parent)
                return self._trial(job, seconds, reason)
            return self._ask("tune", proposer.strategy, progress, winner.id, judge)

        return self._run("tune", self.dispatcher.clock(), propose, proposer)

    def _trained(self, stage: Stage, round: int | None = None) -> list[Trial]:
        return [trial for trial in self.dispatcher.history.of(stage, round) if trial.family != SCREENED.name]

    def _run(self, stage: Stage, start: float, propose: Callable[[float], Trial | None], proposer: Proposer) -> str:
        scheduler, history, clock = self.scheduler, self.dispatcher.history, self.dispatcher.clock
        end, count = scheduler.end(stage, start), scheduler.count(stage)
        length = 0 if self._epochs(stage) else scheduler.seconds(stage)
        started, reason, refused_at = len(self._trained(stage, scheduler.round.number)), NOTHING_LEFT, -1

        tried = bool(self._trained("find"))  # the first is never left out: it also shows the data's symmetries

        def next_trial() -> Trial | None:
            nonlocal started, reason, refused_at
            if refused_at == history.results:  # nothing has been learned since
                return None
            by_clock = 0.0 if end is None else (clock() - start) / max(end - start, 1e-9)
            trial, reason = None, _NOTHING_WORTH_IT if scheduler.vetoes else NOTHING_LEFT
            if count and started >= count:
                reason = COUNTED
            elif (started or tried) and end is not None and clock() + 0.4 * length > end:
                reason = OUT_OF_TIME
            else:
                trial = propose(min(max(by_clock, started / count if count else 0), 1.0))
            started, refused_at = (started + 1, -1) if trial else (started, history.results)
            return trial

        self.dispatcher.run(stage, next_trial, end and end + 0.5 * length, proposer.tell)
        return reason

    def _judge(self) -> Judge:
        scheduler = self.scheduler
        if not any(trial.result.state != "failed" for trial in self._trained("find")):
            return lambda job, seconds: (1.0, "It is the first.")
        return scheduler.judge(self.finisher, self.dispatcher.clock())

    def _ask(
        self,
        stage: Stage,
        strategy: Strategy,
        progress: float,
        parent: int | None = None,
        judge: Judge | None = None,
        last: bool = False,
    ) -> Trial | None:
        verdict, accepted = judge or self._judge(), list[Trial]()

        def worthwhile(candidate: Candidate) -> bool:
            job, seconds = self._sized(stage, candidate, parent)
            if stage == "find" and not strategy.is_start(candidate) and (donor := self._donor_for(job)):
                job = Job(self.context, stage, candidate, replace(job.fidelity, warm_start=donor.id))
                seconds = max(CARRIED_SHARE * seconds, job.seconds_for(FEWEST_IMAGES))
            worth, reason = (1.0, "Its backbone was asked for.") if self._asked_for(job) else verdict(job, seconds)
            accepted.extend([self._trial(job, seconds, reason)] if worth >= 1 else [])
            return worth >= 1

        proposal = strategy.ask(progress, worthwhile, MOST_VETOES, last)
        return as_proposed(accepted[-1], proposal) if proposal else None

    def _donor_for(self, job: Job) -> Trial | None:
        """Its weights mean something only after the same resizing and stem."""
        history, donor = self.dispatcher.history, self.dispatcher.history.donor
        if not (donor and self.scheduler.vetoes and self.context.config.plan.carry and history.has_weights(donor)):
            return None
        stems = {
            tuple(takewhile(_is_fixed, found.architecture.layers)) for found in (candidate_of(donor), job.candidate)
        }
        return donor if job.family.carries_weights and len(stems) == 1 and () not in stems else None

    def _epochs(self, stage: Stage) -> float | None:
        return self.context.config.plan.passes(stage)

    def _sized(self, stage: Stage, candidate: Candidate, parent: int | None = None) -> tuple[Job, float]:
        context, plan = self.context, self.context.config.plan
        seconds, speed = self.scheduler.seconds(stage), self.scheduler.usual_speed
        alone = stage == "find" and context.config.architecture and context.timed  # it may have every core
        fidelity = Fidelity(
            self._epochs(stage) or max(40, 8000 / context.train_images), stop_hopeless=plan.stop_hopeless
        )
        if not self._epochs(stage):
            # Scoring costs a third as much as training, and may take a fifth of the time.
            val_images = max(100, 3 * context.data.problem.classes, round(0.6 * seconds * speed))
            validating = stage == "tune" and context.val_images < _SMALL_VALIDATION and plan.smooth_score
            folds = int(min(max(seconds * speed / (20 * context.train_images), 1), FOLDS)) if validating else 1
            fidelity = replace(fidelity, val_images=val_images, folds=folds)
        allowed = symmetries(self.dispatcher.history) if stage == "tune" else ()
        job = Job(context, stage, candidate, context.among(1 if alone else context.workers, fidelity), allowed, parent)
        if fidelity.val_images and job.family.iterative and context.timed and job.scored_on > 3 * seconds * job.speed:
            fewer = replace(job.fidelity, val_images=max(_FEWEST_SCORED, round(3 * seconds * job.speed)))
            job = Job(context, stage, candidate, fewer, allowed, parent)  # or scoring alone would outlast the trial
        usual = seconds if candidate.architecture.backbone else seconds * time_factor(speed / job.speed)
        return job, min(max(usual, job.seconds_for(FEWEST_IMAGES)), MOST_STRETCH * seconds)

    def _trial(self, job: Job, seconds: float, reason: str) -> Trial:
        return job.trial(None if self._epochs(job.sketch.stage) else seconds, reason)

    def _affordable(self, candidate: Candidate) -> bool:
        context, end = self.context, self.scheduler.round.end
        if self._epochs("find") and end is None:
            return True
        job, seconds = self._sized("find", candidate)
        if self._asked_for(job) and self._is_smallest(candidate):
            return True
        if end is not None:  # it can't be stopped sooner, so it may take no more than this of what is left
            left = max(end - self.dispatcher.clock() - context.costs.closing, 0)
            if job.least_seconds > max(left / 3, 1):
                return False
        if self._epochs("find") or job.speed >= self.scheduler.usual_speed / 3:
            return True
        fewest = min(FEWEST_IMAGES, len(context.data.rows)) if job.family.iterative else 0
        return max(job.seconds_for(fewest), job.least_seconds) <= seconds

    def _asked_for(self, job: Job) -> bool:
        """The user's own backbone gets one frozen trial, however slow or unpromising."""
        layer, tried = job.candidate.architecture.backbone, self.dispatcher.history.trials.values()
        if not layer or layer.name in DEFAULTS or job.family.iterative:
            return False
        return not any(layer.name in trial.architecture for trial in tried)

    def _is_smallest(self, candidate: Candidate) -> bool:
        layer, shape = candidate.architecture.backbone, self.context.data.problem.shape
        assert layer
        smallest = backbone_layers(shape, layer, BACKBONES[layer.name].sides[0])
        return candidate.architecture.layers[:-1] == smallest
