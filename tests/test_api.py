import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import config_context
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support import QUICK, class_folders, labelled, save

import convsmith
from convsmith.core.layers import Dense
from convsmith.core.work import Machine
from convsmith.engine.exporting import Exporter
from convsmith.engine.resources import Resources
from convsmith.store import Store


class Perceptrons(convsmith.NetworkSpace):
    def design(self, choose):
        rate = choose("rate", (0.05, 1e30))  # the second diverges
        return self.ending([Dense(choose("units", (4, 8)))] * 2, rate=rate)


class Backwards(convsmith.Strategy):
    def candidates(self, rng, progress):
        return reversed(list(self.space.enumerate()))


def test_your_own_space_and_strategy_and_failures_do_not_end_the_search(tmp_path):
    images, labels = labelled()
    run = convsmith.search((images, labels), tmp_path, space=Perceptrons, strategy=Backwards, **QUICK | {"trials": 9})
    found = [(trial["answers"]["units"], trial["state"]) for trial in run.show()["trials"] if trial["stage"] == "find"]
    assert found == [(8, "failed"), (4, "failed"), (8, "done"), (4, "done")]
    assert run.best["test"]["accuracy"] == 1 and "<table>" in run._repr_html_()
    with pytest.raises(convsmith.InputError, match="space=Perceptrons"):
        convsmith.resume(tmp_path, trials=1)

    fresh, truth = labelled(3, seed=1)
    paths = [save(tmp_path / f"new/{i}.png", image) for i, image in enumerate(fresh)]
    for given in (fresh, list(fresh), fresh.transpose(0, 3, 1, 2) / 255, paths, [Image.open(path) for path in paths]):
        assert run.predict(given) == list(map(str, truth))
    assert run.predict(fresh[1]) == run.predict(str(paths[1])) == ["1"]
    np.testing.assert_allclose(run.module()(torch.tensor(fresh).float()).detach(), run.predict_proba(fresh), atol=1e-4)
    with pytest.raises(convsmith.InputError, match=r"gone\.png"):
        run.predict(["gone.png"])


def test_train_from_a_script_with_no_main_guard(tmp_path):
    class_folders(tmp_path / "data")
    (tmp_path / "script.py").write_text(
        "import convsmith\nprint('once')\n"
        "network = 'Conv(8,3,1) Pool(3,2) Softmax(2)'\n"
        "run = convsmith.train(network, 'data', 'run', trials=8, plan={'finish_epochs': 30, 'tune_epochs': 2})\n"
        "print(run.best['architecture'], run.best['params'], run.best['test']['accuracy'])"
    )
    lines = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True).splitlines()
    assert lines == ["once", f"Conv(8,3,1) Pool(3,2) Softmax(2) {27 * 8 + 8 + 6 * 6 * 8 * 2 + 2} 1.0"]


def test_the_estimator_in_a_pipeline_under_grouped_cross_validation():
    images, numbers = labelled(classes=3)
    labels, groups = np.array(["ten", "2", "N/A"])[numbers], np.arange(90) // 6
    options = dict(QUICK)
    estimator = convsmith.ImageClassifier(options={"plan": options.pop("plan")}, **options)
    assert clone(estimator).get_params() == estimator.get_params()
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(
            FunctionTransformer(np.flip, kw_args={"axis": 3}), clone(estimator).set_fit_request(groups=True)
        )
        scores = cross_val_score(
            pipeline, images, labels, params={"groups": groups}, cv=GroupKFold(2), error_score="raise"
        )
    assert scores.tolist() == [1, 1]


def test_the_estimator_on_paths_survives_pickling(tmp_path):
    truth = class_folders(tmp_path)
    paths, labels = (
        [str(tmp_path / name) for name in truth],
        [{"red": 10, "green": 2}[label] for label in truth.values()],
    )
    estimator = convsmith.ImageClassifier(trials=1, pretrained=False, workers=1, options={"plan": QUICK["plan"]}).fit(
        paths, labels
    )
    folder, stored = estimator.run_.folder, pickle.dumps(estimator)
    del estimator
    assert not folder.exists()
    assert pickle.loads(stored).predict(paths).tolist() == labels


def test_a_rare_class_is_learned_from_16_bit_levels_within_a_size_limit(tmp_path):
    rng, labels = np.random.default_rng(0), np.array([0] * 190 + [1] * 15)
    images = rng.normal(1000 + 1500 * labels[:, None, None], 300, (205, 9, 9)).astype(np.uint16)
    run = convsmith.search((images, labels), tmp_path, trials=2, max_params=8000, pretrained=False, progress=False)
    assert run.show()["metric"] == "balanced_accuracy" and run.best["test"]["balanced_accuracy"] == 1
    assert sum(weight.numel() for weight in run.module().parameters()) == run.best["params"] <= 8000


def on_a_machine(monkeypatch, macs_a_second, slowdown_once_written=1):
    """Replaces the timer by a count of multiply-adds."""
    calls, written, untrained = Exporter._calls, [], {}

    def timed(exporter, stage, function, arguments):
        if function == "latency:write_untrained":
            for text, problem, file, _ in arguments:
                untrained[file] = convsmith.Architecture.parse(text).cost(problem.shape).macs / macs_a_second
            return [None] * len(arguments)
        if function == "latency:time_files":
            return [[untrained.get(file) or written[-1] for file in arguments[0][0]]]
        (footprint,) = calls(exporter, stage, function, arguments)
        written.append(slowdown_once_written * arguments[0][1][0].trial.macs / macs_a_second)
        return [replace(footprint, latency=written[-1])]

    monkeypatch.setattr(Exporter, "_calls", timed)
    monkeypatch.setattr(Resources, "machine", lambda resources: Machine())


@pytest.mark.parametrize("slowdown_once_written", [1, 3])
def test_a_network_that_is_slower_than_estimated_shrinks_until_it_meets_the_limit(
    tmp_path, monkeypatch, slowdown_once_written
):
    on_a_machine(monkeypatch, 5e9, slowdown_once_written)
    run = convsmith.search(labelled(), tmp_path, max_latency="0.4ms", int8=False, progress=False, **QUICK)
    assert 0.1 < run.best["latency_ms"] <= 0.4 and run.best["test"]["accuracy"] == 1
    assert run.show()["test_looks"] == 1


def test_a_limit_that_no_network_meets_is_refused_before_any_trial(tmp_path):
    with pytest.raises(convsmith.InputError, match="--max-latency"):
        convsmith.search(labelled(), tmp_path / "none", max_latency="1us", progress=False, **QUICK)
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("preset", ["qpaper", "metaqnn", "bayespaper"])
def test_each_preset_runs_its_stages(preset, tmp_path):
    small = {"plan": {"find_epochs": 2, "tune_epochs": 2, "finish_epochs": 40}, "layers": {"filters": [8], "depth": 2}}
    small |= {"tune": {"rate": convsmith.Range(1e-3, 1e-2), "filters1": [8, 16]}} if preset == "bayespaper" else {}
    small["plan"]["patience"] = 2 * (preset == "bayespaper")
    shown = convsmith.search(labelled(), tmp_path, preset=preset, trials=3, progress=False, **small).show()
    with Store(tmp_path) as store:
        *earlier, last = store.trials()
    assert earlier[0].fidelity.epochs == (16 if preset == "bayespaper" else 2)
    best = max(earlier, key=lambda trial: (trial.merit, -trial.arrival))
    assert last.fidelity.warm_start == (best.id if preset == "bayespaper" else None)
    assert [trial["stage"] for trial in shown["trials"]] == ["find"] * 3 + ["tune"] * 5 * (preset == "bayespaper") + [
        "finish"
    ]
    assert not any("error" in trial for trial in shown["trials"])
    assert [trial.get("epsilon") for trial in shown["trials"][:3]] == (
        [None] * 3 if preset == "bayespaper" else [1, 1, 0.6]
    )
