"""Tell segmentation masks from the images that they belong to. A mask would be trained on as a picture of its class."""

import re
from collections import defaultdict
from functools import lru_cache

import numpy as np

from convsmith import runtime
from convsmith.data.files import File
from convsmith.data.listing import stem_of, words_of
from convsmith.runtime.pixels import Request

_BESIDE = re.compile(r"(.+?)[ _.-](?:masks?|seg|segmentation|gt)(?:[ _.-]?\d+)?", re.IGNORECASE)
_WORDS = re.compile(r".*masks?|segs?|segmentations?|gt|groundtruth|truth|trimaps|rois?")
_WHOLE_NAMES = ("label", "labels", "annotation", "annotations")
_NUMBER = re.compile(r"\d+")
_SAMPLE, _MOST_KINDS = 7, 12
_SIDE = 128  # as many rows as are looked at


@lru_cache(maxsize=4096)
def names_masks(folder: str) -> bool:
    return folder.lower() in _WHOLE_NAMES or any(map(_WORDS.fullmatch, words_of(folder)))


def find_masks(files: list[File]) -> set[File]:
    stems = [stem_of(file.name) for file in files]
    known = set(stems)
    masks = {
        f for f, stem in zip(files, stems, strict=True) if (match := _BESIDE.fullmatch(stem)) and match[1] in known
    }
    # A class may be called `mask`, and a picture may be saved in two ways, so for these the pixels decide.
    suspects, by_number = defaultdict(list), defaultdict(list)
    for file, stem in zip(files, stems, strict=True):
        folder, _, name = stem.rpartition("/")
        by_number[folder, *(_NUMBER.findall(name) or [name])].append(file)
        parts = file.name.split("/")
        if depth := next((depth for depth, name in enumerate(parts[:-1], 1) if names_masks(name)), 0):
            suspects[parts[depth - 1] + "/"].append(file)
    for (_, *numbers), same in by_number.items():
        for file in same if len(same) > 1 else ():  # by what is left of its name
            suspects[_NUMBER.sub("", file.name.rpartition("/")[2].replace(numbers[0], "")).lower()].append(file)
    candidates = [
        own for own in sorted(suspects.values(), key=len, reverse=True)[:_MOST_KINDS] if _look_like_masks(own)
    ]
    flat = {file for own in candidates for file in own}
    others = [file for file in files if file not in flat]
    if candidates and others and not _look_like_masks(others):  # or all are drawings
        masks |= flat
    return masks


def _look_like_masks(files: list[File]) -> bool:
    """A few flat levels fill them."""

    def is_flat(file: File) -> bool:
        try:
            pixels = runtime.read(file.path, Request((_SIDE, _SIDE))).pixels
        except (runtime.Unreadable, runtime.MissingExtra):
            return False
        levels = pixels[:: max(1, len(pixels) // _SIDE)].sum(2, dtype=np.float64)
        counts = np.sort(np.unique(levels, return_counts=True)[1])
        level = np.mean(levels[:, 1:] == levels[:, :-1]) if levels.shape[1] > 1 else 1
        return bool(counts[-32:].sum() > 0.97 * levels.size and level > 0.7)

    sample = files[:: -(-len(files) // _SAMPLE)]
    return sum(map(is_flat, sample)) > len(sample) / 2
