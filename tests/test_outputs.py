"""Numbers mean what they say, and nothing that a run has learned is lost."""

import io
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support import QUICK, labelled, save, training_data_of, trial_of

import convsmith
from convsmith import Architecture, InputError, runtime
from convsmith.core.trial import Fidelity
from convsmith.core.work import Member
from convsmith.engine import history
from convsmith.engine.context import PlanningContext
from convsmith.engine.session import Session
from convsmith.export.folder import write_model
from convsmith.export.scoring import answers_for

OPTIONS = QUICK | {"trials": 1, "progress": False}


def overlapping(seed):
    """A tenth are rare, and their brightness is only 1.5 standard deviations higher."""
    rng, rare = np.random.default_rng(seed), np.arange(1500) % 10 == 0
    images = rng.normal(rng.normal(100 + 30 * rare, 20)[:, None, None], 8, (1500, 6, 6)).clip(0, 255).astype(np.uint8)
    return images, np.array(["common", "rare"])[rare.astype(int)]


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    plan = QUICK["plan"] | {"finish_epochs": 4}
    return convsmith.train(
        "GlobalAvg Softmax(2)", overlapping(0), tmp_path_factory.mktemp("run"), **OPTIONS | {"plan": plan}
    )


def test_probabilities_follow_the_shares_while_the_label_serves_the_metric(lopsided, tmp_path):
    images, labels = overlapping(1)
    chances, said = lopsided.predict_proba(images)[:, 1], np.array(lopsided.predict(images))
    assert chances.mean() == pytest.approx(0.1, abs=0.03)
    recalls = [np.mean(said[labels == name] == name) for name in lopsided.classes]
    # The best rule scores Phi(0.75). Naming the likeliest class would score 0.61.
    assert np.mean(recalls) == pytest.approx(0.773, abs=0.04)
    assert lopsided.evaluate((images, labels))["balanced_accuracy"] == pytest.approx(np.mean(recalls))
    doubtful = save(tmp_path / "a.png", images[(said == "rare") & (chances < 0.4)][0])
    assert subprocess.check_output([sys.executable, lopsided.model_folder / "model.py", doubtful]).endswith(b"\trare\n")


def test_the_scores_of_a_workers_device_are_the_onnx_files(lopsided, tmp_path):
    np.save(tmp_path / "images.npy", images := overlapping(1)[0][..., None])
    rows = np.arange(3, 1500, 5)
    ours, flags = answers_for(lopsided.model_folder, tmp_path / "images.npy", rows)
    expected, expected_flags = runtime.Model(lopsided.model_folder).judge_rows(images, rows)
    np.testing.assert_allclose(ours, expected, atol=1e-5)
    assert (flags["unfamiliar"] == expected_flags["unfamiliar"]).all()
    with pytest.raises(convsmith.InputError, match="--device tpu"):
        convsmith.load(lopsided.folder, device="tpu").predict(images[:2])


def test_the_headline_is_the_metric_that_was_optimised(lopsided):
    score = f"{100 * lopsided.best['test']['balanced_accuracy']:.1f}%"
    assert f"Test        balanced accuracy {score}" in repr(lopsided) and "would score 50.0%" in repr(lopsided)
    assert f"Test balanced accuracy<b>{score}" in lopsided.report().read_text("utf-8")


def test_bytes_open_files_and_frames_are_predicted_as_their_files_are(lopsided, tmp_path):
    import pandas

    path = save(tmp_path / "a.png", overlapping(1)[0][0])
    frame, rgba = pandas.DataFrame({"image": [str(path)], "note": ["x"]}), np.asarray(Image.open(path).convert("RGBA"))
    with path.open("rb") as file:
        for given in (path.read_bytes(), file, [io.BytesIO(path.read_bytes())], frame, frame[["image"]], rgba):
            np.testing.assert_allclose(lopsided.predict_proba(given), lopsided.predict_proba(path), atol=1e-6)


def test_a_shortcut_is_said_beside_the_score(tmp_path):
    for i, image in enumerate(labelled()[0]):
        save(tmp_path / "data" / "ab"[i % 2] / f"{i}.{('png', 'bmp')[i % 2]}", image)
    run = convsmith.search(tmp_path / "data", tmp_path / "run", **OPTIONS)
    page = run.report().read_text("utf-8")
    assert "Warning     The file format alone" in repr(run) and page.index("file format alone") < page.index("<h2>")


def test_a_late_refusal_keeps_the_trials_and_an_export_keeps_the_finish(tmp_path, monkeypatch):
    def refuse(_):
        raise InputError("late")

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"late.*kept"):  # noqa: PT012
        patch.setattr(Session, "deliver", refuse)
        convsmith.search(labelled(), tmp_path / "run", **OPTIONS)
    run = convsmith.Run(tmp_path / "run")
    assert [(trial["stage"], trial["state"]) for trial in run.show()["trials"]] == [
        ("find", "done"),
        ("finish", "done"),
    ]
    run.export(2, tmp_path / "exported", progress=False)
    assert (run.folder / "trials/2.weights.safetensors").exists()


def test_a_winner_that_cannot_be_widened_is_finished_as_it_is(tmp_path):
    text = "Whiten(2,1) Recurrent(Unit(24,3,1,1),2) GlobalMax"

    class Looped(convsmith.NetworkSpace):
        def design(self, choose):
            return self.ending(Architecture.parse(text).layers, rate=choose("rate", [0.1]))

    options = OPTIONS | {"plan": QUICK["plan"] | {"tune_ratio": 2, "tune_epochs": 1, "promote": False}}
    run = convsmith.search(labelled(), tmp_path, space=Looped, tune={"width": [1.0, 2.0]}, **options)
    assert run.best["architecture"] == text + " Softmax(2)"


def test_a_trials_seconds_are_those_of_all_its_stretches(tmp_path, monkeypatch):
    stretches, assignment, charge, close = (
        [],
        PlanningContext.assignment,
        history.TrialHistory.charge,
        history.TrialHistory.close,
    )
    monkeypatch.setattr(PlanningContext, "assignment", lambda *given: replace(assignment(*given), pause_after=0))
    monkeypatch.setattr(history.TrialHistory, "charge", lambda *given: stretches.append(given[2]) or charge(*given))
    monkeypatch.setattr(
        history.TrialHistory, "close", lambda *given: stretches.append(given[2].result.seconds) or close(*given)
    )
    plan = QUICK["plan"] | {"finish_epochs": 5}
    trials = convsmith.search(labelled(), tmp_path, **OPTIONS | {"plan": plan}).show()["trials"]
    assert len(stretches) > 5 and sum(trial["seconds"] for trial in trials) == pytest.approx(sum(stretches), abs=0.002)


def test_a_second_fit_keeps_the_first_run(tmp_path):
    images, labels = labelled()
    options = {"trials": 1, "workers": 1, "pretrained": False, "options": {"plan": QUICK["plan"]}}
    estimator = convsmith.ImageClassifier(out=tmp_path / "run", **options).fit(images, labels)
    assert estimator.fit(images, 1 - labels).predict(images).tolist() == (1 - labels).tolist()
    assert estimator.run_.folder.name == "run-2" and convsmith.load(tmp_path / "run").predict(images[:2]) == ["0", "1"]


@pytest.mark.parametrize(
    "backbone", ["Pretrained(mobilenetv3,3)", "Local(convnext_atto,2,2,attention)", "Local(dinov2_small,9,2,moments)"]
)
def test_backbones_export_to_one_file_that_opencv_runs(tmp_path, backbone):
    images, labels = labelled(5)
    trial = trial_of(f"Resize(56,56) {backbone} Softmax(2)", Fidelity(1, test_time_augmentation=True), mirror=True)
    about = {"classes": ["0", "1"], "preprocessing": vars(runtime.Layout(12, 12, 3))}
    write_model(
        training_data_of(tmp_path / "data", images, labels), [Member(trial, None, 30.0)], about, tmp_path / "model"
    )
    assert len(list((tmp_path / "model").iterdir())) == 5 and onnx.load(tmp_path / "model/model.onnx").ir_version == 8
    network = cv2.dnn.readNetFromONNX(str(tmp_path / "model/model.onnx"))
    network.setInput(images[:3].astype(np.float32))
    np.testing.assert_allclose(network.forward(), runtime.Model(tmp_path / "model").run(images[:3]), atol=1e-3)


def test_members_with_and_without_views_export_together(tmp_path):
    images, labels = labelled(5)
    trials = [
        trial_of("Unit(8,3) GlobalMax Softmax(2)", Fidelity(1, test_time_augmentation=viewed), mirror=True, flip=True)
        for viewed in (False, True, True)
    ]
    about = {"classes": ["0", "1"], "preprocessing": vars(runtime.Layout(12, 12, 3))}
    data = training_data_of(tmp_path / "data", images, labels)
    write_model(data, [Member(trial, None) for trial in trials], about, tmp_path / "model")
    model = convsmith.load(tmp_path / "model")
    np.testing.assert_allclose(
        model.predict_proba(images), model.module()(torch.tensor(images).float()).detach(), atol=1e-5
    )
