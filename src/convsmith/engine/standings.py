"""What the trials so far say: the forecast, the best designs, and the data's symmetries."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property

import numpy as np

from convsmith.core.trial import Stage, Trial
from convsmith.data.splits import FOLDS
from convsmith.engine.context import PlanningContext, candidate_of
from convsmith.engine.footprints import kind_of
from convsmith.engine.forecast import Forecast, Observation
from convsmith.engine.history import TrialHistory
from convsmith.engine.jobs import features_of
from convsmith.engine.parameters import FINALISTS
from convsmith.families import FAMILIES, is_screened
from convsmith.families.base import Features
from convsmith.spaces.networks import Candidate

_MOST_OBSERVED = 40  # of each family's best, and of its latest: the forecast's cost grows with the cube


def _rank(trial: Trial) -> tuple[float, int]:
    """Best first. Of equals, the one that ended first is the leader whose weights are kept."""
    return -trial.merit, trial.arrival


def symmetries(history: TrialHistory) -> list[str]:
    """As judged by the best network that was checked."""
    checked = [trial for trial in history.of("find") if trial.result.symmetries is not None]
    return (max(checked, key=lambda trial: trial.merit).result.symmetries or []) if checked else []


class Standings:
    """A snapshot. It depends on the trials alone, so a resumed run sees what the stopped one saw."""

    def __init__(self, context: PlanningContext, history: TrialHistory, only: Stage | None = None) -> None:
        self.context, self.history, self.symmetries = context, history, symmetries(history)
        by_family = defaultdict(list)
        for trial in history.trials.values():
            if (trial.scored or trial.result.state == "running") and only in (None, trial.stage):
                by_family[trial.family].append(trial)
        kept = {
            trial.id: trial
            for trials in by_family.values()
            for trial in sorted(trials, key=_rank)[:_MOST_OBSERVED] + trials[-_MOST_OBSERVED:]
        }
        self.trials = [kept[key] for key in sorted(kept)]
        self.candidates = {trial.id: candidate_of(trial) for trial in self.trials}

    def features(self, trial: Trial) -> Features:
        """Of a trial that has ended or is running."""
        context, result, iterative = self.context, trial.result, FAMILIES[trial.family].iterative
        images: float = result.images - min(result.scored_on, context.val_images) * (not iterative)
        if screened := is_screened(trial):
            images = trial.planned_images * (FOLDS - 2) / (FOLDS - 1)
        elif not trial.scored:
            images = trial.planned_images
        if (earlier := self.history.trials.get(trial.fidelity.warm_start or 0)) is not None:
            images += earlier.result.images
        features = features_of(context, trial.family, self.candidates.get(trial.id) or candidate_of(trial), images)
        if screened:  # they all share the luck of one sample of images
            return features | {"run:screened": 1.0}
        if earlier and trial.stage == "find":  # how much carried weights are worth shows only in the run
            return features | {"run:carried": 1.0}
        return features | ({f"run:{trial.id}": 1.0} if trial.stage == "finish" else {})

    @cached_property
    def forecast(self) -> Forecast:
        context = self.context
        observations = [
            Observation(
                self.features(trial),
                1 - trial.merit if trial.scored else None,
                context.effective_images(
                    trial.result.scored_on or min(trial.fidelity.val_images or context.val_images, context.val_images)
                ),
            )
            for trial in self.trials
        ]
        ceiling = context.task.guessing_error(context.data.truth, context.config.plan.smooth_score)
        return Forecast(observations, ceiling)

    def percent(self, log_error: float) -> str:
        """A forecast as the merit that users see."""
        return f"{1 - self.forecast.ceiling * np.exp(log_error):.1%}"

    def finalists(self, running_too: bool = False) -> list[Trial]:
        """The designs that would do best if all of their family were trained alike, best first.

        A plan that promotes nothing ranks them by their scores as they are, as the papers do.
        """
        if not self.context.config.plan.promote:
            tried_once = (trial for trial in self.trials if trial.stage != "finish" and (trial.scored or running_too))
            return list(self._few_of_each(sorted(tried_once, key=_rank)))
        tried: dict[Candidate, Trial] = {}
        for trial in self.trials:
            if trial.stage != "finish" and (trial.scored or running_too):
                tried[self.candidates[trial.id]] = trial
        plenty = 20 * self.context.train_images
        means, _ = self.forecast([features_of(self.context, t.family, found, plenty) for found, t in tried.items()])
        ranked = [trial for _, trial in sorted(zip(means, tried.values(), strict=True), key=lambda pair: pair[0])]
        return list(self._few_of_each(ranked))

    def _few_of_each(self, ranked: Iterable[Trial]) -> Iterable[Trial]:
        counts: dict[Hashable, int] = defaultdict(int)
        for trial in ranked:
            counts[group := (trial.family, kind_of(self.candidates[trial.id].architecture))] += 1
            if counts[group] <= FINALISTS:
                yield trial
