"""From DATA to a Dataset: list, decode, link, split and audit."""

import os
from pathlib import Path

import numpy as np

from convsmith import runtime
from convsmith.core.config import DataOptions
from convsmith.core.errors import InputError
from convsmith.data import sources
from convsmith.data.audit import audit
from convsmith.data.changes import stamps_of
from convsmith.data.copies import find_copies
from convsmith.data.dataset import PIXELS, Dataset, commonest
from convsmith.data.decoding import Sample, choose_size, decode
from convsmith.data.listing import MAX_CLASSES, Finding, Listing, Skipped, natural_order
from convsmith.data.splits import DROPPED, TEST, TRAIN, VAL, assign, clusters_of, pairs_sharing


def list_all(data: sources.Data, options: DataOptions, scratch: Path) -> Listing:
    def listed(data: sources.Data) -> Listing:
        listing = sources.list_data(data, options.crop, options.originals, scratch)
        sources.apply_group_pattern(listing, options.group_pattern)
        return listing

    listing = listed(data)
    if options.test:
        listing = sources.with_test(listing, sources.test_part(listed(options.test)))
    sources.rename_classes(listing, sources.renaming(options.merge, {entry.label for entry in listing.entries}))
    return listing


def prepare(data: sources.Data, options: DataOptions, folder: Path) -> Dataset:
    """Decode into `folder`. The result depends on the data and these options alone."""
    folder.mkdir(parents=True, exist_ok=True)
    listing = list_all(data, options, folder)
    _check_classes({entry.label for entry in listing.entries})
    size = choose_size(listing.entries, options.crop, options.image_size)
    decoded = decode(listing.entries, size, options.crop, folder / PIXELS)
    samples, findings = with_groups(decoded.samples, options.group_pattern)
    entries = [sample.entry for sample in samples]
    classes = sorted({entry.label for entry in entries}, key=natural_order)
    _check_classes(set(classes))
    number = {name: k for k, name in enumerate(classes)}
    labels = np.array([number[entry.label] for entry in entries])

    exact = pairs_sharing(sample.digest for sample in samples)
    distinct = np.delete(np.arange(len(samples)), [repeat for _, repeat in exact])
    copies = find_copies(decoded.pixels, distinct, [sample.size for sample in samples])
    groups = [entry.group for entry in entries]
    same_file = pairs_sharing(_cropped_file(sample) for sample in samples) if options.crop else []
    clusters = clusters_of(len(samples), exact + copies + same_file + pairs_sharing(groups))
    given = [entry.split for entry in entries]
    splits = assign(labels, clusters, given, options.test_fraction, options.val_fraction, options.seed)
    _check_splits(labels, splits, clusters)

    findings += listing.findings + list(audit(samples, splits, exact, copies))
    if TEST not in splits and options.test_fraction != 0:
        findings.append(Finding("no_test", "There are too few independent images or groups for a test split."))
    if decoded.unreadable:
        examples = tuple(f"{name}: {reason}" for name, reason in decoded.unreadable)
        findings.insert(0, Finding("unreadable", f"Unreadable files, which are skipped: {len(examples)}.", examples))
    reason = "dropped from training: a duplicate of it, or its group, is in another split"
    dropped = [Skipped(entries[i].id, reason) for i in np.flatnonzero(splits == DROPPED)]
    digests = {sample.entry.id: sample.digest for sample in samples}
    return Dataset(
        folder=folder,
        layout=decoded.layout,
        classes=classes,
        ids=[entry.id for entry in entries],
        groups=groups,
        labels=labels,
        splits=splits,
        clusters=clusters,
        digests=np.array([sample.digest for sample in samples]),
        sizes=commonest([f"{sample.size[1]}x{sample.size[0]}" for sample in samples]),
        modes=commonest([sample.kind for sample in samples]),
        skipped=listing.skipped + decoded.unreadable + dropped,
        findings=findings,
        stamps=stamps_of(listing.entries, digests),
    )


def _cropped_file(sample: Sample) -> str:
    """Patches of one file belong together, like the images of one patient."""
    source = sample.entry.source
    return os.path.realpath(source.paths[0]) if isinstance(source, runtime.Patch) else ""


def with_groups(samples: list[Sample], pattern: str | None) -> tuple[list[Sample], list[Finding]]:
    """Where nothing else gives a group, it is a DICOM file's patient id."""
    ungrouped = [sample.entry.id for sample in samples if not sample.entry.group]
    if pattern and ungrouped:
        raise InputError(
            f"--group-pattern '{pattern}' finds no group in {len(ungrouped)} paths, such as {ungrouped[0]}"
        )
    patients = {sample.patient for sample in samples if not sample.entry.group} - {""}
    if len(patients) == 1 and len(ungrouped) == len(samples) and all(sample.patient for sample in samples):
        message = "Every DICOM file has the same patient id, so patients can't be kept apart. Give groups."
        return samples, [Finding("one_patient", message)]
    if patients:
        samples = [s._replace(entry=s.entry._replace(group=s.entry.group or s.patient)) for s in samples]
    return samples, []


def _check_classes(classes: set[str]) -> None:
    if len(classes) < 2:
        raise InputError(
            f"the data has fewer than two classes: {sorted(classes)}. Is DATA the folder of class folders?"
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(f"the data has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}")


def _check_splits(labels: np.ndarray, splits: np.ndarray, clusters: np.ndarray) -> None:
    if len(set(labels[splits == TRAIN].tolist())) < 2:
        cause = " once the duplicates and groups of the other splits are dropped" * (DROPPED in splits)
        raise InputError(f"the training split has fewer than two classes{cause}")
    if VAL not in splits:
        raise InputError(
            f"the data has {len(set(clusters.tolist()))} independent images or groups: too few in each class "
            "to hold any out for validation"
        )
