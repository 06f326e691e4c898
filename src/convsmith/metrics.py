"""Scores, their 95% intervals, and calibration.

Every score is a function of weighted sums over the images, so a thousand resamples are one matrix product.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

RESAMPLES = 1000
_DOUBLING_PRICE = 0.05  # twice the latency must remove this share of the loss
_UNNOTICED_SECONDS = 0.02  # about what reading a photograph takes


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.full(np.shape(part), np.nan), where=whole > 0)


def macro(values: np.ndarray) -> np.ndarray:
    """The mean over the classes for which a value is defined."""
    return ratio(np.nansum(values, -1), (~np.isnan(values)).sum(-1))


def _placements(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each image and class, the share of the other side's images that it is ranked rightly against."""

    def share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
        ordered = np.sort(others)
        return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / (2 * len(others))

    out = np.zeros(truth.shape, np.float32)
    for k, (scores, members) in enumerate(zip(probabilities.T, truth.T, strict=True)):
        if 0 < members.sum() < len(members):
            out[members, k] = share_below(scores[members], scores[~members])
            out[~members, k] = 1 - share_below(scores[~members], scores[members])
    return out


def _tallies(probabilities: np.ndarray, votes: np.ndarray, labels: np.ndarray, with_auc: bool = True) -> np.ndarray:
    """Each image's part in five sums for each class: images x 5 x classes."""
    classes = np.arange(probabilities.shape[1])
    truth, said = labels[:, None] == classes, votes.argmax(1)[:, None] == classes
    placed = _placements(probabilities, truth) if with_auc else np.zeros(truth.shape, np.float32)
    return np.stack([truth, said, truth & said, placed * truth, placed * ~truth], 1, dtype=np.float32)


def _scores(sums: np.ndarray) -> dict[str, np.ndarray]:
    actual, said, right, members_placed, others_placed = np.moveaxis(sums.astype(np.float64), -2, 0)
    total = actual.sum(-1, keepdims=True)
    recall = ratio(right, actual)
    return {
        "accuracy": right.sum(-1) / total[..., 0],
        "balanced_accuracy": macro(recall),
        "f1": macro(np.where(actual > 0, ratio(2 * right, actual + said), np.nan)),
        "auc": macro(ratio(members_placed, actual) + ratio(others_placed, total - actual)),
        "precision": ratio(right, said),
        "recall": recall,
    }


def _point_scores(tallies: np.ndarray) -> dict[str, np.ndarray]:
    scores = _scores(tallies.sum(0, dtype=np.float64))
    # Each side's mean placement is the AUC. Their sum is kept above because it varies as the AUC does (DeLong).
    return scores | {"auc": scores["auc"] / 2}


def score(probabilities: np.ndarray, labels: np.ndarray, metric: str) -> float:
    value = float(_point_scores(_tallies(probabilities, probabilities, labels, metric == "auc"))[metric])
    return 0.5 if np.isnan(value) else value  # AUC, when only one class is present


def _weights(labels: np.ndarray, metric: str) -> np.ndarray:
    weights = np.ones(len(labels)) if metric == "accuracy" else 1 / np.bincount(labels)[labels]
    return weights / weights.sum()


def brier_losses(probabilities: np.ndarray, labels: np.ndarray, metric: str) -> np.ndarray:
    """Each image's share of the Brier loss, from 0 to 1 in all. Classes count alike unless the metric is accuracy."""
    squared = (probabilities**2).sum(1) - 2 * probabilities[np.arange(len(labels)), labels] + 1
    return _weights(labels, metric) * squared / 2


def inverse_temperature(logits: np.ndarray, labels: np.ndarray, metric: str = "accuracy") -> float:
    """The factor on the logits (one over the temperature) that minimises the log loss."""
    weights, logits = _weights(labels, metric), logits.astype(np.float64)
    # Platt's softened targets: with no mistake in the sample, the factor would grow without bound.
    doubt = 1 / (len(labels) + 2)
    target = (1 - doubt) * logits[np.arange(len(labels)), labels] + doubt * logits.mean(1)
    low, high, top = np.log(1e-2), np.log(1e2), logits.max(1)
    behind = (logits - top[:, None]).astype(np.float32)  # shifted once, and small: there may be a thousand classes
    for _ in range(16):  # the loss is convex, so bisect its slope
        middle = (low + high) / 2
        odds = np.exp(np.maximum(np.float32(np.exp(middle)) * behind, -60))
        expected = top + np.einsum("ij,ij->i", odds, behind) / odds.sum(1)
        low, high = (low, middle) if weights @ (expected - target) > 0 else (middle, high)
    return float(np.exp((low + high) / 2))


def merit(logits: np.ndarray, labels: np.ndarray, metric: str) -> float:
    """The metric averaged with the calibrated Brier score: steadier on few images, and seldom tied."""
    probabilities = softmax(inverse_temperature(logits, labels, metric) * logits.astype(np.float64))
    return (score(probabilities, labels, metric) + 1 - float(brier_losses(probabilities, labels, metric).sum())) / 2


def share_interval(value: float, draws: np.ndarray, units: float, quantile: float) -> list[float] | None:
    """Wilson's interval, for as many independent images as would give the resampled variance.

    Resampling knows only the groups that were drawn, and a few of them can all miss a kind on which the model fails.
    So the interval also reaches to where it would lie if the largest share that `units` draws can miss were all wrong,
    or all right.
    """
    if np.isnan(value):
        return None
    variance = np.nanvar(draws)
    n = value * (1 - value) / variance if variance > 1e-12 and 1e-6 < value < 1 - 1e-6 else units
    centre, spread = value + quantile**2 / (2 * n), quantile**2 * (value * (1 - value) / n + (quantile / n) ** 2 / 4)
    low, high = (centre + np.array([-1, 1]) * np.sqrt(max(spread, 0))) / (1 + quantile**2 / n)
    unseen = 1 - 0.025 ** (1 / max(units, 1))
    low, high = min(low, value * (1 - unseen)), max(high, value + (1 - value) * unseen)
    return [float(np.clip(low, 0, value)), float(np.clip(high, min(value, 1), 1))]


def effective_count(sizes: np.ndarray) -> np.ndarray:
    """Kish's: as many equal groups as would weigh alike. A column of sizes gives one count."""
    return np.maximum(ratio(sizes.sum(0) ** 2, (sizes**2).sum(0)), 1)


def _baseline(actual: np.ndarray, metric: str) -> float:
    """The score of always naming the largest class."""
    share, classes = actual.max() / actual.sum(), np.count_nonzero(actual)
    scores = {"accuracy": share, "balanced_accuracy": 1 / classes, "auc": 0.5, "f1": 2 * share / (1 + share) / classes}
    return float(scores[metric])


def number(value: Any) -> float | None:
    return None if np.isnan(value) else float(value)


def _sums_by(members: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.zeros((members.max() + 1, *values.shape[1:]), np.float32)
    np.add.at(sums, members, values)
    return sums


def _resampled(sums: np.ndarray, swapped: bool = False) -> np.ndarray:
    """The total of each resample of the rows. `swapped`: of a random half of them instead."""
    count, rng = len(sums), np.random.default_rng(0)
    picks = (
        rng.integers(2, size=count) if swapped else np.bincount(rng.integers(count, size=count), minlength=count)
        for _ in range(RESAMPLES)
    )
    blocks = (np.array([next(picks) for _ in range(50)], np.float32) for _ in range(RESAMPLES // 50))
    return np.concatenate([np.tensordot(block, sums, 1) for block in blocks])


def student_quantile(members: np.ndarray) -> float:
    """Student's, since a few patients say less about the variance than many."""
    from scipy.special import stdtrit

    return 1.96 if members.max() + 1 == len(members) else float(stdtrit(max(members.max(), 1), 0.975))


def rate(hits: np.ndarray, clusters: np.ndarray) -> tuple[float | None, list[float] | None]:
    """The share of true values, and its interval."""
    if not len(hits):
        return None, None
    members = np.unique(clusters, return_inverse=True)[1]
    sums = _sums_by(members, np.stack([hits, np.ones(len(hits))], 1))
    draws, units = np.divide(*_resampled(sums).T), float(effective_count(sums[:, 1].astype(np.float64)))
    return float(hits.mean()), share_interval(float(hits.mean()), draws, units, student_quantile(members))


def calibration_bins(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Up to ten bins of equal count, by the largest probability: each one's mean of that, share right, and count."""
    confidence, right = probabilities.max(1), probabilities.argmax(1) == labels
    bins = np.array_split(confidence.argsort(kind="stable"), int(np.clip(len(labels) // 25, 1, 10)))
    return np.array([(confidence[part].mean(), right[part].mean(), len(part)) for part in bins])


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    confidence, right, counts = calibration_bins(probabilities, labels).T
    return float(np.average(np.abs(confidence - right), weights=counts))


def paired(
    first: tuple[np.ndarray, np.ndarray],
    second: tuple[np.ndarray, np.ndarray],
    labels: np.ndarray,
    clusters: np.ndarray,
    metric: str,
) -> dict[str, Any]:
    """From two models' probabilities and votes for the same images: the first's score less the second's.

    The interval resamples the clusters. The p-value swaps the two models' answers in a random half of them.
    """
    members = np.unique(clusters, return_inverse=True)[1]
    metric = "accuracy" if metric == "auc" and len(set(labels.tolist())) < 2 else metric
    tallies = [_tallies(*own, labels, metric == "auc") for own in (first, second)]
    a, b = (float(_point_scores(own)[metric]) for own in tallies)
    sums = np.stack([_sums_by(members, own) for own in tallies], 1)
    spread = float(np.nanstd(np.subtract(*_scores(_resampled(sums))[metric].T)))
    swaps = sums.sum(0) + _resampled(sums[:, ::-1] - sums, swapped=True)
    by_chance = np.abs(np.subtract(*_scores(swaps)[metric].T)) / (2 if metric == "auc" else 1)
    # With no disagreement in the sample, as many as it can miss may still exist.
    units = float(effective_count(np.bincount(members).astype(np.float64)))
    reach = max(student_quantile(members) * spread, 1 - 0.05 ** (1 / units))
    return {
        "difference": a - b,
        "interval": [max(a - b - reach, -1.0), min(a - b + reach, 1.0)],
        "p": (1 + int((by_chance >= abs(a - b) - 1e-6).sum())) / (1 + RESAMPLES),
        "metric": metric,
        "a": a,
        "b": b,
    }


def evaluate(
    probabilities: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    clusters: np.ndarray | None = None,
    groups: Sequence[str] | np.ndarray | None = None,
    votes: np.ndarray | None = None,
    metric: str = "accuracy",
) -> dict[str, Any]:
    """All scores with intervals. Images of one cluster are resampled together; groups are also scored whole.

    The answer for an image is its largest of `votes`, which by default are the probabilities. `metric` is the headline.
    """
    votes = probabilities if votes is None else votes
    tallies = _tallies(probabilities, votes, labels)
    members = np.arange(len(labels)) if clusters is None else np.unique(clusters, return_inverse=True)[1]
    sums = _sums_by(members, tallies)
    draws, point, quantile = _scores(_resampled(sums)), _point_scores(tallies), student_quantile(members)
    with_class, with_answer = effective_count(sums[:, :2].astype(np.float64))
    units = float(effective_count(np.bincount(members).astype(np.float64)))
    actual = np.bincount(labels, minlength=len(classes))
    alike = float(np.count_nonzero(actual) ** 2 / np.sum(1 / with_class[actual > 0]))  # as many, weighted alike
    overall = {"accuracy": units, "balanced_accuracy": alike, "auc": alike, "f1": alike}
    intervals = {
        name: share_interval(float(point[name]), draws[name], min(n, units), quantile) for name, n in overall.items()
    }

    def about(k: int, name: str, units: np.ndarray) -> dict[str, Any]:
        interval = share_interval(point[name][k], draws[name][:, k], units[k], quantile)
        return {name: number(point[name][k]), f"{name}_interval": interval}

    out: dict[str, Any] = {name: number(point[name]) for name in overall}
    out |= {"interval": intervals["accuracy"], "intervals": intervals, "images": len(labels)}
    out |= {"brier": 2 * float(brier_losses(probabilities, labels, "accuracy").sum())}
    out |= {"calibration_error": calibration_error(probabilities, labels)}
    out["majority_baseline"] = float(actual.max() / len(labels))
    out["metric"] = metric = metric if intervals[metric] else "accuracy"  # one class alone has no AUC
    out["baseline"] = _baseline(actual, metric)
    out["per_class"] = {
        name: {"images": int(actual[k])} | about(k, "precision", with_answer) | about(k, "recall", with_class)
        for k, name in enumerate(classes)
    }
    if groups is not None and (whole := _whole_groups(np.stack([probabilities, votes], 1), labels, np.asarray(groups))):
        means, group_labels = whole
        out["groups"] = evaluate(means[:, 0], group_labels, classes, votes=means[:, 1], metric=metric)
        out["groups"]["count"] = out["groups"].pop("images")
    return out


def _whole_groups(values: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The mean values and the label of each named group that has only one label, if most images are in groups."""
    names, first, members = np.unique(groups, return_index=True, return_inverse=True)
    usable = (names != "") & (np.bincount(members, labels != labels[first][members]) == 0)
    if 2 * np.count_nonzero(groups != "") < len(groups) or not usable.any():  # a few would say nothing of the rest
        return None
    sums = np.zeros((len(names), *values.shape[1:]))
    np.add.at(sums, members, values)
    return (sums / np.bincount(members)[:, None, None])[usable], labels[first][usable]


def latency_price(quick: float, slow: float, floor: float = _UNNOTICED_SECONDS) -> float:
    """The share of the loss that the slower of two models must remove."""
    return _DOUBLING_PRICE * float(np.log2((slow + floor) / (quick + floor)))


def earns_its_latency(before: np.ndarray, after: np.ndarray, quick: float, slow: float) -> bool:
    """From each image's loss without and with a further member or view, and the latencies in seconds.

    Averaging nearly always helps, so what costs next to nothing is kept out only on evidence.
    """
    gains, price = before - after, latency_price(quick, slow)
    if price < _DOUBLING_PRICE / 5:
        return bool(before.sum() > 1e-3 and gains.sum() > -gains.std() * np.sqrt(len(gains)))
    return bool(gains.sum() > price * before.sum())
