"""Whole timed runs, on made-up machines with a made-up clock."""

import math
import re
from random import Random

import pytest
from recorded import SETS
from simulator import Simulation, World, simulate

from convsmith.core.architecture import Architecture
from convsmith.core.errors import InputError


def between(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def case(seed):
    rng = Random(seed)
    speed, classes = between(rng, 0.2, 500), round(between(rng, 2, 200))
    world = World(
        rng.choice(sorted(SETS)),
        speed,
        card=speed > 10,
        cores=rng.choice([1, 2, 4, 8]),
        jitter=rng.choice([0.05, 0.3]),
        images=round(between(rng, 10 * classes, 100_000)),
        classes=classes,
        test_images=round(between(rng, 20, 2000)),
        judged_on=10,
        seed=seed,
    )
    limit = rng.choice(
        [{}, {}, {"max_params": round(between(rng, 3e4, 5e6))}, {"max_latency": between(rng, 0.002, 0.05)}]
    )
    limit |= {"max_size": round(between(rng, 2e5, 2e7))} if seed % 4 == 3 else {}
    # Starting and exporting alone take a slow machine longer than the shortest budget.
    budget = between(rng, 10 / min(speed, 1), 36_000)
    limit |= {"plan": {"screened": 40}}  # or the test would take minutes
    return world, {"budget": budget, "pretrained": rng.random() < 0.8, "strategy": "random"} | limit


@pytest.mark.parametrize("seed", range(20))
def test_a_run_ends_on_time_within_its_limits_and_says_why(seed):
    world, options = case(seed)
    run, budget = simulate(world, **options), options["budget"]
    assert run.seconds <= budget + max(0.1 * budget, 5)
    assert run.params <= options.get("max_params", math.inf)
    assert run.latency_ms <= 1000 * options.get("max_latency", math.inf)
    assert run.size <= options.get("max_size", math.inf)
    assert all(trial.reason for trial in run.history)
    assert run.ends[-1]["stage"] == "finish" and run.ends[-1]["reason"]


@pytest.mark.parametrize(("name", "family"), [("flowers", "frozen"), ("gtsrb", "scratch")])
def test_the_family_that_does_best_is_finished_and_leads_the_model(name, family):
    run = simulate(World(name), budget=120)
    leader = run.history[run.trials[0] - 1]
    assert (leader.stage, leader.family) == ("finish", family) and leader.result.seconds > 30


@pytest.mark.parametrize("name", ["cifar10", "bach"])
def test_a_backbone_that_is_far_slower_than_guessed_does_not_make_the_run_late(name):
    assert simulate(World(name, seed=101), budget=120).seconds < 132  # this machine runs DINOv2-base at half speed


def test_a_card_is_not_left_idle_for_the_processor():
    run = simulate(World("cifar10", 300, card=True, cores=8, images=50_000, test_images=5000), budget=600)
    assert run.seconds - max(trial.ended for trial in run.history) < 150 and run.seconds < 630


def test_a_thousand_classes_get_a_model_in_twenty_seconds():
    assert simulate(World("cifar10", images=10_000, classes=1000, test_images=2000), budget=20).seconds < 25


def test_a_budget_that_cannot_fit_is_named_at_the_start_with_the_time_needed():
    run = simulate(World("cifar10", speed=0.25), budget=10)
    assert float(re.search(r"about (\d+) s", run.notes[0])[1]) == pytest.approx(run.seconds, rel=0.25)
    assert not simulate(World("cifar10"), budget=20).notes


def test_a_limit_that_nothing_meets_is_refused():
    with pytest.raises(InputError, match="--max-latency"):
        simulate(World("flowers"), budget=60, max_latency=1e-6)


def test_a_written_model_that_is_slower_than_its_untrained_twin_gives_way_to_one_that_fits():
    for seed in range(3):
        run = simulate(World("gtsrb", written_slowdown=3, seed=seed), budget=60, max_latency="1ms", strategy="random")
        assert run.latency_ms <= 1


@pytest.mark.parametrize(("noise", "int8"), [(0.05, True), (3, False)])
def test_a_large_model_is_delivered_in_int8_unless_that_harms_it(noise, int8):
    assert simulate(World("flowers", int8_noise=noise), budget=60).int8 == int8


def test_a_model_that_int8_ruins_gives_way_to_one_that_meets_the_limit_without_it():
    runs = [
        simulate(World("gtsrb", int8_noise=noise), budget=60, max_size="200KB", pretrained=False) for noise in (0, 9)
    ]
    assert [run.int8 for run in runs] == [True, False] and all(run.size <= 200_000 for run in runs)
    assert runs[0].params > 50_000 > runs[1].params


def test_sub_networks_are_screened_only_where_a_limit_binds():
    def screened(**limit):
        run = simulate(World("flowers"), budget=120, strategy="random", **limit)
        return [trial for trial in run.history if (trial.family, trial.stage) == ("subnetwork", "find")]

    tight = screened(max_latency="2ms")
    assert len({trial.architecture for trial in tight}) == len(tight) > 12
    assert all(trial.latency_ms <= 2 for trial in tight) and not screened(max_latency="1s")


def test_the_control_tries_only_the_strong_starts():
    run = simulate(World("flowers"), budget=120, strategy="starts", max_latency="2ms")
    screened = [
        Architecture.parse(t.architecture) for t in run.history if (t.family, t.stage) == ("subnetwork", "find")
    ]
    assert 2 <= len(screened) <= 8 and all(set(network.backbone.widths) == set("w8") for network in screened)


def test_later_designs_from_scratch_start_from_the_first_ones_weights_and_take_less_time():
    run = simulate(World("gtsrb"), budget=1200, pretrained=False)
    found = [trial for trial in run.history if trial.stage == "find"]
    carried = [trial for trial in found if trial.fidelity.warm_start]
    (donor,) = {run.history[trial.fidelity.warm_start - 1].id for trial in carried}
    assert donor <= 2 and max(trial.result.seconds for trial in carried) < 0.7 * found[0].result.seconds


def test_the_front_is_measured_and_not_estimated():
    simulation = Simulation(World("flowers"), {"budget": 120, "strategy": "starts"})
    run = simulation.run()
    timed = {run.history[int(key) - 1].architecture: facts["latency_ms"] for key, facts in run.measured.items()}
    assert timed and timed == pytest.approx({text: 1000 * simulation.latency(text) for text in timed}, rel=0.01)


def test_a_machine_that_becomes_busy_does_not_shrink_the_model():
    quiet, busy = (
        simulate(World("flowers", busy_from=start), budget=120, max_latency="2ms", strategy="starts")
        for start in (math.inf, 20)
    )
    assert busy.params == quiet.params and busy.latency_ms == pytest.approx(quiet.latency_ms) and quiet.latency_ms > 1
