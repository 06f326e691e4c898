"""Score the exported model, once, on the test split. Nothing else looks at that split."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from convsmith import metrics, runtime
from convsmith.core.architecture import Architecture
from convsmith.core.work import Footprint
from convsmith.data.dataset import Dataset
from convsmith.data.splits import TEST
from convsmith.engine.calibration import Calibration
from convsmith.engine.choosing import Choice
from convsmith.runtime.model import TOLERANCE
from convsmith.store import PREDICTIONS, Store, write_atomically

_CHECKED_IMAGES = 8
_CAVEATS = ("shortcut", "relatives", "one_patient")  # the findings that bear on what a score means


def evaluate_on_test(
    store: Store,
    dataset: Dataset,
    val_rows: np.ndarray,
    choice: Choice,
    calibration: Calibration,
    folder: Path,
    written: Footprint,
    on_card: Callable[[np.ndarray], np.ndarray | None] = lambda _: None,
) -> dict[str, Any]:
    """The facts about the model in `folder`. Its predictions are left in that folder's PREDICTIONS."""

    def scores(rows: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
        labels, clusters, groups = dataset.labels[rows], dataset.clusters[rows], [dataset.groups[row] for row in rows]
        votes = probabilities * calibration.class_weights
        return metrics.evaluate(probabilities, labels, dataset.classes, clusters, groups, votes, store.get("metric"))

    rows = val_rows[: len(choice.logits)]
    probabilities = calibration.probabilities(choice.logits[: len(rows)])
    best = {
        "architecture": str(Architecture.ensemble([Architecture.parse(trial.architecture) for trial in choice.trials])),
        "params": sum(trial.params for trial in choice.trials),
        "latency_ms": round(1000 * written.latency, 4),
        "size_mb": written.size / 1e6,
        "int8": written.int8,
        "trials": [trial.id for trial in choice.trials],
        "validation": scores(rows, probabilities),
        "test": None,
        "caveats": [finding.message for finding in dataset.findings if finding.kind in _CAVEATS],
    }
    if len(test := dataset.rows(TEST)):
        store.set(test_looks=store.get("test_looks", 0) + 1)  # first, so that a crash can't hide a look
        model = runtime.Model(folder)
        pixels = np.load(dataset.file_for(model.layout), mmap_mode="r")
        rows, probabilities = test, checked(on_card(test), model, pixels, test)
        best["test"] = scores(rows, probabilities) | {"looks": store.get("test_looks")}
    said = (probabilities * calibration.class_weights).argmax(1)
    arrays = {"rows": rows, "labels": dataset.labels[rows], "probabilities": probabilities.astype(np.float32)}
    np.savez(buffer := io.BytesIO(), said=said, **arrays)  # type: ignore[arg-type]
    write_atomically(folder / PREDICTIONS, buffer.getvalue())
    return best


def checked(quick: np.ndarray | None, model: runtime.Model, pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The ONNX file's probabilities. A card's stand in for them if they agree on a sample."""
    if quick is not None:
        sample = np.unique(np.linspace(0, len(rows) - 1, _CHECKED_IMAGES).astype(int))
        if np.abs(model.run_rows(pixels, rows[sample]) - quick[sample]).max() <= TOLERANCE:
            return quick
    return model.run_rows(pixels, rows)
