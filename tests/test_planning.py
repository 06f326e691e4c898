"""The plan's rules, on made-up results."""

import math
import os
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import labelled, training_data_of, trial_of
from toy_family import NearestMean

import convsmith
from convsmith import Architecture, metrics
from convsmith.core.config import Config
from convsmith.core.layers import Conv, Shape
from convsmith.core.trial import Result
from convsmith.core.work import Machine, Outcome, Problem
from convsmith.engine.choosing import _standard_error, choose, combined
from convsmith.engine.context import PlanningContext, candidate_of
from convsmith.engine.costs import Costs
from convsmith.engine.finishing import Finisher
from convsmith.engine.footprints import Footprints
from convsmith.engine.forecast import Forecast, Observation
from convsmith.engine.history import TrialHistory
from convsmith.engine.portfolio import Portfolio, _Member
from convsmith.engine.recipes import recipe_for
from convsmith.engine.standings import Standings
from convsmith.engine.teaching import pretrained_teacher, wide_teacher
from convsmith.families import FAMILIES, family_of
from convsmith.families.base import Bounds
from convsmith.families.scratch import widest
from convsmith.spaces.networks import Candidate
from convsmith.spaces.staged import ModernSpace, RecurrentSpace, ResidualSpace
from convsmith.store import Store, write_atomically
from convsmith.tasks import Classification

SHAPE = Shape(3, 32, 32)
TWO_STAGES = "Conv(8,1) Conv(16,1) GlobalMax Softmax(2)"


def at_most(params):
    return lambda architecture: architecture.cost(SHAPE).params <= params


def widths(architecture):
    return [layer.filters for layer in architecture if isinstance(layer, Conv)]


def bounds(**limits):
    return Bounds(Problem(SHAPE, 2), 1000, **limits)


def test_a_handful_of_images_gets_no_wide_network():
    space = ModernSpace(Problem(SHAPE, 2))
    found = space.complete(space.starts()[0]).candidate
    ladders = (FAMILIES["scratch"].ladder(found, replace(bounds(), images=images)) for images in (40, 1000))
    few, many = (ladder[-1].architecture.cost(SHAPE).params for ladder in ladders)
    assert few <= 90_000 and 200_000 < many <= 450_000


@pytest.mark.parametrize(
    ("limit", "evenly", "capped"),
    [(400, [8, 24], [16, 16]), (800, [16, 32], [24, 24]), (1000, [16, 32], [24, 32]), (10**6, [32, 64], [32, 64])],
)
def test_a_latency_limit_narrows_evenly_and_a_size_limit_the_widest(limit, evenly, capped):
    """Widths a and b make 4a + ab + 3b + 2 parameters: 370 for 16 and 16, 746 for 24 and 24, 962 for 24 and 32."""
    network = Architecture.parse(TWO_STAGES)
    assert widths(widest(network, 4, bounds(quick_enough=at_most(limit)))) == evenly
    assert widths(widest(network, 4, bounds(small_enough=at_most(limit)))) == capped


@pytest.mark.parametrize("space", [ModernSpace, ResidualSpace, RecurrentSpace])
def test_a_widened_network_keeps_its_limit_and_uses_most_of_it(space):
    rng = random.Random(0)
    for _ in range(20):
        network = space(Problem(SHAPE, 10)).complete({}, rng).candidate.architecture
        limit = round(network.cost(SHAPE).params * rng.uniform(1, 8))
        assert limit / 2 < widest(network, 6, bounds(small_enough=at_most(limit))).cost(SHAPE).params <= limit


def context_of(folder, backbones=(), **options):
    data = training_data_of(folder, *labelled(100))
    costs = Costs(Machine(), 2, 0, Footprints(Machine(), data.problem.shape))
    return PlanningContext(Config(**options), "accuracy", data, costs, backbones, 2, 1, 2, True)


def test_a_family_has_its_say_by_the_error_of_its_average(tmp_path):
    """Three networks are equally noisy. The noise of the two from scratch cancels, so that family is never wrong."""
    context, history = context_of(tmp_path / "data"), TrialHistory(Store.create(tmp_path))
    truth = np.eye(2)[context.data.labels[: context.val_images]]
    noise = np.random.default_rng(0).normal(size=truth.shape)
    trials = [
        history.close(
            history.add(replace(trial_of(text, unfreeze=0), stage="finish")),
            Outcome(Result("done", 0.75, 0.75), truth + sign * noise, b"weights"),
            0,
        )
        for text, sign in ((TWO_STAGES, 1), (TWO_STAGES, -1), ("Pretrained(resnet18,3) Softmax(2)", 1))
    ]
    choice = combined(trials, history, context)
    # Its 40 images can't show an error under 5%, which keeps the flawless family from having all the say.
    assert choice.scales[0] / 20 < choice.scales[2] < choice.scales[0] / 5
    assert (metrics.softmax(choice.logits).round() == truth).all()


def finished_with(history, text, logits, merit, **recipe):
    outcome = Outcome(Result("done", merit, merit, len(logits)), logits, b"weights")
    return history.close(history.add(replace(trial_of(text, **recipe), stage="finish")), outcome, 0)


def test_a_family_that_was_cross_validated_is_weighted_by_all_of_its_images(tmp_path):
    """Both are flawless on the 40 validation images, and only one is known to be so on 200."""
    context, history = context_of(tmp_path / "data"), TrialHistory(Store.create(tmp_path))
    truth = np.eye(2)[context.data.labels]
    frozen = finished_with(history, "Pretrained(resnet18,3) Softmax(2)", truth, 1, unfreeze=0)
    trained = finished_with(history, TWO_STAGES, truth[:40], 1)
    scales = combined([frozen, trained], history, context).scales
    calibrated = [context.task.scale(truth[:count], context.data.labels[:count]) for count in (200, 40)]
    assert scales[0] / scales[1] == pytest.approx(calibrated[0] / calibrated[1] * (200 / 40) ** 2, rel=0.05)


@pytest.mark.parametrize(("mends_errors", "members", "calibrated_on"), [(False, 1, 200), (True, 2, 40)])
def test_a_member_must_earn_the_loss_of_cross_validation(tmp_path, mends_errors, members, calibrated_on):
    context, history = context_of(tmp_path / "data"), TrialHistory(Store.create(tmp_path))
    truth = np.eye(2)[context.data.labels]
    noisy = truth + 0.6 * np.random.default_rng(0).normal(size=truth.shape)
    finished_with(history, "Resize(32,32) Pretrained(resnet18,3) Softmax(2)", noisy, 0.9, unfreeze=0)
    finished_with(history, TWO_STAGES, (truth if mends_errors else noisy)[:40], 0.8)
    choice = choose(history, context)
    assert (len(choice.trials), len(choice.logits)) == (members, calibrated_on)


def test_more_time_gives_a_larger_teacher_and_too_little_none(tmp_path):
    context = context_of(tmp_path, ("dinov2_small", "dinov2_base"), max_params=1000)
    assert pretrained_teacher(context, 1) is None
    assert pretrained_teacher(context, 20).architecture == "Resize(98,98) Pretrained(dinov2_small,12) Softmax(2)"
    assert pretrained_teacher(context, 1e4).architecture == "Resize(168,168) Pretrained(dinov2_base,12) Softmax(2)"
    student = trial_of(TWO_STAGES)
    assert wide_teacher(context, student, [], 0.01) is None
    assert widths(Architecture.parse(wide_teacher(context, student, [], 1e4).architecture)) == [24, 48]


@pytest.mark.parametrize(
    ("params", "images", "epochs", "distortions"),
    [
        (20_000, 10_000, 100, set()),
        (100_000, 10_000, 100, {"calm", "zoom"}),
        (2_000_000, 10_000, 20, set()),
        (2_000_000, 10_000, 40, {"calm"}),
        (100_000, 500, 100, {"calm", "zoom"}),
    ],
)
def test_only_a_network_that_could_memorise_its_images_sees_them_distorted(params, images, epochs, distortions):
    recipe = recipe_for(
        Candidate(Architecture.parse(TWO_STAGES)), params, Config(), Classification("accuracy"), images, epochs, ()
    )
    assert {name for name in ("cutout", "calm", "zoom") if recipe[name]} == distortions


@pytest.mark.parametrize(("space", "checked"), [("auto", False), ("pretrained", True)])
def test_symmetry_is_judged_on_a_fine_tuned_network_only_where_there_is_no_other(tmp_path, space, checked):
    assert (
        context_of(tmp_path, space=space).assignment(trial_of("Pretrained(resnet18,3) Softmax(2)"), 0).check_symmetries
        == checked
    )


@pytest.mark.parametrize(("by", "doublings"), [("macs", 2), ("params", 3)])
def test_parsimony_prices_each_doubling_of_the_size(tmp_path, by, doublings):
    context = context_of(tmp_path, plan={"parsimony": 0.1, "parsimony_by": by})
    trial = replace(trial_of(TWO_STAGES), params=7000, macs=3000 * context.data.problem.shape.area)
    assert context.assignment(trial, 0).complexity_penalty == pytest.approx(0.1 * doublings)


def test_an_extended_run_starts_no_network_from_weights_that_saw_validation_images(tmp_path):
    plan = {"find_epochs": 2, "tune_ratio": 0, "ensemble": 1}
    options = {"trials": 1, "workers": 1, "plan": plan, "progress": False}
    convsmith.train("Dense(4) Softmax(2)", labelled(), tmp_path, **options)
    convsmith.resume(tmp_path, trials=1, progress=False)
    trials = {trial.id: trial for trial in Store(tmp_path).trials()}
    starts = [trials[trial.fidelity.warm_start] for trial in trials.values() if trial.fidelity.warm_start]
    assert len(starts) == 2 and not any(start.fidelity.refit for start in starts)
    assert sum(trial.fidelity.refit for trial in trials.values()) == 2


def standings_of(folder, results, **options):
    """`results` has each trial's architecture, share that is trained, images and merit."""
    context, history = context_of(folder / "data", **options), TrialHistory(Store.create(folder))
    for text, unfreeze, images, merit in results:
        trial = replace(trial_of(text, unfreeze=unfreeze), decided={"unfreeze": unfreeze} if "Pre" in text else {})
        history.close(history.add(trial), Outcome(Result("done", merit, merit, 40, images=images)), 0)
    return Standings(context, history)


def test_only_the_first_member_of_an_unchanged_network_starts_from_its_weights(tmp_path):
    finisher = Finisher(standings_of(tmp_path, [(TWO_STAGES, 1, 500, 0.8)]), True)
    found = Candidate(Architecture.parse(TWO_STAGES))
    same, wider = finisher.job(found, 1, 60), finisher.job(Candidate(found.architecture.widened(2)), 1, 60)
    assert finisher.member(same, 60, [], "").fidelity.warm_start is None  # as for a trial of the run that it updates
    write_atomically(finisher.standings.history.store.trial_file(1, "weights"), b"")
    first = finisher.member(same, 60, [], "")
    others = finisher.member(same, 60, [first], ""), finisher.member(wider, 60, [], "")
    assert [member.fidelity.warm_start for member in (first, *others)] == [1, None, None]


@pytest.mark.parametrize("unfreeze", [0, 1])
@pytest.mark.parametrize(
    ("limit", "finished"), [("21ms", "128,128) Pretrained(resnet18,4"), ("4.5ms", "64,64) Pretrained(resnet18,3")]
)
def test_a_pretrained_winner_shrinks_to_a_latency_limit(tmp_path, unfreeze, limit, finished):
    """At 30 G multiply-adds a second, 128 pixels take 20 ms. At 64 pixels, the two depths take 5.2 and 4.1 ms."""
    winner = Candidate(
        Architecture.parse("Resize(224,224) Pretrained(resnet18,4) Softmax(2)"), (("unfreeze", unfreeze),)
    )
    context = context_of(tmp_path, max_latency=limit)
    sizes = [rung.architecture for rung in family_of(winner).ladder(winner, context.bounds)]
    assert f"Resize({finished}) Softmax(2)" in map(str, sizes) and all(map(context.quick_enough, sizes))


def test_frozen_has_one_meaning():
    for text, family in (("Softmax(2)", "frozen"), ("Dense(8) Softmax(2)", "fine-tuned")):
        trial = replace(trial_of("Pretrained(resnet18,3) " + text, unfreeze=0), decided={"unfreeze": 0})
        assert trial.family == family_of(candidate_of(trial)).name == family


def test_no_trial_takes_a_family_from_the_finalists(tmp_path):
    frozen = [
        (f"Resize(56,56) Pretrained({name}) Softmax(2)", 0, 200, 0.6) for name in ("mobilenetv3,4", "dinov2_small,12")
    ]
    finalists = standings_of(tmp_path, [(TWO_STAGES, 1, 500, 0.99), *frozen]).finalists()
    assert finalists[0].id == 1 and len(finalists) == 3


def test_the_forecast_is_the_posterior_of_a_linear_model():
    """A prior of 0 with variance 4, and one result at log odds -2 with variance 1, give -1.6 with variance 0.8."""
    priors, error = {"noise": (0, 1), "a": (0, 2), "b:": (3, 0.5)}, 0.5 / (1 + math.exp(2))
    mean, root = Forecast([Observation({"a": 1}, error, 10**9)], 0.5, priors)([{"a": 1}, {"a": 2, "b:new": 1}])
    assert mean == pytest.approx([-1.6, -0.2]) and root @ root.T == pytest.approx(np.array([[0.8, 1.6], [1.6, 3.45]]))
    mean, root = Forecast([Observation({"a": 1}, None, 10**9)], 0.5, priors)([{"a": 1}])
    assert (mean[0], root[0, 0] ** 2) == pytest.approx((0, 0.8))


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "auc"])
def test_the_error_of_guessing_is_that_of_a_model_that_ignores_the_images(metric):
    counts = np.array([600, 300, 100])
    logits = np.tile(np.log(counts) * (metric == "accuracy"), (1000, 1))
    merit = metrics.merit(logits, np.repeat([0, 1, 2], counts), metric)
    assert Classification(metric).guessing_error(np.repeat([0, 1, 2], counts)) == pytest.approx(1 - merit, abs=1e-3)


def test_speed_follows_the_measurements_of_the_most_alike_trials():
    costs, (seen, kin, other) = (
        Costs(Machine(), 2, 0, Footprints(Machine(), SHAPE)),
        (
            replace(trial_of(text), macs=10**6)
            for text in (TWO_STAGES, "Softmax(2)", "Pretrained(resnet18,3) Softmax(2)")
        ),
    )

    def speeds():
        return np.array([costs.images_per_second(t, Architecture.parse(t.architecture)) for t in (seen, kin, other)])

    before = speeds()
    costs.learn(replace(seen, result=Result("done", seconds=5, images_per_second=before[0] / 10)))
    assert speeds() / before == pytest.approx([0.1, 0.1, 1], rel=0.05)


@pytest.mark.parametrize(("seconds", "lanes"), [(5, 1), (20, 2), (600, 2)])
def test_a_plan_fits_its_seconds_with_delivery(tmp_path, seconds, lanes):
    results = [(TWO_STAGES, 1, 500, 0.8), ("Resize(56,56) Pretrained(dinov2_small,12) Softmax(2)", 0, 200, 0.8)]
    standings = standings_of(tmp_path, results)
    jobs = Finisher(standings, True).jobs(standings.finalists(), lanes, seconds)
    plan = Portfolio(standings.forecast, jobs, [], False).best(lanes, seconds, 8)
    delivery = sum(job.delivery for lane in plan.lanes for job, _ in lane)
    assert 0 < max(sum(own for _, own in lane) for lane in plan.lanes) <= seconds - delivery + 1e-9


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_lucky_short_trial_does_not_get_the_whole_finish(tmp_path, lanes):
    results = [(TWO_STAGES, 1, 500, 0.9), ("Resize(56,56) Pretrained(dinov2_small,12) Softmax(2)", 0, 200, 0.8)]
    standings = standings_of(tmp_path, results)
    plan = Finisher(standings, True).plan(standings.finalists(), [], 90, 8, [lanes])
    assert {job.family.name for lane in plan.lanes for job, _ in lane} == {"scratch", "frozen"}


@pytest.mark.parametrize(
    ("backbones", "options", "offered"),
    [(["dinov2_small"], {}, True), ([], {}, False), (["dinov2_small"], {"space": "modern"}, False)],
)
def test_the_strongest_start_can_be_finished_untried_where_the_space_has_it(tmp_path, backbones, options, offered):
    history = standings_of(tmp_path, [(TWO_STAGES, 1, 500, 0.8)]).history
    standings = Standings(context_of(tmp_path / "again", backbones, **options), history)
    jobs = Finisher(standings, True).jobs(standings.finalists(), 2, 60)
    assert any("dinov2_small" in job.sketch.architecture for job in jobs) == offered


def test_a_second_backbone_is_worth_more_than_the_first_at_another_size(tmp_path):
    """n equal members divide the error by n to the power of the gain."""
    standings = standings_of(tmp_path, [("Resize(56,56) Pretrained(dinov2_small,12) Softmax(2)", 0, 200, 0.8)])
    portfolio = Portfolio(standings.forecast, Finisher(standings, True).jobs(standings.finalists(), 1, 60), [], False)
    values = [portfolio._value([_Member("frozen", name, np.zeros(4)) for name in pair]) for pair in ("aa", "ab")]
    assert np.exp(values) == pytest.approx([2**-0.03, 2**-0.11])


def test_under_balanced_accuracy_images_count_by_the_rare_class(tmp_path):
    """With shares of 0.9 and 0.1, its variance is that of 4 / (1 / 0.9 + 1 / 0.1) = 0.36 as many balanced images."""
    context = context_of(tmp_path)
    data = replace(context.data, labels=(np.arange(200) % 10 == 0).astype(int))
    counted = [
        replace(context, data=data, metric=name).effective_images(500) for name in ("accuracy", "balanced_accuracy")
    ]
    assert counted == [500, 180]


def test_a_family_from_one_file_races_and_is_delivered(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, NearestMean.name, NearestMean())
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    images, labels = labelled(classes=3)
    # One step teaches the network from scratch next to nothing.
    plan = {"find_epochs": 0.01, "finish_epochs": 0.01, "tune_ratio": 0, "promote": False}
    options = {"trials": 2, "workers": 1, "pretrained": False, "progress": False, "recipe": {"rate": 1e-9}}
    run = convsmith.search((images, labels), tmp_path, plan=plan, **options)
    assert [trial["family"] for trial in run.show()["trials"]] == ["scratch", "nearest mean", "nearest mean"]
    assert convsmith.load(tmp_path).predict(images) == list(map(str, labels))
    assert "1 scratch, 1 nearest mean" in run.show()["story"][0]


def test_a_score_on_few_images_counts_for_less_than_a_cross_validated_one(tmp_path):
    context = context_of(tmp_path)
    few, many = (replace(trial_of(TWO_STAGES), result=Result("done", 0.9, 0.9, count)) for count in (9, 36))
    assert [_standard_error(trial, context) for trial in (few, many)] == pytest.approx([0.1, 0.05])


def test_of_equal_trials_the_finalist_is_the_one_whose_weights_were_kept(tmp_path):
    history = TrialHistory(Store.create(tmp_path))
    first, second = (history.add(trial_of(f"Dense({units}) Softmax(2)")) for units in (4, 8))
    for trial in (second, first):
        history.close(trial, Outcome(Result("done", 1, 1, 40, images=100), weights=b"1", logits=np.zeros(1)), 0)
    finalist = Standings(context_of(tmp_path / "data", plan={"promote": False}), history).finalists()[0]
    assert finalist.id == second.id and history.has_weights(finalist)
