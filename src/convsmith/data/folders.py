"""Which folders are classes and which are splits, as people and downloads lay them out."""

import re
import shlex
from collections import Counter, defaultdict

from convsmith.core.errors import InputError
from convsmith.data.files import File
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
_EXTRAS = {"pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled", "unsorted", "inference", "docs"}
_EXTRAS |= {"sample", "samples", "example", "examples", "preview", "figures", "extra"}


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
        """The lone subfolder that an archive wrapped the others in."""
        if len(self._below) == 1 and self.nested and not self.names & classes:
            (child,) = self.children().values()
            return child if child.nested else None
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
    others = [name for name, split in splits.items() if not split and not _EXTRAS.intersection(words_of(name))]
    sorted_ones = {name: child for name, child in children.items() if splits[name] and child.nested}
    if not others:
        return splits if sorted_ones or len(kinds) > 1 else {}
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
        if len(child.names) > 1 and child.names == top.names - {name}:
            listing.skipped += [Skipped(file.name, f"{child.prefix} repeats the class folders") for file in child.files]
        else:
            label = clean(name)
            listing.entries += [Entry(file.name, Patch((file.path,)), label, split=split) for file in child.files]


def _refuse_if_no_classes(top: _Folder, children: dict[str, _Folder], place: object) -> None:
    """Parts of a download and patients are folders too, and a model would learn to tell those apart."""
    if len(children) < 2:
        return
    first, second, *_ = sorted(children)
    parts = all(_CONTAINERS.intersection(words) and words == words_of(first) for words in map(words_of, children)) and (
        "part" not in words_of(first) or len(words_of(first)) > 1 or children[first].nested
    )
    inner = Counter(name for child in children.values() if child.nested for name in child.names if not split_in(name))
    shared = len(inner) > 1 and inner.total() > 0.6 * len(inner) * len(children)
    ids = shared and len(inner) < len(children) and all(re.search(r"\d", name) for name in children)
    if parts or ids:
        deeper = f" If the folders in them are, add {top.pattern(1)}." * shared
        raise InputError(
            f"{place}: {top.prefix}{first}/ and {top.prefix}{second}/ don't look like classes. "
            f"If they are, add {top.pattern()}.{deeper}"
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
