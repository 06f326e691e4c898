"""Which folders are classes and which are splits, as people and downloads lay them out."""

import re
import shlex
from collections import Counter, defaultdict

from convsmith.core.errors import InputError
from convsmith.data.files import File
from convsmith.data.grouping.ids import SUBJECTS
from convsmith.data.listing import Entry, Listing, Skipped, clean, words_of
from convsmith.data.split_names import split_in, splits_of, with_splits_from_paths
from convsmith.runtime import Patch

_IN_NAME = (
    r"(?:^|/)([^\W\d_][^/\d]*?)[ ._(-]*\d[^/]*$",
    r"([^\W\d_]+)\.\w+$",
    r"(?:^|/)([^/_]+)_[^/]*$",
    r"_([^/_]+)\.\w+$",
)
# Words of folders that hold something other than one class.
_CONTAINERS = {"image", "images", "img", "imgs", "data", "dataset", "part", "batch", "fold", "set", "shard", "chunk"}
_VERSIONS = {
    "dataset",
    "original",
    "augmented",
    "raw",
    "processed",
    "preprocessed",
    "segmented",
    "grayscale",
    "resized",
}
_UNLABELLED = {"pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled", "unsorted", "inference"}
_EXTRAS = _UNLABELLED | {"docs", "sample", "samples", "example", "examples", "preview", "figures", "extra"}


class _Folder:
    """A folder's files at any depth, and its subfolders."""

    def __init__(self, files: list[File], prefix: str = "") -> None:
        self.files, self.prefix = files, prefix
        self.loose: list[File] = []
        self._below: dict[str, list[File]] = defaultdict(list)
        for file in files:
            name, slash, _ = file.name[len(prefix) :].partition("/")
            (self._below[name] if slash else self.loose).append(file)

    @property
    def names(self) -> set[str]:
        return set(self._below)

    @property
    def nested(self) -> bool:
        return 2 * len(self.loose) < len(self.files)

    def children(self) -> dict[str, "_Folder"]:
        return {name: _Folder(files, f"{self.prefix}{name}/") for name, files in self._below.items()}

    def inner(self, classes: set[str]) -> "_Folder | None":
        """The subfolder that an archive wrapped the others in: the only one, but for a few samples or figures."""
        main = [name for name in self._below if not _EXTRAS.intersection(words_of(name))] or list(self._below)
        if len(main) == 1 and self.nested and not self.names & classes:
            child = self.children()[main[0]]
            return child if child.nested and 2 * len(child.files) > len(self.files) else None
        return None

    def pattern(self, below: int = 0) -> str:
        """The option that makes its subfolders the classes, or those so many levels further down."""
        return "--label-pattern " + shlex.quote("^" + "[^/]+/" * (self.prefix.count("/") + below) + "([^/]+)/")


def list_class_folders(files: list[File], place: object) -> Listing:
    top = _Folder(files)
    while not (splits := _split_folders(top, place)) and (inner := top.inner(set())):
        top = inner
    listing = Listing()
    if splits:
        _add_splits(listing, top, splits, place)
    else:
        _add_classes(listing, top, "", place)
        listing.entries = with_splits_from_paths(listing.entries)
    if not listing.entries:
        raise _no_classes(files, place)
    listed = {entry.id for entry in listing.entries} | {skip.id for skip in listing.skipped}
    listing.skipped += [Skipped(file.name, "not in a class folder") for file in files if file.name not in listed]
    return listing


def _split_folders(top: _Folder, place: object) -> dict[str, str]:
    """Each subfolder's split, or nothing if they are classes: one of those may be called `train` too."""
    splits = splits_of(top.names)
    if not (kinds := set(splits.values()) - {""}):
        return {}
    children = top.children()
    if (inner := top.inner(set())) and len(set(splits_of(inner.names).values()) - {""}) > 1:
        return {}  # a wrapper such as `train_test_split`
    others = [name for name, split in splits.items() if not split and not _EXTRAS.intersection(words_of(name))]
    sorted_ones = {name: child for name, child in children.items() if splits[name] and child.nested}
    if not others:
        return splits if sorted_ones or (len(kinds) > 1 and not _say_more(top, place)) else {}
    if not (train := next((child for name, child in sorted_ones.items() if splits[name] == "train"), None)):
        return {}
    if len(kinds) > 1:
        return splits
    if len(others) > 1 and not any(children[name].names & train.names for name in others):
        return {}
    raise InputError(
        f"{place}: {train.prefix} may be a split or a class, since {top.prefix}{others[0]}/ lies beside it. "
        f"If it is a class, add {top.pattern()}. If the folders in it are the classes, add {top.pattern(1)}"
    )


def _say_more(top: _Folder, place: object) -> bool:
    """Are flat folders with a split's word in their names classes, as `test tube` and `toy train` are?"""
    rests = [" ".join(w for w in words_of(n) if not split_in(w) and w not in _CONTAINERS) for n in top.names]
    if all(rests) and 1 < len(set(rests)) < len(rests):
        splits = "|".join(sorted({word for name in top.names for word in words_of(name) if split_in(word)}))
        pattern = rf"(?i)(?:^|/)(?:(?:{splits})[ _-]*)?([^/]+?)(?:[ _-]*(?:{splits}))?/[^/]+$"
        raise InputError(f"{place}: the folders' names join splits and classes. Add --label-pattern '{pattern}'")
    return all(rests) and len(set(rests)) > 1


def _add_splits(listing: Listing, top: _Folder, splits: dict[str, str], place: object) -> None:
    classes: set[str] = set()
    for name, folder in sorted(top.children().items(), key=lambda item: splits[item[0]] != "train"):
        split = splits[name]
        while inner := folder.inner(classes):
            folder = inner
        found = {clean(name) for name in folder.names}
        if not split:
            listing.skipped += [Skipped(file.name, "not under train/, val/ or test/") for file in folder.files]
        elif split == "train" and not classes and not folder.nested:
            return
        elif folder.nested and (not classes or found & classes or (split == "train" and len(found) > 1)):
            _add_classes(listing, folder, split, place)
            classes |= found
        elif folder.nested and len(found) > 1:
            raise InputError(
                f"{place}: no folder in {folder.prefix} is named like a class of the training split, such as "
                f"'{min(classes)}'. Rename them, or give the training folder alone"
            )
        else:
            reason = f"{folder.prefix} has no class folders, so its images have no labels"
            listing.skipped += [Skipped(file.name, reason) for file in folder.files]


def _add_classes(listing: Listing, top: _Folder, split: str, place: object) -> None:
    children = top.children()
    _refuse_if_no_classes(top, children, place)
    for name, child in children.items():
        if len(child.names) > 1 and child.names <= top.names - {name} and split_in(name) in ("val", "test"):
            _add_classes(listing, child, split_in(name), place)
        elif len(child.names) > 1 and child.names == top.names - {name}:
            listing.skipped += [Skipped(file.name, f"{child.prefix} repeats the class folders") for file in child.files]
        elif len(children) > 2 and (words := set(words_of(name)) - _CONTAINERS) and words <= _UNLABELLED:
            listing.skipped += [
                Skipped(file.name, f"{child.prefix} holds images with no labels") for file in child.files
            ]
        else:
            label = clean(name)
            listing.entries += [Entry(file.name, Patch((file.path,)), label, split=split) for file in child.files]


def _refuse_if_no_classes(top: _Folder, children: dict[str, _Folder], place: object) -> None:
    """Parts and versions of a download, and patients, are folders too, and a model would learn to tell those apart."""
    if len(children) < 2:
        return
    first, second, *_ = sorted(children)
    words = [words_of(name) for name in children]
    numbered = all(own == words[0] for own in words)  # the names differ only in their numbers
    inner = Counter(name for child in children.values() if child.nested for name in child.names if not split_in(name))
    shared = len(inner) > 1 and inner.total() > 0.6 * len(inner) * len(children)
    deeper = bool(inner) and len(inner) < len(children) and all(child.nested for child in children.values())
    parts = numbered and _CONTAINERS.intersection(words[0]) and (words[0] != ["part"] or shared)
    # Classes that are numbered count up from 0 or 1, and patients seldom do.
    numbers = [int(digits[-1][-9:]) for name in children if (digits := re.findall(r"[0-9]+", name))]
    patients = deeper and numbered and (SUBJECTS.intersection(words[0]) or max(numbers, default=0) > 2 * len(children))
    versions = (
        shared
        and ["invalid"] not in words
        and any(_VERSIONS.intersection(own) or split_in(n) for n, own in zip(children, words, strict=True))
    )
    if parts or patients or versions:
        below = f" If the folders in them are, add {top.pattern(1)}." * (shared or deeper)
        raise InputError(
            f"{place}: {top.prefix}{first}/ and {top.prefix}{second}/ don't look like classes. "
            f"If they are, add {top.pattern()}.{below}"
        )
    lone = [name for name in children if split_in(name)]
    if len(children) > 2 and [name.lower() for name in lone] == ["test"] and not children[lone[0]].nested:
        without = top.pattern().replace("([^/]+)", f"(?!{lone[0]}/)([^/]+)")
        raise InputError(
            f"{place}: {top.prefix}{lone[0]}/ may be a class, or images with no labels. If it is a class, add "
            f"{top.pattern()}. To leave it out, add {without}"
        )


def _no_classes(files: list[File], place: object) -> InputError:
    advice = pattern_advice([file.name for file in files]) or (
        "Lay it out as DATA/CLASS/IMAGE, give a manifest, or take the labels from the paths with --label-pattern"
    )
    return InputError(f"{place}: no class folders with images in them, and no table of labels. {advice}")


def pattern_advice(paths: list[str]) -> str:
    """The option that finds labels in these file names, if one does."""
    paths = [path for path in paths if split_in(path.partition("/")[0]) in ("", "train")]
    for pattern in _IN_NAME:
        labels = Counter(match[1] for path in paths if (match := re.search(pattern, path)))
        if labels.total() > 0.9 * len(paths) and 1 < len(labels) <= labels.total() / 4:
            examples = ", ".join(sorted(labels)[:3])[:100]
            return f"If the file names hold the labels ({examples}), add --label-pattern {shlex.quote(pattern)}"
    return ""


def labelled_by_pattern(listing: Listing, pattern: str, place: object) -> Listing:
    compiled = re.compile(pattern)
    entries = [entry._replace(label=captured(entry.id, compiled)) for entry in listing.entries]
    listing.skipped += [Skipped(entry.id, "--label-pattern finds no label") for entry in entries if not entry.label]
    listing.entries = with_splits_from_paths([entry for entry in entries if entry.label])
    if entries and not listing.entries:
        raise InputError(f"{place}: --label-pattern '{pattern}' finds no label in paths such as {entries[0].id}")
    return listing


def captured(name: str, pattern: re.Pattern[str]) -> str:
    match = pattern.search(name)
    return clean(match[min(pattern.groups, 1)] or "") if match else ""
