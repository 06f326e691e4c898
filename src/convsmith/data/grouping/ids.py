"""What an id of a patient, a part or a video is called, and how it behaves.

It takes many values in a class, and each value comes back, mostly with one label. A class's name takes one value, and a
counter comes back under every label.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from convsmith.data.listing import Entry, words_of

SUBJECTS = {
    *("patient", "pat", "pt", "pid", "ptid", "mrn", "subject", "subj", "sub", "person", "participant", "volunteer"),
    *("donor", "case", "study", "slide", "wsi", "lesion", "specimen", "animal", "mouse", "rat", "plant", "individual"),
    *("serial", "video", "vid", "clip", "wafer", "user", "writer", "speaker", "driver", "identity", "recording"),
}
NUMBERINGS = {"id", "ids", "uid", "no", "nr", "nbr", "num", "number", "name", "code", "key", "instance", "hash"}
FEWEST_NUMBERS, FEWEST_WORDS = 5, 8  # values: with fewer, they are conditions such as day and night
_COLUMN_SUBJECTS = SUBJECTS | {"group", "part", "item", "object", "scene", "session", "series", "sequence", "exam"}
_COLUMN_SUBJECTS |= {"accession", "sample", "family", "lot", "well"}
_QUALIFIERS = NUMBERINGS | {"barcode", "anon", "anonymous", "pseudo", "unique", "identifier"}
_PLACEHOLDERS = {"", "anonymous", "anonymized", "anonymised", "anon", "unknown", "none", "null", "nan", "na", "n/a"}
_PLACEHOLDERS |= {"-", "-1", "?", "removed", "no id", "noid"}

Values = Sequence[tuple[str, str]]  # of images: the label, and the value


class Ids(NamedTuple):
    source: str  # for the user: where they were found
    keys: list[str]  # for each image; empty where it has none


def is_placeholder(text: str) -> bool:
    return text.lower() in _PLACEHOLDERS


def is_id_column(name: str) -> bool:
    return names_a_subject(name) or words_of(name)[-1:] in (["id"], ["uid"])


def names_a_subject(column: str) -> bool:
    """`PatientID` and `slide_barcode` do, and `patient_age` doesn't."""
    words = [word for word in words_of(column) if word not in _QUALIFIERS]
    return bool(words) and all({w, re.sub("(?<=...)(u?id)?s?$", "", w)} & _COLUMN_SUBJECTS for w in words)


def present(labels: Sequence[str], keys: Sequence[str]) -> Values:
    return [pair for pair in zip(labels, keys, strict=True) if pair[1]]


def varied(values: Values, fewest: int) -> bool:
    """Are there this many values, half as many in a typical class, and none that fills it?"""
    counts, sizes = Counter(values), Counter(label for label, _ in values)
    distinct = Counter(label for label, _ in counts)
    if len({value for _, value in counts}) < fewest:
        return False
    filling = sum(count for (label, _), count in counts.items() if count > 0.75 * sizes[label])
    return 2 * filling < len(values) and median(distinct[label] for label, _ in values) >= max(2, fewest // 2)


def repeated_share(values: Values) -> float:
    return sum(count for count in Counter(values).values() if count > 1) / max(len(values), 1)


def keeps_its_label(values: Values) -> bool:
    """Do images with one value share a label far more often than by chance? Then a model could learn the value."""
    by_value = defaultdict[str, Counter[str]](Counter)
    for label, value in values:
        by_value[value][label] += 1
    shares = [count / len(values) for count in Counter(label for label, _ in values).values()]
    repeats = [own for own in by_value.values() if own.total() > 1]
    # Each value counts by its repeats, with the chance that two of its images differ.
    mixed = sum((own.total() ** 2 - sum(n * n for n in own.values())) / own.total() for own in repeats)
    by_chance = sum(own.total() - 1 for own in repeats) * (1 - sum(share**2 for share in shares))
    return by_chance > 10 and mixed < 0.25 * by_chance


def ids_in_columns(entries: Sequence[Entry]) -> Iterator[Ids]:
    """The likeliest first: a later guess is dropped if it would tie all of an earlier one's groups together."""
    labels, found = [entry.label for entry in entries], []
    for name in dict.fromkeys(name for entry in entries for name, _ in entry.ids):
        keys = [dict(entry.ids).get(name, "") for entry in entries]
        keys = [
            "" if is_placeholder(key) else key for key in (_filled_down(keys, labels) if is_id_column(name) else keys)
        ]
        values = present(labels, keys)
        telling, subject, count = keeps_its_label(values), names_a_subject(name), len(set(keys) - {""})
        unnamed = varied(values, FEWEST_NUMBERS + 1) if is_id_column(name) else telling and varied(values, FEWEST_WORDS)
        if unnamed or (subject and count > 1):
            found.append((telling, subject, count, Ids(f"the column '{name}'", keys)))
    return (ids for *_, ids in sorted(found, key=lambda item: item[:3], reverse=True))


def _filled_down(keys: list[str], labels: Sequence[str]) -> list[str]:
    """Merged cells, saved as CSV, leave the value in their first row alone. Rows that merely lack one mix labels."""
    stated, filled = list(filter(None, keys)), keys.copy()
    if not keys[0] or len(stated) > len(keys) / 1.5 or len(set(stated)) < 0.9 * len(stated):
        return keys
    for place in range(1, len(keys)):
        filled[place] = filled[place] or filled[place - 1]
    return filled if len(set(zip(filled, labels, strict=True))) < 1.5 * len(stated) else keys
