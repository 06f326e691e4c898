"""The strategies alone, on any function."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from convsmith.core.config import Config, checked
from convsmith.core.errors import InputError
from convsmith.core.ranges import Range
from convsmith.spaces.table import TableSpace
from convsmith.strategies import strategy_named
from convsmith.strategies.base import Strategy


@dataclass(frozen=True)
class Optimum:
    best: dict[str, Any]
    score: float
    trials: list[tuple[dict[str, Any], float]]  # in the order tried; a failure scores -inf


def optimize(
    objective: Callable[[dict[str, Any]], float | None],
    space: Mapping[str, Iterable[Any] | Range],
    *,
    strategy: str | type[Strategy] | None = None,
    trials: int = 100,
    seed: int = 0,
    **settings: Any,
) -> Optimum:
    """Maximise `objective`, calling it once for each distinct point. It may return None or NaN for a failure.

    `settings` are a config file's sections, such as `bayes={"acquisition": "ucb"}`.
    """
    config, table = checked(Config, {"trials": trials, "seed": seed, **settings}), TableSpace(space)
    if config.trials is None:
        raise InputError("optimize needs a number of trials")
    kind = strategy or config.strategy
    searcher = (strategy_named(kind) if isinstance(kind, str) else kind)(table, config)
    for done in range(config.trials):
        if (proposal := searcher.ask(done / config.trials, last=done + 1 == config.trials)) is None:
            break
        value = objective(table.values(proposal.point.candidate))
        searcher.tell(proposal.point, None if value is None else float(value))
    history = [(table.values(point.candidate), score) for point, score in searcher.results]
    return Optimum(*max(history, key=lambda trial: trial[1]), history)
