"""Plan the finish: which networks to train properly, at what size and for how long."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from convsmith.core.trial import Fidelity, Trial
from convsmith.engine.context import candidate_of
from convsmith.engine.jobs import Job
from convsmith.engine.parameters import INHERITED_RATE, MOST_REPEATS, VIEWS_SHARE
from convsmith.engine.portfolio import Allocation, Portfolio
from convsmith.engine.standings import Standings
from convsmith.families import FAMILIES, family_of
from convsmith.families.pretrained import backbone_of
from convsmith.spaces.networks import Candidate
from convsmith.spaces.pretrained import strongest_start

_FEWEST_STEPS, _MOST_OVERRUN = 30, 2.0
_WORTH_REFITTING = 0.04  # the validation split's share of the images


@dataclass(frozen=True)
class Finisher:
    standings: Standings
    grow: bool
    distilled: bool = False

    def sizes(self, found: Candidate) -> list[Candidate]:
        """Those that may be finished. One that may not grow still shrinks to a limit, unless the user gave it."""
        context = self.standings.context
        if not self.grow and (context.config.architecture or context.within_limits(found.architecture)):
            return [found]
        ladder = family_of(found).ladder(found, context.bounds)
        return ladder if self.grow else ladder[-1:]

    def jobs(self, finalists: Sequence[Trial], lanes: int, seconds: float) -> list[Job]:
        """Every size of each finalist that is within the limits. Failing that, the quickest."""
        rungs: dict[Candidate, int | None] = {}
        for trial in finalists:
            rungs |= {rung: trial.id for rung in self.sizes(candidate_of(trial)) if rung not in rungs}
        rungs = dict.fromkeys(self._untried()) | rungs
        context = self.standings.context
        fitting = [rung for rung in rungs if context.within_limits(rung.architecture)] or [
            min(rungs, key=lambda rung: context.latency(rung.architecture))
        ]
        return [self.job(rung, lanes, seconds, rungs[rung]) for rung in fitting]

    def _untried(self) -> list[Candidate]:
        """The strongest start may be too slow for a short trial, yet fit the finish. It then rests on the priors."""
        context = self.standings.context
        if not (self.grow and context.timed and context.config.space in ("auto", "pretrained")) or context.limited:
            return []
        start = strongest_start(context.data.problem)
        name = backbone_of(start.architecture).name
        tried = any(name in trial.architecture for trial in self.standings.history.of("find"))
        return self.sizes(start) if name in context.backbones and not tried else []

    def job(self, candidate: Candidate, lanes: int, seconds: float, parent: int | None = None) -> Job:
        context, family = self.standings.context, family_of(candidate)
        plan = context.config.plan
        epochs = max(MOST_REPEATS * family.useful_repeats, 20_000 / context.train_images)
        # A threshold holds for the weights that it was set on. Only a cross-validated head may be fitted again.
        promised = context.config.sensitivity or context.config.target_accuracy
        refit = plan.refit and not (promised and family.iterative)
        fidelity = Fidelity(
            epochs=plan.passes("finish") or (epochs if family.iterative else 1),
            least_steps=1,
            refit=refit and not plan.patience and context.val_images > _WORTH_REFITTING * len(context.data.rows),
            patience=plan.patience * plan.copies,
            distilled=self.distilled and family.iterative,
        )
        fidelity = context.among(lanes, fidelity)
        plain = Job(context, "finish", candidate, fidelity, self.standings.symmetries, parent)
        if not (plan.adapt and family.has_views and self.standings.symmetries) or context.config.max_latency:
            return plain
        fidelity = replace(fidelity, test_time_augmentation=True)
        viewed = Job(context, "finish", candidate, fidelity, self.standings.symmetries, parent)
        extra = viewed.delivery + viewed.least_seconds - plain.delivery - plain.least_seconds
        if not family.iterative:  # it reads every image in each view
            extra += viewed.most_seconds - plain.most_seconds
        return viewed if extra < VIEWS_SHARE * seconds else plain

    def plan(
        self,
        finalists: Sequence[Trial],
        members: Sequence[Trial],
        seconds: float,
        places: int,
        lane_counts: Sequence[int],
        idle: int | None = None,
        for_delivery: float = math.inf,
    ) -> Allocation | None:
        """The best use of the seconds beside these members, if any gains. `idle` lanes are free, or else all."""
        standings, plans = self.standings, []
        done = [(trial, standings.features(trial)) for trial in members]
        repeats = {trial.architecture for trial in members if not FAMILIES[trial.family].iterative}
        for lanes in lane_counts:
            jobs = self.jobs(finalists, lanes, seconds)
            jobs = [job for job in jobs if job.family.iterative or job.sketch.architecture not in repeats]
            if jobs:
                portfolio = Portfolio(standings.forecast, jobs, done, standings.context.limited)
                plans.append(portfolio.best(idle or lanes, seconds, places, for_delivery))
        return min(filter(None, plans), key=lambda plan: plan.log_error, default=None)

    def quickest(self, finalists: Sequence[Trial], seconds: float) -> Trial:
        """For when nothing fits the time: a run must still leave a model."""
        jobs = self.jobs(finalists, 1, seconds)
        tried = [job for job in jobs if job.sketch.architecture in {trial.architecture for trial in finalists}]
        job = min(tried or jobs, key=lambda job: job.least_seconds + job.delivery)
        return self.member(
            job, max(seconds - job.delivery, seconds / 4), [], "Nothing fits the time, and it is quickest."
        )

    def member(self, job: Job, seconds: float, earlier: Sequence[Trial], reason: str) -> Trial:
        context, plan = job.context, job.context.config.plan
        trial = job.trial(None if plan.finish_epochs and not context.timed else seconds, reason)
        fidelity = trial.fidelity
        if not job.family.iterative:
            val_images = max(3 * context.data.problem.classes, 300, round(job.images_in(seconds) / 6))
            reads_all = job.images_in(seconds) >= job.most_images
            return trial if reads_all else replace(trial, fidelity=replace(fidelity, val_images=val_images))
        if not plan.finish_epochs:  # the fewest steps may pass the time, but by no more than the budget's tolerance
            steps = max(seconds / 2, _MOST_OVERRUN) * job.speed / min(trial.recipe["batch"], context.train_images)
            fidelity = replace(fidelity, least_steps=min(_FEWEST_STEPS, math.ceil(steps)))
        if plan.promote and not plan.finish_epochs if plan.train_further is None else plan.train_further:
            # A network that isn't resized goes on from its weights. Further members start afresh, so as to differ.
            history = self.standings.history
            leader = history.leaders.get(trial.family)
            unused = leader and all(other.fidelity.warm_start != leader.id for other in earlier)
            if leader and unused and leader.architecture == trial.architecture:
                fidelity = replace(fidelity, warm_start=leader.id if history.has_weights(leader) else None)
        if inherited := context.inherited.get(trial.architecture):
            fidelity = replace(fidelity, warm_start=inherited.id)
            trial = replace(trial, recipe=inherited.recipe | {"rate": INHERITED_RATE * trial.recipe["rate"]})
        return replace(trial, fidelity=fidelity)
