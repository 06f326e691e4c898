"""Find the files that a table names, also by an id with no folder or extension."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

from convsmith.data.columns import AmbiguousError
from convsmith.data.files import File, files_below, with_series_joined
from convsmith.data.listing import stem_of
from convsmith.data.masks import names_masks
from convsmith.data.split_names import split_in


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def locate(names: Sequence[str], folder: str, table: str, volumes: bool | None = None) -> list[str]:
    """For each name its file's path from the folder, or the name itself if it has no file."""
    neighbours, exists = cache(_files_in), os.path.exists if volumes else os.path.isfile

    def direct(name: str) -> str | None:
        if name and exists(os.path.join(folder, name)):
            return name
        head, slash, tail = name.rpartition("/")
        found = neighbours(os.path.join(folder, head)).get(_key(tail), ())
        return head + slash + found[0] if len(found) == 1 else None

    found = list(map(direct, names))
    # Where most are in place, a namesake elsewhere is another image, and not the missing one.
    if 2 * found.count(None) > len(found):
        above = [f"../{name}" if name and exists(os.path.join(folder, "..", name)) else None for name in names]
        searched = (
            above if 2 * above.count(None) <= len(above) or not table else _searched(names, folder, table, volumes)
        )
        found = [own or other for own, other in zip(found, searched, strict=True)]
    return [own or name for own, name in zip(found, names, strict=True)]


def _files_in(folder: str) -> dict[str, list[str]]:
    """By name and by stem, whatever the case and however accents are stored."""
    index = defaultdict(list)
    for name in os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
        if not File(name, "").is_note and os.path.isfile(os.path.join(folder, name)):
            for key in {_key(name), _key(stem_of(name))}:
                index[key].append(name)
    return index


def _searched(names: Sequence[str], folder: str, table: str, volumes: bool | None) -> list[str | None]:
    """Anywhere below the folder. Among namesakes, the subfolder that suits the table and has most of its rows wins."""
    wanted = {"/".join(parts[i:]) for name in names for parts in [_key(name).split("/")] for i in range(len(parts))}
    index = defaultdict(list)
    for file in with_series_joined(files_below(folder)) if volumes else files_below(folder):
        parts = file.name.split("/")
        for depth in range(0 if file.is_note else len(parts)):
            tail = _key("/".join(parts[depth:]))
            for key in {tail, stem_of(tail)} & wanted:
                index[key].append(("/".join(parts[:depth]), file.name))

    def matches(name: str) -> list[tuple[str, str]]:
        parts = _key(name).split("/")  # its first folders may be those of another machine
        return next((index[tail] for i in range(len(parts)) if (tail := "/".join(parts[i:])) in index), [])

    title = stem_of(os.path.basename(table))
    candidates, split = list(map(matches, names)), "test" if "submission" in title.lower() else split_in(title)
    votes = Counter(place for own in candidates for place, _ in own)

    @cache
    def fit(place: str) -> tuple[bool, bool]:
        parts = place.split("/")
        splits = set(map(split_in, parts)) - {""}
        return not any(map(names_masks, parts)), not splits or (split or "train") in splits

    best_fit = max(map(fit, votes), default=(True, True))

    def chosen(name: str, own: list[tuple[str, str]]) -> str | None:
        ranked = sorted(own, key=lambda match: (fit(match[0]), votes[match[0]]), reverse=True)
        if not ranked or (split and fit(ranked[0][0]) < best_fit) or fit(ranked[0][0])[0] < best_fit[0]:
            return None
        if len(ranked) > 1 and fit(ranked[1][0]) == fit(ranked[0][0]) and 2 * votes[ranked[1][0]] > votes[ranked[0][0]]:
            raise AmbiguousError(
                f"{table}: '{name}' may be {ranked[0][1]} or {ranked[1][1]}. Give whole paths in the table, or move "
                "it into the folder of its images"
            )
        return ranked[0][1]

    return [chosen(name, own) for name, own in zip(names, candidates, strict=True)]
