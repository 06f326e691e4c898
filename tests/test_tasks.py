"""Each task's scores and calibration, against scikit-learn and against known distributions."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn import metrics as theirs

from convsmith import InputError
from convsmith.modules.links import link_for
from convsmith.runtime.decision import rule_of
from convsmith.tasks import Classification
from convsmith.tasks.base import Answered
from convsmith.tasks.multilabel import Multilabel
from convsmith.tasks.regression import Regression
from convsmith.training.losses import LOSSES


def labelled_logits(count, seed=0):
    """Logits that are too bold and off centre, with the true probabilities and labels drawn from those."""
    rng = np.random.default_rng(seed)
    true = rng.normal([-2.5, 0, 1], [2, 2, 3], (count, 3))
    return true * [3, 2, 4] + 1, expit(true), rng.random(true.shape) < expit(true)


def noisy_values(count, seed=0):
    """A bent function of the logit, with more noise at the top."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 1, count)
    return 3 * x[:, None] - 7, 1000 + 100 * x**2 + rng.normal(0, 2 + 12 * x)


def regression_for(truth, metric="mae"):
    return Regression(metric, 1, Regression.scaling_of(truth))


@pytest.mark.parametrize("seed", range(3))
def test_multilabel_scores_are_scikit_learns(seed):
    _, odds, truth = labelled_logits(200, seed)
    odds = odds.round(1)  # with ties
    found = Multilabel("mean_average_precision").evaluate(Answered(odds, odds - 0.35, truth, np.arange(200)), "abc")
    assert found["mean_average_precision"] == pytest.approx(theirs.average_precision_score(truth, odds))
    assert found["auc"] == pytest.approx(theirs.roc_auc_score(truth, odds))
    assert found["f1"] == pytest.approx(theirs.f1_score(truth, odds > 0.35, average="macro"))
    assert found["exact_match"] == pytest.approx(theirs.accuracy_score(truth, odds > 0.35))
    assert found["baseline"] == pytest.approx(theirs.average_precision_score(truth, 0 * odds))
    assert found["per_class"]["a"]["recall"] == pytest.approx(theirs.recall_score(truth[:, 0], odds[:, 0] > 0.35))
    assert all(low < found[name] < high for name, (low, high) in found["intervals"].items())


@pytest.mark.parametrize("seed", range(3))
def test_regression_scores_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(5, size=150).astype(float)
    value = (truth + rng.normal(size=150)).clip(0, 4)
    outputs = np.c_[value, value - 1, value + 1]
    found = Regression("mae").evaluate(Answered(outputs, outputs[:, :1], truth, np.arange(150)), ["value"])
    assert found["mae"] == pytest.approx(theirs.mean_absolute_error(truth, value))
    assert found["rmse"] == pytest.approx(theirs.root_mean_squared_error(truth, value))
    assert found["r2"] == pytest.approx(theirs.r2_score(truth, value))
    assert found["kappa"] == pytest.approx(theirs.cohen_kappa_score(truth, value.round(), weights="quadratic"))
    assert found["baseline"] == pytest.approx(theirs.mean_absolute_error(truth, np.full(150, truth.mean())))
    assert found["coverage"] == pytest.approx(np.mean(np.abs(value - truth) <= 1))
    assert all(low < found[name] < high for name, (low, high) in found["intervals"].items())


def test_the_interval_of_an_error_covers_it_and_follows_the_groups():
    rng, covered = np.random.default_rng(0), []
    for _ in range(60):
        value = rng.normal(size=30).repeat(4)  # each group's four images agree
        found = Answered(np.c_[value, value, value], value[:, None], np.zeros(120), np.arange(120) // 4)
        low, high = Regression("mae").evaluate(found, ["value"])["intervals"]["mae"]
        covered.append(low < np.sqrt(2 / np.pi) < high)
    assert np.mean(covered) > 0.88


def test_paired_errors_show_a_real_difference_and_seldom_a_false_one():
    rng = np.random.default_rng(0)

    def answers(noise):
        value = rng.normal(0, noise, (100, 1))
        return Answered(value.repeat(3, 1), value, np.zeros(100), np.arange(100))

    assert np.mean([Regression("mae").paired(answers(1), answers(1))["p"] < 0.05 for _ in range(60)]) <= 0.1
    found = Regression("mae").paired(answers(2), answers(1))
    assert found["p"] < 0.01 and found["interval"][0] < np.sqrt(2 / np.pi) < found["interval"][1]


def test_each_label_gets_its_true_probability_and_a_threshold_near_the_best_f1():
    logits, odds, truth = labelled_logits(4000)
    fitted = Multilabel("f1").calibrate(logits, truth, 0)
    assert np.abs(fitted.outputs(logits) - odds).max() < 0.04
    for own, wanted, threshold in zip(odds.T, truth.T, fitted.thresholds, strict=True):
        best = max(theirs.f1_score(wanted, own > cut) for cut in np.linspace(0.1, 0.9, 17))
        assert theirs.f1_score(wanted, own > threshold) > best - 0.01


@pytest.mark.parametrize("metric", ["mae", "rmse"])
def test_values_follow_a_bend_and_intervals_cover_nine_tenths_at_both_ends(metric):
    (logits, truth), (new_logits, new_truth) = noisy_values(1500), noisy_values(20_000, 1)
    value, low, high = regression_for(truth, metric).calibrate(logits, truth, 0).outputs(new_logits).T
    x, covered = (new_logits[:, 0] + 7) / 3, (low <= new_truth) & (new_truth <= high)
    assert np.abs(value - 1000 - 100 * x**2).mean() < 1.6
    assert [covered[x < 0.3].mean(), covered[x > 0.7].mean()] == pytest.approx([0.9, 0.9], abs=0.04)


def test_intervals_from_few_images_cover_nine_tenths_on_average():
    covered, (new_logits, new_truth) = [], noisy_values(2000, 99)
    for seed in range(40):
        logits, truth = noisy_values(39, seed)
        _, low, high = regression_for(truth).calibrate(logits, truth, 0).outputs(new_logits).T
        covered.append(np.mean((low <= new_truth) & (new_truth <= high)))
    assert np.mean(covered) == pytest.approx(0.9, abs=0.025)


def test_the_exported_links_compute_the_calibrations():
    (logits, _, truth), (z, values) = labelled_logits(300), noisy_values(300)
    grades = (values > 1030) * 1.0
    cases = (Multilabel("auc"), logits, truth), *((regression_for(own), z, own) for own in (values, grades))
    for task, own, wanted in cases:
        fitted = task.calibrate(own, wanted, 0)
        own = np.r_[own, 3 * own]  # also beyond what it has seen
        found = link_for(fitted.about(), own.shape[1])(torch.tensor(fitted.scale * own).float()).numpy()
        unit = rule_of({"classes": "abc"} | fitted.about()).unit
        np.testing.assert_allclose(found, fitted.outputs(own), atol=1e-4 * unit)
    assert (found.min(), found.max()) == (0, 1)


def test_a_network_that_ignores_the_images_has_the_guessing_loss_and_error():
    (*_, flags), (_, values) = labelled_logits(500), noisy_values(500)
    standard = (values - values.mean()) / values.std()
    shares = flags.mean(0)
    for task, truth, guess in (
        (Multilabel("mean_average_precision", 3), flags, np.log(shares / (1 - shares))),
        (regression_for(values), values, [np.median(standard)]),
        (regression_for(values, "rmse"), values, [0]),
    ):
        logits = np.tile(np.float32(guess), (500, 1))
        loss = LOSSES[task.loss](torch.tensor(logits), torch.tensor(task.for_loss(truth)), 0.2).mean()
        assert task.guessing_loss(truth, 0, 0.2) == pytest.approx(loss.item(), rel=1e-4)
        assert task.guessing_error(truth) == pytest.approx(1 - task.merit(logits, truth), abs=0.005)
        assert not task.has_learned(logits, truth)


def test_a_mirroring_that_swaps_two_labels_or_negates_the_value_does_harm():
    (logits, _, truth), (z, values), rng = labelled_logits(400), noisy_values(400), np.random.default_rng(1)
    for task, before, after, wanted in (
        (Multilabel("auc"), logits, logits[:, [1, 0, 2]], truth),
        (regression_for(values), z, -z, values),
    ):
        assert task.harmed(before, after, wanted)
        assert not task.harmed(before, before + rng.normal(0, 0.02, before.shape), wanted)


def test_wrong_labels_and_values_lead_the_suspects():
    z, values = noisy_values(400)
    values[:5] += 150
    assert set((-regression_for(values).suspicion(z, values)[1]).argsort()[:5]) == set(range(5))
    truth = np.random.default_rng(0).random((400, 3)) < 0.4
    given = truth ^ ((np.arange(400) < 5)[:, None] & [False, True, False])
    suggested, scores = Multilabel("auc").suspicion(truth + np.random.default_rng(1).normal(0, 0.1, (400, 3)), given)
    assert set(np.flatnonzero(scores > 0.5)) == set(range(5)) and (suggested[:5] == truth[:5]).all()


def test_strata_come_from_the_known_images_alone():
    values, known = np.arange(200.0), np.arange(200) < 100
    assert np.bincount(Regression.strata(values, known)[known]).tolist() == [20] * 5
    truth = np.array([[1, 1, 0], [1, 0, 0], [1, 0, 0], [0, 0, 0], [0, 1, 1], [0, 1, 1], [0, 1, 1]], bool)
    assert Multilabel.strata(truth, np.arange(7) < 4).tolist() == [1, 2, 2, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["b; a", "a;", ";", "a;a"], ["a;b", "a", ";", "a"]),
        (["Mass|Edema", "Mass"], ["Edema;Mass", "Mass"]),
        (["['sea', 'sun']", "[]", "[0, 2]"], ["sea;sun", ";", "0;2"]),
        (["[0, 1, 1]", "[0, 0, 0]", "[1 0 0]"], ["1;2", ";", "0"]),
        (["[0, 1]", "[1]", "[0]"], ["0;1", "1", "0"]),
    ],
)
def test_joined_labels_have_one_spelling(labels, expected):
    assert Multilabel.spelled(labels, labels, [""] * len(labels)) == expected


@pytest.mark.parametrize("labels", [["mass, edema", "mass", "edema", ";"], ["haze water", "haze", "water"], ["a", "b"]])
def test_labels_that_are_not_joined_by_semicolons_are_refused(labels):
    with pytest.raises(InputError, match="join an image's labels with ';'"):
        Multilabel.check(labels, True)
    Multilabel.check([*labels, "a;b"], True)


def test_a_split_with_no_label_at_all_is_unlabelled():
    assert Multilabel.spelled(["a", "", "", ""], "abcd", ["train", "train", "test", "test"]) == ["a", ";", "", ""]


def test_numbers_are_read_as_people_write_them_or_refused():
    assert Regression.spelled(["0,5", "-3", "1e2", "NA", "12,25"], "abcde", "") == ["0.5", "-3.0", "100.0", "", "12.25"]
    for labels, words in (
        (["1,200", "35"], "thousands or decimals"),
        (["1.5", "high"], "b: .*'high'"),
        (["1", "inf"], "inf"),
    ):
        with pytest.raises(InputError, match=words):
            Regression.spelled(labels, "ab", "")


@pytest.mark.parametrize(
    ("labels", "option"),
    [
        (["a", "b", "a;b"], "multilabel"),
        (["a|c", "a|b", "c|b"], "multilabel"),
        ([str(k / 7) for k in range(50)], "regression"),
        ([str(k * 7) for k in range(300)], "regression"),
        ([str(k % 200) for k in range(1000)], None),
        (["0.5", "1.0", "1.5"], None),
        (["R&D; sales", "other"], None),
    ],
)
def test_classes_that_look_like_another_task_are_refused_unless_asked_for(labels, option):
    Classification.check(labels, asked_for=True)
    with pytest.raises(InputError, match=f"--task {option}") if option else torch.no_grad():
        Classification.check(labels, asked_for=False)
