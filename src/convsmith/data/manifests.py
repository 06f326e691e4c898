"""A table with a row for each image."""

import math
import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from convsmith.core.errors import InputError
from convsmith.data.listing import SPLIT_NAMES, Entry, Finding, Listing, Skipped, check_count, clean
from convsmith.data.tables import Rows, readings
from convsmith.runtime import Patch

_TITLE_ROWS = 100
# Not `mask_path` or `pathology`: only a name that begins as `path2` or `path_adc` do is another channel.
_PATH_COLUMN = re.compile(r"path(\d+|[ _-]\S+)?")


@dataclass(frozen=True)
class _Header:
    names: list[str]

    @classmethod
    def of(cls, cells: list[str]) -> "_Header":
        return cls([cell.replace("\ufeff", "").strip().lower() for cell in cells])

    @property
    def path_columns(self) -> list[int]:
        return [i for i, name in enumerate(self.names) if _PATH_COLUMN.fullmatch(name)]


def list_manifest(path: Path, crop: int | None = None, labelled: bool = True) -> Listing:
    needed = ["label"] * labelled + ["x", "y"] * bool(crop)
    nearest: _Header | None = None
    for rows in readings(path):
        for _, cells in islice(rows, _TITLE_ROWS):
            header = _Header.of(cells)
            # `path_a;path_b;label` read with commas is one cell that looks like a path column.
            if not header.path_columns or any(re.search("[,;\t|]", header.names[i]) for i in header.path_columns):
                continue
            if set(needed) <= set(header.names):
                return _read_rows(path, header, rows, crop, labelled)
            nearest = nearest or header
    if nearest:
        missing = next(name for name in needed if name not in nearest.names)
        raise InputError(f"{path}: no '{missing}' column. Its columns are: {', '.join(nearest.names)[:300]}")
    raise InputError(f"{path}: no header row with a 'path' column. A manifest needs the columns path and label")


def _read_rows(path: Path, header: _Header, rows: Rows, crop: int | None, labelled: bool) -> Listing:
    for name in ("label", "group", "split", "x", "y"):
        if header.names.count(name) > 1:
            raise InputError(f"{path}: two columns are called '{name}'")
    listing, folder, path_columns = Listing(), str(path.parent), header.path_columns
    width = max(i + 1 for i, name in enumerate(header.names) if name)
    for line, cells in rows:
        cells = [cell.strip() for cell in cells] + [""] * (width - len(cells))
        if not any(cells) or _Header.of(cells[:width]).names == header.names[:width]:
            continue
        place = f"{path}, row {line}"
        if any(cells[len(header.names) :]):
            raise InputError(f"{place}: more cells than the header has. Is there a separator inside a value?")
        if any("\n" in cells[i] or "\r" in cells[i] for i in path_columns):
            raise InputError(f"{place}: a path runs over several lines. Is a quotation mark left open?")
        row = dict(zip(header.names, cells, strict=False))
        names = [cells[i].replace("\\", "/").removeprefix("./") for i in path_columns]
        if not all(names) or (labelled and not row["label"]):
            listing.skipped.append(
                Skipped(names[0] or f"row {line}", f"row {line} has no {'label' if all(names) else 'path'}")
            )
            continue
        split = row.get("split", "").lower() if labelled else ""
        if split and split not in SPLIT_NAMES:
            raise InputError(f"{place}: the split is '{row['split']}', not train, val or test")
        centre = (_number(row["x"], place), _number(row["y"], place)) if crop else None
        source = Patch(tuple(os.path.join(folder, name) for name in names), centre)
        label, group = clean(row.get("label", "")), clean(row.get("group", ""))
        listing.entries.append(Entry(names[0], source, label, group, SPLIT_NAMES.get(split, "")))
        check_count(len(listing.entries), path)
    if not listing.entries:
        raise InputError(f"{path}: no row has a path{' and a label' * labelled}")
    if len(path_columns) > 1:
        stacked = ", ".join(header.names[i] for i in path_columns)
        listing.findings.append(Finding("channels", f"These columns stack as channels: {stacked}."))
    if not crop and {"x", "y"} <= set(header.names):
        listing.findings.append(Finding("points", "The x and y columns are unused. --crop N cuts a patch there."))
    listing.entries = _with_distinct_ids(listing.entries)
    return listing


def _number(text: str, place: str) -> float:
    try:
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise InputError(f"{place}: x and y must be numbers of pixels, not '{text}'")


def _with_distinct_ids(entries: list[Entry]) -> list[Entry]:
    """A file that is listed again, say for another point, becomes `path#2`."""
    seen: Counter[str] = Counter()
    renamed = []
    for entry in entries:
        seen[entry.id] += 1
        renamed.append(entry._replace(id=f"{entry.id}#{seen[entry.id]}") if seen[entry.id] > 1 else entry)
    return renamed
