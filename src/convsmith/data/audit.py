"""What is wrong with the data, or might be."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from convsmith.data.decoding import Sample
from convsmith.data.grouping.relations import Relations
from convsmith.data.listing import Finding
from convsmith.data.splits import DROPPED, TEST, TRAIN, VAL, clusters_of
from convsmith.tasks import Task
from convsmith.tasks.classification import IMBALANCE


def audit(samples: list[Sample], splits: np.ndarray, relations: Relations, task: type[Task]) -> Iterator[Finding]:
    exact, copies = relations.duplicates, relations.twins
    ids = [sample.entry.id for sample in samples]
    labels = [sample.entry.label for sample in samples]
    for kind, pairs, what in (
        ("duplicates", exact, "Exact duplicates"),
        ("copies", copies, "Altered copies, and other shots of one scene"),
    ):
        if pairs:
            count = len(ids) - len(set(clusters_of(len(ids), pairs).tolist()))
            yield Finding(kind, f"{what}: {count}.", tuple(f"{ids[b]} = {ids[a]}" for a, b in pairs))
    if clashes := [(a, b) for a, b in exact + relations.copies if labels[a] != labels[b]]:
        examples = tuple(f"{ids[a]} ({labels[a]}) = {ids[b]} ({labels[b]})" for a, b in clashes)
        yield Finding("conflicts", f"Images that appear under two labels: {len(clashes)}.", examples)
    if dropped := tuple(ids[i] for i in np.flatnonzero(splits == DROPPED)):
        message = f"Images dropped from training, as a duplicate or their group is in another split: {len(dropped)}."
        yield Finding("leaks", message, dropped)
    if task.has_classes:
        yield from _about_classes(list(map(task.names_in, labels)), splits)


def _about_classes(names: list[list[str]], splits: np.ndarray) -> Iterator[Finding]:
    counts = Counter(name for own in names for name in own)
    (largest, most), (smallest, fewest) = (counts.most_common()[end] for end in (0, -1))
    if most >= IMBALANCE * fewest:
        yield Finding(
            "imbalance", f"The classes are imbalanced: '{largest}' has {most} images and '{smallest}' {fewest}."
        )
    for split, name in ((TRAIN, "training"), (VAL, "validation"), (TEST, "test")):
        present = {name for i in np.flatnonzero(splits == split) for name in names[i]}
        if present and (absent := [label for label in counts if label not in present]):
            yield Finding("absent", f"Classes with no {name} image ({len(absent)}): {', '.join(absent[:10])}.")
    spellings = defaultdict(list)
    for label in counts:
        spellings[re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", label).casefold()).rstrip(".")].append(label)
    if alike := [" / ".join(names) for names in spellings.values() if len(names) > 1]:
        message = (
            f"Some classes differ only in case, spacing or a full stop: {'; '.join(alike[:5])}. --merge joins them."
        )
        yield Finding("spellings", message)
