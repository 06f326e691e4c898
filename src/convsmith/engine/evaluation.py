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
from convsmith.engine.context import PlanningContext
from convsmith.engine.thresholds import decide, with_rates
from convsmith.runtime.decision import UNSURE, Rule
from convsmith.runtime.model import TOLERANCE
from convsmith.store import PREDICTIONS, Store, write_atomically

Judged = tuple[np.ndarray, dict[str, np.ndarray]]  # probabilities, and for each flag which images got it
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
    on_card: Callable[[np.ndarray], Judged | None] = lambda _: None,
) -> dict[str, Any]:
    """The facts about the model in `folder`. Its predictions are left in that folder's PREDICTIONS."""

    model, metric = runtime.Model(folder), store.get("metric")
    rule, decision = model.rule, model.about["decision"]

    def scores(rows: np.ndarray, probabilities: np.ndarray, flags: dict[str, np.ndarray]) -> dict[str, Any]:
        flags |= {UNSURE: rule.unsure(probabilities)} if "sure_from" in decision else {}
        return scores_of(dataset, metric, decision.get("normal"), rows, probabilities, rule.votes(probabilities), flags)

    rows = val_rows[: len(choice.logits)]
    probabilities = calibration.probabilities(choice.logits[: len(rows)])
    best = {
        "architecture": str(Architecture.ensemble([Architecture.parse(trial.architecture) for trial in choice.trials])),
        "params": sum(trial.params for trial in choice.trials),
        "latency_ms": round(1000 * written.latency, 4),
        "size_mb": written.size / 1e6,
        "int8": written.int8,
        "trials": [trial.id for trial in choice.trials],
        "decision": decision,
        "validation": scores(rows, probabilities, {}),
        "test": None,
        "caveats": [finding.message for finding in dataset.findings if finding.kind in _CAVEATS],
    }
    if len(test := dataset.rows(TEST)):
        store.set(test_looks=store.get("test_looks", 0) + 1)  # first, so that a crash can't hide a look
        pixels = np.load(dataset.file_for(model.layout), mmap_mode="r")
        rows, (probabilities, flags) = test, checked(on_card(test), model, pixels, test)
        best["test"] = scores(rows, probabilities, flags) | {"looks": store.get("test_looks")}
    said = rule.votes(probabilities).argmax(1)
    arrays = {"rows": rows, "labels": dataset.labels[rows], "probabilities": probabilities.astype(np.float32)}
    np.savez(buffer := io.BytesIO(), said=said, **arrays)  # type: ignore[arg-type]
    write_atomically(folder / PREDICTIONS, buffer.getvalue())
    return best


def checked(quick: Judged | None, model: runtime.Model, pixels: np.ndarray, rows: np.ndarray) -> Judged:
    """The ONNX file's answers. A card's stand in for them if they agree on a sample."""
    if quick is not None:
        sample = np.unique(np.linspace(0, len(rows) - 1, _CHECKED_IMAGES).astype(int))
        if np.abs(model.judge_rows(pixels, rows[sample])[0] - quick[0][sample]).max() <= TOLERANCE:
            return quick
    return model.judge_rows(pixels, rows)


def scores_of(
    dataset: Dataset,
    metric: str,
    normal: str | None,
    rows: np.ndarray,
    probabilities: np.ndarray,
    votes: np.ndarray,
    flags: dict[str, np.ndarray],
) -> dict[str, Any]:
    labels, clusters, groups = dataset.labels[rows], dataset.clusters[rows], [dataset.groups[row] for row in rows]
    scores = metrics.evaluate(probabilities, labels, dataset.classes, clusters, groups, votes, metric)
    return with_rates(scores, dataset.classes, normal, votes.argmax(1), labels, clusters, flags)


def decided(
    choice: Choice, calibration: Calibration, context: PlanningContext, dataset: Dataset
) -> tuple[dict[str, Any], list[str]]:
    """The entries of model.json that make a label from probabilities, and what can't be promised of them."""
    rows, rule = context.data.rows[: len(choice.logits)], Rule(calibration.class_weights)
    probabilities, labels = calibration.probabilities(choice.logits), dataset.labels[rows]
    decision, warnings = decide(context.config, dataset.classes, rule, probabilities, labels, dataset.clusters[rows])
    return {"class_weights": calibration.class_weights.tolist(), "decision": decision}, warnings
