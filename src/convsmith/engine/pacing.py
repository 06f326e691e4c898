"""How the time before the finish is cut into trials."""

import math
from dataclasses import dataclass

from convsmith.engine.context import PlanningContext
from convsmith.engine.rounds import Round


@dataclass(frozen=True)
class Pace:
    find_seconds: float  # for a trial of the usual cost
    tune_seconds: float
    tunes: int
    find_end: float | None = None  # on the run's clock
    tune_span: float | None = None


def time_factor(cost: float) -> float:
    """Speed counts for less in a long training than in a short one, so a costlier network's trial is longer."""
    return min(max(math.sqrt(cost), 0.5), 1.7)


def pace_of(context: PlanningContext, current: Round, began: float) -> Pace:
    """`began` is when the round's first trial could start."""
    plan = context.config.plan
    counted_tunes = round(plan.tune_ratio * (current.trials or 0))
    if current.end is None:
        seconds = max(2 * context.train_images, 10_000) / context.usual_speed
        return Pace(seconds, 3 * seconds, counted_tunes)
    usable = max(current.end - began - context.costs.closing, 1e-3)
    waves = max(2, round(5.5 * math.sqrt(usable / 100)))
    find_waves = math.ceil(current.trials / context.workers) if current.trials else waves
    tune_waves = max(1, waves // 4)
    find_seconds, tune_seconds = usable * plan.find_share / find_waves, usable * plan.tune_share / tune_waves
    tunes = tune_waves * context.workers * (tune_seconds > 1.5 * find_seconds)
    if plan.tune_epochs:
        tunes = counted_tunes if current.trials else 10**9
    # Counted trials are all wanted, so they may eat into the finish.
    find_end = began + usable * max(plan.find_share, 0.6 * bool(current.trials))
    return Pace(find_seconds, tune_seconds, tunes, find_end, usable * plan.tune_share)
