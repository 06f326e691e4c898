"""A run as plain data: what `show --json` prints."""

from typing import Any

from convsmith.core.trial import Trial, pareto_front
from convsmith.report.story import story
from convsmith.store import MEASURED, STAGE_ENDS, Store

_STAGE_ORDER = {"finish": 0, "tune": 1, "find": 2}
_FAR, _QUICK_MS = 5, 2


def _row(trial: Trial) -> dict[str, Any]:
    result = trial.result
    row = {
        "id": trial.id,
        "architecture": trial.architecture,
        "stage": trial.stage,
        "state": result.state,
        "score": result.score,
        "merit": result.merit,
        "seconds": round(result.seconds, 3),
        "ended": round(trial.ended, 3),
        "params": trial.params,
        "latency_ms": trial.latency_ms,
        "size_mb": trial.size_mb,
        "family": trial.family,
        "parent": trial.parent,
        "answers": trial.answers,
        "reason": trial.reason,
    }
    return row | {
        key: value for key, value in (("epsilon", trial.epsilon), ("error", result.error)) if value is not None
    }


def leaderboard(trials: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Later stages first, since their training was longer."""
    scored = [trial for trial in trials if trial["score"] is not None]
    return sorted(scored, key=lambda trial: (_STAGE_ORDER[trial["stage"]], -trial["score"], -trial["merit"]))


def front_rows(shown: dict[str, Any]) -> list[dict[str, Any]]:
    """The Pareto front, with measurements in place of estimates where there are any."""
    rows, measured = {trial["id"]: trial for trial in shown["trials"]}, shown["measured"]
    return [rows[key] | measured.get(str(key), {}) | {"measured": str(key) in measured} for key in shown["pareto"]]


def best_small_trial(shown: dict[str, Any]) -> dict[str, Any] | None:
    """The best of the Pareto front that is far quicker and smaller than the delivered model."""
    best, front = shown["best"], front_rows(shown)
    small = [t for t in front if _FAR * t["latency_ms"] < best["latency_ms"] and t["params"] < best["params"]]
    return max(small, key=lambda trial: trial["score"], default=None) if best["latency_ms"] > _QUICK_MS else None


def overview(store: Store, status: str | None = None) -> dict[str, Any]:
    status = status or store.status
    # A finished run's only open trial is that of an export that was stopped.
    stored = [trial for trial in store.trials() if status != "finished" or trial.result.state != "running"]
    trials = list(map(_row, stored))
    return {
        "status": status,
        "classes": store.get("classes", []),
        "metric": store.get("metric"),
        "seconds": round(store.get("clock", 0.0), 1),
        "overran": store.get("overran"),
        "trials": trials,
        "story": story(stored, store.get(STAGE_ENDS, []), store.get("metric")),
        "pareto": [trial.id for trial in pareto_front(stored)],
        "measured": store.get(MEASURED, {}),
        "greedy": store.get("greedy"),
        "best": store.get("delivered"),
        "test_looks": store.get("test_looks", 0),
    }
