"""Find altered copies, and other shots of one scene: mirrored, turned, zoomed, shifted, greyed or exposed anew.

Once aligned, twins share much more detail than either shares with its look-alikes. That keeps apart the parts on a
line, or the digits of one shape, whose every neighbour matches well.
"""

from typing import NamedTuple

import numpy as np

from convsmith.data.grouping.alignment import agreement, aligned, detail, thumbnails
from convsmith.data.grouping.neighbours import SIDE, VIEWS, Index, Matches
from convsmith.data.splits import Pairs, clusters_of
from convsmith.runtime import in_parallel

_FINEST = 64
_CROWD = 32  # look-alikes are taken from this far down an image's neighbours, so as to be past its own twins
_CONTROLS = 2
_LEAST_COSINE, _LEAST_COARSE, _LEAST_AGREEMENT = 0.72, 0.55, 0.6  # for a pair to go on to each next step
_TRIES = 3  # candidates an image, in each round
_ROUNDS = 12
# A pair's evidence is the log of how many times closer it is than its look-alikes, times the root of the number of
# pixels with detail. As with a false discovery rate, less is needed in a set where twins have proved common.
_LIKELY, _CLEAR = 48, 72
_ALIKE = 0.5  # agreement
_DEVIATIONS, _LEAST_DEVIATION = 4.5, 0.05  # of the log mismatch among look-alikes, for a lead to be likely
_COMMON = 0.02  # of the images
_SAME_PICTURE = 0.985  # agreement
_MOST_CONFLICTS = 0.03  # copies keep their labels, so with more conflicts than this the twins are only siblings


class Twins(NamedTuple):
    copies: Pairs  # of one picture, beyond doubt
    others: Pairs


def find_twins(pixels: np.ndarray, labels: np.ndarray, rows: np.ndarray, small: np.ndarray) -> Twins:
    """Among `rows`, which hold no exact duplicates. `small` has a thumbnail for each. A label of -1 has no say."""
    if len(rows) <= _CONTROLS + 1:
        return Twins([], [])
    places, (scores, evidence, plain_evidence) = _Finder(pixels, rows, small).pairs()
    pairs = rows[np.sort(places)]
    conflicts, labelled = labels[pairs[:, 0]] != labels[pairs[:, 1]], (labels[pairs] >= 0).all(1)

    def keep_labels(kept: np.ndarray) -> bool:
        return bool(conflicts[kept & labelled].sum() <= _MOST_CONFLICTS * np.sum(kept & labelled))

    # Parts that merely lie alike lead the rest too, but under any labels.
    if not keep_labels((plain_evidence <= _LIKELY) & (evidence > _CLEAR)):
        evidence = plain_evidence
    clear = evidence > _CLEAR
    linked = evidence > (_LIKELY if len(np.unique(pairs[clear])) > _COMMON * len(rows) else _CLEAR)
    copies = (plain_evidence > _CLEAR) & ((scores > _SAME_PICTURE) | keep_labels(clear))
    return Twins(*([(a, b) for a, b in pairs[kept].tolist()] for kept in (copies, linked & ~copies)))


def _log_mismatch(scores: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(1 - scores, 1e-5))


class _Finder:
    def __init__(self, pixels: np.ndarray, rows: np.ndarray, small: np.ndarray) -> None:
        self._pixels, self._rows, self._small, self._index = pixels, rows, small, Index(small)
        self._side = int(np.clip(np.sqrt(np.prod(pixels.shape[1:3])), SIDE, _FINEST))
        crowds, cosines = self._index.crowds(int(np.clip(len(rows) // 3, _CONTROLS + 1, _CROWD)))
        self._controls, self._crowd_cosines = crowds[:, -_CONTROLS:], cosines[:, -1]
        self._control_scores = np.full((len(rows), _CONTROLS), np.nan, np.float32)

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Places in `rows`, and their measures. Clusters grow by their nearest outsiders, so all copies link."""
        found, measures, tried = np.empty((0, 2), int), np.empty((3, 0)), np.empty(0, int)
        growing = clusters = np.arange(len(self._rows))
        for _ in range(_ROUNDS):
            images, views, partners = self._candidates(self._index.nearest(growing, clusters))
            keys = np.minimum(images, partners) * len(self._rows) + np.maximum(images, partners)
            keys, firsts = np.unique(keys, return_index=True)
            new, tried = firsts[~np.isin(keys, tried)], np.union1d(tried, keys)
            measured = self._measured(images[new], partners[new], VIEWS[views[new]])
            if not len(new := new[measured[1] > _LIKELY]):
                break
            found = np.concatenate([found, np.stack([images[new], partners[new]], 1)])
            measures = np.concatenate([measures, measured[:, measured[1] > _LIKELY]], 1)
            clusters = clusters_of(len(self._rows), found)
            growing = np.flatnonzero(np.isin(clusters, clusters[images[new]]))
        return found, measures

    def _candidates(self, matches: Matches) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        images, views, partners, cosines = matches
        crowd = np.maximum(self._crowd_cosines[images], self._crowd_cosines[partners])
        nearer = np.exp(-_LIKELY / self._side / np.sqrt(2))  # half of the evidence must show before aligning
        close = (cosines > _LEAST_COSINE) & (1 - cosines < nearer * (1 - crowd))
        best_first = np.flatnonzero(close)[(-cosines[close]).argsort(kind="stable")]
        distinct = np.unique(images[best_first] * len(self._rows) + partners[best_first], return_index=True)[1]
        ranked = best_first[np.sort(distinct)]
        ranked = ranked[images[ranked].argsort(kind="stable")]
        kept = ranked[np.arange(len(ranked)) - images[ranked].searchsorted(images[ranked]) < _TRIES]
        return images[kept], views[kept], partners[kept]

    def _measured(self, images: np.ndarray, partners: np.ndarray, warps: np.ndarray) -> np.ndarray:
        """Three rows: the pairs' agreement, their evidence, and that without the allowance for parts on a line."""
        scores, cover = self._compared(images, partners, warps)
        hopeful, controls = scores > _LEAST_AGREEMENT, np.ones(len(scores))
        controls[hopeful] = np.maximum(*(self._look_alike_scores(side[hopeful]) for side in (images, partners)))
        plain, lead = self._side * np.sqrt(cover), _log_mismatch(controls) - _log_mismatch(scores)
        weight = np.where(controls > _ALIKE, np.maximum(plain, self._weight_among_alike()), plain)
        return np.stack([scores, weight * lead, plain * lead])

    def _weight_among_alike(self) -> float:
        """Parts on a line all match each other equally well, so even a small lead over the rest is far from chance."""
        alike = _log_mismatch(self._control_scores[self._control_scores.min(1) > _ALIKE])
        if len(alike) < _CROWD:
            return 0.0
        return _LIKELY / _DEVIATIONS / max(float(np.sqrt(alike.var(1, ddof=1).mean())), _LEAST_DEVIATION)

    def _look_alike_scores(self, images: np.ndarray) -> np.ndarray:
        unknown = np.unique(images[np.isnan(self._control_scores[images, 0])])
        controls = self._controls[unknown].ravel()
        scores, _ = self._compared(unknown.repeat(_CONTROLS), controls, VIEWS[np.zeros(len(controls), int)])
        self._control_scores[unknown] = scores.reshape(-1, _CONTROLS)
        return self._control_scores[images].max(1, initial=0)

    def _compared(self, images: np.ndarray, partners: np.ndarray, warps: np.ndarray) -> np.ndarray:
        """Two rows: the pairs' agreement, and its cover. Coarse to fine, and a pair that fails early scores 0."""

        def compare(places: np.ndarray) -> np.ndarray:
            out = np.zeros((2, len(places)), np.float32)
            fixed, moving = (detail(self._small[side[places]]) for side in (partners, images))
            best = aligned(fixed, moving, warps[places], 4)
            alive, scores = np.arange(len(places)), agreement(fixed, moving, best)
            for side in sorted({min(2 * SIDE, self._side), self._side}):
                if not (kept := scores[0] > _LEAST_COARSE * (1 if fixed.shape[1] == SIDE else 0.7)).any():
                    return out
                alive = alive[kept]
                rows = (self._rows[own[places[alive]]] for own in (partners, images))
                fixed, moving = (detail(thumbnails(self._pixels, part, side)) for part in rows)
                best = aligned(fixed, moving, best[kept], 3 if side <= 2 * SIDE else 1)
                scores = agreement(fixed, moving, best)
            out[:, alive] = scores
            return out

        parts = (np.arange(start, min(start + 64, len(images))) for start in range(0, len(images), 64))
        return np.concatenate([np.zeros((2, 0)), *(done for (done,) in in_parallel(compare, parts, 1))], 1)
