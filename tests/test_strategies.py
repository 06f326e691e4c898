import math
from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from scipy import integrate, stats
from support import trial_of

from convsmith import InputError, Range, compare_strategies, optimize
from convsmith.core.config import Bayes, Config, Layers, QLearning
from convsmith.core.layers import Shape
from convsmith.core.trial import Result
from convsmith.core.work import Problem
from convsmith.engine.presets import configure
from convsmith.engine.proposer import Proposer, as_proposed
from convsmith.spaces.limited import Limited
from convsmith.spaces.papers import QPaperSpace
from convsmith.spaces.staged import ModernSpace
from convsmith.spaces.table import TableSpace
from convsmith.strategies import STRATEGIES, strategy_named
from convsmith.strategies.base import Proposal
from convsmith.strategies.bayes import acquisition
from convsmith.strategies.qlearning import TabularQ, scheduled_epsilon

PROBLEM = Problem(Shape(3, 32, 32), 10)
SPACES = {
    "chain": Limited(
        QPaperSpace(PROBLEM), lambda candidate: candidate.architecture.cost(PROBLEM.shape).params < 150_000
    ),
    "modern": ModernSpace(PROBLEM),
    "mixed": TableSpace({"kind": ["a", "b", "c"], "rate": Range(1e-4, 1, log=True), "size": Range(1, 9, integer=True)}),
}


def made_up_score(point):
    value = Random(str(point.candidate)).random()
    return None if value < 0.15 else value


@pytest.mark.parametrize("name", sorted(STRATEGIES.keys() - {"starts"}))
class TestConformance:
    @pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
    def test_valid_new_proposals_and_the_same_ones_after_a_resume(self, name, space):
        """Up to three trials are pending, results come out of order, and some fail."""
        kind, rng = strategy_named(name), Random(0)
        live, trials, pending, results = kind(space, Config(seed=3)), {}, [], 0
        for number in range(1, 23):
            resumed = Proposer(kind(space, Config(seed=3)), trials.values()).strategy if number in (2, 13, 22) else None
            proposal = live.ask(number / 23)
            if resumed:
                assert resumed.ask(number / 23) == proposal
            point = proposal.point
            assert space.allows(point.candidate) and space.complete(point.answers) == point
            trials[number] = as_proposed(replace(trial_of("Softmax(2)"), id=number, asked_after=results), proposal)
            pending.append((number, point))
            if len(pending) == 3:
                done, point = pending.pop(rng.randrange(3))
                live.tell(point, made_up_score(point))
                results += 1
                trials[done] = replace(trials[done], arrival=results, result=Result("done", merit=made_up_score(point)))
        assert len({point.candidate for point in live.proposed}) == 22

    def test_a_small_space_is_tried_whole_and_then_ends(self, name):
        space = QPaperSpace(PROBLEM, Layers(filters=(8,), kernels=(3, 5), pools=((2, 2),), depth=2))
        strategy = strategy_named(name)(space)
        for done in range(1 + 3 + 9):
            point = strategy.ask(done / 13).point
            strategy.tell(point, made_up_score(point))
        assert strategy.ask(1.0) is None

    def test_it_goes_on_when_everything_fails_or_ties(self, name):
        for score in (float("nan"), 0.5):
            found = optimize(lambda _, s=score: s, {"a": range(4), "b": range(4)}, strategy=name, trials=14)
            assert len({tuple(point.values()) for point, _ in found.trials}) == 14

    def test_a_space_of_one_point(self, name):
        assert optimize(lambda point: point["a"], {"a": [7]}, strategy=name).trials == [({"a": 7}, 7.0)]


@pytest.mark.parametrize("name", sorted(STRATEGIES.keys() - {"random", "grid", "starts"}))
def test_learning_strategies_end_far_above_chance(name):
    """Matches with a hidden word of 8 letters from 4. A random word has 2."""
    hidden = "cabdbadc"
    space = {f"letter{i}": list("abcd") for i in range(8)}
    found = optimize(lambda point: sum(map(str.__eq__, point.values(), hidden)), space, strategy=name, trials=70)
    assert np.mean([score for _, score in found.trials[-15:]]) > 3.7


def test_bayes_finds_the_top_of_a_smooth_function():
    def objective(point):
        return -((math.log10(point["rate"]) + 2.3) ** 2) - (point["x"] - 0.3) ** 2 - (point["shape"] != [1, 2])

    space = {"rate": Range(1e-5, 1, log=True), "x": Range(-1, 1), "shape": [[1, 2], None, "flat"]}
    found = optimize(objective, space, strategy="bayes", trials=40)
    assert found.best["shape"] == [1, 2] and found.score > -0.02


def test_bayes_spreads_pending_trials_out():
    space = TableSpace({"x": Range(0, 1)})
    strategy = strategy_named("bayes")(space, Config(bayes=Bayes(acquisition="ucb", exploration=20)))
    for x in (0.0, 0.03, 0.06, 0.09, 0.12, 0.15, 0.18, 0.21):
        strategy.register(Proposal(point := space.complete({"x": x})))
        strategy.tell(point, math.sin(40 * x))
    first, second = (strategy.ask(0.5).point.answers["x"] for _ in range(2))
    assert abs(first - second) > 0.1


def test_acquisition_functions_match_their_integrals():
    gain, deviation = np.array([-0.4]), np.array([0.7])
    density = stats.norm(-0.4, 0.7).pdf
    assert acquisition(Bayes(), gain, deviation) == pytest.approx(integrate.quad(lambda y: y * density(y), 0, 20)[0])
    assert acquisition(Bayes(acquisition="pi"), gain, deviation) == pytest.approx(integrate.quad(density, 0, 20)[0])
    assert acquisition(Bayes(acquisition="ucb", exploration=2), gain, deviation) == pytest.approx(1.0)


def test_the_q_update_against_a_hand_worked_example():
    space = QPaperSpace(PROBLEM)
    agent = TabularQ(space, configure({"preset": "qpaper", "qlearning": {"replays": 1}}))
    point = space.complete({"layer1": "Conv(32,3,1)", "layer2": "Softmax"})
    agent.register(Proposal(point))
    agent.tell(point, 0.9)
    # The episode itself: Q(stop) = .9 * .5 + .1 * .9 = .54, then Q(conv) = .9 * .5 + .1 * .54 = .504.
    # Its one replay:     Q(stop) = .9 * .54 + .1 * .9 = .576, then Q(conv) = .9 * .504 + .1 * .576 = .5112.
    assert agent.table["layer2", (1, "Conv(32,3,1)")] == {"Softmax": pytest.approx(0.576)}
    assert agent.table["layer1", (0, "input")] == {"Conv(32,3,1)": pytest.approx(0.5112)}
    assert agent.act(Random(0), 0) == point and agent.greedy() is None  # one result is too few to name a policy

    # A poor result lowers its last step, but the step before looks at the best action, which is still untried at .5.
    poor = space.complete({"layer1": "Pool(2,2)", "layer2": "Softmax"})
    agent.register(Proposal(poor))
    agent.tell(poor, 0.1)
    assert agent.table["layer2", (1, "Pool(2,2)")]["Softmax"] in (pytest.approx(0.46), pytest.approx(0.424))
    assert agent.table["layer1", (0, "input")]["Pool(2,2)"] == pytest.approx(0.5)


def test_a_network_drawn_again_joins_the_memory_but_is_not_trained():
    space = QPaperSpace(PROBLEM)
    agent = TabularQ(space, configure({"preset": "qpaper"}))
    agent.register(Proposal(point := space.complete({})))
    agent.tell(point, 0.99)
    proposals = [agent.ask(1.0) for _ in range(5)]
    repeats = sum(len(proposal.repeats) for proposal in proposals)
    assert repeats > 5 and agent.memory == [0] * (1 + repeats)
    assert point not in [proposal.point for proposal in proposals]


@pytest.mark.parametrize("divisor", [1, 10, 50])
def test_the_epsilon_schedule_is_the_papers_table_in_proportion(divisor):
    settings, models = configure({"preset": "qpaper"}).qlearning, 2700 // divisor
    table = {1.0: 1500, 0.9: 100, 0.8: 100, 0.7: 100, 0.6: 150, 0.5: 150, 0.4: 150, 0.3: 150, 0.2: 150, 0.1: 150}
    epsilons = [scheduled_epsilon(settings, done / models) for done in range(models)]
    assert Counter(epsilons) == {epsilon: count // divisor for epsilon, count in table.items()}
    assert epsilons == sorted(epsilons, reverse=True)


def test_linear_and_exponential_decay():
    assert scheduled_epsilon(QLearning(schedule="linear", final_epsilon=0.1), 0.5) == pytest.approx(0.55)
    assert scheduled_epsilon(QLearning(schedule="exponential", final_epsilon=0.04), 0.5) == pytest.approx(0.2)


def test_progressive_search_begins_with_the_shallow_networks():
    strategy, depths = strategy_named("progressive")(QPaperSpace(PROBLEM)), []
    for done in range(60):
        point = strategy.ask(done / 100).point
        depths.append(len(point.candidate.architecture.layers) - 1)
        strategy.tell(point, depths[-1] + Random(done).random())
    assert max(depths[:8]) == 1 and max(depths) == 4


@pytest.mark.parametrize("settings", [{"strategy": "qlearning"}, {"strategy": "hybrid"}, {"preset": "qpaper"}])
def test_the_greedy_policy_looks_past_a_first_step_that_pays_less_than_stopping(settings):
    config = configure(settings | {"layers": {"filters": [8], "kernels": [3], "pools": [(2, 2)], "depth": 3}})
    space, best = QPaperSpace(PROBLEM, config.layers), "Conv(8,3,1) Pool(2,2) Conv(8,3,1) Softmax(10)"
    agent = strategy_named(config.strategy)(space, config)
    for point in space.enumerate():
        text = str(point.candidate.architecture)
        agent.register(Proposal(point))
        agent.tell(point, {best: 1.0, "Softmax(10)": 0.6}.get(text, 0.5))
    assert [str(agent.greedy(tried).candidate.architecture) for tried in (False, True)] == [best, best]
    assert [own["taken"] for own in agent.learned()["values"]] == ["Conv(8,3,1)", "Pool(2,2)", "Conv(8,3,1)"]


def test_the_last_trial_goes_to_an_untried_greedy_policy():
    space = TableSpace(dict.fromkeys("abcd", (0, 1)))
    agent = TabularQ(space, Config())
    for point in space.enumerate():
        if sum(point.candidate) < 4:
            agent.register(Proposal(point))
            agent.tell(point, sum(point.candidate))
    assert sum(agent.greedy(tried=True).candidate) == 3
    assert agent.greedy() == agent.ask(1, last=True).point and agent.proposed[-1].candidate == (1, 1, 1, 1)


def test_left_out_predictions_are_those_of_a_process_fitted_without_each():
    from sklearn.gaussian_process import GaussianProcessRegressor

    agent = strategy_named("bayes")(TableSpace({"x": Range(0, 1)}), Config())
    for done in range(12):
        point = agent.ask(done / 12).point
        agent.tell(point, math.sin(5 * point.candidate[0]))
    surrogate, found = agent._surrogate, agent.learned()["predictions"]
    _, targets, _, _, inputs = surrogate._conditioning([], 100)
    process = GaussianProcessRegressor(surrogate._kernel, alpha=surrogate._noise, optimizer=None)
    mean = process.fit(inputs[1:], targets[1:]).predict(inputs[:1])[0]
    assert found[0][:2] == pytest.approx([11.5 / 12, mean / math.sqrt(12) + 0.5], abs=1e-3)


def test_strategies_are_compared_on_a_table(tmp_path):
    rows = [f"{a},{b},{10 * a + b}" for a in range(3) for b in range(3) if (a, b) != (1, 1)]
    (table := tmp_path / "table.csv").write_text("\n".join(["a,b,score", *rows]))
    curves = compare_strategies(table, strategies=["grid", "random"], trials=11, seeds=3, plot=tmp_path / "plot.svg")
    assert curves["grid"][0].tolist() == [0, 1, 2, 10, 10, 12, 20, 21, 22, 22, 22]
    assert curves["random"].shape == (3, 11) and len({tuple(own) for own in curves["random"]}) > 1
    assert ">random<" in (tmp_path / "plot.svg").read_text()
    table.write_text("a,b\n1,2")
    with pytest.raises(InputError, match="column 'score'"):
        compare_strategies(table)
