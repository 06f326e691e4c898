"""A model's metrics on other labelled data."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from convsmith import metrics, runtime
from convsmith.api.options import as_data, gathered
from convsmith.core.config import DataOptions, checked
from convsmith.core.errors import InputError
from convsmith.data import sources
from convsmith.data.dataset import PIXELS
from convsmith.data.decoding import decode
from convsmith.data.grouping.relations import find_relations
from convsmith.data.grouping.settling import group_for_scoring
from convsmith.data.preparation import check_group_pattern
from convsmith.engine.thresholds import with_rates


@dataclass(frozen=True)
class Answers:
    """A model's, for labelled images."""

    ids: list[str]
    digests: np.ndarray
    labels: np.ndarray
    clusters: np.ndarray
    probabilities: np.ndarray
    votes: np.ndarray
    unseen: np.ndarray  # it wasn't trained or chosen on them, as far as is known
    classes: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    flags: dict[str, np.ndarray] = field(default_factory=dict)
    about_the_data: dict[str, Any] = field(default_factory=dict)


def answers_on(model: runtime.Model, data: Any, options: dict[str, Any], learned: set[int] | None) -> Answers:
    """`learned` holds the digests of the images that the model was trained and chosen on, if they are known."""
    settings = checked(DataOptions, gathered(None, options | {"crop": model.layout.crop}))
    with tempfile.TemporaryDirectory(prefix="convsmith-", ignore_cleanup_errors=True) as folder:
        whole = sources.list_data(as_data(data, settings), settings, Path(folder), model.layout.channels)
        listing = sources.test_part(whole)
        sources.rename_classes(listing, sources.renaming(model.about["merged_classes"]))
        merged = sources.renaming(settings.merge, set(model.classes))
        sources.rename_classes(listing, merged)
        names = [merged.get(name, name) for name in model.classes]
        classes = list(dict.fromkeys(names))
        if unknown := sorted({entry.label for entry in listing.entries} - set(classes)):
            raise InputError(f"the model has no class '{unknown[0]}'. Its classes are: {', '.join(classes)[:500]}")
        if not listing.entries:
            raise InputError("the data holds no labelled image")

        decoded = decode(listing.entries, model.layout, Path(folder, PIXELS))
        samples, number = decoded.samples, {name: k for k, name in enumerate(classes)}
        check_group_pattern(samples, settings.group_pattern)
        labels = np.array([number[sample.entry.label] for sample in samples])
        relations = find_relations(samples, decoded.pixels, labels, settings.guess_groups)
        grouping = group_for_scoring(samples, labels, relations, settings)
        own, flags = model.judge_rows(decoded.pixels, np.arange(len(samples)))
    joining, digests = np.array(names)[:, None] == np.array(classes), [sample.digest for sample in samples]
    about = {
        "only_test_split": len(listing.entries) < len(whole.entries),
        "skipped": [skip._asdict() for skip in listing.skipped + decoded.unreadable],
    }
    return Answers(
        [sample.entry.id for sample in samples],
        np.array(digests),
        labels,
        grouping.clusters,
        own @ joining,
        model.rule.votes(own) @ joining,
        np.array([digest not in (learned or ()) for digest in digests]),
        classes,
        grouping.groups,
        flags,
        about,
    )


def evaluate(model: runtime.Model, data: Any, options: dict[str, Any], learned: set[int] | None) -> dict[str, Any]:
    found, metric = answers_on(model, data, options, learned), model.about.get("metric", "accuracy")
    normal = model.about.get("decision", {}).get("normal")

    def scores(rows: np.ndarray) -> dict[str, Any]:
        labels, clusters, votes = found.labels[rows], found.clusters[rows], found.votes[rows]
        groups, flags = np.array(found.groups)[rows], {name: flagged[rows] for name, flagged in found.flags.items()}
        out = metrics.evaluate(found.probabilities[rows], labels, found.classes, clusters, groups, votes, metric)
        return with_rates(out, found.classes, normal, votes.argmax(1), labels, clusters, flags)

    unseen = found.unseen
    return (
        scores(np.ones_like(unseen))
        | found.about_the_data
        | {"seen_in_training": None if learned is None else int((~unseen).sum())}
        | {"unseen": scores(unseen) if 0 < unseen.sum() < len(unseen) else None}
    )
