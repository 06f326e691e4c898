"""A model's metrics on other labelled data."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from convsmith import runtime
from convsmith.api.options import as_data, gathered
from convsmith.core.errors import InputError
from convsmith.data import sources
from convsmith.data.dataset import PIXELS
from convsmith.data.decoding import decode
from convsmith.data.grouping.relations import find_relations
from convsmith.data.grouping.settling import group_for_scoring
from convsmith.data.preparation import check_group_pattern
from convsmith.engine.evaluation import scores_of
from convsmith.tasks import Task, task_named
from convsmith.tasks.base import Answered


@dataclass(frozen=True)
class Answers:
    """A model's, for labelled images."""

    ids: list[str]
    digests: np.ndarray
    found: Answered
    unseen: np.ndarray  # it wasn't trained or chosen on them, as far as is known
    classes: list[str] = field(default_factory=list)
    about_the_data: dict[str, Any] = field(default_factory=dict)


def task_for(model: runtime.Model, metric: str | None = None) -> Task:
    task = task_named(model.about.get("task"))
    if metric and metric not in task.metrics:
        raise InputError(f"--metric: '{metric}' is none of {task.name}'s: {', '.join(task.metrics)}")
    return task(metric or model.about.get("metric", "accuracy"))


def answers_on(model: runtime.Model, data: Any, options: dict[str, Any], learned: set[int] | None) -> Answers:
    """`learned` holds the digests of the images that the model was trained and chosen on, if they are known."""
    settings, task = sources.options_for(model, gathered(None, options)), type(task_for(model))
    if settings.merge and (task.several or not task.has_classes):
        raise InputError(f"--merge can't join the answers of a model for {task.name}")
    with tempfile.TemporaryDirectory(prefix="convsmith-", ignore_cleanup_errors=True) as folder:
        whole = sources.list_data(as_data(data, settings), settings, Path(folder), model.layout.channels)
        listing = sources.test_part(whole)
        sources.rename_classes(listing, sources.renaming(model.about["merged_classes"]), task)
        merged = sources.renaming(settings.merge, set(model.classes))
        sources.rename_classes(listing, merged, task)
        names = [merged.get(name, name) for name in model.classes]
        classes = list(dict.fromkeys(names))
        if unknown := sorted({name for entry in listing.entries for name in task.names_in(entry.label)} - set(classes)):
            raise InputError(f"the model has no class '{unknown[0]}'. Its classes are: {', '.join(classes)[:500]}")
        if not listing.entries:
            raise InputError("the data holds no labelled image")

        decoded = decode(listing.entries, model.layout, Path(folder, PIXELS))
        samples = decoded.samples
        check_group_pattern(samples, settings.group_pattern)
        truth = task.encoded([sample.entry.label for sample in samples], classes)
        labels = task.strata(truth, np.ones(len(truth), bool))
        relations = find_relations(samples, decoded.pixels, labels, settings.guess_groups)
        grouping = group_for_scoring(samples, labels, relations, settings)
        outputs, flags = model.judge_rows(decoded.pixels, np.arange(len(samples)))
    votes, digests = model.rule.votes(outputs), [sample.digest for sample in samples]
    if merged:
        outputs, votes = (own @ (np.array(names)[:, None] == np.array(classes)) for own in (outputs, votes))
    about = {
        "only_test_split": len(listing.entries) < len(whole.entries),
        "skipped": [skip._asdict() for skip in listing.skipped + decoded.unreadable],
    }
    found = Answered(outputs, votes, truth, grouping.clusters, np.array(grouping.groups), flags)
    unseen = np.array([digest not in (learned or ()) for digest in digests])
    return Answers([sample.entry.id for sample in samples], np.array(digests), found, unseen, classes, about)


def evaluate(model: runtime.Model, data: Any, options: dict[str, Any], learned: set[int] | None) -> dict[str, Any]:
    answers = answers_on(model, data, options, learned)
    given, unseen = (task_for(model), answers.classes, model.about.get("decision", {}).get("normal")), answers.unseen
    return (
        scores_of(*given, answers.found)
        | answers.about_the_data
        | {"seen_in_training": None if learned is None else int((~unseen).sum())}
        | {"unseen": scores_of(*given, answers.found[unseen]) if 0 < unseen.sum() < len(unseen) else None}
    )
