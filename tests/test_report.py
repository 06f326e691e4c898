import xml.etree.ElementTree as ET
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import labelled, trial_of

from convsmith import Architecture, search
from convsmith.core.layers import Shape
from convsmith.core.trial import Result, pareto_front
from convsmith.report import analysis, figures, search_figures


def test_the_pareto_front_keeps_what_nothing_faster_beats():
    points = [(1.0, 0.5), (2.0, 0.4), (3.0, 0.7), (3.0, 0.6), (9.0, 0.7), (0.5, None)]
    base = trial_of("Softmax(2)")
    trials = [replace(base, id=i, latency_ms=ms, result=Result("done", score)) for i, (ms, score) in enumerate(points)]
    assert [trial.id for trial in pareto_front(trials)] == [0, 2]


def test_the_decision_that_sets_the_score_is_the_one_that_mattered():
    answers = np.random.default_rng(0).integers(3, size=(300, 2)).tolist()
    found = [{"answers": {"cause": cause, "bystander": other}, "score": cause / 10} for cause, other in answers]
    first, *others = analysis.decisions_that_mattered(found)
    assert (first["name"], first["best"], round(first["share"], 3)) == ("cause", 2, 1)
    assert all(row["share"] < 0.03 for row in others)


def test_rank_agreement_counts_the_pairs_that_kept_their_order():
    short = [{"id": i, "stage": "find", "answers": {}, "merit": merit} for i, merit in enumerate((0.5, 0.6, 0.7, 0.9))]
    longer = [
        {"id": 10 + parent, "stage": "tune", "answers": None, "parent": parent, "merit": merit}
        for parent, merit in enumerate((0.75, 0.85, 0.8))
    ]
    assert analysis.rank_agreement(short + longer) == (2, 3) and analysis.rank_agreement(short) == (0, 0)


def test_the_commonest_confusions_come_first():
    labels, said = np.array([0, 0, 0, 1, 2, 2, 2]), np.array([0, 0, 2, 1, 1, 1, 2])
    assert analysis.commonest_confusions(said, labels, ["a", "b", "c"]) == [("c", "b", 2), ("a", "c", 1)]


def test_the_drawing_has_each_layers_shape():
    network = Architecture.parse("Pool(3,2) Densely(Conv(4,3,1) | Pool(3,1)) Softmax(2)")
    pool, block, _ = analysis.drawing(network.layers, Shape(3, 9, 8))
    assert (pool["shape"], block["shape"]) == ((3, 5, 4), (14, 5, 4))
    assert [branch[0]["shape"].channels for branch in block["branches"]] == [4, 7]


def test_the_roc_curve_encloses_the_auc():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=400)
    odds = 1 / (1 + np.exp(-rng.normal(labels, 1)))
    [(_, x, y)] = figures._roc_curves(np.c_[1 - odds, odds], labels)
    assert -np.trapezoid(y, x) == pytest.approx(roc_auc_score(labels, odds), abs=0.01)


@pytest.mark.parametrize("classes", [["$a$ & <b>", "\\frac\x01"], list(map(str, range(100)))])
def test_figures_are_valid_and_small_whatever_the_classes(classes):
    rng = np.random.default_rng(0)
    probabilities, labels = rng.dirichlet(np.ones(len(classes)), 2000), np.arange(2000) % len(classes)
    plots = (figures.confusion, probabilities), (figures.roc, probabilities)
    pictures = [figures.svg(draw, answers, labels, classes) for draw, answers in plots]
    assert sum(map(len, pictures)) < 500_000
    assert ("$a$ & <b>" in "".join(ET.fromstring(pictures[0]).itertext())) == (len(classes) == 2)


def test_a_plot_of_very_many_trials_stays_small():
    found = [{"score": score} for score in np.random.default_rng(0).random(30_000)]
    assert len(figures.svg(search_figures.scores_with_trend, found, "accuracy")) < 500_000


def test_a_q_search_reports_its_values_and_the_trained_policy_that_it_ends_at(tmp_path):
    options = {"layers": {"filters": [4], "depth": 2}, "plan": {"find_epochs": 8, "finish_epochs": 1}, "workers": 1}
    run = search(labelled(), tmp_path, preset="qpaper", trials=16, recipe={"rate": 1e-3}, progress=False, **options)
    shown, drawn = run.show(), ET.parse(tmp_path / "figures/values.svg").getroot()
    assert shown["greedy"] in [trial["architecture"] for trial in shown["trials"] if trial["score"] is not None]
    assert f"it ends at <code>{shown['greedy']}</code>" in (tmp_path / "report.html").read_text("utf-8")
    first_layers = {trial["architecture"].split()[0] for trial in shown["trials"]} - {"Softmax(2)"}
    assert all(layer in "".join(drawn.itertext()) for layer in first_layers)
