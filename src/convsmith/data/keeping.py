"""A grown or corrected data set, in which the images of an earlier one keep their splits."""

import numpy as np

from convsmith.data.dataset import Dataset
from convsmith.data.decoding import Sample
from convsmith.data.splits import DROPPED, TEST
from convsmith.runtime import Patch


def rows_by_digest(earlier: Dataset, digests: list[int]) -> np.ndarray:
    """For each digest, the row of the same pixels in the earlier set, or -1."""
    rows = {digest: row for row, digest in enumerate(earlier.digests.tolist())}
    return np.array([rows.get(digest, -1) for digest in digests], int)


def kept_splits(earlier: Dataset, samples: list[Sample], clusters: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """New images follow their group, or stay where they were `drawn`. A group that now spans splits keeps its last.

    An image is known by its pixels, since a corrected label may have moved its file, and failing that by its path.
    """
    rows, by_id = rows_by_digest(earlier, [sample.digest for sample in samples]), dict[str, int]()
    by_id.update((name, row) for row, name in enumerate(earlier.ids))
    for place in np.flatnonzero(rows < 0).tolist():
        if isinstance(samples[place].entry.source, Patch):
            rows[place] = by_id.get(samples[place].entry.id, -1)
    fixed = np.where((rows >= 0) & (earlier.splits[rows] != DROPPED), earlier.splits[rows], -1)
    given = np.array([sample.entry.split for sample in samples])
    fixed[given == "test"] = TEST
    last = np.full(clusters.max() + 1, -1)
    np.maximum.at(last, clusters, fixed)
    last = last[clusters]
    splits = np.where(last < 0, drawn, np.where((fixed < 0) | (fixed == last), last, DROPPED))
    return np.where((fixed < 0) & (given != "") & (splits == TEST), DROPPED, splits)
