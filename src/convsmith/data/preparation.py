"""From DATA to a Dataset: list, decode, group, split and audit."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from convsmith.core.config import DataOptions
from convsmith.core.errors import InputError
from convsmith.data import sources
from convsmith.data.audit import audit
from convsmith.data.changes import stamps_of
from convsmith.data.dataset import DETAIL, PIXELS, Dataset, commonest
from convsmith.data.decoding import Decoded, Sample, decode
from convsmith.data.folders import pattern_advice
from convsmith.data.grouping.relations import find_relations
from convsmith.data.grouping.settling import settle
from convsmith.data.keeping import kept_splits
from convsmith.data.layouts import choose_layout, detail_layout
from convsmith.data.listing import MAX_CLASSES, Entry, Finding, Listing, Skipped, natural_order
from convsmith.data.shortcuts import find_shortcuts
from convsmith.data.splits import DROPPED, TEST, TRAIN, VAL
from convsmith.runtime import Layout
from convsmith.tasks import Task, task_named


@contextmanager
def listed(data: sources.Data, options: DataOptions, folder: Path) -> Iterator[Listing]:
    """All images, those of --test too. What has to be unpacked lies in `folder` meanwhile."""
    scratch = folder / "unpacked"
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        listing = sources.list_data(data, options, scratch)
        if options.test:
            listing = sources.with_test(listing, sources.test_part(sources.list_data(options.test, options, scratch)))
        task = task_named(options.task)
        known = set(_classes_of(listing.entries, task)) if task.has_classes and options.merge else None
        sources.rename_classes(listing, sources.renaming(options.merge, known), task)
        yield listing
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def prepare(
    data: sources.Data, options: DataOptions, folder: Path, detail_pixels: float = 0, earlier: Dataset | None = None
) -> Dataset:
    """Decode into `folder`. The splits depend on the data and these options alone.

    Large images are also decoded at a larger size, with up to `detail_pixels` for all of them. The images of an
    `earlier` set keep their sizes and their splits.
    """
    task = task_named(options.task)
    with listed(data, options, folder) as listing:
        _check_classes(listing.entries, task, bool(options.task))
        given = options.crop, options.image_size, options.volumes
        layout = earlier.layout if earlier else choose_layout(listing.entries, *given)
        decoded = decode(listing.entries, layout, folder / PIXELS, learn_levels=True)
        samples = decoded.samples
        stamps = stamps_of(listing.entries, {sample.entry.id: sample.digest for sample in samples})
        sizes = [sample.size for sample in samples if sample.entry.split != "test"]
        larger = detail_layout(decoded.layout, sizes, detail_pixels) if sizes and not options.image_size else None
        detail = _in_detail(decoded, folder, earlier.detail if earlier else larger)
    check_group_pattern(samples, options.group_pattern)
    classes = _check_classes(entries := [sample.entry for sample in samples], task, bool(options.task))
    truth = task.encoded([entry.label for entry in entries], classes)
    known = np.array([entry.split != "test" for entry in entries])
    labels = task.strata(truth, known | ~known.any())

    relations = find_relations(samples, decoded.pixels, labels, options.guess_groups)
    grouping, guessed = settle(samples, labels, relations, options)
    splits = kept_splits(earlier, samples, grouping.clusters, grouping.splits) if earlier else grouping.splits
    _check_splits(labels, splits, grouping.clusters)

    findings = [*relations.findings, *guessed, *listing.findings, *audit(samples, splits, relations, task)]
    names = {stratum: task.stratum_name(truth[labels == stratum], classes) for stratum in np.unique(labels).tolist()}
    findings += find_shortcuts(samples, [names[stratum] for stratum in labels.tolist()], grouping.clusters)
    if TEST not in splits and options.test_fraction != 0:
        findings.append(Finding("no_test", "There are too few independent images or groups for a test split."))
    if decoded.unreadable:
        examples = tuple(f"{name}: {reason}" for name, reason in decoded.unreadable)
        findings.insert(0, Finding("unreadable", f"Unreadable files, which are skipped: {len(examples)}.", examples))
    reason = "dropped from training: a duplicate of it, or its group, is in another split"
    dropped = [Skipped(samples[i].entry.id, reason) for i in np.flatnonzero(splits == DROPPED)]
    return Dataset(
        folder=folder,
        layout=decoded.layout,
        classes=classes,
        ids=[sample.entry.id for sample in samples],
        groups=grouping.groups,
        labels=labels,
        splits=splits,
        clusters=grouping.clusters,
        digests=np.array([sample.digest for sample in samples]),
        sizes=commonest(
            [f"{sample.size[1]}x{sample.size[0]}" + f"x{sample.depth}" * bool(sample.depth) for sample in samples]
        ),
        modes=commonest([sample.kind for sample in samples]),
        skipped=listing.skipped + decoded.unreadable + dropped,
        findings=findings,
        stamps=stamps,
        detail=detail.layout if detail else None,
        detail_digests=[sample.digest for sample in detail.samples] if detail else [],
        task=task.name,
        targets=None if truth is labels else truth,
    )


def _in_detail(decoded: Decoded, folder: Path, size: Layout | None) -> Decoded | None:
    if not size:
        return None
    layout = replace(decoded.layout, height=size.height, width=size.width)
    detail = decode([sample.entry for sample in decoded.samples], layout, folder / DETAIL)
    if detail.unreadable:
        raise InputError(f"{detail.unreadable[0].id} changed while it was being read: {detail.unreadable[0].reason}")
    return detail


def check_group_pattern(samples: list[Sample], pattern: str | None) -> None:
    if pattern and (ungrouped := [sample.entry.path for sample in samples if not sample.entry.group]):
        raise InputError(
            f"--group-pattern '{pattern}' finds no group in {len(ungrouped)} paths, such as {ungrouped[0]}"
        )


def _classes_of(entries: list[Entry], task: type[Task]) -> list[str]:
    return sorted(
        {name for label in {entry.label for entry in entries} for name in task.names_in(label)}, key=natural_order
    )


def _check_classes(entries: list[Entry], task: type[Task], asked_for: bool) -> list[str]:
    """And return them."""
    task.check([entry.label for entry in entries], asked_for)
    if len(labels := {entry.label for entry in entries}) < 2:
        advice = pattern_advice([entry.id for entry in entries]) or "Is DATA the folder of class folders?"
        raise InputError(f"the data has fewer than two classes: {sorted(labels)}. {advice}")
    if len(classes := _classes_of(entries, task)) > MAX_CLASSES:
        raise InputError(f"the data has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}")
    return classes


def _check_splits(labels: np.ndarray, splits: np.ndarray, clusters: np.ndarray) -> None:
    if len(set(labels[splits == TRAIN].tolist())) < 2:
        cause = " once the duplicates and groups of the other splits are dropped" * (DROPPED in splits)
        raise InputError(f"the training split has fewer than two classes{cause}")
    if VAL not in splits:
        raise InputError(
            f"the data has {len(set(clusters.tolist()))} independent images or groups: too few in each class "
            "to hold any out for validation. If a column `group` isn't the patient or part, name the right one with "
            "--group-column"
        )
