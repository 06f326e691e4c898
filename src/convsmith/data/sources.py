"""Turn DATA, in any of its forms, into one listing with groups and merged classes."""

import os
import re
from pathlib import Path
from typing import Any

from convsmith.core.errors import InputError, suggestion
from convsmith.data.arrays import Arrays, is_npz, list_arrays, read_npz
from convsmith.data.folders import files_below, list_folder
from convsmith.data.listing import Entry, Finding, Listing, Skipped, clean
from convsmith.data.manifests import list_manifest
from convsmith.data.named import NAMES, read_named
from convsmith.runtime import Patch

Data = str | os.PathLike[str] | Arrays | list[Arrays]

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_MASK = re.compile(r"(.+?)[ _.-](?:masks?|seg|segmentation|gt)(?:[ _.-]?\d+)?", re.IGNORECASE)


def list_data(
    data: Data,
    crop: int | None = None,
    originals: str | None = None,
    scratch: Path | None = None,
    channels: int | None = None,
) -> Listing:
    if isinstance(data, Arrays | list):
        listing = list_arrays(data if isinstance(data, list) else [data], "the arrays", channels)
    elif (path := Path(data)).is_dir():
        listing = _without_masks(list_folder(path))
    elif path.is_file():
        _check_readable(path)
        listing = list_arrays(read_npz(path, scratch), path, channels) if is_npz(path) else list_manifest(path, crop)
    elif str(data) in NAMES:
        listing = list_arrays(read_named(str(data), originals), data, channels)
    else:
        raise InputError(f"{data}: no such file, folder or named data set. {suggestion(data, NAMES)}")
    if crop and not all(isinstance(e.source, Patch) and e.source.centre for e in listing.entries):
        raise InputError("--crop needs a manifest with x and y columns")
    listing.skipped += [Skipped(entry.id, "it has no label") for entry in listing.entries if not entry.label]
    listing.entries = [entry for entry in listing.entries if entry.label]
    return listing


def _check_readable(path: Path) -> None:
    if not os.access(path, os.R_OK):
        raise InputError(f"{path}: permission denied")


def _without_masks(listing: Listing) -> Listing:
    """A mask beside its image would be trained on as a picture of its class."""
    stems = [re.sub(r"\.\w+(\.gz)?$", "", entry.id) for entry in listing.entries]
    known = set(stems)
    is_mask = [bool((match := _MASK.fullmatch(stem)) and match[1] in known) for stem in stems]
    masks = [entry.id for entry, mask in zip(listing.entries, is_mask, strict=True) if mask]
    if masks:
        listing.entries = [entry for entry, mask in zip(listing.entries, is_mask, strict=True) if not mask]
        listing.skipped += [Skipped(name, "a mask beside its image") for name in masks]
        message = f"Mask files beside their images, which are left out: {len(masks)}. A manifest can include them."
        listing.findings.append(Finding("masks", message, tuple(masks)))
    return listing


def test_part(listing: Listing) -> Listing:
    """The data's own test split if it has one, or else all of it."""
    own = [entry for entry in listing.entries if entry.split == "test"]
    return Listing(
        [entry._replace(split="test") for entry in own or listing.entries], listing.skipped, listing.findings
    )


def with_test(listing: Listing, test: Listing) -> Listing:
    """Add the images of --test. Their ids get a prefix if the two share any."""
    prefix = "test:" * (not {entry.id for entry in listing.entries}.isdisjoint(entry.id for entry in test.entries))
    return Listing(
        listing.entries + [entry._replace(id=prefix + entry.id) for entry in test.entries],
        listing.skipped + [skip._replace(id=prefix + skip.id) for skip in test.skipped],
        list(dict.fromkeys(listing.findings + test.findings)),
    )


def group_in(name: str, pattern: re.Pattern[str]) -> str:
    match = pattern.search(name)
    return clean(match[min(pattern.groups, 1)] or "") if match else ""


def apply_group_pattern(listing: Listing, pattern: str | None) -> None:
    if pattern:
        compiled = re.compile(pattern)
        listing.entries = [entry._replace(group=group_in(entry.id, compiled)) for entry in listing.entries]


def renaming(merge: dict[str, list[str]], known: set[str] | None = None) -> dict[str, str]:
    """Old class names to new. With `known`, a name outside it is refused."""
    renamed: dict[str, str] = {}
    for new, olds in merge.items():
        for old in map(clean, olds):
            if known is not None and old not in known:
                raise InputError(f"--merge: no class '{old}'. {suggestion(old, sorted(known)[:50])}")
            if renamed.setdefault(old, clean(new)) != clean(new):
                raise InputError(f"--merge: '{old}' is in two merged classes")
    return renamed


def rename_classes(listing: Listing, renamed: dict[str, str]) -> None:
    if renamed:
        listing.entries = [entry._replace(label=renamed.get(entry.label, entry.label)) for entry in listing.entries]


def list_unlabelled(inputs: list[Any], crop: int | None, channels: int) -> Listing:
    """What to predict on: files, folders, manifests and .npz files."""
    found = Listing()
    for name in map(os.fspath, inputs):
        path = Path(name)
        if path.is_dir():
            found.entries += [Entry(file, Patch((file,))) for _, file in files_below(name)]
        elif not path.is_file():
            raise InputError(f"{name}: no such file or folder")
        elif path.suffix.lower() == ".npz":
            found.entries += list_arrays(read_npz(path, labelled=False), path, channels).entries
        elif path.suffix.lower() in _TABLE_SUFFIXES:
            listed = list_manifest(path, crop, labelled=False)
            found.entries += listed.entries
            found.skipped += listed.skipped
        else:
            found.entries.append(Entry(name, Patch((name,))))
    return found
