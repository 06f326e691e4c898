"""Search strategies side by side, over seeds."""

import csv
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from convsmith.api.optimizing import optimize
from convsmith.core.errors import InputError
from convsmith.core.ranges import Range
from convsmith.report import figures, search_figures
from convsmith.store import write_atomically
from convsmith.strategies.base import Strategy

Objective = Callable[[dict[str, Any]], float | None]


def compare_strategies(
    objective: Objective | str | os.PathLike[str],
    space: Mapping[str, Iterable[Any] | Range] | None = None,
    *,
    strategies: Iterable[str | type[Strategy]] = ("bayes", "qlearning", "evolution", "random"),
    trials: int = 100,
    seeds: int = 10,
    plot: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, np.ndarray]:
    """For each strategy, the best score after each trial: seeds x trials. `plot` names an SVG file of them.

    Give what `optimize` takes, or alone a CSV file with a column for each decision and a column `score`.
    """
    if not callable(objective):
        objective, space = _table(Path(objective))
    if space is None or seeds < 1:
        raise InputError("compare_strategies needs a space beside a function, and at least one seed")

    def best_so_far(strategy: str | type[Strategy], seed: int) -> np.ndarray:
        found = optimize(objective, space, strategy=strategy, trials=trials, seed=seed, **settings).trials
        return np.pad(np.maximum.accumulate([score for _, score in found]), (0, trials - len(found)), "edge")

    curves = {
        own if isinstance(own, str) else own.__name__: np.array([best_so_far(own, seed) for seed in range(seeds)])
        for own in strategies
    }
    if plot:
        write_atomically(Path(plot), figures.svg(search_figures.strategies, curves))
    return curves


def _table(path: Path) -> tuple[Objective, dict[str, list[str]]]:
    """A point that has no row is a failure."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        names = [name for name in rows[0] if name != "score"]
        scores = {tuple(row[name] for name in names): float(row["score"] or math.nan) for row in rows}
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not a CSV file with decisions and a column 'score' of numbers: {error}") from None
    space = {name: list(dict.fromkeys(row[name] for row in rows)) for name in names}
    return lambda point: scores.get(tuple(point.values())), space
