"""Predictions as CSV, on stdout or in a file that holds nothing else."""

import csv
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from convsmith.core.errors import InputError
from convsmith.core.text import printable
from convsmith.report.tables import write_csv
from convsmith.store import replacing

_HEADER = re.compile(r"id\n(label\nconfidence(\np(_.*)?)+|value\nlow\nhigh)(\nflag)?")
_FLAGS = ("", "unsure", "unfamiliar")


def check_replaceable(out: Path) -> None:
    """Only earlier predictions may be written over, and not once someone has added a column to them."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file")
    if out.is_file() and out.stat().st_size:
        with out.open(encoding="utf-8-sig", errors="replace", newline="") as file, suppress(csv.Error):
            header = next(rows := csv.reader(file))
            ours = _HEADER.fullmatch("\n".join(" ".join(name.split()) for name in header))
            if ours and (header[-1] != "flag" or all(row[-1] in _FLAGS for row in rows if row)):
                return
        raise InputError(f"--out {out} holds something other than predictions, and would be overwritten")


def write_predictions(model: Any, inputs: list[str], out: Path | None, path_column: str | None) -> None:
    rule = model._runtime.rule

    def rows() -> Iterator[list[Any]]:
        for name, answer in model.answer_files(inputs, path_column=path_column):
            if hasattr(answer, "reason"):
                print(printable(f"skipped {name}: {answer.reason}"), file=sys.stderr)
            else:
                yield [name, *rule.cells(answer.probabilities, rule.votes(answer.probabilities)), answer.flag]

    remaining = rows()
    if (first := next(remaining, None)) is None:
        raise InputError("no readable image among the inputs")
    table = chain([["id", *rule.columns(), "flag"], first], remaining)
    if out is None:
        shown = ([printable(cell) if isinstance(cell, str) else cell for cell in row] for row in table)
        write_csv(sys.stdout, shown if sys.stdout.isatty() else table)
        return
    try:
        with out.open("wb") if out.exists() and not out.is_file() else replacing(out.resolve()) as file:
            write_csv(text := io.TextIOWrapper(file, "utf-8", "backslashreplace", newline=""), table)
            text.detach()
    except OSError as error:
        raise InputError(f"--out {out}: {error.strerror}") from None
