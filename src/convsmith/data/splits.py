"""Deal images into splits, by class, keeping linked images together."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from hashlib import blake2b

import numpy as np

TRAIN, VAL, TEST, DROPPED = range(4)
SPLITS = ("train", "val", "test")
FOLDS = 5
_DEFAULT_FRACTION = 0.2
_MOST_TEST_IMAGES = 5000
_SCARCE = 2  # a class is scarce if a share is due fewer of its clusters

Pairs = list[tuple[int, int]]


def pairs_sharing(keys: Iterable[Hashable]) -> Pairs:
    """Pair each position with the first that has the same key. An empty key links nothing."""
    first: dict[Hashable, int] = {}
    return [(first[key], i) for i, key in enumerate(keys) if key and first.setdefault(key, i) != i]


def clusters_of(count: int, links: Pairs | np.ndarray) -> np.ndarray:
    """One number for each set of images that links join, however indirectly."""
    if not len(links):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


class _Clusters:
    """What each cluster holds, and a place in line for it that only its key and the seed decide."""

    def __init__(self, labels: np.ndarray, clusters: np.ndarray, keys: Sequence[str] | None, seed: int) -> None:
        numbers, firsts, self.members = np.unique(clusters, return_index=True, return_inverse=True)
        self.contents: list[list[tuple[int, int]]] = [[] for _ in numbers]
        classes = int(labels.max()) + 1
        cells, counts = np.unique(self.members * classes + labels, return_counts=True)
        for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
            self.contents[cell // classes].append((cell % classes, count))
        self.totals: list[int] = np.bincount(labels).tolist()
        names = numbers.tolist() if keys is None else [keys[first] for first in firsts.tolist()]
        hashes = b"".join(blake2b(ascii((seed, name)).encode(), digest_size=8).digest() for name in names)
        self.order: list[int] = np.frombuffer(hashes, "<u8").argsort(kind="stable").tolist()


def stratified_group_split(
    labels: np.ndarray, clusters: np.ndarray, shares: Sequence[float], seed: int, keys: Sequence[str] | None = None
) -> np.ndarray:
    """A part for each image: 0, or else the place from 1 of the share that holds it out.

    Each share takes clusters in line while they bring its classes nearer to their due, so a few new images move only
    the end of the line. Every class reaches part 0, and then each share in turn if it can.
    """
    line = _Clusters(labels, clusters, keys, seed)
    parts = np.zeros(len(line.order), int)
    left = Counter(label for content in line.contents for label, _ in content)  # clusters that no share has taken
    for part, share in enumerate(shares, 1):
        later = sum(other > 0 for other in shares[part:])
        # Alternate ends of the line, so that one share's growth doesn't shift the next.
        waiting = [cluster for cluster in line.order[:: 1 if part % 2 else -1] if not parts[cluster]]
        parts[_held_out(line, waiting, share, left, later) if share > 0 else []] = part
    return parts[line.members]


def _held_out(line: _Clusters, waiting: list[int], share: float, left: Counter[int], later: int) -> list[int]:
    """`later` shares are still to come, and a cluster of each class is left for each if that can be."""
    held, taken = [0] * len(line.totals), {}

    def gain(cluster: int) -> float:
        return sum(n * (share - (held[k] + n / 2) / line.totals[k]) for k, n in line.contents[cluster])

    def take_if_spare(cluster: int) -> None:
        content = line.contents[cluster]
        if all(left[k] > (1 + later if held[k] else 1) for k, _ in content):
            taken[cluster] = True
            for k, n in content:
                held[k] += n
                left[k] -= 1

    with_class = defaultdict(list)
    for cluster in waiting:
        for k, _ in line.contents[cluster]:
            with_class[k].append(cluster)
    # A scarce class picks first, or the larger ones would fill the share without it.
    for k in sorted((k for k in with_class if share * len(with_class[k]) < _SCARCE), key=lambda k: len(with_class[k])):
        for cluster in sorted(with_class[k], key=lambda cluster: max(-gain(cluster), 0)):
            if not held[k]:
                take_if_spare(cluster)
    for cluster in waiting:
        if cluster not in taken and gain(cluster) > 0:
            take_if_spare(cluster)
    for k, own in with_class.items():
        for cluster in sorted(own, key=gain, reverse=True) if not held[k] else ():
            if not held[k]:
                take_if_spare(cluster)
    return list(taken)


def assign(
    labels: np.ndarray,
    clusters: np.ndarray,
    given: Sequence[str],
    test_fraction: float | None,
    val_fraction: float | None,
    seed: int,
    keys: Sequence[str] | None = None,
) -> np.ndarray:
    """TRAIN, VAL, TEST or DROPPED for each image. Splits that aren't given are carved from train.

    `keys` has a lasting name for each image's cluster.
    """
    splits = np.array([SPLITS.index(name or "train") for name in given])
    unstated = np.array([not name for name in given])
    highest = np.zeros(clusters.max() + 1, int)
    np.maximum.at(highest, clusters, splits)
    splits = np.where(
        splits == highest[clusters], splits, np.where(unstated & (highest[clusters] == VAL), VAL, DROPPED)
    )

    free = np.flatnonzero(splits == TRAIN)
    if not len(free):
        return splits
    if test_fraction is None:
        test_fraction = min(_DEFAULT_FRACTION, _MOST_TEST_IMAGES / len(free))
    test = 0 if TEST in splits else test_fraction
    if val_fraction is None:
        enough = max(1000, 10 * (labels.max() + 1), len(free) // 50)
        val_fraction = min(_DEFAULT_FRACTION, enough / (len(free) * (1 - test)))
    val = 0 if VAL in splits else val_fraction * (1 - test)
    free_keys = None if keys is None else [keys[row] for row in free.tolist()]
    parts = stratified_group_split(labels[free], clusters[free], (test, val), seed, free_keys)
    if val and test and 2 not in parts:  # a search can do without a test split, but not without validation
        parts = stratified_group_split(labels[free], clusters[free], (0, val), seed, free_keys)
    splits[free] = np.array([TRAIN, TEST, VAL])[parts]
    return splits


def evenly_shuffled(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An order in which any first part has its share of every class, and starts with one of each."""
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[labels[shuffled].argsort(kind="stable")]
    counts = np.bincount(labels)
    rank = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return by_class[(rank / np.repeat(counts, counts)).argsort(kind="stable")]
