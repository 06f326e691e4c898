"""Which trials are worth their time, and when the search gives way to the finish."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from numpy.polynomial.hermite_e import hermegauss

from convsmith.core.config import Config
from convsmith.core.trial import Fidelity, Stage
from convsmith.engine import parameters
from convsmith.engine.context import PlanningContext
from convsmith.engine.finishing import Finisher
from convsmith.engine.forecast import log_error
from convsmith.engine.jobs import Job
from convsmith.engine.rounds import Round
from convsmith.families.base import Features

Judge = Callable[[Job, float], tuple[float, str]]  # a trial's worth over its cost, and that in words
OUT_OF_TIME, COUNTED, NOTHING_LEFT = (
    "its share of the time was used",
    "it had its number of trials",
    "no candidate was left",
)
_OUTCOMES, _WEIGHTS = hermegauss(21)


class Scheduler:
    """Runs a trial only if what it may teach is worth more than its time would add to the finish."""

    vetoes = True

    def __init__(self, context: PlanningContext, current: Round, began: float, screened: bool = False) -> None:
        """`began` is when the round's first trained trial could start."""
        self.context, self.round, self.began, self._screened = context, current, began, screened
        self.usable = None if current.end is None else max(current.end - began - context.costs.closing, 1e-3)

    @cached_property
    def usual_speed(self) -> float:
        context = self.context
        return Job(context, "find", context.usual_network, context.among(context.workers, Fidelity(1))).speed

    def seconds(self, stage: Stage) -> float:
        """For a trial of the usual cost."""
        if self.usable is None:
            seconds = max(2 * self.context.train_images, 10_000) / self.usual_speed
        else:
            seconds = min(parameters.TRIAL_SCALE * math.sqrt(self.usable), self.usable / 12)
        return seconds * (parameters.TUNE_FACTOR if stage == "tune" else 1)

    def end(self, stage: Stage, start: float) -> float | None:
        """On the run's clock, for a stage that begins at `start`."""
        share = parameters.AFTER_SCREENING if self._screened else parameters.LATEST_END[stage]
        return self.usable and self.began + self.usable * share

    def count(self, stage: Stage) -> int | None:
        """None: as many as the time allows."""
        return None

    def judge(self, finisher: Callable[[], Finisher], now: float) -> Judge:
        left = max((self.round.end or 0) - now - self.context.costs.closing, 1e-3)
        return _KnowledgeGradient(finisher(), left, self.seconds("find"))


class FixedStages(Scheduler):
    """For the papers' presets, and wherever the user sets shares, epochs, ranges or a number of trials."""

    vetoes = False

    def _share(self, stage: Stage) -> float:
        return parameters.fixed_share(self.context.config.plan, stage)

    def seconds(self, stage: Stage) -> float:
        if self.usable is None:
            return super().seconds(stage)
        span, trials = self.usable * self._share(stage), self.round.trials
        if stage == "find" and trials:
            return span / math.ceil(trials / self.context.workers)
        return span / max(round(span / super().seconds(stage)), 1)

    def end(self, stage: Stage, start: float) -> float | None:
        if stage == "tune":
            return self.usable and start + self.usable * self._share(stage)
        counted = parameters.COUNTED_SHARE * bool(self.round.trials)
        return self.usable and self.began + self.usable * max(self._share(stage), counted)

    def count(self, stage: Stage) -> int | None:
        config, trials = self.context.config, self.round.trials
        if stage == "find":
            return trials
        if not self._share(stage):
            return 0
        if trials and (self.usable is None or config.plan.tune_epochs):
            return round(config.plan.tune_ratio * trials) or 4 * bool(config.tune)
        return None if config.tune or config.plan.tune_epochs or self.seconds(stage) > self.seconds("find") else 0

    def judge(self, finisher: Callable[[], Finisher], now: float) -> Judge:
        return lambda job, seconds: (1.0, "The plan's stages are fixed.")


def has_fixed_stages(config: Config, current: Round) -> bool:
    plan = config.plan
    given = (plan.find_share, plan.tune_share, plan.find_epochs, plan.tune_epochs, config.tune, current.trials)
    return current.end is None or any(value is not None for value in given)


def scheduler_for(context: PlanningContext, current: Round, began: float, screened: bool = False) -> Scheduler:
    return (FixedStages if has_fixed_stages(context.config, current) else Scheduler)(context, current, began, screened)


class _KnowledgeGradient:
    """How much lower the best finish's forecast is expected to be after a trial (Frazier et al. 2008)."""

    def __init__(self, finisher: Finisher, seconds: float, usual: float) -> None:
        """`usual` is a find trial's seconds."""
        self._usual = usual
        self._finisher, self._seconds, self._forecast = finisher, seconds, finisher.standings.forecast
        jobs = finisher.jobs(finisher.standings.finalists(running_too=True), 1, seconds)
        self._options, halved = self._finishes(jobs, seconds), self._finishes(jobs, seconds / 2)
        self._best = self._lowest(self._options)
        # Where one network has had all that it can use, time still buys members.
        slope = (self._lowest(halved) - self._best) / math.log(2)
        context = finisher.standings.context
        self._price = max(slope, parameters.ENSEMBLE_GAIN) / seconds / context.workers

    @staticmethod
    def _finishes(jobs: Sequence[Job], seconds: float) -> list[Features]:
        fitting = (job for job in jobs if job.safe_seconds + job.delivery <= seconds)
        return [job.features(job.images_in(seconds - job.delivery)) for job in fitting]

    def _lowest(self, options: Sequence[Features]) -> float:
        return float(log_error(self._forecast(options)[0]).min(initial=0))

    def __call__(self, job: Job, seconds: float) -> tuple[float, str]:
        finisher, left = self._finisher, self._seconds
        sizes = [finisher.job(size, 1, left) for size in finisher.sizes(job.candidate)]
        donor = finisher.standings.history.trials.get(job.fidelity.warm_start or 0)
        inherited = donor.result.images if donor else 0
        mean, root = self._forecast(
            [job.features(job.images_in(seconds) + inherited), *self._options, *self._finishes(sizes, left)]
        )
        noise = self._forecast.noise(mean[0], job.context.effective_images(job.scored_on * job.fidelity.folds))
        shifts = root[1:] @ root[0] / math.sqrt(root[0] @ root[0] + noise)
        after = log_error(mean[1:, None] + shifts[:, None] * _OUTCOMES)
        # Against the present favourite under the same outcomes, so that only a change of mind counts.
        favourite = after[mean[1 : len(self._options) + 1].argmin()] if self._options else 0
        gain = float((favourite - after.min(0, initial=0)) @ _WEIGHTS / _WEIGHTS.sum())
        lasts = min(max(seconds, job.least_seconds), job.most_seconds)
        waited_for = max(lasts - self._usual, 0)  # by every other worker, if it is the last
        cost = self._price * (lasts + (job.context.workers - 1) * waited_for)
        worth = gain / max(parameters.CAUTION * cost, parameters.LEAST_TRIAL_GAIN)
        return worth, f"It may remove {gain:.1%} of the errors, and its time would remove {cost:.1%} in the finish."
