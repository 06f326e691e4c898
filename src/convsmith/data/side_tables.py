"""The tables that lie among a folder's images, and list them."""

import os
import posixpath
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from convsmith.core.config import DataOptions
from convsmith.core.errors import InputError
from convsmith.data.files import TABLE_SUFFIXES, File
from convsmith.data.listing import Listing
from convsmith.data.manifests import list_rows, read_table

_MOST_TABLES = 20
_DUMMIES = re.compile(r"(?i)submission|sample.?solution")


class SideTable(NamedTuple):
    file: File
    listing: Listing  # with ids from the top folder
    problem: InputError | None  # why it gives no labels
    named: bool  # a header says which the labels are, where otherwise they were only the column that is left


def table_files(files: list[File]) -> list[File]:
    """Kaggle's sample submission has labels that aren't true. Very many tables are notes, one for each image."""
    found = [f for f in files if f.name.lower().endswith(TABLE_SUFFIXES) and not _DUMMIES.search(f.name)]
    depth = min((file.name.count("/") for file in found), default=0)
    found = [file for file in found if file.name.count("/") <= depth + 1]
    return found if len(found) <= _MOST_TABLES else []


def side_tables(files: list[File], images: set[str], options: DataOptions) -> list[SideTable]:
    """Those that list these images, other than our own predictions."""
    tables = []
    for file in table_files(files):
        with suppress(InputError):
            table = _table(file, options)
            paths = [os.path.normpath(entry.source.paths[0]) for entry in table.listing.entries] if table else []
            if table and 2 * sum(path in images for path in paths) > len(paths):
                tables.append(table)
    return tables


def _table(file: File, options: DataOptions) -> SideTable | None:
    path = Path(file.path)
    header, remaining = read_table(path, options)
    if header.holds_predictions:
        return None
    rows, problem = list(remaining), None
    try:
        listing = list_rows(header, iter(rows), path)
    except InputError as error:
        group = options.group_column if (options.group_column or "").lower() in header.keys else None
        plain = replace(header, options=DataOptions(path_column=options.path_column, group_column=group))
        listing, problem = list_rows(plain, iter(rows), path, labelled=False), error
        # A table of test images lacks the column that was asked for, as it lacks any labels.
        problem = InputError(error) if sum(map(bool, header.names)) == 1 else problem

    def from_top(name: str) -> str:
        return posixpath.normpath(posixpath.join(posixpath.dirname(file.name), name))

    listing.entries = [entry._replace(id=from_top(entry.id)) for entry in listing.entries]
    listing.skipped = [skip._replace(id=from_top(skip.id)) for skip in listing.skipped]
    return SideTable(file, listing, problem, bool(header.labels) or path.name == "_classes.csv")
