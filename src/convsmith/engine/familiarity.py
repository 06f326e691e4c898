"""Fit the distributions by which an exported model tells that an image is unlike its training images."""

import io
from collections.abc import Sequence

import numpy as np

from convsmith.core.work import FAMILIAR_IMAGES, ImageFeatures, TrainingData
from convsmith.data.splits import FOLDS
from convsmith.runtime.familiar import LEVELS, Distribution, features_name, level_statistics, sharpness

_AXES = 32
_FEWEST_IMAGES, _MOST_MEMBERS = 20, 2  # each member adds its own false alarms
_ALARMS = 0.02  # at most, among the held-out images, for all limits together. Most sets hold a few that belong nowhere.
_REACH = 2.5  # of the limit beyond the median distance, in units of the way from there to the last tenth
_LEAST_VARIANCE = 0.01  # of standardised features


def fitted(features: np.ndarray) -> Distribution:
    centre, spread = features.mean(0), features.std(0)
    spread += 0.1 * spread.mean() + 1e-3
    standard = (features - centre) / spread
    wide = len(standard) < standard.shape[1]
    variances, axes = np.linalg.eigh((standard @ standard.T if wide else standard.T @ standard) / len(standard))
    kept = min(_AXES, len(standard) // 4, len(variances))
    axes = axes[:, len(variances) - kept :]
    if wide:
        axes = standard.T @ axes
        axes /= np.linalg.norm(axes, axis=0) + 1e-12
    rest = variances[: len(variances) - kept].sum() / max(standard.shape[1] - kept, 1)
    own = np.append(variances[len(variances) - kept :], rest).clip(0) + _LEAST_VARIANCE
    return Distribution(centre, spread, axes, own.astype(np.float32), np.array(np.inf))


def with_limit(features: np.ndarray, folds: np.ndarray, alarms: float = _ALARMS) -> Distribution:
    """The limit comes from each fold's distances to the others, since an image lies too near to a fit of itself."""
    features = features.astype(np.float32)
    folds = folds if np.bincount(folds).max() < 0.7 * len(folds) else np.arange(len(folds)) % FOLDS
    parts = (folds == fold for fold in np.unique(folds))
    distances = np.concatenate([fitted(features[~part]).distances(features[part]) for part in parts])
    middle, high, covered = np.quantile(distances, (0.5, 0.9, 1 - alarms))
    return fitted(features)._replace(limit=np.array(max(middle + _REACH * (high - middle), covered)))


def familiar_file(data: TrainingData, members: Sequence[ImageFeatures | None]) -> bytes:
    """From the images' levels, and from the features that the first members have left."""
    pixels, std = np.load(data.path, mmap_mode="r"), float(np.mean(data.problem.std))
    rows = data.rows[np.unique(np.linspace(0, len(data.rows) - 1, FAMILIAR_IMAGES).astype(int))]
    levels = np.concatenate([level_statistics(pixels[row][None], std) for row in rows])
    # A blank frame has none. Where training images are as flat, it can't be told by that.
    arrays = {"least_contrast": (levels[:, 0].min() + level_statistics(0 * pixels[:1], std)[0, 0]) / 2 - 1e-4}
    # Enlarged, or out of focus. With few training images, the blurriest may be yet to come.
    arrays["least_sharpness"] = (sharp := sharpness(levels)).min() - 30 * sharp.std() / len(sharp) - 1e-4
    seen = [(features_name(place, bool(own.early)), own[:2]) for place, own in enumerate(members) if own][
        :_MOST_MEMBERS
    ]
    fold_of = dict(zip(data.rows.tolist(), data.folds.tolist(), strict=True))
    for name, (own_rows, features) in [(LEVELS, (rows, levels)), *seen]:
        if len(own_rows) >= _FEWEST_IMAGES:
            folds = np.array([fold_of[row] for row in own_rows[:FAMILIAR_IMAGES].tolist()])
            own = with_limit(features[:FAMILIAR_IMAGES], folds, _ALARMS / (1 + len(seen)))
            arrays |= {f"{name}:{field}": values for field, values in own._asdict().items()}
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()
