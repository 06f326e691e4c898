"""With random weights in a cache of the tests' own, so that nothing is downloaded."""

import hashlib
import json
import os
import re
import shutil
import socket

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import class_folders, cli, cli_json, labelled

import convsmith
from convsmith.core.backbones import BACKBONES
from convsmith.engine.downloads import Downloads
from convsmith.modules.profiling import describe, profile

SHORT = {"workers": 1, "plan": {"find_epochs": 1, "finish_epochs": 1, "tune_ratio": 0, "grow": False}}


@pytest.fixture
def offline(tmp_path):
    """The hub's address is a local port on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        yield os.environ | hub | {"no_proxy": "127.0.0.1"}


def save_random_weights(folder, architecture, **options):
    os.makedirs(folder)
    torch.manual_seed(0)
    save_file(timm.create_model(architecture, **options).state_dict(), f"{folder}/model.safetensors")


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    weights, cache = BACKBONES["dinov2_small"].weights, tmp_path_factory.mktemp("hub")
    folder = cache / ("models--" + weights.source.replace("/", "--")) / "snapshots" / weights.revision
    save_random_weights(folder, weights.architecture)
    return str(cache)


@pytest.fixture
def only_dinov2(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", hub)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", hub)
    monkeypatch.setattr(Downloads, "_fetch", lambda _: None)


def local_backbone(folder, architecture, stated=None, **options):
    """As `timm.models.save_for_hf` lays it out."""
    save_random_weights(folder, architecture, num_classes=0, **options)
    about = timm.get_pretrained_cfg(architecture).to_dict(remove_source=True) | {"license": "cc-by-nc-4.0"}
    config = {"architecture": architecture, "num_classes": 0, "pretrained_cfg": about}
    (folder / "config.json").write_text(json.dumps(config | {"model_args": options if stated is None else stated}))
    return folder


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv4_small", "dinov2_small"])
def test_the_default_descriptions_are_what_profiling_gives(name):
    assert profile(name, BACKBONES[name].weights) == BACKBONES[name]


def test_a_local_backbone_races_and_its_model_opens_without_it(tmp_path, monkeypatch):
    folder = local_backbone(tmp_path / "My Pathology", "vit_tiny_patch16_224", depth=4, reg_tokens=2, init_values=1.0)
    class_folders(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    convsmith.search("data", "run", trials=1, backbone=folder.name, space="pretrained", pretrained=False, **SHORT)
    weights_hash = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    shutil.rmtree(folder)
    text = (tmp_path / "run/model/model.json").read_text()
    about = json.loads(text)["backbones"][0]["weights"]
    assert (about["sha256"], about["licence"]) == (weights_hash, "cc-by-nc-4.0") and str(tmp_path) not in text
    run, images = convsmith.load(tmp_path / "run"), labelled(2)[0]
    assert "Local(my_pathology-" in run.best["architecture"] and run.best["test"]["accuracy"] == 1
    np.testing.assert_allclose(
        run.module()(torch.tensor(images).float()).detach(), run.predict_proba(images), atol=1e-3
    )
    assert sum(weight.numel() for weight in run.module().parameters()) == run.best["params"]
    assert "--backbone 'My Pathology'" in (tmp_path / "run/model/README.md").read_text("utf-8")
    cli("report", tmp_path / "run")
    assert "gone or has changed" in cli("resume", tmp_path / "run", "--trials", 1, status=2).stderr


def test_weights_that_do_not_fit_their_architecture_are_refused(tmp_path):
    folder = local_backbone(tmp_path / "scaled", "vit_tiny_patch16_224", {"depth": 4}, depth=4, init_values=1.0)
    assert re.search(r"ls1\.gamma is left over.*model_args", str(describe(str(folder))))
    assert "not a folder" in str(describe("resnet_of_my_dreams"))


def test_with_no_network_the_search_says_so_and_goes_on(tmp_path, offline):
    class_folders(tmp_path / "data")
    (tmp_path / "short.toml").write_text("[plan]\nfinish_epochs = 5")
    done = cli("search", "data", "--out", "run", "--trials", 1, "--config", "short.toml", cwd=tmp_path, env=offline)
    assert done.stderr.count("No pretrained weights") == 1
    assert cli_json("show", tmp_path / "run")["status"] == "finished"


def test_frozen_features_race_a_network_from_scratch_and_export(tmp_path, only_dinov2):
    images, labels = labelled(15)
    np.savez(tmp_path / "five.npz", images=np.concatenate([images, images[..., :2]], 3), labels=labels)
    run = convsmith.search(tmp_path / "five.npz", tmp_path / "run", trials=2, **SHORT)
    shown = run.show()
    assert [trial["family"] for trial in shown["trials"][:2]] == ["scratch", "frozen"]
    run.export(2, tmp_path / "frozen")
    model = convsmith.load(tmp_path / "frozen")
    assert model.evaluate(tmp_path / "five.npz")["accuracy"] == 1
    assert sum(weight.numel() for weight in model.module().parameters()) == shown["trials"][1]["params"]


def test_under_a_limit_a_large_network_teaches_and_is_not_delivered(tmp_path, only_dinov2):
    class_folders(tmp_path / "data")
    # After four steps at this rate, the small network is still behind its teacher.
    options = {"plan": {"find_epochs": 0.1, "finish_epochs": 60, "tune_ratio": 0}, "recipe": {"rate": 0.01}}
    run = convsmith.search(
        tmp_path / "data", tmp_path / "run", trials=1, workers=1, max_params=20_000, space="modern", **options
    )
    shown, page = run.show(), (tmp_path / "run/report.html").read_text("utf-8")
    assert "learned to predict the features of <code>Resize(" in page
    assert all(trial["params"] <= 20_000 for trial in shown["trials"]) and shown["best"]["test"]["accuracy"] == 1
    assert sum(weight.numel() for weight in convsmith.load(tmp_path / "run").module().parameters()) <= 20_000


def test_sub_networks_are_screened_and_exported_within_a_size(tmp_path):
    folder = local_backbone(tmp_path / "own", "mobilenetv3_small_050")
    class_folders(tmp_path / "data")
    options = {"backbone": str(folder), "pretrained": False, "space": "subnetwork", "max_size": "400KB"}
    convsmith.search(tmp_path / "data", tmp_path / "run", trials=6, workers=1, plan={"finish_epochs": 2}, **options)
    shutil.rmtree(folder)
    run, images = convsmith.load(tmp_path / "run"), labelled(2)[0]
    assert [trial["family"] for trial in run.show()["trials"] if trial["stage"] == "find"] == ["subnetwork"] * 6
    assert (tmp_path / "run/model/model.onnx").stat().st_size == round(1e6 * run.best["size_mb"]) <= 400_000
    assert sum(weight.numel() for weight in run.module().parameters()) == run.best["params"]
    np.testing.assert_allclose(
        run.module()(torch.tensor(images).float()).detach(), run.predict_proba(images), atol=2e-3
    )
