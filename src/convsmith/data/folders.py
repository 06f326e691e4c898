"""Class folders, which may sit under train/, val/ and test/."""

import os
from collections.abc import Iterator
from pathlib import Path

from convsmith.core.errors import InputError
from convsmith.data.listing import SPLIT_NAMES, Entry, Listing, Skipped, check_count, clean
from convsmith.runtime import Patch
from convsmith.store import DATABASE

_SYSTEM_NAMES = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "$recycle.bin",
    "system volume information",
    "@eadir",
    "icon\r",
}


def files_below(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Each visible file's name below the folder, and its path, in order. Links are followed, but not in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        children = sorted(os.scandir(folder), key=lambda child: child.name)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    if above and any(child.name == DATABASE for child in children):  # a run kept beside its data is no class
        return
    for child in children:
        if child.name.startswith(".") or child.name.lower() in _SYSTEM_NAMES:
            continue
        if child.is_dir():
            yield from files_below(child.path, f"{prefix}{child.name}/", (*above, real))
        elif child.is_file() or child.is_symlink():
            yield prefix + child.name, child.path


def list_folder(root: Path) -> Listing:
    files = []
    for name, path in files_below(str(root)):
        files.append((name, name.split("/"), path))
        check_count(len(files), root)
    # A class may be called "train" too, so a split folder is one that holds folders.
    tops = {parts[0] for _, parts, _ in files if len(parts) > 1}
    nested = {SPLIT_NAMES.get(parts[0].lower()) for _, parts, _ in files if len(parts) > 2}
    has_splits = "train" in nested or (bool(nested - {None}) and all(top.lower() in SPLIT_NAMES for top in tops))

    listing = Listing()
    for name, parts, path in files:
        split = SPLIT_NAMES.get(parts[0].lower(), "") if has_splits else ""
        if has_splits and not split:
            listing.skipped.append(Skipped(name, "not under train/, val/ or test/"))
        elif len(parts) < 2 + has_splits:
            listing.skipped.append(Skipped(name, "not in a class folder"))
        else:
            listing.entries.append(Entry(name, Patch((path,)), clean(parts[has_splits]), split=split))
    if not listing.entries:
        raise InputError(f"{root}: no class folders with files in them. Lay it out as {root.name}/CLASS/IMAGE")
    return listing
