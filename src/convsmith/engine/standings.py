"""What the trials so far say: which families are still in the race, and each one's winner."""

import math

from convsmith.core.architecture import Architecture
from convsmith.core.trial import Trial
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
    best: dict[str, Trial] = {}
    for trial in sorted(filter(lambda t: t.scored, history.of("find")), key=_outlook):
        best.setdefault(trial.family, trial)
    if not best:
        raise every_trial_failed(history)
    least_error = min(map(_cautious_error, best.values()))
    close = [trial for trial in best.values() if 1 - trial.merit <= _CONTENDING * least_error + 0.01]
    return sorted(close, key=lambda trial: -trial.merit)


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
    return [trial for trial in chosen if trial.stage == "find" or 1 - trial.merit <= bar] or chosen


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
