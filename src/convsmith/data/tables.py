"""The rows of a CSV, TSV, xlsx or JSON Lines file, as the text that a spreadsheet shows."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from convsmith.core.errors import InputError
from convsmith.data.listing import MAX_IMAGES, as_text, check_count

MAX_TABLE_BYTES = 2 * 10**9
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that spreadsheets write, likeliest first

Rows = Iterator[tuple[int, list[str]]]  # line number, cells


def readings(path: Path) -> list[Rows]:
    """Each way to read the file: one for each sheet, or for each separator."""
    if zipfile.is_zipfile(path):
        return _sheets(path)
    _check_size(path, path.stat().st_size)
    text = _text(path)
    _check_rows(path, text)
    if path.suffix.lower() == ".jsonl":
        return [_records(path, text)]
    return [_delimited(path, text, separator) for separator in ",;\t|"]


def _check_rows(path: Path, text: str) -> None:
    """Before any row is parsed, so that the refusal is quick. The exact count follows when they are."""
    if max(text.count("\n"), text.count("\r")) > MAX_IMAGES:
        filled = re.subn(r"[^\s,;|][^\r\n]*", "", text, count=MAX_IMAGES + 2)[1]
        check_count(filled - (path.suffix.lower() != ".jsonl"), path)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_TABLE_BYTES / 1e9:g} GB for a manifest")


def _text(path: Path) -> str:
    from charset_normalizer import from_bytes

    matches = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    if not matches:
        raise InputError(f"{path}: not a folder, an .npz, or a table in UTF-8, UTF-16 or Windows-1252")
    return str(min(matches, key=lambda match: _ENCODINGS.index(match.encoding)))


def _delimited(path: Path, text: str, separator: str) -> Rows:
    lines = (match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n?|\n|$)", text))  # StringIO would copy it all
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: not a readable table: {error}") from None


def _records(path: Path, text: str) -> Rows:
    records: dict[int, dict[str, Any]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records |= {number: dict(json.loads(line))} if line.strip() else {}
        except (ValueError, TypeError):
            raise InputError(f"{path}, line {number}: not a JSON object") from None
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    yield 0, names
    for number, record in records.items():
        yield number, [as_text(record.get(name)) for name in names]


def _sheets(path: Path) -> list[Rows]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
            # The quick, read-only mode doesn't know of merged cells.
            merged = any(b"mergeCell" in archive.read(name) for name in archive.namelist() if "worksheets/" in name)
        book = load_workbook(io.BytesIO(path.read_bytes()), read_only=not merged, data_only=True)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise InputError(f"{path}: not a readable xlsx workbook: {error}") from None
    return [_sheet_rows(sheet, merged) for sheet in book.worksheets]


def _sheet_rows(sheet: Any, merged: bool) -> Rows:
    """A cell that is merged downwards counts for each of its rows."""
    tops: dict[tuple[int, int], Any] = {}
    if merged:
        for area in sheet.merged_cells.ranges:
            tops |= dict.fromkeys(area.left, sheet.cell(area.min_row, area.min_col))
    else:
        sheet.reset_dimensions()  # some writers state the sheet's size wrongly
    for number, row in enumerate(sheet.iter_rows(), 1):
        yield number, [_shown(tops.get((number, column), cell)) for column, cell in enumerate(row, 1)]


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        padding = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0
        return str(int(value)).zfill(padding)
    return "" if value is None else str(value).removesuffix(" 00:00:00")
