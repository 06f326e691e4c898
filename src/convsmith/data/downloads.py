"""A folder as it was downloaded or collected: its labels may be in its subfolders, its tables or its file names."""

import os
import re
import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from convsmith.core.config import DataOptions
from convsmith.core.errors import InputError
from convsmith.data.columns import AmbiguousError
from convsmith.data.files import ARCHIVE_SUFFIXES, File, files_below, with_series_joined
from convsmith.data.folders import labelled_by_pattern, list_class_folders
from convsmith.data.grouping.ids import names_a_subject
from convsmith.data.listing import Entry, Finding, Listing, Skipped, clean, stem_of
from convsmith.data.manifests import list_rows, read_table
from convsmith.data.masks import find_masks
from convsmith.data.side_tables import SideTable, side_tables, table_files
from convsmith.data.split_names import split_in, splits_of, with_splits_from_paths
from convsmith.runtime import Patch
from convsmith.runtime.files import UNKNOWN_FORMAT
from convsmith.tasks import Classification, task_named

_AUTHORITIES = ("metadata.csv", "metadata.jsonl", "_classes.csv")  # by Hugging Face's and Roboflow's conventions
_AGREEING = 0.9


def list_download(root: Path, options: DataOptions) -> Listing:
    files = with_series_joined(files_below(root)) if options.volumes else files_below(root)
    images = [file for file in files if not file.is_note]
    if not images:
        raise _no_images(files, root)
    tables = side_tables(files, {os.path.normpath(file.path) for file in images}, options)
    masks = find_masks(images)
    listing = _listing([file for file in images if file not in masks], tables, root, options)

    if not tables and not options.label_pattern:
        tables = _relabel_by_folder(listing, files, options)
    used = {entry.id for entry in listing.entries} | {table.file.name for table in tables}
    if left_out := [file.name for file in images if file in masks and file.name not in used]:
        listing.skipped += [Skipped(name, "a mask of another image") for name in left_out]
        message = f"Masks, which are left out: {len(left_out)}. A manifest can include them."
        listing.findings.append(Finding("masks", message, tuple(left_out)))
    listing.skipped += [Skipped(file.name, UNKNOWN_FORMAT) for file in files if file.is_note and file.name not in used]
    return listing


def _needs_a_table(options: DataOptions) -> bool:
    """Beside a table of numbers or joined labels, folders are patients or parts, however many labels there are."""
    return task_named(options.task) is not Classification


def _listing(images: list[File], tables: list[SideTable], root: Path, options: DataOptions) -> Listing:
    if options.label_pattern:
        unlabelled = Listing([Entry(file.name, Patch((file.path,))) for file in images])
        return _with_groups_of(tables, labelled_by_pattern(unlabelled, options.label_pattern, root))
    labelled = [table for table in tables if not table.problem]
    doubt = next((table.problem for table in tables if isinstance(table.problem, AmbiguousError)), None)
    if (labelled and _needs_a_table(options)) or any(
        t.named and (options.label_column or Path(t.file.name).name in _AUTHORITIES) for t in labelled
    ):
        return _from_tables(labelled, doubt, images)
    try:
        listing = list_class_folders(images, root)
    except InputError:
        if labelled or doubt:
            return _from_tables(labelled, doubt, images)
        raise
    classes = {entry.label for entry in listing.entries}
    subjects = {value for t in tables for e in t.listing.entries for name, value in e.ids if names_a_subject(name)}
    if (labelled or doubt) and (options.label_column or len(classes) < 2 or classes <= subjects):
        return _from_tables(labelled, doubt, images)
    if options.label_column:
        raise InputError(f"{root}: --label-column needs a table that lists the images, and this folder has none")
    if any(_overrules(table, listing) for table in labelled):
        return _from_tables(labelled, doubt, images)
    return _with_groups_of(tables, _with_labelled_test(listing, labelled, classes))


def _relabel_by_folder(listing: Listing, files: list[File], options: DataOptions) -> list[SideTable]:
    """A table may have a row for each patient's folder, and not for each image. Returns the one that does."""
    folders = {entry.label for entry in listing.entries}
    for file in table_files(files) if all(re.search(r"\d", name) for name in folders) else ():
        with suppress(InputError):
            header, rows = read_table(Path(file.path), options)
            first = replace(header, options=options.model_copy(update={"path_column": next(iter(header.names), None)}))
            own = list_rows(first, rows, file.path).entries
            labels = {entry.id.lstrip("0"): entry.label for entry in own}
            known = sum(name.lstrip("0") in labels for name in folders)
            if known > _AGREEING * len(folders) and (
                _needs_a_table(options) or len(folders) > 3 * len(set(labels.values()))
            ):
                listing.entries = [e._replace(label=labels.get(e.label.lstrip("0"), "")) for e in listing.entries]
                return [SideTable(file, Listing(), None, bool(header.labels))]
    return []


def _no_images(files: list[File], root: Path) -> InputError:
    for suffixes, remedy in (
        (ARCHIVE_SUFFIXES, "Unpack it, or give it as DATA"),
        ((".parquet", ".arrow"), "Load it with `datasets.load_dataset`, and pass that to convsmith in Python"),
    ):
        if packed := next((file for file in files if file.name.lower().endswith(suffixes)), None):
            return InputError(f"{root}: no images, but there is {packed.name}. {remedy}")
    return InputError(f"{root}: no class folders with images in them. Lay it out as {root.name}/CLASS/IMAGE")


def _from_tables(tables: list[SideTable], doubt: InputError | None, images: list[File]) -> Listing:
    if doubt and not tables:
        raise doubt
    splits = splits_of(" ".join(stem_of(table.file.name).split("/")[-2:]) for table in tables)
    listing, owners = Listing(), dict[str, File]()
    for file, own, *_ in tables:
        split = splits[" ".join(stem_of(file.name).split("/")[-2:])] * (len(tables) > 1)
        if other := next((owners[entry.id] for entry in own.entries if entry.id in owners), None):
            raise InputError(
                f"{other.path} and {file.name} both label the same images. Give the right one as DATA, "
                f"as in `convsmith inspect {shlex.quote(other.path)}`"
            )
        owners |= {entry.id: file for entry in own.entries}
        listing.entries += [entry._replace(split=entry.split or split) for entry in own.entries]
        listing.skipped += own.skipped
        listing.findings += [finding for finding in own.findings if finding not in listing.findings]
    named = {path for entry in listing.entries for path in entry.source.paths}
    listed = owners.keys() | {skip.id for skip in listing.skipped}
    classes = {entry.label for entry in listing.entries}
    for file in images:
        if file.name in listed or file.path in named:
            continue
        *_, split, folder, _ = ["", "", *file.name.split("/")]
        if split_in(split) and clean(folder) in classes:  # only some splits have a table
            listing.entries.append(Entry(file.name, Patch((file.path,)), clean(folder)))
        else:
            listing.skipped.append(Skipped(file.name, "no table gives it a label"))
    listing.entries = with_splits_from_paths(listing.entries)
    return listing


def _overrules(table: SideTable, listing: Listing) -> bool:
    """True if the folders are only patients or parts, which the table labels. A plain contradiction is refused."""
    folders = {entry.id: entry.label for entry in listing.entries}
    pairs = Counter((folders[entry.id], entry.label) for entry in table.listing.entries if entry.id in folders)
    if 2 * pairs.total() <= len(folders):
        return False
    commonest = {folder: count for (folder, _), count in reversed(pairs.most_common())}
    if len(commonest) > 3 * len({label for _, label in pairs}) and all(re.search(r"\d", name) for name in commonest):
        return True
    if table.named and sum(commonest.values()) < _AGREEING * pairs.total():
        first = listing.entries[0]
        depth = list(map(clean, first.id.split("/"))).index(first.label)
        raise InputError(
            f"{table.file.path} and the folders give different labels. For the table's, give it as DATA. For the "
            f"folders', add --label-pattern '^{'[^/]+/' * depth}([^/]+)/'"
        )
    return False


def _with_labelled_test(listing: Listing, tables: list[SideTable], classes: set[str]) -> Listing:
    """A test folder with no class folders may have a table of its own."""
    skipped = {skip.id for skip in listing.skipped}
    for table in tables:
        entries, split = table.listing.entries, split_in(stem_of(Path(table.file.name).name))
        labels = {entry.label for entry in entries}
        if split in ("val", "test") and len(labels) > 1 and labels <= classes and all(e.id in skipped for e in entries):
            listing.entries += [entry._replace(split=split) for entry in entries]
            skipped -= {entry.id for entry in entries}
    listing.skipped = [skip for skip in listing.skipped if skip.id in skipped]
    return listing


def _with_groups_of(tables: list[SideTable], listing: Listing) -> Listing:
    """A table beside class folders may still know the patients, or the splits."""
    rows = {entry.id: entry for table in tables for entry in table.listing.entries}
    listing.entries = [
        row._replace(source=entry.source, label=entry.label, split=entry.split or row.split)
        if (row := rows.get(entry.id))
        else entry
        for entry in listing.entries
    ]
    return listing
