"""Thresholds that keep a promised sensitivity or accuracy on new images, and the rates that they reach."""

from dataclasses import replace
from typing import Any

import numpy as np

from convsmith import metrics
from convsmith.core.config import Config
from convsmith.runtime.decision import UNSURE, ClassRule, Rule
from convsmith.tasks.base import Answered

RISK = 0.1  # that a promised target is missed on new images
_RESAMPLES = 400


def _sure_to_reach(successes: np.ndarray, count: np.ndarray, target: float) -> np.ndarray:
    """Whether the rate's lower bound (Clopper and Pearson's) is the target or more."""
    from scipy.special import betainc

    return (successes > 0) & (betainc(np.maximum(successes, 1e-9), count - successes + 1, target) <= RISK)  # type: ignore[no-any-return]


def fewest_to_promise(target: float) -> int:
    """Images, if none of them is missed."""
    return int(np.ceil(np.log(RISK) / np.log(target)))


def _holds_over_groups(successes: np.ndarray, clusters: np.ndarray, target: float, cumulative: bool) -> np.ndarray:
    """For each first part of the images, whether the target is reached in nearly all resamples of their groups.

    `cumulative`: the rate is among that part. Otherwise the part's share of all.
    """
    _, members = np.unique(clusters, return_inverse=True)
    count, rng, reached = members.max() + 1, np.random.default_rng(0), np.zeros(len(members))
    if count == len(members):
        return np.ones(count, bool)
    for _ in range(_RESAMPLES):
        weights = np.bincount(rng.integers(count, size=count), minlength=count)[members]
        reached += np.cumsum(weights * successes) >= target * (np.cumsum(weights) if cumulative else weights.sum())
    return reached >= (1 - RISK / 2) * _RESAMPLES  # few groups understate their spread


def normal_threshold(scores: np.ndarray, clusters: np.ndarray, sensitivity: float) -> tuple[float, bool]:
    """From the normal class's probability for images of the other classes. Also whether they are enough to promise."""
    order, caught = scores.argsort(), np.arange(1, len(scores) + 1)
    enough = _sure_to_reach(caught, np.array(len(scores)), sensitivity)
    enough &= _holds_over_groups(np.ones(len(scores)), clusters[order], sensitivity, cumulative=False)
    return float(scores[order][enough.argmax() if enough.any() else -1]), bool(enough.any())


def sure_threshold(
    confidence: np.ndarray, right: np.ndarray, clusters: np.ndarray, target: float
) -> tuple[float, bool]:
    """The least confidence from which the answers are accurate enough. Also whether that can be promised."""
    order = (-confidence).argsort(kind="stable")
    confidence, kept, hits = confidence[order], np.arange(1, len(order) + 1), np.cumsum(right[order])
    whole = np.append(confidence[1:] < confidence[:-1], True)  # a threshold can't part equal values
    sure = whole & _sure_to_reach(hits, kept, target) & _holds_over_groups(right[order], clusters[order], target, True)
    if sure.any():
        return float(confidence[sure][-1]), True
    seen = whole & (hits >= target * kept)
    return (float(confidence[seen][-1]) if seen.any() else float(np.nextafter(np.float32(1), np.float32(2)))), False


def decide(
    config: Config, classes: list[str], rule: Rule, probabilities: np.ndarray, labels: np.ndarray, clusters: np.ndarray
) -> tuple[dict[str, Any], list[str]]:
    """From held-out predictions: the `decision` of model.json, and a warning for each target that can't be promised."""
    decision: dict[str, Any] = {}
    warnings: list[str] = []
    if not isinstance(rule, ClassRule):
        return decision, warnings
    if config.normal is not None:
        normal = classes.index(config.normal)
        above, others = 0.0, labels != normal
        decision["normal"] = config.normal
        if target := config.sensitivity:
            scores = probabilities[others, normal]
            above, promised = normal_threshold(scores, clusters[others], target) if others.any() else (1.0, False)
            decision |= {"sensitivity": target, "normal_above": above}
            if not promised:
                warnings.append(
                    f"A sensitivity of {100 * target:g}% can't be promised: the threshold rests on {others.sum()} "
                    f"held-out images of the other classes, and that takes at least {fewest_to_promise(target)}."
                )
        rule = replace(rule, normal=normal, normal_above=above)
    if target := config.target_accuracy:
        right = rule.votes(probabilities).argmax(1) == labels
        least, promised = sure_threshold(rule.confidence(probabilities), right, clusters, target)
        decision |= {"target_accuracy": target, "sure_from": least}
        if not promised:
            warnings.append(
                f"An accuracy of {100 * target:g}% can't be promised from {len(labels)} held-out images: that takes "
                f"at least {fewest_to_promise(target)} confident answers in a row that are right."
            )
    return decision, warnings


def with_rates(scores: dict[str, Any], classes: list[str], normal: str | None, found: Answered) -> dict[str, Any]:
    """The scores, and each rate of the decision and the flags with its interval."""
    said, labels, clusters, flags = found.votes.argmax(1), found.truth, found.clusters, found.flags
    parts = {name: (flagged, np.ones(len(labels), bool)) for name, flagged in flags.items()}
    if normal in classes:
        passed, sound = said == classes.index(normal), labels == classes.index(normal)
        parts |= {"sensitivity": (~passed, ~sound), "specificity": (passed, sound)}
    if UNSURE in flags:
        parts["accuracy_when_sure"] = said == labels, ~flags[UNSURE]
    for name, (hits, among) in parts.items():
        scores[name], scores["intervals"][name] = metrics.rate(hits[among], clusters[among])
        scores[f"{name}_interval"] = scores["intervals"][name]
    return scores
