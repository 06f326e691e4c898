"""Export the chosen model, then score it once on the test split. Nothing else looks at that split."""

import io
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from convsmith import metrics, runtime
from convsmith.core.architecture import Architecture
from convsmith.data.dataset import Dataset
from convsmith.data.splits import TEST
from convsmith.engine.choosing import Choice
from convsmith.store import PREDICTIONS, Store, write_atomically


def model_facts(dataset: Dataset, merge: dict[str, list[str]]) -> dict[str, Any]:
    return {"classes": dataset.classes, "preprocessing": vars(dataset.layout), "merged_classes": merge}


def _scores(dataset: Dataset, rows: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
    groups = [dataset.groups[row] for row in rows] if any(dataset.groups) else None
    return metrics.evaluate(probabilities, dataset.labels[rows], dataset.classes, dataset.clusters[rows], groups)


def judge(
    store: Store, dataset: Dataset, val_rows: np.ndarray, choice: Choice, folder: Path, latency_ms: float
) -> dict[str, Any]:
    """The facts about the model in `folder`. Its predictions are left in that folder's PREDICTIONS."""
    rows, probabilities = val_rows[: len(choice.probabilities)], choice.probabilities
    best = {
        "architecture": str(Architecture.ensemble([Architecture.parse(trial.architecture) for trial in choice.trials])),
        "params": sum(trial.params for trial in choice.trials),
        "latency_ms": round(latency_ms, 4),
        "trials": [trial.id for trial in choice.trials],
        "validation": _scores(dataset, rows, probabilities),
        "test": None,
    }
    if len(test := dataset.rows(TEST)):
        store.set(test_looks=store.get("test_looks", 0) + 1)  # first, so that a crash can't hide a look
        model, rows = runtime.Model(folder), test
        parts = np.array_split(rows, -(-len(rows) // model.batch))
        probabilities = np.concatenate([model.run(dataset.pixels[part]) for part in parts])
        best["test"] = _scores(dataset, rows, probabilities) | {"looks": store.get("test_looks")}
    np.savez(
        buffer := io.BytesIO(), rows=rows, labels=dataset.labels[rows], probabilities=probabilities.astype(np.float32)
    )
    write_atomically(folder / PREDICTIONS, buffer.getvalue())
    return best


def move_into_place(folder: Path, target: Path) -> None:
    old = target.with_name(f".{target.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if target.exists():
        target.rename(old)
    folder.rename(target)
    shutil.rmtree(old, ignore_errors=True)
