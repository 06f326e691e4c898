from dataclasses import replace
from itertools import pairwise
from random import Random

import cv2
import numpy as np
import pytest
from support import labelled, training_data_of, trial_of

from convsmith import Architecture, InputError, Range, runtime
from convsmith.core import layers as L
from convsmith.core.trial import Fidelity
from convsmith.core.work import Assignment, Member, Problem
from convsmith.engine.presets import configure
from convsmith.export.folder import read_module, write_model
from convsmith.spaces import FROM_SCRATCH
from convsmith.spaces.networks import Candidate
from convsmith.spaces.tuning import TuningSpace
from convsmith.training.trial import run_trial

CIFAR = Problem(L.Shape(3, 32, 32), 10)


def space_named(name, problem=CIFAR, **options):
    return FROM_SCRATCH[name](problem, configure({"space": name, **options}).layers)


def test_the_q_papers_space_has_54241_networks():
    space = space_named("qpaper")
    assert len(space.complete({"layer1": "Pool(2,2)"}).steps[1][0].options) == 16
    assert len({point.candidate for point in space.enumerate()}) == 54_241


def test_the_bayes_papers_template():
    point = space_named("bayespaper").complete({"k": 5, "m": 2, "n": 1, "o": 1, "p": 1})
    assert str(point.candidate.architecture) == (
        "Conv(32,5,1) Conv(32,5,1) Pool(2,2) Conv(64,5,1) Pool(2,2) Conv(128,5,1) Pool(2,2) "
        "Dense(128) Dropout(0.25) Softmax(10)"
    )


def test_metaqnn_keeps_its_rules():
    space, rng, with_dense = space_named("metaqnn"), Random(0), 0
    for _ in range(1000):
        everything = space.complete({}, rng).candidate.architecture.layers[:-1]
        layers = [layer for layer in everything if not isinstance(layer, L.Dropout)]
        pools = [isinstance(layer, L.Pool) for layer in layers]
        assert len(layers) <= 12 and not any(pools[:1]) and (True, True) not in pairwise(pools)
        dense = [layer.units for layer in layers if isinstance(layer, L.Dense)]
        assert len(dense) <= 2 and dense == sorted(dense, reverse=True)
        if dense:
            with_dense += 1
            assert L.chain_cost(tuple(layers[: -len(dense)]), CIFAR.shape).shape.height <= 7
        rates = [layer.rate for layer in everything if isinstance(layer, L.Dropout)]
        assert len(rates) == len(layers) // 2 and rates == sorted(rates) and rates[-1:] in ([], [0.5])
    assert with_dense > 10


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_every_candidate_fits_any_image_size(name):
    rng = Random(1)
    for _ in range(100):
        shape = L.Shape(rng.choice([1, 3, 7]), rng.choice([1, 5, 8, 33, 224]), rng.choice([1, 7, 28, 50, 400]))
        space = space_named(name, Problem(shape, 3))
        for answers in (*space.starts(), {}):
            architecture = space.complete(answers, rng).candidate.architecture
            architecture.check(shape, 3)
            assert Architecture.parse(str(architecture)) == architecture
            assert architecture.widened(1.7).cost(shape).shape == (3, 1, 1)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(FROM_SCRATCH)))
def test_networks_of_every_space_train_and_export_at_odd_sizes(seed, name, tmp_path):
    rng = Random(seed)
    size = rng.choice([5, 9, 17]), rng.choice([7, 11, 21])
    images, labels = labelled(6, size=size)
    data = training_data_of(tmp_path / "data", images, labels)
    space = space_named(name, data.problem, layers={"filters": [8, 12]})
    for attempt in range(2):
        architecture = space.complete({"stages": 2, "width": 8}, rng).candidate.architecture
        trial = trial_of(
            architecture, Fidelity(1, least_steps=1, test_time_augmentation=True), mirror=True, precision="float32"
        )
        outcome = run_trial(data, Assignment(trial, seed, "accuracy"))
        (tmp_path / "weights").write_bytes(outcome.weights)
        about = {"classes": ["0", "1"], "preprocessing": vars(runtime.Layout(*size, 3))}
        trial = replace(trial, result=outcome.result)  # it says whether the views stay
        write_model(data, [Member(trial, str(tmp_path / "weights"))], about, folder := tmp_path / f"model{attempt}")
        exported = runtime.Model(folder).run(images[data.rows[: len(outcome.logits)]])
        odds = np.exp(outcome.logits - outcome.logits.max(1, keepdims=True))
        np.testing.assert_allclose(exported, odds / odds.sum(1, keepdims=True), atol=0.01)
        network = cv2.dnn.readNetFromONNX(str(folder / "model.onnx"))
        network.setInput(images[data.rows[: len(outcome.logits)]].astype(np.float32))
        np.testing.assert_allclose(network.forward(), exported, atol=1e-3)
    assert sum(w.numel() for w in read_module(folder).parameters()) == architecture.cost(data.problem.shape).params
    assert b"site-packages" not in (folder / "model.onnx").read_bytes()


def test_the_bayes_preset_tunes_its_eight_values():
    winner = Architecture.parse(
        "Conv(32,3,1) Conv(32,3,1) Pool(2,2) Conv(64,3,1) Pool(2,2) Conv(128,3,1) Pool(2,2) "
        "Dense(128) Dropout(0.25) Softmax(4)"
    )
    answers = {"filters1": 16, "filters2": 96, "filters3": 256, "kernel": 5, "dense": 64, "dropout": 0.4}
    point = TuningSpace(Candidate(winner), configure({"preset": "bayespaper"}).tune).complete(
        answers | {"rate": 1e-4, "weight_decay": 1e-3}
    )
    assert len(point.steps) == 8
    assert dict(point.candidate.recipe) == {"rate": 1e-4, "weight_decay": 1e-3}
    assert str(point.candidate.architecture) == (
        "Conv(16,5,1) Conv(16,5,1) Pool(2,2) Conv(96,5,1) Pool(2,2) Conv(256,5,1) Pool(2,2) "
        "Dense(64) Dropout(0.4) Softmax(4)"
    )


def test_a_range_spreads_by_ratio_and_refuses_nonsense():
    assert Range(1e-4, 1e-1, log=True).at(1 / 3) == pytest.approx(1e-3)
    assert Range(1, 3, integer=True).grid == (1, 2, 3)
    for low, high, log in ((1, 1, False), (0, 1, True), (0, float("inf"), False)):
        with pytest.raises(InputError):
            Range(low, high, log)
