"""What is wrong with the data, or might be."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from convsmith.data.decoding import Sample
from convsmith.data.listing import Finding
from convsmith.data.splits import DROPPED, TEST, TRAIN, VAL, clusters_of
from convsmith.runtime import Patch

IMBALANCE = 5  # the ratio of the largest class to the smallest from which accuracy misleads
_ID_PATTERNS = (
    r"(?i)((?:patient|subject|case|pat|sub|pid|pt|person|slide)[ _-]?[a-z]?\d+)",
    r"([^/_]*\d[^/_]*)_[^/]+$",
    r"([^/-]*\d[^/-]*)-[^/]+$",
    r"^(?:(?i:train|val|test)\w*/)?[^/]+/([^/]+)/[^/]+$",
)


def audit(
    samples: list[Sample], splits: np.ndarray, exact: list[tuple[int, int]], copies: list[tuple[int, int]]
) -> Iterator[Finding]:
    ids = [sample.entry.id for sample in samples]
    labels = [sample.entry.label for sample in samples]
    for kind, pairs, what in (
        ("duplicates", exact, "Exact duplicates"),
        ("copies", copies, "Resized or re-saved copies"),
    ):
        if pairs:
            count = len(ids) - len(set(clusters_of(len(ids), pairs).tolist()))
            message = f"{what}: {count}. Each stays in one split with its original."
            yield Finding(kind, message, tuple(f"{ids[b]} = {ids[a]}" for a, b in pairs))
    if clashes := [(a, b) for a, b in exact + copies if labels[a] != labels[b]]:
        examples = tuple(f"{ids[a]} ({labels[a]}) = {ids[b]} ({labels[b]})" for a, b in clashes)
        yield Finding("conflicts", f"Images that appear under two labels: {len(clashes)}.", examples)
    if dropped := tuple(ids[i] for i in np.flatnonzero(splits == DROPPED)):
        message = f"Images dropped from training, as a duplicate or their group is in another split: {len(dropped)}."
        yield Finding("leaks", message, dropped)
    yield from _about_classes(labels, splits)
    if not any(sample.entry.group for sample in samples):
        yield from _about_names(samples)


def _about_classes(labels: list[str], splits: np.ndarray) -> Iterator[Finding]:
    counts = Counter(labels)
    (largest, most), *_, (smallest, fewest) = counts.most_common()
    if most >= IMBALANCE * fewest:
        yield Finding(
            "imbalance", f"The classes are imbalanced: '{largest}' has {most} images and '{smallest}' {fewest}."
        )
    for split, name in ((TRAIN, "training"), (VAL, "validation"), (TEST, "test")):
        present = {labels[i] for i in np.flatnonzero(splits == split)}
        if present and (absent := [label for label in counts if label not in present]):
            yield Finding("absent", f"Classes with no {name} image ({len(absent)}): {', '.join(absent[:10])}.")
    spellings = defaultdict(list)
    for label in counts:
        spellings[re.sub(r"[\s_]+", " ", label.casefold())].append(label)
    if alike := [" / ".join(names) for names in spellings.values() if len(names) > 1]:
        message = f"Some classes differ only in case or spacing: {'; '.join(alike[:5])}. --merge joins them."
        yield Finding("spellings", message)


def _about_names(samples: list[Sample]) -> Iterator[Finding]:
    files = [sample.entry for sample in samples if isinstance(sample.entry.source, Patch)]
    classes = len({entry.label for entry in files})
    for pattern in map(re.compile, _ID_PATTERNS):
        matches = [match[1] for entry in files if (match := pattern.search(entry.id))]
        counts = Counter(matches)
        # Ids repeat, and there are more of them than classes.
        if len(matches) >= 0.9 * len(files) and classes + 2 < len(counts) <= 0.8 * len(matches):
            message = (
                f"The file names look like ids of {len(counts)} patients or parts, and no group is given. If they "
                f"are, the test score will be too high unless you pass --group-pattern '{pattern.pattern}'."
            )
            yield Finding("patient_ids", message, tuple(name for name, _ in counts.most_common(5)))
            return
