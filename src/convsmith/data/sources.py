"""Turn DATA, in any of its forms, into one listing with groups and merged classes."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from convsmith.core.config import DataOptions, checked
from convsmith.core.errors import InputError, suggestion
from convsmith.data import objects
from convsmith.data.arrays import Arrays, is_npz, list_arrays, read_npz
from convsmith.data.columns import NoLabelsError
from convsmith.data.downloads import list_download
from convsmith.data.files import ARCHIVE_SUFFIXES, TABLE_SUFFIXES, File, files_below, unpacked, with_series_joined
from convsmith.data.folders import captured, labelled_by_pattern
from convsmith.data.listing import Entry, Form, Listing, Skipped, clean
from convsmith.data.manifests import list_manifest
from convsmith.data.named import NAMES, read_named
from convsmith.data.split_names import splits_of
from convsmith.runtime import Model, Patch
from convsmith.tasks import Task, task_named

Data = Any  # a path, a name, Arrays or a list of them, a table, a dataset, or a mapping from splits to those


def list_data(data: Data, options: DataOptions, scratch: Path, channels: int | None = None) -> Listing:
    """Archives are unpacked into `scratch`, which must last until the images are decoded."""
    listing = _listed(data, options, scratch, Form(channels, options.volumes, task_named(options.task).has_classes))
    if options.crop and not all(isinstance(e.source, Patch) and e.source.centre for e in listing.entries):
        raise InputError("--crop needs a manifest with x and y columns")
    if entries := listing.entries:
        given = ([getattr(entry, name) for entry in entries] for name in ("label", "id", "split"))
        labels = zip(entries, task_named(options.task).spelled(*given), strict=True)
        listing.entries = [entry if entry.label == label else entry._replace(label=label) for entry, label in labels]
    listing.skipped += [Skipped(entry.id, "it has no label") for entry in listing.entries if not entry.label]
    listing.entries = [entry for entry in listing.entries if entry.label]
    if options.group_column and not any(entry.listed_group for entry in listing.entries):
        raise InputError(f"--group-column: no table of this data has values in a column '{options.group_column}'")
    if options.group_pattern:
        pattern = re.compile(options.group_pattern)
        listing.entries = [e._replace(group=captured(e.path, pattern), by_pattern=True) for e in listing.entries]
    return listing


def _listed(data: Data, options: DataOptions, scratch: Path, form: Form) -> Listing:
    if isinstance(data, str | os.PathLike):
        return _at(Path(data), str(data), options, scratch, form)
    if isinstance(data, Mapping):
        return _joined(data, lambda part: _listed(part, options, scratch, form))
    if objects.is_table(data):
        return objects.list_table(data, options, form)
    if objects.is_dataset(data):
        return objects.list_dataset(data, form)
    parts = (
        data if isinstance(data, list) else [Arrays(*data) if isinstance(data, tuple) and 1 < len(data) < 5 else data]
    )
    if isinstance(data, tuple) and [isinstance(part, tuple) and len(part) for part in data] == [2, 2]:  # as Keras gives
        return _listed(dict(zip(("train", "test"), data, strict=False)), options, scratch, form)
    if not all(isinstance(part, Arrays) for part in parts):
        raise InputError(
            "data must be a path, a name, a data frame, a dataset, or a tuple of images, labels and optionally groups"
        )
    return list_arrays(parts, "the arrays", form)


def _at(path: Path, name: str, options: DataOptions, scratch: Path, form: Form) -> Listing:
    if path.is_dir():
        return list_download(path, options)
    if not path.is_file():
        if name not in NAMES:
            raise InputError(f"{name}: no such file, folder or named data set. {suggestion(name, NAMES)}")
        return list_arrays(read_named(name, options.originals), name, form)
    if not os.access(path, os.R_OK):
        raise InputError(f"{path}: permission denied")
    if is_npz(path):
        return list_arrays(read_npz(path, scratch), path, form)
    if name.lower().endswith(ARCHIVE_SUFFIXES):
        folder = unpacked(path, scratch)
        try:
            return list_download(folder, options)
        except InputError as error:
            raise InputError(
                str(error).replace(str(folder), name).replace("as DATA", "as DATA once unpacked")
            ) from None
    if options.label_pattern:
        return labelled_by_pattern(list_manifest(path, options, labelled=False), options.label_pattern, path)
    return list_manifest(path, options)


def _joined(parts: Mapping[str, Data], listed: Callable[[Data], Listing]) -> Listing:
    """A mapping's keys name its splits. One other than train is left out if it has no labels."""
    splits, whole = splits_of(map(str, parts)), Listing()
    if unknown := [name for name, split in splits.items() if not split]:
        raise InputError(f"'{unknown[0]}' is not train, val or test. Pass only those splits")
    for name, data in parts.items():
        try:
            part = listed(data)
        except InputError as error:
            if splits[name] == "train" or not isinstance(error, NoLabelsError):
                raise InputError(f"the split '{name}': {error}") from None
            whole.skipped.append(Skipped(name, "this split has no labels"))
            continue
        whole.entries += [entry._replace(id=f"{name}:{entry.id}", split=splits[name]) for entry in part.entries]
        whole.skipped += [skip._replace(id=f"{name}:{skip.id}") for skip in part.skipped]
        whole.findings += [finding for finding in part.findings if finding not in whole.findings]
    return whole


def test_part(listing: Listing) -> Listing:
    """The data's own test split if it has one, or else all of it."""
    own = [entry for entry in listing.entries if entry.split == "test"]
    return Listing(
        [entry._replace(split="test") for entry in own or listing.entries], listing.skipped, listing.findings
    )


def with_test(listing: Listing, test: Listing) -> Listing:
    """Make the images of --test the whole test split. Their ids get a prefix if the two share any."""
    prefix = "test:" * (not {entry.id for entry in listing.entries}.isdisjoint(entry.id for entry in test.entries))
    kept, given = [], {entry.source for entry in test.entries if isinstance(entry.source, Patch)}
    for entry in listing.entries:
        if entry.split != "test":
            kept.append(entry)
        elif not (isinstance(entry.source, Patch) and entry.source in given):
            listing.skipped.append(Skipped(entry.id, "in the data's own test split, which --test replaces"))
    return Listing(
        kept + [entry._replace(id=prefix + entry.id) for entry in test.entries],
        listing.skipped + [skip._replace(id=prefix + skip.id) for skip in test.skipped],
        list(dict.fromkeys(listing.findings + test.findings)),
    )


def renaming(merge: dict[str, list[str]], known: set[str] | None = None) -> dict[str, str]:
    """Old class names to new. With `known`, a name outside it is refused."""
    renamed: dict[str, str] = {}
    for new, olds in merge.items():
        for old in map(clean, olds):
            if known is not None and old not in known:
                raise InputError(f"--merge: no class '{old}'. {suggestion(old, sorted(known)[:50])}")
            if renamed.setdefault(old, clean(new)) != clean(new):
                raise InputError(f"--merge: '{old}' is in two merged classes")
    return renamed


def rename_classes(listing: Listing, renamed: dict[str, str], task: type[Task]) -> None:
    if renamed and not task.has_classes:
        raise InputError(f"--merge joins classes, and {task.name} has none")
    listing.entries = [
        e._replace(label=task.renamed(e.label, renamed), merged_from=e.merged_from or e.label)
        if not renamed.keys().isdisjoint(task.names_in(e.label))
        else e
        for e in listing.entries
    ]


def options_for(model: Model, options: Mapping[str, Any]) -> DataOptions:
    """Data for a model is read as its training data was."""
    own = {"crop": model.layout.crop, "volumes": bool(model.layout.grid), "task": model.about.get("task")}
    return checked(DataOptions, {**options, **own})


def list_unlabelled(inputs: list[Any], options: DataOptions, scratch: Path, channels: int) -> Listing:
    """What to predict on: files, folders, archives, manifests and .npz files."""
    found, form = Listing(), Form(channels, options.volumes)

    def below(folder: str | Path) -> list[File]:
        return with_series_joined(files_below(folder)) if options.volumes else files_below(folder)

    for name in map(os.fspath, inputs):
        path = Path(name)
        if path.is_dir():
            found.entries += [Entry(file.path, Patch((file.path,))) for file in below(name)]
        elif not path.is_file():
            raise InputError(f"{name}: no such file or folder")
        elif path.suffix.lower() == ".npz":
            found.entries += list_arrays(read_npz(path, scratch, labelled=False), path, form).entries
        elif name.lower().endswith(ARCHIVE_SUFFIXES):
            files = below(unpacked(path, scratch))
            found.entries += [Entry(f"{name}/{file.name}", Patch((file.path,))) for file in files]
        elif path.suffix.lower() in (*TABLE_SUFFIXES, ".txt"):
            listed = list_manifest(path, options, labelled=False)
            found.entries += listed.entries
            found.skipped += listed.skipped
        else:
            found.entries.append(Entry(name, Patch((name,))))
    return found
