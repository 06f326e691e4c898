"""The plan's rules, on made-up results."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support import labelled, training_data_of, trial_of

import convsmith
from convsmith import Architecture
from convsmith.core.config import Config
from convsmith.core.layers import Conv, Shape
from convsmith.core.trial import Result
from convsmith.core.work import Machine, Outcome, Problem
from convsmith.engine import standings
from convsmith.engine.choosing import combined
from convsmith.engine.context import PlanningContext, candidate_of, is_frozen
from convsmith.engine.costs import Costs
from convsmith.engine.finishing import Finisher
from convsmith.engine.history import TrialHistory
from convsmith.engine.recipes import recipe_for
from convsmith.engine.sizing import widest
from convsmith.engine.teaching import teacher_for
from convsmith.spaces.networks import Candidate
from convsmith.spaces.staged import ModernSpace, RecurrentSpace, ResidualSpace
from convsmith.store import Store

SHAPE = Shape(3, 32, 32)
TWO_STAGES = "Conv(8,1) Conv(16,1) GlobalMax Softmax(2)"


def at_most(params):
    return lambda architecture: architecture.cost(SHAPE).params <= params


def widths(architecture):
    return [layer.filters for layer in architecture if isinstance(layer, Conv)]


def unlimited(architecture):
    return True


@pytest.mark.parametrize(
    ("limit", "evenly", "capped"),
    [(400, [8, 24], [16, 16]), (800, [16, 32], [24, 24]), (1000, [16, 32], [24, 32]), (10**6, [32, 64], [32, 64])],
)
def test_a_latency_limit_narrows_evenly_and_a_size_limit_the_widest(limit, evenly, capped):
    """Widths a and b make 4a + ab + 3b + 2 parameters: 370 for 16 and 16, 746 for 24 and 24, 962 for 24 and 32."""
    network = Architecture.parse(TWO_STAGES)
    assert widths(widest(network, 4, at_most(limit), unlimited)) == evenly
    assert widths(widest(network, 4, unlimited, at_most(limit))) == capped


@pytest.mark.parametrize("space", [ModernSpace, ResidualSpace, RecurrentSpace])
def test_a_widened_network_keeps_its_limit_and_uses_most_of_it(space):
    rng = random.Random(0)
    for _ in range(20):
        network = space(Problem(SHAPE, 10)).complete({}, rng).candidate.architecture
        limit = round(network.cost(SHAPE).params * rng.uniform(1, 8))
        assert limit / 2 < widest(network, 6, unlimited, at_most(limit)).cost(SHAPE).params <= limit


@pytest.mark.parametrize(("scored_on", "start_wins"), [(100, True), (10_000, False)])
def test_the_strong_start_is_beaten_only_by_more_than_a_standard_error(tmp_path, scored_on, start_wins):
    """A lead of 2 points at 82% is half a standard error on 100 images, and five on 10,000."""
    history = TrialHistory(Store.create(tmp_path))
    start, other = (
        history.close(history.add(trial_of(text)), Outcome(Result("done", merit, merit, scored_on)), 0)
        for text, merit in ((TWO_STAGES, 0.8), ("Softmax(2)", 0.82))
    )
    assert standings.winners(history, 0, True, start) == [start if start_wins else other]
    assert standings.winners(history, 0, True, None) == [other]


@pytest.mark.parametrize(("transformer_merit", "spare_ids"), [(0.7, [2, 1]), (0.95, [1])])
def test_a_beaten_transformer_and_a_network_from_scratch_get_the_spare_time(tmp_path, transformer_merit, spare_ids):
    history = TrialHistory(Store.create(tmp_path))
    texts = TWO_STAGES, "Pretrained(dinov2_small,12) Softmax(2)", "Pretrained(mobilenetv3,4) Softmax(2)"
    for text, merit in zip(texts, (0.5, transformer_merit, 0.92), strict=True):
        history.close(history.add(trial_of(text, unfreeze=0)), Outcome(Result("done", merit, merit, 40)), 0)
    assert [trial.id for trial in standings.spares(history, standings.winners(history, 0, True, None))] == spare_ids


def context_of(folder, backbones=(), **options):
    data = training_data_of(folder, *labelled(100))
    return PlanningContext(Config(**options), "accuracy", data, Costs(Machine(), 2, 0, 432), backbones, 2, 1, 2, True)


def test_only_the_first_member_of_an_unchanged_network_starts_from_its_weights(tmp_path):
    context = context_of(tmp_path)

    def carried(text):
        leader = trial_of(text)
        leader = replace(leader, id=7, params=Architecture.parse(text).cost(context.data.problem.shape).params)
        members = Finisher(context, [], True, {"scratch": leader}).plan([leader], 600, 3)
        return [member.fidelity.warm_start for member in members]

    assert carried("Dense(8) Softmax(2)") == [7, None, None]
    assert carried(TWO_STAGES) == [None] * 3  # it is widened


def test_with_time_for_two_networks_the_strong_start_partners_the_winner(tmp_path):
    context = context_of(tmp_path)
    start, winner = (replace(trial_of(f"Dense({units}) Softmax(2)"), id=units, params=4000) for units in (8, 9))
    finisher = Finisher(context, [], True, {}, start=start)
    assert [member.parent for member in finisher.plan([winner], 600, 3)] == [9, 8, 9]
    assert [member.parent for member in finisher.plan([winner], 0.5, 3)] == [9]
    assert [member.parent for member in finisher.plan([start], 600, 2)] == [8, 8]


@pytest.mark.parametrize(
    ("frozen_merit", "seconds", "finished"),
    [(0.8, 0.02, [1]), (0.85, 0.02, [1, 2]), (0.95, 0.02, [2]), (0.8, 600, [1, 2])],
)
def test_when_time_is_short_only_those_that_may_win_are_finished(tmp_path, frozen_merit, seconds, finished):
    """A frozen transformer's error counts 0.6 times: 0.12 and 0.09, against 0.1 and a standard error of 0.003."""
    scratch = replace(trial_of("Dense(8) Softmax(2)"), id=1, params=4000, result=Result("done", 0.9, 0.9, 10_000))
    frozen = trial_of("Resize(56,56) Pretrained(dinov2_small,12) Softmax(2)", unfreeze=0)
    frozen = replace(frozen, id=2, result=Result("done", frozen_merit, frozen_merit, 10_000))
    members = Finisher(context_of(tmp_path), [], True, {}).plan([scratch, frozen], seconds, 2)
    assert sorted({member.parent for member in members}) == finished


@pytest.mark.parametrize(("scratch_merit", "backbone"), [(0.8, "dinov2_base"), (0.95, "dinov2_small")])
def test_a_frozen_backbone_moves_up_in_size_only_while_it_is_ahead(tmp_path, scratch_merit, backbone):
    scratch = replace(trial_of(TWO_STAGES), result=Result("done", scratch_merit, scratch_merit, 100))
    frozen = trial_of("Resize(56,56) Pretrained(dinov2_small,12) Softmax(2)", unfreeze=0)
    frozen = replace(frozen, decided={"unfreeze": 0}, result=Result("done", 0.9, 0.9, 100))
    finisher = Finisher(context_of(tmp_path, ("dinov2_small", "dinov2_base")), [], True, {"scratch": scratch})
    assert finisher.plan([frozen], 1e4, 1)[0].architecture == f"Resize(168,168) Pretrained({backbone},12) Softmax(2)"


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
    assert choice.scales[2] < choice.scales[0] / 10 and (choice.probabilities.round() == truth).all()


def test_more_time_gives_a_larger_teacher_and_too_little_none(tmp_path):
    context = context_of(tmp_path, ("dinov2_small", "dinov2_base"), max_params=1000)
    assert teacher_for(context, 1) is None and teacher_for(replace(context, backbones=()), 1e4) is None
    assert teacher_for(context, 20).architecture == "Resize(98,98) Pretrained(dinov2_small,12) Softmax(2)"
    assert teacher_for(context, 1e4).architecture == "Resize(168,168) Pretrained(dinov2_base,12) Softmax(2)"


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
    recipe = recipe_for(Candidate(Architecture.parse(TWO_STAGES)), params, Config(), "accuracy", images, epochs, ())
    assert {name for name in ("cutout", "calm", "zoom") if recipe[name]} == distortions


def test_a_further_trial_never_puts_its_own_family_out_of_the_race(tmp_path):
    """The transformer has the best outlook of the frozen ones, and a score that would be out of the race alone."""
    history = TrialHistory(Store.create(tmp_path))
    texts = TWO_STAGES, "Pretrained(mobilenetv3,4) Softmax(2)", "Pretrained(dinov2_small,12) Softmax(2)"
    for text, merit in zip(texts, (0.9, 0.85, 0.78), strict=True):
        history.close(history.add(trial_of(text, unfreeze=0)), Outcome(Result("done", merit, merit, 10_000)), 0)
    assert [trial.family for trial in standings.contenders(history)] == ["scratch", "frozen"]


@pytest.mark.parametrize("unfreeze", [0, 1])
def test_a_pretrained_winner_shrinks_to_a_latency_limit(tmp_path, unfreeze):
    winner = trial_of("Resize(224,224) Pretrained(resnet18,4) Softmax(2)", unfreeze=unfreeze)
    winner = replace(winner, decided={"unfreeze": unfreeze}, params=11_000_000)

    def finished(limit):
        return Finisher(context_of(tmp_path, max_latency=limit), [], True, {}).plan([winner], 600, 1)[0].architecture

    # At 30 G multiply-adds a second, 128 pixels take 20 ms. At 64 pixels, the two depths take 5.2 and 4.1 ms.
    assert finished("21ms") == "Resize(128,128) Pretrained(resnet18,4) Softmax(2)"
    assert finished("4.5ms") == "Resize(64,64) Pretrained(resnet18,3) Softmax(2)"


def test_frozen_has_one_meaning():
    for text, family in (("Softmax(2)", "frozen"), ("Dense(8) Softmax(2)", "fine-tuned")):
        trial = replace(trial_of("Pretrained(resnet18,3) " + text, unfreeze=0), decided={"unfreeze": 0})
        assert (trial.family, is_frozen(candidate_of(trial))) == (family, family == "frozen")


@pytest.mark.parametrize(("space", "checked"), [("auto", False), ("pretrained", True)])
def test_symmetry_is_judged_on_a_fine_tuned_network_only_where_there_is_no_other(tmp_path, space, checked):
    assert (
        context_of(tmp_path, space=space).assignment(trial_of("Pretrained(resnet18,3) Softmax(2)"), 0).check_symmetries
        == checked
    )


def test_an_extended_run_starts_no_network_from_weights_that_saw_validation_images(tmp_path):
    plan = {"find_epochs": 2, "tune_ratio": 0, "ensemble": 1}
    options = {"trials": 1, "workers": 1, "plan": plan, "progress": False}
    convsmith.train("Dense(4) Softmax(2)", labelled(), tmp_path, **options)
    convsmith.resume(tmp_path, trials=1, progress=False)
    trials = {trial.id: trial for trial in Store(tmp_path).trials()}
    starts = [trials[trial.fidelity.warm_start] for trial in trials.values() if trial.fidelity.warm_start]
    assert len(starts) == 2 and not any(start.fidelity.refit for start in starts)
    assert sum(trial.fidelity.refit for trial in trials.values()) == 2
