"""The find and tune stages: many short trainings, then longer ones for the promising."""

import math
from collections.abc import Sequence
from dataclasses import replace

from convsmith.core.backbones import BACKBONES, DEFAULTS
from convsmith.core.errors import InputError
from convsmith.core.trial import Fidelity, Stage, Trial
from convsmith.data.splits import FOLDS
from convsmith.engine.context import PlanningContext, candidate_of, is_frozen
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.pacing import pace_of, time_factor
from convsmith.engine.proposer import Proposer, as_proposed
from convsmith.engine.recipes import usual_ranges
from convsmith.engine.standings import contenders, symmetries, winners
from convsmith.spaces.base import Space
from convsmith.spaces.limited import Limited
from convsmith.spaces.networks import Candidate
from convsmith.spaces.pretrained import backbone_layers
from convsmith.spaces.tuning import TuningSpace
from convsmith.strategies.base import Strategy

_FEWEST_IMAGES = 1200  # that a find trial must be able to train on, or it says nothing
_FEWEST_FEATURES = 80  # a frozen backbone always reads 200, so it may take 2.5 times as long as the others
_SMALL_VALIDATION = 300  # below this, the tune stage cross-validates if it can afford to


class Explorer:
    def __init__(
        self,
        context: PlanningContext,
        dispatcher: Dispatcher,
        space: Space[Candidate],
        strategy: type[Strategy],
        began: float,
    ) -> None:
        """`began` is when this round's first trial could start."""
        self.context, self.dispatcher = context, dispatcher
        self.history, self.round = dispatcher.history, dispatcher.round
        self._space, self._strategy, self._began = space, strategy, began
        self.pace = pace_of(context, self.round, began)

    def _fidelity(self, epochs: float | None, seconds: float, alone: bool = False) -> Fidelity:
        context = self.context
        fidelity = Fidelity(
            epochs or max(40, 8000 / context.train_images),
            threads=context.most_threads if alone else context.threads,
            stop_hopeless=context.config.plan.stop_hopeless,
        )
        if epochs:
            return fidelity
        # Scoring costs a third as much as training, and may take a fifth of the time.
        val_images = max(100, 3 * context.data.problem.classes, round(0.6 * seconds * context.usual_speed))
        return replace(fidelity, seconds=seconds, val_images=val_images)

    def _trial(self, stage: Stage, candidate: Candidate, fidelity: Fidelity, allowed: Sequence[str] = ()) -> Trial:
        context = self.context
        if fidelity.seconds and not candidate.architecture.backbone:
            cost = context.usual_speed / context.images_per_second(candidate, context.threads)
            fidelity = replace(fidelity, seconds=fidelity.seconds * time_factor(cost))
        return context.trial(stage, candidate, fidelity, allowed)

    def _affordable(self, candidate: Candidate, fidelity: Fidelity) -> bool:
        context = self.context
        if self._is_cheapest_of_own_backbone(candidate):
            return True
        if self.round.end is not None:  # it can't be stopped sooner, so it may take no more than this of what is left
            left = max(self.round.end - self.dispatcher.clock() - context.costs.closing, 0)
            if context.least_seconds(candidate, fidelity) > max(left / 3, 1):
                return False
        if context.config.plan.find_epochs:
            return True
        images = self.pace.find_seconds * context.images_per_second(candidate, context.threads)
        if candidate.architecture.backbone:
            return images >= min(
                _FEWEST_FEATURES if is_frozen(candidate) else _FEWEST_IMAGES / 2, len(context.data.rows)
            )
        return images >= min(_FEWEST_IMAGES, self.pace.find_seconds * context.usual_speed / 3)

    def _is_cheapest_of_own_backbone(self, candidate: Candidate) -> bool:
        """The user asked for it, so it gets one trial however slow it is."""
        layer, shape = candidate.architecture.backbone, self.context.data.problem.shape
        if not layer or layer.name in DEFAULTS or not is_frozen(candidate):
            return False
        cheapest = backbone_layers(shape, layer.name, layer.depth, BACKBONES[layer.name].sides[0])
        return candidate.architecture.layers[:-1] == cheapest

    def _fits(self, candidate: Candidate) -> bool:
        return self.context.within_limits(candidate.architecture)

    def _progress(self, stage: Stage, count: int | None, start: float, end: float | None) -> float:
        by_count = len(self.history.of(stage, self.round.number)) / count if count else 0.0
        by_clock = (self.dispatcher.clock() - start) / max(end - start, 1e-9) if end is not None else 0.0
        return max(by_count, by_clock)

    def find(self) -> None:
        config, number = self.context.config, self.round.number
        alone = bool(config.architecture) and self.context.timed  # the one candidate may have every core
        thrifty, fidelity = True, self._fidelity(config.plan.find_epochs, self.pace.find_seconds, alone)
        space = Limited(
            self._space,
            lambda candidate: self._fits(candidate) and (not thrifty or self._affordable(candidate, fidelity)),
        )
        proposer = Proposer(self._strategy(space, config), self.history.of("find"))
        started = len(self.history.of("find", number))
        earlier = len(proposer.strategy.proposed) - started

        def next_trial() -> Trial | None:
            nonlocal started, thrifty
            by_clock = self._progress("find", None, self._began, self.pace.find_end)
            progress = max(by_clock, started / self.round.trials if self.round.trials else 0)
            if (started or earlier) and (
                progress >= 1 or self._too_late(self.pace.find_end, fidelity) or self._decided()
            ):
                return None
            # An extension goes on from where the schedule ended, and doesn't explore afresh.
            progress = 1.0 if earlier else min(progress, 1.0)
            if (proposal := proposer.strategy.ask(progress)) is None and thrifty:
                thrifty = False  # a slow candidate is better than none
                proposal = (
                    proposer.strategy.ask(progress) if self.round.trials or not proposer.strategy.proposed else None
                )
            if proposal is None:
                return None
            started += 1
            return as_proposed(self._trial("find", proposal.point.candidate, fidelity), proposal)

        self.dispatcher.run("find", next_trial, self._cut_off(self.pace.find_end, fidelity), proposer.tell)
        if greedy := proposer.strategy.greedy():
            self.history.store.set(greedy=str(greedy.candidate.architecture))
        if not self.history.of("find"):
            raise InputError("no network of this space is within --max-params and --max-latency")

    def _cut_off(self, end: float | None, fidelity: Fidelity) -> float | None:
        return end and end + 0.5 * (fidelity.seconds or 0)

    def _too_late(self, end: float | None, fidelity: Fidelity) -> bool:
        return end is not None and self.dispatcher.clock() + 0.4 * (fidelity.seconds or 0) > end

    def _decided(self) -> bool:
        """Frozen features far ahead of all else gain more from the time than the search would."""
        if self.round.trials or self.context.limited or not {"frozen", "scratch"} <= self.history.leaders.keys():
            return False
        return [trial.family for trial in contenders(self.history)] == ["frozen"] and self.pace.find_seconds < 10

    def tune(self) -> None:
        context, config, number = self.context, self.context.config, self.round.number
        leaders = [trial for trial in contenders(self.history) if trial.family != "frozen"]
        if not leaders or not (tunes := self.pace.tunes or (config.tune and config.plan.tune_share and 4)):
            return
        fidelity = self._fidelity(config.plan.tune_epochs, self.pace.tune_seconds)
        if context.val_images < _SMALL_VALIDATION and config.plan.smooth_score and not config.plan.tune_epochs:
            affordable = self.pace.tune_seconds * context.usual_speed / (20 * context.train_images)
            fidelity = replace(fidelity, folds=int(min(max(affordable, 1), FOLDS)))
        allowed = symmetries(self.history)
        promoted = self._promising(leaders, tunes) if config.plan.promote else []
        done = {trial.parent for trial in self.history.of("tune", number) if trial.answers is None}
        waiting = [trial for trial in promoted if trial.id not in done]
        winner = leaders[0]
        ranges = config.tune or usual_ranges(winner.recipe, winner.family != "scratch")
        if config.architecture:  # the user fixed the network, so only its training is tuned
            ranges = {name: options for name, options in ranges.items() if name in winner.recipe}
        space = Limited(
            TuningSpace(candidate_of(winner), ranges), lambda c: context.valid(c.architecture) and self._fits(c)
        )
        proposer = Proposer(self._strategy(space, config), self.history.of("tune", number))
        start = min(self.pace.find_end or 0, self.dispatcher.clock())
        end = None if self.pace.tune_span is None else start + self.pace.tune_span

        def next_trial() -> Trial | None:
            progress = self._progress("tune", None if fidelity.seconds and context.timed else tunes, start, end)
            if progress >= 1 or self._too_late(end, fidelity):
                return None
            if waiting:
                parent = waiting.pop(0)
                return replace(self._trial("tune", candidate_of(parent), fidelity, allowed), parent=parent.id)
            if proposal := proposer.strategy.ask(progress):
                trial = self._trial("tune", proposal.point.candidate, fidelity, allowed)
                return as_proposed(replace(trial, parent=winner.id), proposal)
            return None

        self.dispatcher.run("tune", next_trial, self._cut_off(end, fidelity), proposer.tell)

    def _promising(self, leaders: list[Trial], tunes: int) -> list[Trial]:
        """Each family's best, then the first strong start, which short training tends to undersell, then the rest."""
        families = {trial.family for trial in leaders}
        found = [trial for trial in self.history.of("find") if trial.scored and trial.family in families]
        start = [first] if (first := self.start) and first.family in families else []
        ordered = {trial.id: trial for trial in leaders + start + sorted(found, key=lambda trial: -trial.merit)}
        count = 1 if self.context.config.tune else max(2, math.ceil(tunes * 2 / 3))
        return list(ordered.values())[:count]

    @property
    def start(self) -> Trial | None:
        """The trial of the space's first strong start."""
        first = self.history.of("find")[0]
        return first if self._space.starts() and self._strategy.uses_starts and first.scored else None

    def winners(self) -> list[Trial]:
        return winners(self.history, self.round.number, self.context.config.plan.promote, self.start)
