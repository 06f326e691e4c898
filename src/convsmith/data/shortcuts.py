"""Classes that a model could tell by how their files were saved, without looking at what they show."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from convsmith.data.decoding import Sample
from convsmith.data.listing import Finding

_FEWEST = 8  # independent images of a class
_GIVEN_AWAY = 0.8  # precision and recall


def find_shortcuts(samples: list[Sample], strata: list[str], clusters: np.ndarray) -> Iterator[Finding]:
    """`strata` names each image's class, or what stands for that."""
    # One image for each group and class, since a patient's images are all saved alike.
    chosen = dict(zip(zip(clusters.tolist(), strata, strict=True), samples, strict=True))
    kept, labels = list(chosen.values()), [label for _, label in chosen]
    kinds = [sample.kind.partition(" ") for sample in kept]
    traits: dict[str, list[Sequence[Hashable]]] = {
        "file format": [[kind[0] for kind in kinds]],
        "colour mode or depth": [[kind[2] for kind in kinds]],
        "size": [
            [(*s.size, s.depth) for s in kept],
            [tuple(round(2 * math.log2(side)) for side in s.size) for s in kept],
        ],
    }
    found = {name: {label for values in own for label in _given_away(values, labels)} for name, own in traits.items()}
    if classes := sorted(set().union(*found.values())):
        names = " and ".join(name for name, own in found.items() if own)
        message = (
            f"The {names} alone gives away {', '.join(classes[:5])}{', ...' * (len(classes) > 5)}. The model may have "
            "learned that shortcut, and fail on images from another source."
        )
        yield Finding("shortcut", message)


def _given_away(values: Sequence[Hashable], labels: Sequence[str]) -> Iterator[str]:
    """Guess each image's class from the other images with its value, with the classes weighted alike."""
    totals, by_value = Counter(labels), defaultdict[Hashable, Counter[str]](Counter)
    for value, label in zip(values, labels, strict=True):
        by_value[value][label] += 1
    if len(by_value) < 2:
        return
    right, said = defaultdict[str, float](float), defaultdict[str, float](float)
    for counts in by_value.values():
        leaders = sorted(counts, key=lambda label: -counts[label] / totals[label])[:2]
        for label, count in counts.items():
            odds = {other: (counts[other] - (other == label)) / totals[other] for other in leaders}
            if odds[guess := max(odds, key=odds.__getitem__)] > 0:
                said[guess] += count / totals[label]
                right[guess] += count / totals[label] * (guess == label)
    for label, recall in right.items():
        if totals[label] >= _FEWEST and recall >= _GIVEN_AWAY * max(1, said[label]):
            yield label
