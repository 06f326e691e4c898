"""A run as plain data: what `show --json` prints."""

from typing import Any

from convsmith.core.trial import Trial
from convsmith.report.story import story
from convsmith.store import STAGE_ENDS, Store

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


def pareto_front(trials: list[dict[str, Any]]) -> list[int]:
    """The find trials that no faster one beats, fastest first."""
    found = [trial for trial in trials if trial["stage"] == "find" and trial["score"] is not None]
    front: list[dict[str, Any]] = []
    for trial in sorted(found, key=lambda trial: (trial["latency_ms"], -trial["score"])):
        if not front or trial["score"] > front[-1]["score"]:
            front.append(trial)
    return [trial["id"] for trial in front]


def best_small_trial(shown: dict[str, Any]) -> dict[str, Any] | None:
    """The best of the Pareto front that is far quicker and smaller than the delivered model."""
    best = shown["best"]
    front = [trial for trial in shown["trials"] if trial["id"] in shown["pareto"]]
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
        "story": story(stored, store.get(STAGE_ENDS, [])),
        "pareto": pareto_front(trials),
        "greedy": store.get("greedy"),
        "best": store.get("delivered"),
        "test_looks": store.get("test_looks", 0),
    }
