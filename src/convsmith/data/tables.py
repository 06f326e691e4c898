"""The rows of a CSV, TSV or xlsx file, as the text that a spreadsheet shows."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from convsmith.core.errors import InputError

MAX_TABLE_BYTES = 2 * 10**9
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that spreadsheets write, likeliest first

Rows = Iterator[tuple[int, list[str]]]  # line number, cells


def readings(path: Path) -> Iterator[Rows]:
    """Each way to read the file: one for each sheet, or for each separator."""
    if zipfile.is_zipfile(path):
        return _sheets(path)
    _check_size(path, path.stat().st_size)
    text = _text(path)
    return (_delimited(path, text, separator) for separator in ",;\t|")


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
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: not a readable table: {error}") from None


def _sheets(path: Path) -> Iterator[Rows]:
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    try:
        book = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise InputError(f"{path}: not an xlsx workbook or an .npz; unpack other archives first ({error})") from None
    with closing(book):
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some writers state the sheet's size wrongly
            yield ((number, list(map(_shown, row))) for number, row in enumerate(sheet.iter_rows(), 1))


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        padding = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0
        return str(int(value)).zfill(padding)
    return "" if value is None else str(value).removesuffix(" 00:00:00")
