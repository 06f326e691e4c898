"""What the trials so far say: which families are still in the race, and each one's winner."""

import math

from convsmith.core.architecture import Architecture
from convsmith.core.trial import Trial
from convsmith.engine.costs import Costs
from convsmith.engine.dispatch import every_trial_failed
from convsmith.engine.history import TrialHistory

_CONTENDING = 1.6  # a family stays in the race while its error is within this factor of the best
_STILL_CONTENDING = 1.25


def _is_frozen_transformer(trial: Trial) -> bool:
    return trial.family == "frozen" and Architecture.parse(trial.architecture).is_transformer


def _outlook(trial: Trial) -> float:
    """Its error, discounted for a frozen transformer: short trials starve it, and it gains most from the finish."""
    return (1 - trial.merit) * (0.6 if _is_frozen_transformer(trial) else 1)


def _cautious_error(trial: Trial) -> float:
    """One standard error worse than it scored, so that luck on a few images doesn't end the race."""
    error = min(max(1 - trial.merit, 0.0), 1.0)
    return error + math.sqrt(error * (1 - error) / max(trial.result.scored_on, 1))


def contenders(history: TrialHistory) -> list[Trial]:
    """The best find trial of each family that may still win, best first."""
    scored = [trial for trial in history.of("find") if trial.scored]
    if not scored:
        raise every_trial_failed(history)
    best: dict[str, Trial] = {}
    for trial in sorted(scored, key=_outlook):
        best.setdefault(trial.family, trial)
    # By a family's best score, so that no further trial can put it out of the race.
    bar = _CONTENDING * min(map(_cautious_error, scored)) + 0.01
    close = {trial.family for trial in scored if 1 - trial.merit <= bar}
    return sorted((trial for trial in best.values() if trial.family in close), key=lambda trial: -trial.merit)


def runners_up(history: TrialHistory) -> list[Trial]:
    """The best find trial of each backbone and from scratch, best first. Last, the one with the least arithmetic."""
    scored = sorted((trial for trial in history.of("find") if trial.scored), key=lambda trial: -trial.merit)
    best: dict[object, Trial] = {}
    for trial in scored:
        best.setdefault(Costs.kind_of(Architecture.parse(trial.architecture)), trial)
    return list({trial.id: trial for trial in [*best.values(), min(scored, key=lambda trial: trial.macs)]}.values())


def symmetries(history: TrialHistory) -> list[str]:
    """As judged by the best network that was checked."""
    checked = [trial for trial in history.of("find") if trial.result.symmetries is not None]
    return (max(checked, key=lambda trial: trial.merit).result.symmetries or []) if checked else []


def winners(history: TrialHistory, round: int, promoted: bool, start: Trial | None) -> list[Trial]:
    """What each contending family should finish, best first. Longer training outranks shorter.

    `start` is known to be strong on most data, so it keeps its place unless beaten by more than a standard error.
    """

    def error(trial: Trial) -> float:
        return 1 - trial.merit if start is None or trial.architecture == start.architecture else _cautious_error(trial)

    tuned = [trial for trial in history.of("tune", round) if trial.scored]
    chosen = []
    for leader in contenders(history):
        rivals = [trial for trial in tuned if trial.family == leader.family]
        if not rivals or not promoted:
            rivals += [leader, start] if start and start.family == leader.family else [leader]
        chosen.append(min(rivals, key=error))
    # After longer training a family has less excuse for being behind.
    bar = _STILL_CONTENDING * min(map(_cautious_error, chosen)) + 0.01
    close = {trial.family for trial in [*history.of("find"), *tuned] if 1 - trial.merit <= bar}
    return [trial for trial in chosen if trial.stage == "find" or trial.family in close] or chosen


def front_runners(winners: list[Trial]) -> list[Trial]:
    """Those that may yet turn out the best, without those that could only add to an ensemble."""
    return [trial for trial in winners if _outlook(trial) <= min(map(_cautious_error, winners))] or winners


def spares(history: TrialHistory, winners: list[Trial]) -> list[Trial]:
    """Out of the race, perhaps by bad luck, and worth the time that frozen features can't use."""
    transformers = [trial for trial in history.of("find") if trial.scored and _is_frozen_transformer(trial)]
    if any(map(_is_frozen_transformer, winners)):
        transformers = []
    best = sorted(transformers, key=lambda trial: -trial.merit)[:1]
    return best + [trial for family, trial in history.leaders.items() if family == "scratch"]
