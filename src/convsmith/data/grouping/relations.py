"""Everything that says that two images belong together: what is known, and what is guessed."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from convsmith.data.decoding import Sample
from convsmith.data.grouping.alignment import thumbnails
from convsmith.data.grouping.ids import ids_in_columns, is_placeholder
from convsmith.data.grouping.names import ids_in_paths
from convsmith.data.grouping.neighbours import SIDE
from convsmith.data.grouping.sequences import find_sequences
from convsmith.data.grouping.twins import find_twins
from convsmith.data.listing import Finding, natural_order
from convsmith.data.splits import Pairs, pairs_sharing
from convsmith.runtime import Patch

_MOST_GROUPS_OF_A_PICTURE = 4


@dataclass(frozen=True)
class Guess:
    source: str  # for the user
    pairs: Pairs
    names: list[str] = field(default_factory=list)  # of each image's group, if the source has names
    copies: bool = False  # so sure that a training image is dropped for it, however many there are


@dataclass(frozen=True)
class Relations:
    known: Pairs
    names: list[str]  # of each image's given group
    duplicates: Pairs
    copies: Pairs
    twins: Pairs  # the copies too
    guesses: list[Guess]  # the surest first
    findings: list[Finding]


def find_relations(samples: list[Sample], pixels: np.ndarray, labels: np.ndarray, guess: str) -> Relations:
    """`guess` is the option `guess_groups`."""
    names, known, findings = _given_groups(samples)
    duplicates = pairs_sharing(sample.digest for sample in samples)
    distinct = np.delete(np.arange(len(samples)), [repeat for _, repeat in duplicates])
    fillers = _fillers(duplicates, pixels, names, labels)
    duplicates = [pair for pair in duplicates if pair[0] not in fillers]
    by_pixels: list[Guess] = []
    if guess in ("all", "pixels"):
        by_pixels = list(_by_pixels(samples, pixels, labels, np.setdiff1d(distinct, list(fillers))))
    copies, twins = ([pair for found in by_pixels[:kinds] for pair in found.pairs] for kinds in (1, 2))
    columns, paths = _by_names(samples, labels) if guess in ("all", "names") else ([], [])
    guesses = [found for found in by_pixels[:1] + columns + by_pixels[1:] + paths if found.pairs]
    return Relations(known + duplicates, names, duplicates, copies, twins, guesses, findings)


def _given_groups(samples: list[Sample]) -> tuple[list[str], Pairs, list[Finding]]:
    """A DICOM id that nearly every file shares, or that is a word such as Anonymous, tells nobody apart."""

    def telling(ids: list[str]) -> list[str]:
        counts = Counter(filter(None, ids))
        total = counts.total()
        return ["" if is_placeholder(text) or counts[text] > 0.8 * total else text for text in ids]

    patients, studies = telling([s.patient for s in samples]), telling([s.study for s in samples])
    sources: list[Sequence[Hashable]] = [
        groups := [sample.entry.group for sample in samples],
        [sample.entry.listed_group for sample in samples],
        patients,
        studies,
        list(map(_cropped_file, samples)),
    ]
    names = [next(filter(None, own), "") for own in zip(groups, patients, studies, strict=True)]
    findings = []
    if not any(names) and all(sample.patient for sample in samples):
        message = "Every DICOM file has the same patient id, so it can't keep patients apart. Give groups."
        findings.append(Finding("one_patient", message))
    return names, [pair for keys in sources for pair in pairs_sharing(keys)], findings


def _cropped_file(sample: Sample) -> str:
    """Patches of one file belong together, like the images of one patient."""
    source = sample.entry.source
    return os.path.realpath(source.paths[0]) if isinstance(source, Patch) and source.centre else ""


def _fillers(duplicates: Pairs, pixels: np.ndarray, groups: list[str], labels: np.ndarray) -> set[int]:
    """Pictures whose repeats show no kinship: blank ones, and a notice that stands in for many patients' images."""
    repeats, sizes = defaultdict(list), Counter(groups)
    for first, repeat in duplicates:
        repeats[first].append(repeat)

    def is_filler(rows: list[int]) -> bool:
        spread = np.ptp(pixels[rows[0]].reshape(-1, pixels.shape[3]), axis=0).max()
        widespread = (
            len({groups[row] for row in rows if sizes[groups[row]] > 1}) > _MOST_GROUPS_OF_A_PICTURE
            and len(set(labels[rows])) > 1
        )
        return widespread or spread <= (2 if pixels.dtype == np.uint8 else 0)

    return {first for first, others in repeats.items() if is_filler([first, *others])}


def _by_pixels(samples: list[Sample], pixels: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> Iterator[Guess]:
    small = thumbnails(pixels, rows, SIDE)
    contrast = small.std((1, 2))
    shown = contrast > 0.01 * (np.median(contrast) if len(rows) else 0) + 1e-5 * np.abs(pixels[rows, 0, 0]).max(1)
    rows, small = rows[shown], small[shown]
    is_test = np.array([sample.entry.split == "test" for sample in samples])
    twins = find_twins(pixels, labels if is_test.all() else np.where(is_test, -1, labels), rows, small)
    yield Guess("copies of one picture", twins.copies, copies=True)
    yield Guess("pictures of one scene", twins.others)
    paths = [samples[row].entry.path for row in rows]
    orders = [sorted(range(len(rows)), key=lambda place: natural_order(paths[place]))]
    if len(set(files := [path.rpartition("/")[2] for path in paths])) == len(files) and files != paths:
        orders.append(
            sorted(range(len(rows)), key=lambda place: natural_order(files[place]))
        )  # a clip may span classes
    found = (
        pair for order in orders if len(order) > 1 for pair in find_sequences(small, labels[rows], np.array(order))
    )
    yield Guess("frames in sequence", [(int(rows[a]), int(rows[b])) for a, b in found])


def _by_names(samples: list[Sample], strata: np.ndarray) -> tuple[list[Guess], list[Guess]]:
    entries = [sample.entry._replace(label=sample.entry.merged_from or sample.entry.label) for sample in samples]
    if len({sample.entry.label for sample in samples}) > len(
        np.unique(strata)
    ):  # each patient may have a label of their own
        entries = [entry._replace(label=str(own)) for entry, own in zip(entries, strata.tolist(), strict=True)]
    # Where --group-pattern has read the paths, there is nothing left in them to guess.
    paths = [e.path if isinstance(e.source, Patch) and not e.by_pattern else "" for e in entries]
    labels, splits = [entry.label for entry in entries], [entry.split for entry in entries]
    sources = ids_in_columns(entries), ids_in_paths(paths, labels, splits) if any(paths) else ()
    columns, in_paths = ([Guess(ids.source, pairs_sharing(ids.keys), ids.keys) for ids in found] for found in sources)
    return columns, in_paths
