"""Which trained networks make up the delivered model. Only validation images have a say."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np

from convsmith import metrics
from convsmith.core.trial import Trial
from convsmith.engine.context import PlanningContext, candidate_of
from convsmith.engine.history import TrialHistory
from convsmith.engine.parameters import FEW_SCORED_IMAGES
from convsmith.tasks.base import Calibration

_MOST_PARAMS = 450_000_000  # one ONNX file holds 2 GB


@dataclass(frozen=True)
class Choice:
    trials: list[Trial]
    scales: list[float]  # on each member's logits
    logits: np.ndarray  # their sum, on the first validation images


def combined(trials: list[Trial], history: TrialHistory, context: PlanningContext) -> Choice:
    """Calibrate each member, give each family a say that falls with its average's error, and calibrate the whole."""
    stored = list(map(history.logits, trials))
    count, task = min(map(len, stored)), context.task
    scales, weights = np.zeros((2, len(trials)))
    for family in {trial.family for trial in trials}:
        kin = [place for place, trial in enumerate(trials) if trial.family == family]
        # All are judged on the same images, unless those are few and this family was cross-validated on more.
        seen = min(len(stored[place]) for place in kin) if context.are_few(count) else count
        truth, logits = context.data.truth[:seen], np.array([stored[place][:seen] for place in kin], np.float64)
        scales[kin] = [task.scale(own, truth) for own in logits]
        # Its members' errors partly cancel, so each alone would undersell it.
        merit = task.merit(np.tensordot(scales[kin], logits, 1) / len(kin), truth)
        least_error = 2 / min(task.effective_images(truth), FEW_SCORED_IMAGES)  # that so few images may not show
        weights[kin] = 1 / (1 - merit + least_error) ** 2 / len(kin)
    scales *= weights / weights.sum()
    total = np.tensordot(scales, [own[:count] for own in stored], 1)
    overall = task.scale(total, context.data.truth[:count])
    return Choice(trials, (overall * scales).tolist(), overall * total)


def calibration_of(choice: Choice, context: PlanningContext) -> Calibration:
    balance = float(np.average([trial.recipe["balance"] for trial in choice.trials]))
    return context.task.calibrate(choice.logits, context.data.truth, balance)


def _losses(choice: Choice, context: PlanningContext, count: int | None = None) -> np.ndarray:
    logits = choice.logits[:count]
    return context.task.losses(logits, context.data.truth[: len(logits)])


def _loss_gap(first: Choice, second: Choice, context: PlanningContext) -> tuple[float, float]:
    """How much higher the first's loss is, and the standard error of that."""
    count = min(len(first.logits), len(second.logits))
    gaps = _losses(first, context, count) - _losses(second, context, count)
    return float(gaps.sum()), float(gaps.std() * np.sqrt(count))


def _is_worth_adding(choice: Choice, wider: Choice, context: PlanningContext) -> bool:
    """A member without cross-validation leaves only the validation images to calibrate on, so its gain must show."""
    count = len(wider.logits)
    if count < len(choice.logits) and context.are_few(count):
        gap, error = _loss_gap(choice, wider, context)
        if gap <= error:
            return False
    before, after = (_losses(one, context, count) for one in (choice, wider))
    quick, slow = (sum(map(context.costs.latency, one.trials)) for one in (choice, wider))
    return metrics.earns_its_latency(before, after, quick, slow)


def _standard_error(trial: Trial, context: PlanningContext) -> float:
    """Of its merit. The best of several scores on few images is partly luck, and a cross-validated one less so."""
    error, images = 1 - trial.merit, context.task.effective_images(context.data.truth[: trial.result.scored_on])
    return float(np.sqrt(np.clip(error * (1 - error), 0, 1) / images))


def choose(
    history: TrialHistory, context: PlanningContext, excluded: Container[str] = (), seconds: float | None = None
) -> Choice | None:
    """None if every network with weights has an `excluded` architecture. Further members must fit the `seconds`."""

    def best_first(trials: Iterable[Trial]) -> list[Trial]:
        usable = (trial for trial in trials if history.has_weights(trial) and trial.architecture not in excluded)
        return sorted(usable, key=lambda trial: _standard_error(trial, context) - trial.merit)

    finished = best_first(history.of("finish"))
    leaders = best_first(t for t in history.leaders.values() if context.within_limits(candidate_of(t).architecture))
    if not finished:
        return combined(leaders[:1], history, context) if leaders else None
    choice = combined(finished[:1], history, context)
    # Those that can be judged on every image go first.
    others = sorted(finished[1:], key=lambda trial: trial.result.scored_on < len(context.data.rows))
    for trial in () if context.limited else others:
        params = sum(member.params for member in (*choice.trials, trial))
        in_time = seconds is None or sum(map(context.costs.delivery, (*choice.trials, trial))) <= 1.25 * seconds
        if len(choice.trials) < context.config.plan.ensemble and params < _MOST_PARAMS and in_time:
            wider = combined([*choice.trials, trial], history, context)
            choice = wider if _is_worth_adding(choice, wider, context) else choice
    if leaders:  # a finish can go wrong, or be cut short. The leader's score is flattered by having been picked.
        fallback = combined(leaders[:1], history, context)
        gap, error = _loss_gap(choice, fallback, context)
        if gap > (0 if choice.trials[0].result.state == "stopped" else max(2.5 * error, 0.01)):
            return fallback
    return choice
