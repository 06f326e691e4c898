"""Deal images into splits, by class, keeping linked images together."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

TRAIN, VAL, TEST, DROPPED = range(4)
SPLITS = ("train", "val", "test")
FOLDS = 5
_DEFAULT_FRACTION = 0.2
_MOST_TEST_IMAGES = 5000


def pairs_sharing(keys: Iterable[Hashable]) -> list[tuple[int, int]]:
    """Pair each position with the first that has the same key. An empty key links nothing."""
    first: dict[Hashable, int] = {}
    return [(first[key], i) for i, key in enumerate(keys) if key and first.setdefault(key, i) != i]


def clusters_of(count: int, links: list[tuple[int, int]]) -> np.ndarray:
    """One number for each set of images that links join, however indirectly."""
    if not links:
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def deal(labels: np.ndarray, clusters: np.ndarray, shares: Sequence[float], rng: np.random.Generator) -> np.ndarray:
    """A part for each image. Every class reaches every part if it can, the earlier parts first."""
    _, members, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    contents: list[dict[int, int]] = [{} for _ in sizes]
    for (cluster, label), count in Counter(zip(members.tolist(), labels.tolist(), strict=True)).items():
        contents[cluster][label] = count
    totals = np.bincount(labels).tolist()
    undealt = Counter(label for content in contents for label in content)
    rarest = [min(content, key=undealt.__getitem__) for content in contents]
    parts = [part for part, share in enumerate(shares) if share > 0]
    held = [[0] * len(totals) for _ in shares]
    # Clusters too large for a small part go first, while there is room. Then the scarcest classes.
    oversize = sizes * (sizes > min(shares[part] for part in parts) * len(labels))
    order = np.lexsort((rng.random(len(sizes)), np.array([undealt[label] for label in rarest]), -oversize))

    def need(part: int, content: dict[int, int]) -> float:
        filled = (n * (held[part][label] + n / 2) / totals[label] for label, n in content.items())
        return -sum(filled) / shares[part]

    dealt = np.empty(len(sizes), int)
    for cluster in order.tolist():
        content, label = contents[cluster], rarest[cluster]
        lacking = [part for part in parts if not held[part][label]]
        choices = lacking[:1] if undealt[label] <= len(lacking) else parts
        if any(undealt[k] == 1 and not held[parts[0]][k] for k in content):
            choices = parts[:1]
        dealt[cluster] = part = max(choices, key=lambda part: need(part, content))
        for label, count in content.items():
            held[part][label] += count
            undealt[label] -= 1
    return dealt[members]


def assign(
    labels: np.ndarray,
    clusters: np.ndarray,
    given: Sequence[str],
    test_fraction: float | None,
    val_fraction: float | None,
    seed: int,
) -> np.ndarray:
    """TRAIN, VAL, TEST or DROPPED for each image. Splits that aren't given are carved from train."""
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
    splits[free] = deal(labels[free], clusters[free], (1 - val - test, val, test), np.random.default_rng(seed))
    return splits


def evenly_shuffled(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An order in which any first part has its share of every class, and starts with one of each."""
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[labels[shuffled].argsort(kind="stable")]
    counts = np.bincount(labels)
    rank = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return by_class[(rank / np.repeat(counts, counts)).argsort(kind="stable")]
