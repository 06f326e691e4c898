"""What DATA says it holds, before any image is decoded."""

import math
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from convsmith.core.errors import InputError
from convsmith.runtime import Patch

MAX_IMAGES = 5_000_000
MAX_CLASSES = 10_000
_NUMBER = re.compile(r"([0-9]{1,18})")
_SUFFIX = re.compile(r"\.[^\W\d_]\w{0,4}(\.gz)?$")


class Entry(NamedTuple):
    id: str
    source: Any  # whatever `runtime.load` takes
    label: str = ""
    group: str = ""
    split: str = ""  # empty where the data doesn't say
    by_pattern: bool = False  # --group-pattern gave the group
    listed_group: str = ""  # the table's or the arrays' own group
    ids: tuple[tuple[str, str], ...] = ()  # a table's columns that may hold ids, and their values
    merged_from: str = ""  # its class before --merge

    @property
    def path(self) -> str:
        """What patterns and guesses read: the id, or the file's path where the id is only a row's number."""
        is_row = isinstance(self.source, Patch) and self.id.rpartition(":")[2].isdigit()
        return self.source.paths[0].replace("\\", "/") if is_row else self.id.removeprefix("test:")


class Form(NamedTuple):
    """What settles the meaning of data in memory."""

    channels: int | None = None  # of the model that it is for
    volumes: bool | None = None
    has_classes: bool = True  # among which -1 is no label


class Skipped(NamedTuple):
    id: str
    reason: str


class Finding(NamedTuple):
    """Something about the data that the user should know. `message` names no file or patient."""

    kind: str
    message: str
    examples: tuple[str, ...] = ()


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def check_count(images: int, place: object) -> None:
    if images > MAX_IMAGES:
        raise InputError(f"{place}: over the limit of {MAX_IMAGES:,} images")


def clean(text: str) -> str:
    """One spelling for what looks the same: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode()).strip().strip("\0\u200b\ufeff")


def as_text(value: Any) -> str:
    """A label or an id from Python or JSON. Empty if it is missing, as None, NaN and pandas's NA are."""
    if isinstance(value, str):
        return clean(value)
    if getattr(value, "ndim", None) is not None and math.prod(value.shape) == 1:  # NumPy's and torch's scalars
        value = value.reshape(()).tolist()
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1:
        return f"[{', '.join(map(as_text, value))}]" if len(value) > 1 else "".join(map(as_text, value))
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    return clean(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(_NUMBER.split(name))], name


def stem_of(name: str) -> str:
    """Without its extension. The last number of `cat.12`, or of a DICOM UID, is none."""
    return _SUFFIX.sub("", name)


def words_of(name: str) -> list[str]:
    """`patientID` and `Patient_id 2` both have the words patient and id."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
