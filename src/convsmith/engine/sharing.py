"""What one search hands to another on the same images: frozen features, which no label has touched."""

import numpy as np

from convsmith.core.trial import Trial
from convsmith.core.work import ImageFeatures

_MOST_BYTES = 2**29


def shares_features(trial: Trial) -> bool:
    return trial.family == "frozen" and len(trial.test_time_flips) == 1


def _key(architecture: str) -> str:
    return architecture.rpartition(" ")[0]  # all but the head


class SharedFeatures:
    def __init__(self) -> None:
        self._by_network: dict[str, ImageFeatures] = {}

    def add(self, trial: Trial, new: ImageFeatures) -> None:
        if not shares_features(trial):
            return
        if old := self._by_network.pop(_key(trial.architecture), None):
            fresh = ~np.isin(new.rows, old.rows)
            new = ImageFeatures(np.r_[old.rows, new.rows[fresh]], np.r_[old.features, new.features[fresh]])
        self._by_network[_key(trial.architecture)] = new
        while sum(own.features.nbytes for own in self._by_network.values()) > _MOST_BYTES:
            del self._by_network[next(iter(self._by_network))]

    def of(self, trial: Trial) -> ImageFeatures | None:
        return self._by_network.get(_key(trial.architecture)) if trial.family == "frozen" else None

    def count(self, trial: Trial, rows: np.ndarray) -> int:
        known = self.of(trial)
        return int(np.isin(rows, known.rows).sum()) if known else 0
