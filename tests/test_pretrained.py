"""With random weights in a cache of the tests' own, so that nothing is downloaded."""

import os
import socket

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import class_folders, cli, cli_json, labelled

import convsmith
from convsmith.core.backbones import BACKBONES


@pytest.fixture
def offline(tmp_path):
    """The hub's address is a local port on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        yield os.environ | hub | {"no_proxy": "127.0.0.1"}


def cache_random_weights(environment, name):
    folder = os.path.join(environment["HF_HUB_CACHE"], f"models--timm--{BACKBONES[name].timm_name}")
    for part in ("refs", f"snapshots/{'0' * 40}"):
        os.makedirs(f"{folder}/{part}")
    with open(f"{folder}/refs/main", "w") as file:
        file.write("0" * 40)
    torch.manual_seed(0)
    save_file(
        timm.create_model(BACKBONES[name].timm_name).state_dict(), f"{folder}/snapshots/{'0' * 40}/model.safetensors"
    )


def test_with_no_network_the_search_says_so_and_goes_on(tmp_path, offline):
    class_folders(tmp_path / "data")
    (tmp_path / "short.toml").write_text("[plan]\nfinish_epochs = 5")
    done = cli("search", "data", "--out", "run", "--trials", 1, "--config", "short.toml", cwd=tmp_path, env=offline)
    assert done.stderr.count("No pretrained weights") == 1
    assert cli_json("show", tmp_path / "run")["status"] == "finished"


def test_frozen_features_race_a_network_from_scratch_and_export(tmp_path, offline):
    cache_random_weights(offline, "dinov2_small")
    images, labels = labelled(15)
    np.savez(tmp_path / "five.npz", images=np.concatenate([images, images[..., :2]], 3), labels=labels)
    (tmp_path / "short.toml").write_text("[plan]\nfind_epochs = 1\nfinish_epochs = 1\ntune_ratio = 0\ngrow = false")
    cli("search", "five.npz", "--out", "run", "--trials", 2, "--config", "short.toml", cwd=tmp_path, env=offline)
    shown = cli_json("show", tmp_path / "run")
    assert [trial["family"] for trial in shown["trials"][:2]] == ["scratch", "frozen"]
    cli("export", "run", "--trial", 2, "--out", "frozen", cwd=tmp_path, env=offline)
    model = convsmith.load(tmp_path / "frozen")
    assert model.evaluate(tmp_path / "five.npz")["accuracy"] == 1
    assert sum(weight.numel() for weight in model.module().parameters()) == shown["trials"][1]["params"]


def test_under_a_limit_a_large_network_teaches_and_is_not_delivered(tmp_path, offline):
    cache_random_weights(offline, "dinov2_small")
    class_folders(tmp_path / "data")
    # After four steps at this rate, the small network is still behind its teacher.
    settings = "[plan]\nfind_epochs = 0.1\nfinish_epochs = 60\ntune_ratio = 0\n[recipe]\nrate = 0.01"
    (tmp_path / "short.toml").write_text(settings)
    options = ("--trials", 1, "--max-params", 20_000, "--config", "short.toml")
    cli("search", "data", "--out", "run", *options, cwd=tmp_path, env=offline)
    shown, page = cli_json("show", tmp_path / "run"), (tmp_path / "run/report.html").read_text("utf-8")
    assert "learned to predict the features of <code>Resize(" in page
    assert all(trial["params"] <= 20_000 for trial in shown["trials"]) and shown["best"]["test"]["accuracy"] == 1
    assert sum(weight.numel() for weight in convsmith.load(tmp_path / "run").module().parameters()) <= 20_000
