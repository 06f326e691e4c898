"""CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable
from typing import Any, TextIO


def _inert(cell: Any) -> Any:
    return "'" + cell if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_csv(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_inert, row) for row in rows)


def csv_file(rows: Iterable[Iterable[Any]]) -> bytes:
    write_csv(text := io.StringIO(), rows)
    return text.getvalue().encode(errors="backslashreplace")
