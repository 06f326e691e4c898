"""Guess ids of patients, parts or videos from a table's columns, from subfolders and from file names.

An id takes many values in a class, and each value comes back. A class's name takes one, and a counter never repeats.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from convsmith.data.listing import Entry, stem_of, words_of

_SUBJECTS = {
    *("patient", "pat", "pt", "pid", "mrn", "subject", "subj", "sub", "person", "participant", "volunteer", "donor"),
    *("case", "study", "slide", "wsi", "lesion", "specimen", "animal", "mouse", "plant", "individual", "serial"),
    *("video", "vid", "clip", "wafer"),
}
_COLUMN_SUBJECTS = _SUBJECTS | {"group", "part", "item", "object", "scene", "session", "series", "sequence", "exam"}
_NUMBERINGS = {"id", "ids", "uid", "no", "nr", "num", "number", "name", "code", "key", "instance"}
# What tells one image of a subject from the next.
_VARIANTS = {
    *("aug", "augmented", "copy", "of", "flip", "flipped", "mirror", "mirrored", "rot", "rotated", "zoom", "zoomed"),
    *("exp", "exposure", "cam", "camera", "view", "angle", "frame", "slice", "tile", "patch", "crop", "x", "y", "z"),
}
_PLACEHOLDERS = {"", "anonymous", "anonymized", "anonymised", "anon", "unknown", "none", "null", "nan", "na", "n/a"}
_PLACEHOLDERS |= {"-", "-1", "?", "removed", "no id", "noid"}
_FEWEST_NUMBERS, _FEWEST_WORDS = 6, 8  # values: with fewer, they are conditions such as day and night
_MOST_VARIANTS = 12
_ROBOFLOW = re.compile(r"\.rf\.[0-9a-f]{8,}$")
_CHUNK, _TOKEN, _DIGITS = re.compile(r"[^\W_]+"), re.compile(r"\d+|\D+"), re.compile(r"\d+")
_WORDS = (-1, "")  # the slot of a name's leading words

Slot = tuple[int, str]  # a number's place among those of its name, and the word before it


class Ids(NamedTuple):
    source: str  # for the user: where they were found
    keys: list[str]  # for each image; empty where it has none


def is_placeholder(text: str) -> bool:
    return text.lower() in _PLACEHOLDERS


def is_id_column(name: str) -> bool:
    words = words_of(name)
    return _names_a_subject(name) or (bool(words) and words[-1] in ("id", "uid"))


def _names_a_subject(column: str) -> bool:
    words = [re.sub("(?<=...)u?id$", "", word) for word in words_of(column) if word not in _NUMBERINGS]
    return bool(words) and set(words) <= _COLUMN_SUBJECTS


def _varied(values: Sequence[tuple[str, str]], fewest: int) -> bool:
    """Of pairs of label and value: are there this many values, half as many in a typical class, and none filling it?"""
    counts, sizes = Counter(values), Counter(label for label, _ in values)
    distinct = Counter(label for label, _ in counts)
    if len({value for _, value in counts}) < fewest:
        return False
    filling = sum(count for (label, _), count in counts.items() if count > 0.75 * sizes[label])
    return 2 * filling < len(values) and median(distinct[label] for label, _ in values) >= max(2, fewest / 2)


def _present(labels: Sequence[str], keys: Sequence[str]) -> list[tuple[str, str]]:
    return [pair for pair in zip(labels, keys, strict=True) if pair[1]]


def _repeated_share(values: Sequence[tuple[str, str]]) -> float:
    return sum(count for count in Counter(values).values() if count > 1) / max(len(values), 1)


def ids_in_columns(entries: Sequence[Entry]) -> Iterator[Ids]:
    labels = [entry.label for entry in entries]
    columns = dict.fromkeys(name for entry in entries for name, _ in entry.ids)
    for name in sorted(columns, key=lambda name: not _names_a_subject(name)):
        keys = [dict(entry.ids).get(name, "") for entry in entries]
        if _is_stated_once(keys):
            for place in range(1, len(keys)):
                keys[place] = keys[place] or keys[place - 1]
        keys = ["" if is_placeholder(key) else key for key in keys]
        if _varied(_present(labels, keys), 2 if _names_a_subject(name) else _FEWEST_NUMBERS):
            yield Ids(f"the column '{name}'", keys)


def _is_stated_once(keys: Sequence[str]) -> bool:
    """Merged cells, saved as CSV, leave the value in their first row alone."""
    stated = list(filter(None, keys))
    return bool(keys[0]) and len(stated) <= len(keys) / 1.5 and len(set(stated)) >= 0.9 * len(stated)


def ids_in_paths(paths: Sequence[str], labels: Sequence[str], splits: Sequence[str]) -> Iterator[Ids]:
    """`labels` are the classes before any were merged. An empty path is an image with no file."""
    stems = [stem_of(path.rpartition("/")[2]) for path in paths]
    originals = [_ROBOFLOW.sub("", stem) for stem in stems]
    if originals != stems:
        yield Ids("Roboflow's names", [own * (own != stem) for own, stem in zip(originals, stems, strict=True)])
    folders = _folder_ids([path.split("/")[:-1] for path in paths], labels)
    yield Ids("subfolders", folders)
    yield Ids("ids in file names", _name_ids(_fields_of(originals), labels, splits, folders))


def _folder_ids(folders: list[list[str]], labels: Sequence[str]) -> list[str]:
    for depth in range(max(map(len, folders))):
        keys = [own[depth] if len(own) > depth else "" for own in folders]
        values = _present(labels, keys)
        names = {name for _, name in values}
        named = all(_SUBJECTS.intersection(words_of(name)) for name in names)
        numbered = 2 * sum(bool(_DIGITS.search(name)) for name in names) > len(names)
        fewest = 2 if named else _FEWEST_NUMBERS if numbered else _FEWEST_WORDS
        # A folder for each image says nothing, but one that comes back in another class does.
        if len(names) < len(values) and _varied(values, fewest):
            return keys
    return [""] * len(labels)


def _fields_of(stems: list[str]) -> list[dict[Slot, str]]:
    """`Left_p12_3` has the words `left p`, then 12 after `p`, then 3."""
    chunks = [_CHUNK.findall(stem.lower()) for stem in stems]
    shapes = Counter(_DIGITS.sub("#", chunk) for own in chunks for chunk in own if not chunk.isdigit())

    def tokens(chunk: str) -> list[str]:
        if chunk.isdigit() or chunk.isalpha():
            return [chunk]
        parts = _TOKEN.findall(chunk)
        # A hash mixes letters and digits in a shape of its own, and its parts mean nothing.
        regular = shapes[_DIGITS.sub("#", chunk)] > 0.15 * len(stems) or (len(parts) == 2 and len(parts[0]) > 2)
        return parts if regular else [chunk]

    def fields(own: list[str]) -> dict[Slot, str]:
        found: dict[Slot, str] = {}
        words: list[str] = []
        for token in (token for chunk in own for token in tokens(chunk)):
            if token.isalpha():
                words.append(token)
                continue
            if not found:
                found[_WORDS] = " ".join(word for word in words if word not in _VARIANTS)
            tags = [word for word in words if word not in _NUMBERINGS]
            found[len(found), tags[-1] if tags else ""] = token
            words = []
        return found or {_WORDS: " ".join(word for word in words if word not in _VARIANTS)}

    return list(map(fields, chunks))


def _name_ids(
    names: list[dict[Slot, str]], labels: Sequence[str], splits: Sequence[str], folders: list[str]
) -> list[str]:
    """Names go from the general to the particular, so the id is the first field that varies, unless a word says."""
    slots: dict[Slot, list[tuple[str, str]]] = defaultdict(list)
    only_test = set(splits) == {"test"}
    for label, split, fields in zip(labels, splits, names, strict=True):
        for slot, value in fields.items() if split != "test" or only_test else ():  # it may be named another way
            slots[slot] += [(label, value)] * bool(value)
    varied = {slot for slot, values in slots.items() if _varied(values, _fewest_values(slot))}
    subjects = [next((tag + own[place, tag] for place, tag in own if tag in _SUBJECTS), "") for own in names]
    if not _varied(_present(labels, subjects), 2):
        subjects = [""] * len(names)
    choices = [
        []
        if subject or folder
        else sorted((slot for slot in own if slot in varied), key=lambda slot: slot[1] in _VARIANTS)
        for own, subject, folder in zip(names, subjects, folders, strict=True)
    ]

    def keys_at(rank: int) -> list[str]:
        return [own[slots[rank]] if len(slots) > rank else "" for own, slots in zip(names, choices, strict=True)]

    # Counters start again in each class and split, so a few repeats, such as `12` and `12 copy`, count only within one.
    places = [f"{split}/{label}".lstrip("/") for split, label in zip(splits, labels, strict=True)]
    for rank in range(max(map(len, choices))):
        keys = keys_at(rank)
        values = _present(labels, keys)
        many = rank == 0 or _varied(values, max(_FEWEST_WORDS, math.isqrt(len(names))))
        if many and 2 * len(values) >= sum(map(bool, choices)) and _repeated_share(_present(places, keys)) >= 0.5:
            if _restart_in_each_class(values, [own for own, key in zip(names, keys, strict=True) if key]):
                keys = [key and f"{_lead(own)}_{key}" for key, own in zip(keys, names, strict=True)]
            break
    else:
        keys = [key and f"{place}/{key}" for place, key in zip(places, keys_at(0), strict=True)]
        counts = Counter(keys)
        keys = [key * (counts[key] > 1) for key in keys]
    return [subject or key for subject, key in zip(subjects, keys, strict=True)]


def _lead(fields: dict[Slot, str]) -> str:
    return next(filter(None, fields.values()), "")


def _fewest_values(slot: Slot) -> int:
    return _FEWEST_WORDS if slot == _WORDS else _MOST_VARIANTS + 1 if slot[1] in _VARIANTS else _FEWEST_NUMBERS


def _restart_in_each_class(values: list[tuple[str, str]], names: list[dict[Slot, str]]) -> bool:
    """As in `stop_00003_00011`: the name leads with its class, and the ids after that count up from 0 or 1."""
    leads = Counter((label, _lead(own)) for (label, _), own in zip(values, names, strict=True))
    commonest = {label: (lead, count) for (label, lead), count in reversed(leads.most_common())}.values()
    if len({lead for lead, _ in commonest}) < len(commonest) or 2 * sum(count for _, count in commonest) <= len(names):
        return False
    numbers = defaultdict(set)
    for label, value in values:
        numbers[label].add(int(value) if value.isdecimal() and len(value) < 19 else math.inf)
    return median(len(own) / (max(own) + 1) for own in numbers.values()) > 0.7
