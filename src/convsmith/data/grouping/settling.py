"""Split the images by their groups, taking each guess only as far as the splits stay usable."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from convsmith.core.config import DataOptions
from convsmith.data.decoding import Sample
from convsmith.data.grouping.relations import Guess, Relations
from convsmith.data.listing import Finding, natural_order
from convsmith.data.splits import DROPPED, TEST, TRAIN, VAL, Pairs, assign, clusters_of, pairs_sharing
from convsmith.runtime import Patch

_MOST_DROPPED = 0.1  # of the training images, for all guesses together
_LARGEST_GROUP = 0.8  # of a class: past this, a guess has found the class and not a subject


@dataclass(frozen=True, eq=False)
class Grouping:
    """The images with some links between them, and the splits that follow."""

    samples: list[Sample]
    labels: np.ndarray
    options: DataOptions
    links: Pairs
    names: list[str]  # of each image's group, by the first source that has one

    @cached_property
    def clusters(self) -> np.ndarray:
        return clusters_of(len(self.labels), self.links)

    @cached_property
    def groups(self) -> list[str]:
        """One distinct name for each cluster that has any."""
        first = _least(self.clusters, self.names)
        seen: Counter[str] = Counter()
        for cluster, name in first.items():
            seen[name] += 1
            first[cluster] = name if seen[name] == 1 else f"{name}#{seen[name]}"
        return [first.get(cluster, "") for cluster in self.clusters.tolist()]

    @cached_property
    def splits(self) -> np.ndarray:
        own = list(map(_lasting_name, self.samples))
        first, options = _least(self.clusters, own), self.options
        keys = [group or first[cluster] for group, cluster in zip(self.groups, self.clusters.tolist(), strict=True)]
        given = [sample.entry.split for sample in self.samples]
        return assign(
            self.labels, self.clusters, given, options.test_fraction, options.val_fraction, options.seed, keys
        )

    @cached_property
    def counts(self) -> np.ndarray:
        """Images by class and split."""
        return np.bincount(4 * self.labels + self.splits, minlength=4 * (self.labels.max() + 1)).reshape(-1, 4)

    @cached_property
    def largest(self) -> np.ndarray:
        """For each class, the share of its images that its largest cluster holds."""
        cells, sizes = np.unique(self.labels * len(self.labels) + self.clusters, return_counts=True)
        totals = np.bincount(self.labels)
        largest = np.zeros(len(totals))
        np.maximum.at(largest, cells // len(self.labels), sizes)
        return largest / np.maximum(totals, 1)

    def linked(self, pairs: Pairs, names: list[str]) -> "Grouping":
        merged = [own or new for own, new in zip(self.names, names, strict=True)] if names else self.names
        return replace(self, links=self.links + pairs, names=merged)


def _lasting_name(sample: Sample) -> str:
    """What stays when images are added, or when DATA is the folder above. An array's row number doesn't."""
    return "/".join(sample.entry.path.split("/")[-2:]) if isinstance(sample.entry.source, Patch) else str(sample.digest)


def _least(clusters: np.ndarray, names: list[str]) -> dict[int, str]:
    least: dict[int, str] = {}
    for cluster, name in zip(clusters.tolist(), names, strict=True):
        if name and (known := least.setdefault(cluster, name)) != name:
            least[cluster] = min(known, name, key=natural_order)
    return least


def settle(
    samples: list[Sample], labels: np.ndarray, relations: Relations, options: DataOptions
) -> tuple[Grouping, list[Finding]]:
    grouping = Grouping(samples, labels, options, relations.known, relations.names)
    taken, findings, examples = [], [], []
    known = grouping.counts.sum(0)
    most_dropped = known[DROPPED] + _MOST_DROPPED * (known[TRAIN] + known[VAL])
    for guess in relations.guesses:
        if not _parted(guess.pairs, grouping.clusters):
            continue
        before, grouping = grouping, _with_guess(grouping, guess, most_dropped)
        if joined := _parted(grouping.links[len(before.links) :], before.clusters):
            taken.append(f"{len({grouping.clusters[a] for a, _ in joined}):,} by {guess.source}")
            examples += _shown(samples, joined[:3])
    for guess in relations.guesses:
        # Given groups that a guess from names would only blur are the better knowledge.
        if not (guess.names and all(relations.names)):
            findings += _about_what_is_left(grouping, guess)
    if taken:
        message = f"Guessed groups, each kept in one split: {'; '.join(taken)}. --guess-groups none turns this off."
        findings.insert(0, Finding("groups", message, tuple(examples)))
    return grouping, findings


def group_for_scoring(
    samples: list[Sample], labels: np.ndarray, relations: Relations, options: DataOptions
) -> Grouping:
    """Where nothing is split, groups only widen the intervals, so a guess counts unless it only blurs the others."""
    grouping = Grouping(samples, labels, options, relations.known, relations.names)
    for guess in relations.guesses:
        wider = grouping.linked(guess.pairs, guess.names)
        collapsed = np.median(wider.largest) > max(np.median(grouping.largest), _LARGEST_GROUP)
        grouping = grouping if collapsed and not (guess.names and not any(grouping.names)) else wider
    return grouping


def _parted(pairs: Pairs, parts: np.ndarray) -> Pairs:
    return [(a, b) for a, b in pairs if parts[a] != parts[b]]


def _shown(samples: list[Sample], pairs: Pairs) -> list[str]:
    return [f"{samples[a].entry.id} ~ {samples[b].entry.id}" for a, b in pairs]


def _within(guess: Guess, parts: list[object]) -> Guess:
    """Without its links between parts. A part of None links nothing."""
    if not guess.names:
        return replace(guess, pairs=[(a, b) for a, b in guess.pairs if parts[a] == parts[b] is not None])
    names = [name * (part is not None) for name, part in zip(guess.names, parts, strict=True)]
    return replace(guess, pairs=pairs_sharing(n and (n, p) for n, p in zip(names, parts, strict=True)), names=names)


def _with_guess(before: Grouping, guess: Guess, most_dropped: float) -> Grouping:
    after = before.linked(guess.pairs, guess.names)
    parts: list[object] = [""] * len(before.labels)
    dropped = (after.counts - before.counts)[:, DROPPED].sum()
    too_many = not guess.copies and after.counts[:, DROPPED].sum() > most_dropped
    if dropped and (too_many or _starved(before, after).any()):
        kept = (before.splits != DROPPED).tolist()  # a link to a dropped image would drop more
        parts = [(s.entry.split or "train") if own else None for s, own in zip(before.samples, kept, strict=True)]
        guess = _within(guess, parts)
        after = before.linked(guess.pairs, guess.names)
    while (starved := _starved(before, after)).any():
        spared = [None if starved[label] else part for label, part in zip(before.labels.tolist(), parts, strict=True)]
        if spared == parts:
            return before
        guess = _within(guess, parts := spared)
        after = before.linked(guess.pairs, guess.names)
    return after


def _starved(before: Grouping, after: Grouping) -> np.ndarray:
    """The classes that a guess has left with nothing to train or test on."""
    lost = (before.counts > 0) & (after.counts == 0)
    starved = lost[:, [TRAIN, TEST]].any(1) | (after.largest > np.maximum(before.largest, _LARGEST_GROUP))
    if before.counts[:, VAL].any() and not after.counts[:, VAL].any():
        starved |= lost[:, VAL]
    return starved


def _about_what_is_left(grouping: Grouping, guess: Guess) -> list[Finding]:
    is_test, used = grouping.splits == TEST, grouping.splits != DROPPED
    pairs = pairs_sharing(name * kept for name, kept in zip(guess.names, used.tolist(), strict=False))
    pairs = pairs or [(a, b) for a, b in guess.pairs if used[a] and used[b]]
    if not (across := _parted(pairs, is_test)):
        return []
    clusters = clusters_of(len(is_test), pairs)
    count = np.count_nonzero(np.isin(clusters[is_test], clusters[used & ~is_test]))
    message = (
        f"{count:,} of {is_test.sum():,} test images may have relatives in training, judging by {guess.source}. "
        "Too few images would be left if they were kept apart. If they are related, the test score is too high."
    )
    return [Finding("relatives", message, tuple(_shown(grouping.samples, across[:20])))]
