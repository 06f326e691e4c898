import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from convsmith import metrics


def guesses(seed, count=300, classes=4):
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, count, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    logits = np.round(rng.normal(size=(count, classes)) + 1.5 * np.eye(classes)[labels])  # rounded, for ties
    return metrics.softmax(logits), labels


@pytest.mark.parametrize("seed", range(3))
def test_scores_match_scikit_learn(seed):
    probabilities, labels = guesses(seed)
    said, ours = probabilities.argmax(1), metrics.evaluate(probabilities, labels, list("abcd"))
    assert ours["accuracy"] == pytest.approx(reference.accuracy_score(labels, said))
    assert ours["balanced_accuracy"] == pytest.approx(reference.balanced_accuracy_score(labels, said))
    assert ours["f1"] == pytest.approx(reference.f1_score(labels, said, average="macro"))
    assert ours["auc"] == pytest.approx(reference.roc_auc_score(labels, probabilities, multi_class="ovr"))
    precision, recall, *_ = reference.precision_recall_fscore_support(labels, said)
    assert [c["precision"] for c in ours["per_class"].values()] == pytest.approx(precision)
    assert [c["recall"] for c in ours["per_class"].values()] == pytest.approx(recall)
    assert ours["majority_baseline"] == np.bincount(labels).max() / len(labels)
    assert metrics.score(probabilities, labels, "auc") == ours["auc"]


def test_an_absent_class_is_left_out_of_the_averages():
    scores = metrics.evaluate(np.eye(3)[[1, 1, 2, 0]], np.array([1, 1, 2, 2]), list("abc"))
    assert scores["balanced_accuracy"] == 0.75
    assert scores["per_class"]["a"]["recall"] is None


@pytest.mark.parametrize("right", [0, 20, 33, 40])
def test_the_interval_is_wilsons_for_independent_images(right):
    labels = np.arange(40) % 2
    said = np.where(np.arange(40) < right, labels, 1 - labels)
    expected = stats.binomtest(right, 40).proportion_ci(method="wilson")
    assert metrics.evaluate(np.eye(2)[said], labels, "ab")["interval"] == pytest.approx(list(expected), abs=0.008)


def test_the_auc_interval_matches_a_plain_bootstrap():
    probabilities, labels = guesses(0, 400, 2)
    rng = np.random.default_rng(1)
    draws = [
        reference.roc_auc_score(labels[rows], probabilities[rows, 1]) for rows in rng.integers(400, size=(500, 400))
    ]
    ours = metrics.evaluate(probabilities, labels, "ab")["intervals"]["auc"]
    assert ours == pytest.approx(np.quantile(draws, (0.025, 0.975)), abs=0.01)


def test_intervals_over_groups_cover_the_truth():
    """Each of 15 patients has a rate of their own, with a mean of 0.75."""
    rng, patients, covered, naive = np.random.default_rng(0), np.arange(15).repeat(20), 0, 0
    for _ in range(100):
        labels = rng.integers(2, size=300)
        said = np.eye(2)[np.where(rng.random(300) < rng.beta(1.5, 0.5, 15)[patients], labels, 1 - labels)]
        low, high = metrics.evaluate(said, labels, "ab", patients)["interval"]
        covered += low <= 0.75 <= high
        naive += abs((said.argmax(1) == labels).mean() - 0.75) < 1.96 * (0.75 * 0.25 / 300) ** 0.5
    assert covered >= 90 and naive < 70


def test_groups_with_one_label_are_scored_whole():
    odds = np.array([0.9, 0.4, 0.4, 0.2, 0.6, 0.9, 0.9])
    labels, groups = np.array([1, 1, 1, 1, 1, 0, 1]), list("aaabbcc")
    whole = metrics.evaluate(np.c_[1 - odds, odds], labels, "xy", np.array(groups), groups)["groups"]
    assert (whole["count"], whole["accuracy"]) == (2, 0.5)  # a averages 0.57, b 0.4, and c has two labels


def test_calibration_undoes_a_known_temperature():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert metrics.sharpness(4 * logits, labels) == pytest.approx(0.25, rel=0.05)
