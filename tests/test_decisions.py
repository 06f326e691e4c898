"""Thresholds, flags, paired comparison and suspect labels, against simulated truths."""

import numpy as np
import pytest
from scipy.stats import binom, binomtest, norm
from sklearn.metrics import brier_score_loss

from convsmith import metrics
from convsmith.engine.familiarity import fitted, with_limit
from convsmith.engine.thresholds import normal_threshold, sure_threshold
from convsmith.runtime.decision import ClassRule
from convsmith.tasks import Classification


@pytest.mark.parametrize(("groups", "size"), [(50, 1), (300, 1), (40, 6)])
def test_a_sensitivity_is_reached_on_fresh_images_in_most_draws(groups, size):
    """A score has a standard normal distribution, of which half the variance is its group's."""
    rng, clusters, reached = np.random.default_rng(0), np.repeat(np.arange(groups), size), []
    for _ in range(200):
        scores = (rng.normal(size=groups)[clusters] + rng.normal(size=len(clusters))) / 2**0.5
        reached.append(norm.cdf(normal_threshold(scores, clusters, 0.95)[0]))
    assert np.mean(np.array(reached) >= 0.95) >= 0.85 and np.median(reached) < 0.99


def test_the_threshold_is_the_order_statistic_that_the_binomial_allows():
    misses = max(k for k in range(200) if binom.cdf(k, 200, 0.05) <= 0.1)
    assert normal_threshold(np.arange(200.0), np.arange(200), 0.95) == (199 - misses, True)
    assert [normal_threshold(np.arange(n), np.arange(n), 0.95)[1] for n in (44, 45)] == [False, True]


def test_the_answers_that_are_not_flagged_reach_the_target_in_most_draws():
    """Confidence is uniform from 0.7 and calibrated, so those above c are right (1 + c) / 2 of the time."""
    rng, reached = np.random.default_rng(0), []
    for _ in range(300):
        confidence = rng.uniform(0.7, 1, 1000)
        least, promised = sure_threshold(confidence, rng.random(1000) < confidence, np.arange(1000), 0.95)
        reached += [(1 + least) / 2] * promised
    assert len(reached) > 280 and np.mean(np.array(reached) >= 0.95) >= 0.85 and np.median(reached) < 0.975


def test_the_rule_names_the_normal_class_only_over_its_threshold():
    rule = ClassRule("abc", np.ones(3), normal=0, normal_above=0.8, sure_from=0.6)
    probabilities = np.array([[0.9, 0.1, 0], [0.8, 0.05, 0.15], [0.1, 0.7, 0.2]])
    assert rule.votes(probabilities).argmax(1).tolist() == [0, 2, 1]
    assert rule.unsure(probabilities).tolist() == [False, True, False]


def answers(right, labels):
    said = np.eye(2)[np.where(right, labels, 1 - labels)]
    return said, said


def test_equal_models_seldom_differ_even_where_each_fails_on_whole_groups():
    rng, clusters, found = np.random.default_rng(0), np.repeat(np.arange(30), 5), []
    for _ in range(200):
        labels = rng.integers(2, size=150)
        a, b = (answers(rng.normal(size=30)[clusters] + rng.normal(size=150) > -1, labels) for _ in "ab")
        found.append(metrics.paired(a, b, labels, clusters, "accuracy"))
    assert np.mean([own["p"] < 0.05 for own in found]) <= 0.07
    assert np.mean([own["interval"][0] <= 0 <= own["interval"][1] for own in found]) >= 0.92


def test_without_groups_the_p_value_is_mcnemars():
    labels, place = np.arange(200) % 2, np.arange(200)
    found = metrics.paired(answers(place >= 8, labels), answers(place < 182, labels), labels, place, "accuracy")
    assert found["difference"] == pytest.approx(0.05)
    assert found["p"] == pytest.approx(binomtest(8, 26).pvalue, abs=0.025)


def test_the_brier_score_is_scikit_learns_and_calibrated_answers_have_little_error():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([1, 1, 1], 4000)
    labels = (rng.random((4000, 1)) > probabilities.cumsum(1)).sum(1)
    scores = metrics.evaluate(probabilities, labels, list("abc"))
    assert scores["brier"] == pytest.approx(brier_score_loss(labels, probabilities))
    sure = np.eye(3)[probabilities.argmax(1)]
    assert scores["calibration_error"] < 0.03
    assert metrics.calibration_error(sure, labels) == pytest.approx(1 - scores["accuracy"])


def test_the_distance_is_mahalanobiss_and_its_limit_spares_fresh_images(monkeypatch):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(5, 300))
    known, fresh = (rng.normal(size=(n, 5)) @ mixing + rng.normal(size=(n, 300)) for n in (200, 2000))
    own = with_limit(known, np.arange(200) % 5)
    assert np.mean(own.distances(fresh) > own.limit) < 0.02
    assert np.mean(own.distances(fresh + rng.normal(size=300)) > own.limit) > 0.9
    monkeypatch.setattr("convsmith.engine.familiarity._LEAST_VARIANCE", 1e-9)
    few, offsets = known[:, :4], fresh[:9, :4] - known[:, :4].mean(0)
    expected = np.sqrt(np.einsum("ni,ij,nj->n", offsets, np.linalg.inv(np.cov(few.T, bias=True)), offsets))
    np.testing.assert_allclose(fitted(few).distances(fresh[:9, :4]), expected, rtol=0.01)


def test_a_flipped_label_is_suspected_and_its_true_class_suggested():
    rng, truth = np.random.default_rng(0), np.arange(300) % 3
    labels = np.where(np.arange(300) < 10, (truth + 1) % 3, truth)
    suggested, scores = Classification("accuracy").suspicion(6 * np.eye(3)[truth] + rng.normal(size=(300, 3)), labels)
    assert set((-scores).argsort()[:10]) == set(range(10)) and (suggested[:10] == truth[:10]).all()
