import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from convsmith import metrics
from convsmith.report.wording import score_lines
from convsmith.tasks import Classification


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
    assert metrics.inverse_temperature(4 * logits, labels) == pytest.approx(0.25, rel=0.05)


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy"])
@pytest.mark.parametrize(("patients", "bad_share"), [(4, 0.1), (8, 0.1), (8, 0.3), (20, 0.1), (50, 0.03)])
def test_intervals_cover_the_truth_when_a_rare_kind_of_patient_is_mostly_wrong(patients, bad_share, metric):
    rng, groups, covered = np.random.default_rng(0), np.arange(patients).repeat(30), 0
    labels, truth = groups % 2, 0.98 * (1 - bad_share) + 0.2 * bad_share
    for _ in range(60):
        right = rng.random(len(groups)) < np.where(rng.random(patients) < bad_share, 0.2, 0.98)[groups]
        low, high = metrics.evaluate(np.eye(2)[np.where(right, labels, 1 - labels)], labels, "ab", groups)["intervals"][
            metric
        ]
        covered += low <= truth <= high
    assert covered >= 54


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "f1", "auc"])
def test_the_baseline_is_the_score_of_naming_the_largest_class(metric):
    labels = guesses(0)[1]
    scores = metrics.evaluate(np.eye(4)[[3] * len(labels)], labels, "abcd", metric=metric)
    assert scores["baseline"] == pytest.approx(scores[metric])
    title, *_, warning = score_lines("Test", scores)
    assert title[1].lower().startswith(metric.replace("_", " ").replace("f1", "macro f1")) and "no better" in warning[1]


@pytest.mark.parametrize("balance", [0, 0.5, 1])
def test_calibration_recovers_bayes_rule_however_classes_were_drawn(balance):
    """Two unit Gaussians, 2 apart, of which the second has a tenth of the images."""
    rng, shares = np.random.default_rng(0), np.array([0.9, 0.1])
    labels = rng.choice(2, 4000, p=shares)
    x = rng.normal(2.0 * labels)
    likelihoods = np.c_[stats.norm.logpdf(x), stats.norm.logpdf(x, 2)]
    logits = 0.6 * (likelihoods + (1 - balance) * np.log(shares))
    fitted = Classification("balanced_accuracy").calibrate(logits, labels, balance)
    probabilities = fitted.outputs(logits)
    np.testing.assert_allclose(probabilities, metrics.softmax(likelihoods + np.log(shares)), atol=0.04)
    assert np.mean((probabilities * fitted.class_weights).argmax(1) == (x > 1)) > 0.98
