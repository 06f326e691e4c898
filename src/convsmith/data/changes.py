"""Tell whether the data is still what a run began with."""

import os
import zlib
from itertools import product
from stat import S_ISDIR

from convsmith import runtime
from convsmith.data.decoding import digest, picture_for
from convsmith.data.listing import Entry


def _checksum(*values: object) -> int:
    return zlib.crc32(ascii(values).encode())


def _file_stamp(entry: Entry) -> int:
    """0 where there is no file to ask, so that the pixels are compared."""
    if not isinstance(entry.source, runtime.Patch):
        return 0
    try:
        stats = [os.stat(path) for path in entry.source.paths]
    except OSError:
        return 0
    if any(S_ISDIR(stat.st_mode) for stat in stats):  # a DICOM series, whose files may change without it
        return 0
    return _checksum([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats], entry.source)


def stamps_of(entries: list[Entry], digests: dict[str, int]) -> dict[str, list[int]]:
    return {e.id: [_checksum(e.label, e.group, e.split), _file_stamp(e), digests.get(e.id, 0)] for e in entries}


def first_change(entries: list[Entry], stamps: dict[str, list[int]], layout: runtime.Layout) -> str | None:
    """Only files that were touched are decoded again, and a copy with the same pixels is no change."""

    def change(entry: Entry) -> str | None:
        description, file, pixels = stamps.get(entry.id, (None, None, 0))
        # Format 1 knew fewer places in which groups and splits are stated.
        unstated = [""] * (layout.format_version < 2)
        forms = product([entry.group, *unstated], [entry.split, *unstated])
        if description is not None and all(description != _checksum(entry.label, *form) for form in forms):
            return f"{entry.id} has another label, group or split"
        if file and file == _file_stamp(entry):
            return None
        try:
            now = digest(picture_for(entry, layout).pixels, layout)
        except runtime.Unreadable:
            now = 0
        return None if now == pixels else f"{entry.id} {'is new' if description is None else 'has other pixels'}"

    listed = {entry.id for entry in entries}
    if gone := [name for name, (*_, pixels) in stamps.items() if pixels and name not in listed]:
        return f"{gone[0]} is gone"
    return next((text for part in runtime.in_parallel(change, entries, 64) for text in part if text), None)
