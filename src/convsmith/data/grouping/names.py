"""Guess ids of patients, parts or videos from subfolders and from file names."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from convsmith.data.grouping.ids import (
    FEWEST_NUMBERS,
    FEWEST_WORDS,
    NUMBERINGS,
    SUBJECTS,
    Ids,
    Values,
    keeps_its_label,
    present,
    repeated_share,
    varied,
)
from convsmith.data.listing import stem_of, words_of

# What tells one image of a subject from the next, or one delivery of images from the next.
_VARIANTS = {
    *("aug", "augmented", "copy", "of", "flip", "flipped", "mirror", "mirrored", "rot", "rotated", "zoom", "zoomed"),
    *("exp", "exposure", "cam", "camera", "view", "angle", "frame", "slice", "tile", "patch", "crop", "x", "y", "z"),
    *("batch", "fold", "set"),
}
_MOST_VARIANTS = 12
_CONVENTIONS = {
    "Roboflow's names": re.compile(r"([^/]+)\.rf\.[0-9a-f]{8,}\.\w+$"),
    "TCGA barcodes": re.compile(r"(TCGA-\w{2}-\w{4})"),
}
_CHUNK, _TOKEN, _DIGITS = re.compile(r"[^\W_]+"), re.compile(r"\d+|\D+"), re.compile(r"\d+")
_WORDS = (-1, "")  # the slot of a name's leading words

Slot = tuple[int, str]  # a number's place among those of its name, and the word before it


def ids_in_paths(paths: Sequence[str], labels: Sequence[str], splits: Sequence[str]) -> Iterator[Ids]:
    """`labels` are the classes before any were merged. An empty path is an image with no file."""
    known = {
        name: [match[1] if (match := rule.search(p)) else "" for p in paths] for name, rule in _CONVENTIONS.items()
    }
    yield from (Ids(name, keys) for name, keys in known.items())
    roboflow, barcodes = known.values()
    stems = [own or stem_of(path.rpartition("/")[2]) for own, path in zip(roboflow, paths, strict=True)]
    folders = _varied_folders([path.split("/")[:-1] for path in paths], labels)
    # A folder for each image says nothing itself. Like one for each visit, it may hold an id in its name.
    shared = folders if len(set(folders)) < len(folders) else [""] * len(paths)
    yield Ids("subfolders", shared)
    if any(folders):
        yield Ids("ids in folder names", _name_ids(_fields_of(folders, labels), labels, splits, barcodes))
    settled = [folder or barcode for folder, barcode in zip(shared, barcodes, strict=True)]
    yield Ids("ids in file names", _name_ids(_fields_of(stems, labels), labels, splits, settled))


def _varied_folders(folders: list[list[str]], labels: Sequence[str]) -> list[str]:
    for depth in range(max(map(len, folders))):
        keys = [own[depth] if len(own) > depth else "" for own in folders]
        words = [set(words_of(name)) for name in set(keys) - {""}]
        numbered = 2 * sum(bool(_DIGITS.search(name)) for name in set(keys)) > len(words)
        if all(own & SUBJECTS for own in words):
            fewest = 2
        elif numbered and not all(own & _VARIANTS for own in words):
            fewest = FEWEST_NUMBERS - all(words)
        else:
            fewest = FEWEST_WORDS
        if varied(present(labels, keys), fewest):
            return keys
    return [""] * len(labels)


def _fields_of(stems: list[str], labels: Sequence[str]) -> list[dict[Slot, str]]:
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

    def leading(words: list[str], label: str) -> str:
        kept = [word for word in words if word not in _VARIANTS]
        return " ".join([word for word in kept if word != label.lower()] or kept)

    def fields(own: list[str], label: str) -> dict[Slot, str]:
        found: dict[Slot, str] = {}
        words: list[str] = []
        for token in (token for chunk in own for token in tokens(chunk)):
            if token.isalpha():
                words.append(token)
                continue
            if not found:
                found[_WORDS] = leading(words, label)
            tags = [word for word in words if word not in NUMBERINGS]
            found[len(found), tags[-1] if tags else ""] = token
            words = []
        return found or {_WORDS: leading(words, label)}

    return list(map(fields, chunks, labels))


def _name_ids(
    names: list[dict[Slot, str]], labels: Sequence[str], splits: Sequence[str], settled: list[str]
) -> list[str]:
    """The id is the field that a word marks, or else the first that varies and is no counter.

    In a name that is `settled` by another source, only the first kind counts.
    """
    slots: dict[Slot, list[tuple[str, str]]] = defaultdict(list)
    only_test = set(splits) == {"test"}
    for label, split, fields in zip(labels, splits, names, strict=True):
        for slot, value in fields.items() if split != "test" or only_test else ():  # it may be named another way
            slots[slot] += [(label, value)] * bool(value)
    usable = {slot: values for slot, values in slots.items() if varied(values, _fewest_values(slot))}
    counters = _counters(usable, names)
    ranks = {slot: (slot in counters, slot[1] in _VARIANTS) for slot in usable}
    subjects = [next((tag + own[place, tag] for place, tag in own if tag in SUBJECTS), "") for own in names]
    if not varied(present(labels, subjects), 2):
        subjects = [""] * len(names)
    choices = [
        [] if subject or other else sorted((slot for slot in own if slot in ranks), key=ranks.__getitem__)
        for own, subject, other in zip(names, subjects, settled, strict=True)
    ]

    def keys_at(rank: int) -> list[str]:
        return [own[slots[rank]] if len(slots) > rank else "" for own, slots in zip(names, choices, strict=True)]

    # Counters start again in each class and split, so a few repeats, such as `12` and `12 copy`, count only within one.
    places = [f"{split}/{label}".lstrip("/") for split, label in zip(splits, labels, strict=True)]
    for rank in range(max(map(len, choices))):
        keys = keys_at(rank)
        values = present(labels, keys)
        many = rank == 0 or varied(values, max(FEWEST_WORDS, math.isqrt(len(names))))
        if many and 2 * len(values) >= sum(map(bool, choices)) and repeated_share(present(places, keys)) >= 0.5:
            if _restart_in_each_class(values, [own for own, key in zip(names, keys, strict=True) if key]):
                keys = [key and f"{_lead(own)}_{key}" for key, own in zip(keys, names, strict=True)]
            break
    else:
        keys = [key and f"{place}/{key}" for place, key in zip(places, keys_at(0), strict=True)]
        counts = Counter(keys)
        keys = [key * (counts[key] > 1) for key in keys]
    return [subject or key for subject, key in zip(subjects, keys, strict=True)]


def _counters(slots: dict[Slot, list[tuple[str, str]]], names: list[dict[Slot, str]]) -> set[Slot]:
    """The fields that vary within an id which plainly is one: it has the most values, and they keep their labels."""
    counts = {slot: len({value for _, value in own}) for slot, own in slots.items() if repeated_share(own) >= 0.5}
    if not counts or not keeps_its_label(slots[finest := max(counts, key=counts.__getitem__)]):
        return set()
    pairs = {slot: {(own[finest], own[slot]) for own in names if finest in own and slot in own} for slot in slots}
    return {slot for slot in slots if len(pairs[slot]) > 1.5 * counts[finest]}


def _lead(fields: dict[Slot, str]) -> str:
    return next(filter(None, fields.values()), "")


def _fewest_values(slot: Slot) -> int:
    if slot == _WORDS:
        return FEWEST_WORDS
    return _MOST_VARIANTS + 1 if slot[1] in _VARIANTS else FEWEST_NUMBERS - bool(slot[1])


def _restart_in_each_class(values: Values, names: list[dict[Slot, str]]) -> bool:
    """As in `stop_00003_00011`: the name leads with its class, and the ids after that count up from 0 or 1."""
    leads = Counter((label, _lead(own)) for (label, _), own in zip(values, names, strict=True))
    commonest = {label: (lead, count) for (label, lead), count in reversed(leads.most_common())}.values()
    if len({lead for lead, _ in commonest}) < len(commonest) or 2 * sum(count for _, count in commonest) <= len(names):
        return False
    numbers = defaultdict(set)
    for label, value in values:
        numbers[label].add(int(value) if value.isdecimal() and len(value) < 19 else math.inf)
    return median(len(own) / (max(own) + 1) for own in numbers.values()) > 0.7
