"""Score the exported model, once, on the test split. Nothing else looks at that split."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from convsmith import runtime
from convsmith.core.architecture import Architecture
from convsmith.core.work import Footprint
from convsmith.data.dataset import Dataset
from convsmith.data.splits import TEST
from convsmith.engine.choosing import Choice
from convsmith.engine.context import PlanningContext
from convsmith.engine.thresholds import decide, with_rates
from convsmith.runtime.decision import UNSURE, rule_of
from convsmith.runtime.model import TOLERANCE
from convsmith.store import PREDICTIONS, Store, write_arrays
from convsmith.tasks import Task, task_named
from convsmith.tasks.base import Answered, Calibration

Judged = tuple[np.ndarray, dict[str, np.ndarray]]  # the outputs, and for each flag which images got it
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

    model, task = runtime.Model(folder), task_named(dataset.task)(store.get("metric"))
    rule, decision = model.rule, model.about["decision"]

    def scores(rows: np.ndarray, probabilities: np.ndarray, flags: dict[str, np.ndarray]) -> dict[str, Any]:
        flags |= {UNSURE: rule.unsure(probabilities)} if "sure_from" in decision else {}
        found = dataset.answered(rows, probabilities, rule.votes(probabilities), flags)
        return scores_of(task, dataset.classes, decision.get("normal"), found)

    rows = val_rows[: len(choice.logits)]
    probabilities = calibration.outputs(choice.logits[: len(rows)])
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
    answers = {"probabilities": probabilities, "votes": rule.votes(probabilities)}
    write_arrays(folder / PREDICTIONS, rows=rows, labels=dataset.truth[rows], **answers)
    return best


def checked(quick: Judged | None, model: runtime.Model, pixels: np.ndarray, rows: np.ndarray) -> Judged:
    """The ONNX file's answers. A card's stand in for them if they agree on a sample."""
    if quick is not None:
        sample = np.unique(np.linspace(0, len(rows) - 1, _CHECKED_IMAGES).astype(int))
        if np.abs(model.judge_rows(pixels, rows[sample])[0] - quick[0][sample]).max() <= TOLERANCE * model.rule.unit:
            return quick
    return model.judge_rows(pixels, rows)


def scores_of(task: Task, classes: list[str], normal: str | None, found: Answered) -> dict[str, Any]:
    return with_rates(task.evaluate(found, classes) | {"task": task.name}, classes, normal, found)


def decided(
    choice: Choice, calibration: Calibration, context: PlanningContext, dataset: Dataset
) -> tuple[dict[str, Any], list[str]]:
    """The entries of model.json that make an answer from logits, and what can't be promised of them."""
    rows, about = context.data.rows[: len(choice.logits)], calibration.about()
    rule = rule_of({"classes": dataset.classes} | about)
    given = calibration.outputs(choice.logits), dataset.labels[rows], dataset.clusters[rows]
    decision, warnings = decide(context.config, dataset.classes, rule, *given)
    return about | {"decision": decision}, warnings
