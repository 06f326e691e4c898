"""A table with a row for each image."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from convsmith.core.config import DataOptions
from convsmith.core.errors import InputError
from convsmith.data.columns import Columns, Header, NoLabelsError
from convsmith.data.listing import Entry, Finding, Listing, Skipped, check_count, clean
from convsmith.data.locating import locate
from convsmith.data.split_names import with_splits_from_paths
from convsmith.data.tables import Rows, readings
from convsmith.runtime import Patch

_TITLE_ROWS = 100


def read_table(path: Path, options: DataOptions) -> tuple[Header, Rows]:
    """The likeliest header in any reading of the file, and the rows below it."""
    best: tuple[Header, Rows] = Header([], options), iter(())
    for rows in readings(path):
        top = [(line, cells) for line, cells in islice(rows, _TITLE_ROWS + 1) if any(map(str.strip, cells))]
        for place, (_, cells) in enumerate(top):
            below = top[place + 1 :]
            header = Header(
                [cell.replace("\ufeff", "").strip() for cell in cells], options, below[0][1] if below else ()
            )
            if header.likelihood > best[0].likelihood:
                best = header, chain(below, rows)
            if header.paths and header.labels:
                return header, chain(below, rows)
    return best


def list_manifest(path: Path, options: DataOptions, labelled: bool = True) -> Listing:
    return list_rows(*read_table(path, options), path, labelled)


def list_rows(
    header: Header, rows: Rows, place: Path | str, labelled: bool = True, sources: Sequence[Any] | None = None
) -> Listing:
    """`place` is the table's file, or a name for one in memory. That may have `sources`, one for each line from 0."""
    lines, cells = _filled(header, rows, place) if header.paths else ([], [])
    columns, crop = Columns(header, cells, place), header.options.crop
    point = [columns.named(axis) for axis in "xy"]
    if (
        crop
        and (depth := columns.named("z")) is not None
        and all(re.fullmatch(r"[\d.,]+", row[depth]) for row in cells)
    ):
        point.append(depth)
    if crop and None in point:
        raise InputError(f"{place}: no '{'xy'[point.index(None)]}' column, which --crop needs")
    labels = list(map(clean, columns.labels(lines))) if labelled else [""] * len(lines)
    folder, table = (str(place.parent), str(place)) if isinstance(place, Path) else ("", "")
    files = [[row[i].replace("\\", "/").removeprefix("./") for row in cells] for i in columns.paths]
    files = files if sources else [locate(names, folder, table, header.options.volumes) for names in files]

    listing = Listing()
    for line, row, label, *names in zip(lines, cells, labels, *files, strict=True):
        if not all(names) or (labelled and not label):
            reason = f"row {line} has no {'label' if all(names) else 'path'}"
            listing.skipped.append(Skipped(names[0] or f"row {line}", reason))
            continue
        centre = tuple(_number(row[i], f"{place}, row {line}") for i in point if i is not None) if crop else None
        paths = tuple(os.path.join(folder, name) for name in names)
        source = sources[line] if sources else Patch(paths, centre)
        group = "" if columns.group is None else clean(row[columns.group])
        ids = tuple((header.names[i], clean(row[i])) for i in columns.ids)
        split = columns.split_of(row, line, strict=labelled)
        listing.entries.append(Entry(names[0], source, label, group, split, listed_group=group, ids=ids))
    if not listing.entries:
        raise NoLabelsError(f"{place}: no row has a path{' and a label' * labelled}")
    listing.findings += _about_columns(header, columns, unused_points=not crop and None not in point)
    listing.entries = with_splits_from_paths(_with_distinct_ids(listing.entries))
    return listing


def _filled(header: Header, rows: Rows, place: object) -> tuple[list[int], list[list[str]]]:
    """The lines that hold data, and their cells."""
    lines, filled = [], []
    width = len(header.names)
    for line, cells in rows:
        cells = [cell.strip() for cell in cells] + [""] * (width - len(cells))
        first = header.paths[0]
        if not any(cells) or cells[first].lstrip("\ufeff").lower() == header.keys[first]:
            continue
        if any(cells[width:]):
            raise InputError(
                f"{place}, row {line}: more cells than the header has. Is there a separator inside a value?"
            )
        if any("\n" in cells[i] or "\r" in cells[i] for i in header.paths):
            raise InputError(f"{place}, row {line}: a path runs over several lines. Is a quotation mark left open?")
        lines.append(line)
        filled.append(cells)
        check_count(len(lines), place)
    return lines, filled


def _about_columns(header: Header, columns: Columns, unused_points: bool) -> list[Finding]:
    findings = []
    if len(columns.paths) > 1:
        stacked = ", ".join(header.keys[i] for i in columns.paths)
        findings.append(Finding("channels", f"These columns stack as channels: {stacked}."))
    if unused_points:
        findings.append(Finding("points", "The x and y columns are unused. --crop N cuts a patch there."))
    return findings


def _number(text: str, place: str) -> float:
    try:
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise InputError(f"{place}: x, y and z must be numbers of pixels, not '{text}'")


def _with_distinct_ids(entries: list[Entry]) -> list[Entry]:
    """A file that is listed again, say for another point, becomes `path#2`."""
    seen: Counter[str] = Counter()
    renamed = []
    for entry in entries:
        seen[entry.id] += 1
        renamed.append(entry._replace(id=f"{entry.id}#{seen[entry.id]}") if seen[entry.id] > 1 else entry)
    return renamed
