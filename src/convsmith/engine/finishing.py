"""The finish stage: size the winners to the time that is left, and train them properly."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from convsmith.core.trial import Fidelity, Trial
from convsmith.engine.context import PlanningContext, candidate_of
from convsmith.engine.recipes import can_memorise
from convsmith.engine.sizing import ladder, largest_probe, shrunk, widest
from convsmith.engine.standings import front_runners
from convsmith.spaces.networks import Candidate

_NARROW_EPOCHS = 3  # with time for more, over half of the gain goes to a wider network
_PARAMS_AN_IMAGE, _PARAMS_ANYWAY = 250, 300_000  # few images can't fill a very wide network
_MOST_EPOCHS = {"scratch": 150, "fine-tuned": 25}  # past these, another member gains more
_FEWEST_STEPS, _MOST_OVERRUN = 30, 2.0
_WIDEST = 6.0
_HEAD_IMAGES, _HEAD_IMAGES_A_CLASS = 1200, 25  # past these, a frozen backbone gains more from more pixels
_WORTH_REFITTING = 0.04  # the validation split's share of the images


@dataclass(frozen=True)
class Finisher:
    context: PlanningContext
    symmetries: list[str]
    grow: bool
    leaders: Mapping[str, Trial]  # the best of each family, whose weights are kept
    spares: Sequence[Trial] = ()
    start: Trial | None = None
    distilled: bool = False

    def plan(self, winners: list[Trial], seconds: float, most: int) -> list[Trial]:
        """Trials that fill the seconds, delivery included. Those that run side by side share the cores."""
        context = self.context
        if context.config.plan.finish_epochs or not self.grow or context.limited:
            most = 1
        if most > 1 and any(t.family == "scratch" and not self.short_of_data(t, seconds) for t in winners):
            winners = front_runners(winners)  # time is short, so it gains the best more than a weaker member would
        winners = winners[:most]
        trained = [trial for trial in winners if trial.family != "frozen"]
        # Short trials undersell depth, so the strong start partners the network that beat it.
        start = self.start
        if start and any(t.family == start.family and t.architecture != start.architecture for t in trained):
            trained.insert(0, start)
        lanes = self._lanes(winners, trained, seconds, most)
        threads = max(context.threads, context.most_threads // lanes)
        free, members = [seconds] * lanes, list[Trial]()
        extras = list(islice(cycle(trained), most)) or list(self.spares)
        for place, winner in enumerate(winners + extras):
            lane = free.index(max(free))
            if len(members) >= most or (place >= len(winners) and free[lane] < max(0.2 * seconds, 3)):
                break
            sharing = math.ceil(max(len(winners) - place, 1) / lanes)
            member = self._member(winner, free[lane] / sharing, threads, lanes, math.ceil((most - place) / lanes))
            delivery = context.costs.delivery(member)
            free = [left - delivery - (member.fidelity.seconds or 0) * (i == lane) for i, left in enumerate(free)]
            members.append(self._warm_started(member, members))
        return [self._sized(member) for member in members]

    def short_of_data(self, winner: Trial, seconds: float) -> bool:
        """Given all the seconds, would it run out of things to learn from the labels?"""
        context, threads = self.context, self.context.most_threads
        candidate, images = self._widened(winner, seconds, threads), context.train_images
        epochs = context.config.plan.finish_epochs or seconds * self._speed(winner, candidate, threads) / images
        return can_memorise(candidate.architecture.cost(context.data.problem.shape).params, images, epochs)

    def _warm_started(self, member: Trial, earlier: list[Trial]) -> Trial:
        """A network that isn't resized goes on from its weights. Further members start afresh, so as to differ."""
        leader, plan = self.leaders.get(member.family), self.context.config.plan
        if not plan.promote or plan.finish_epochs or member.family == "frozen" or not leader:
            return member
        if leader.architecture != member.architecture or any(e.fidelity.warm_start == leader.id for e in earlier):
            return member
        return replace(member, fidelity=replace(member.fidelity, warm_start=leader.id))

    def _lanes(self, winners: list[Trial], trained: list[Trial], seconds: float, most: int) -> int:
        """One network takes all the cores while it can use them."""
        context, best = self.context, winners[0]
        count = len(winners)
        if best.family != "frozen":
            kin = (trial for trial in trained if trial.family == best.family)
            speed = max(self._speed(trial, candidate_of(trial), context.most_threads) for trial in kin)
            epochs = seconds * speed / context.train_images
            count = max(count, int(epochs / _MOST_EPOCHS[best.family]), context.workers * (context.most_threads == 1))
        return max(1, min(count, context.workers, most))

    def _speed(self, winner: Trial, candidate: Candidate, threads: int) -> float:
        """Images a second: the estimate, corrected by how the winner's own trial went."""
        context = self.context
        correction = 1.0
        if context.timed and winner.result.seconds > 0.5 and winner.family != "frozen":
            estimate = context.images_per_second(candidate_of(winner), winner.fidelity.threads)
            correction = winner.result.images_per_second / estimate
        return correction * context.images_per_second(candidate, threads)

    def _member(self, winner: Trial, seconds: float, threads: int, lanes: int, places_left: int) -> Trial:
        context, plan = self.context, self.context.config.plan
        fidelity = Fidelity(
            epochs=plan.finish_epochs or 1,
            least_steps=1 if plan.finish_epochs else _FEWEST_STEPS,
            threads=threads,
            refit=plan.refit and not plan.patience and context.val_images > _WORTH_REFITTING * len(context.data.rows),
            patience=plan.patience,
            distilled=self.distilled,
            test_time_augmentation=plan.adapt and winner.family != "frozen" and not context.config.max_latency,
        )
        if winner.family == "frozen":
            return self._frozen(winner, seconds, fidelity, lanes)
        candidate = self._widened(winner, seconds, threads)
        speed = self._speed(winner, candidate, threads)
        member = context.trial("finish", candidate, fidelity, self.symmetries)
        if context.costs.delivery(member) > 0.15 * seconds:  # a large test set: each view is scored again
            member = replace(member, fidelity=replace(fidelity, test_time_augmentation=False))
        if context.timed:  # the fewest steps may pass the time, but by no more than the budget's tolerance
            steps = math.ceil(
                max(seconds / 2, _MOST_OVERRUN) * speed / min(member.recipe["batch"], context.train_images)
            )
            member = replace(member, fidelity=replace(member.fidelity, least_steps=min(fidelity.least_steps, steps)))
        delivery = context.costs.delivery(member) * lanes
        seconds = max(seconds - delivery, seconds / 4)
        if not plan.finish_epochs:
            # A lone network may as well go on for longer, since there is nothing else to spend the time on.
            most_epochs = max(_MOST_EPOCHS[winner.family], 10_000 / context.train_images) * (
                4 if places_left == 1 and context.timed else 1
            )
            pieces = min(places_left, max(1, round(seconds * speed / context.train_images / most_epochs)))
            seconds = min(
                seconds / pieces - delivery * (pieces - 1) / pieces, 2 * most_epochs * context.train_images / speed
            )
            member = replace(member, fidelity=replace(member.fidelity, epochs=2 * most_epochs))
        return replace(member, fidelity=replace(member.fidelity, seconds=max(seconds, 0.01)), parent=winner.id)

    def _sized(self, member: Trial) -> Trial:
        """With its seconds known, its recipe can suit the number of epochs."""
        fidelity = member.fidelity
        if self.context.config.plan.finish_epochs and not self.context.timed:
            fidelity = replace(fidelity, seconds=None)
        return replace(
            self.context.trial("finish", candidate_of(member), fidelity, self.symmetries), parent=member.parent
        )

    def _widened(self, winner: Trial, seconds: float, threads: int) -> Candidate:
        found = candidate_of(winner)
        if found.architecture.backbone:
            found = shrunk(self.context, found)
        factor = 1.0
        if self.grow:
            epochs = seconds * self._speed(winner, found, threads) / self.context.train_images
            # Cost and parameters go with the square of the width.
            most_params = max(_PARAMS_ANYWAY, _PARAMS_AN_IMAGE * self.context.train_images)
            ceiling = min(_WIDEST, math.sqrt(max(1, most_params / winner.params)))
            factor = min(max(epochs / _NARROW_EPOCHS, 1) ** 0.3, ceiling)
        context = self.context
        return found._replace(
            architecture=widest(found.architecture, factor, context.quick_enough, context.small_enough, context.valid)
        )

    def _frozen(self, winner: Trial, seconds: float, fidelity: Fidelity, lanes: int) -> Trial:
        """The largest backbone and resolution that still leave time for enough images."""
        context = self.context
        enough = max(_HEAD_IMAGES, _HEAD_IMAGES_A_CLASS * context.data.problem.classes)
        found = candidate_of(winner)
        # Where a network from scratch is ahead, the images are unlike those of the pretraining, and size adds little.
        behind = "scratch" in self.leaders and self.leaders["scratch"].merit > winner.merit
        rungs = ladder(context, found, sibling=not behind) if self.grow else [found]
        rungs = [rung for rung in rungs if context.within_limits(rung.architecture)] or [shrunk(context, found)]
        probe = largest_probe(context, rungs, seconds, fidelity, enough, lambda p: context.costs.delivery(p) * lanes)
        return replace(probe, parent=winner.id)
