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


def prediction_columns(classes: list[str]) -> list[str]:
    return ["id", "label", "confidence", *(f"p_{name}" for name in classes), "flag"]


def prediction_row(name: str, classes: list[str], probabilities: Any, said: int, flag: str) -> list[Any]:
    odds = [round(value, 6) for value in probabilities.tolist()]
    return [name, classes[said], odds[said], *odds, flag]
