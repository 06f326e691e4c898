"""Whether one model is better than another, on the same images."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from convsmith.api.evaluating import Answers, answers_on, task_for
from convsmith.api.models import Model
from convsmith.api.runs import Run, load
from convsmith.core.errors import InputError
from convsmith.data.dataset import INDEX, Dataset
from convsmith.data.splits import clusters_of, pairs_sharing
from convsmith.store import OUT_OF_FOLD, PREDICTIONS

Source = str | os.PathLike[str] | Model


def compare(a: Source, b: Source, data: Any = None, *, metric: str | None = None, **options: Any) -> dict[str, Any]:
    """A's score less B's, with its 95% interval and the p-value of there being no difference. Groups count as units.

    Without `data`, on the images that both runs held out. `options` are those of `evaluate`.
    """
    first, second = (model if isinstance(model, Model) else load(model) for model in (a, b))
    if first.classes != second.classes:
        raise InputError(f"the models' classes differ: {sorted(set(first.classes) ^ set(second.classes))[:5]}")
    if (task := task_for(first._runtime, metric)).name != (other := task_for(second._runtime).name):
        raise InputError(f"one model is for {task.name}, and the other for {other}")
    if data is None:
        both = _held_out(first), _held_out(second)
    else:
        both = tuple(answers_on(model._runtime, data, options, model._learned_digests()) for model in (first, second))  # type: ignore[assignment]
    ours, theirs = _common(*both, by_pixels=data is None and first._runtime.layout == second._runtime.layout)
    if not len(ours):
        advice = "Give DATA that neither was trained on" + ", or search both with one --seed" * (data is None)
        raise InputError(f"the two models have no held-out image in common. {advice}")
    one, two = both[0].found[ours], both[1].found[theirs]
    links = pairs_sharing(one.clusters + 1) + pairs_sharing(two.clusters + 1)
    result = task.paired(replace(one, clusters=clusters_of(len(ours), links)), two)
    differ = (one.truth != two.truth).reshape(len(ours), -1).any(1)
    return result | {"images": len(ours), "labels_differ": int(differ.sum())}


def _held_out(model: Model) -> Answers:
    if not isinstance(model, Run) or not (model.folder / "data" / INDEX).exists():
        raise InputError(f"{model.model_folder}: a model alone has no test split. Give DATA")
    best, dataset = model.best or {}, Dataset.load(model.folder / "data")
    if not (best.get("test") or best.get("cross_validation")):
        raise InputError(f"{model.folder} has no test split and no --folds. Give DATA")
    with np.load(Path(model.folder, PREDICTIONS if best["test"] else OUT_OF_FOLD)) as saved:
        rows, probabilities = saved["rows"], saved["probabilities"]
        votes = saved["votes"] if "votes" in saved else model._runtime.rule.votes(probabilities)
    ids, unseen = [dataset.ids[row] for row in rows], np.ones(len(rows), bool)
    return Answers(ids, dataset.digests[rows], dataset.answered(rows, probabilities, votes), unseen)


def _common(first: Answers, second: Answers, by_pixels: bool) -> tuple[np.ndarray, np.ndarray]:
    """The places in each of the images that both have, and that neither was trained on."""
    ours, theirs = (own.digests.tolist() if by_pixels else own.ids for own in (first, second))
    places = {key: place for place, key in enumerate(theirs) if second.unseen[place]}
    pairs = [(place, places[key]) for place, key in enumerate(ours) if first.unseen[place] and key in places]
    return tuple(np.array(pairs, int).reshape(-1, 2).T)  # type: ignore[return-value]
