"""What DATA says it holds, before any image is decoded."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from convsmith.core.errors import InputError
from convsmith.runtime import Patch

MAX_IMAGES = 5_000_000
MAX_CLASSES = 10_000
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}


class Entry(NamedTuple):
    id: str
    source: Patch | np.ndarray
    label: str = ""
    group: str = ""
    split: str = ""  # empty where the data doesn't say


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


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,18})", name))], name
