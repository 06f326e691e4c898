"""Whole runs with decisions, heat maps, folds, updates and a model card."""

import csv
import hashlib
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace

import numpy as np
import pytest
import torch
from rich.console import Console
from rich.live import Live
from scipy.ndimage import gaussian_filter
from support import QUICK, cli, labelled, save, trial_of

import convsmith
from convsmith import runtime
from convsmith.api.terminal import LiveView
from convsmith.cli.app import app
from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.core.work import Problem
from convsmith.data.dataset import Dataset
from convsmith.engine.progress import Status
from convsmith.export.taps import Tapped
from convsmith.modules.network import Network
from convsmith.modules.predictor import Predictor
from convsmith.runtime.heat import activation_heat

SPOT_FINDER = "Unit(8,3,1,2) Unit(16,3,1,2) GlobalMax Softmax(2)"
PLAN = {"find_epochs": 1, "finish_epochs": 25, "tune_ratio": 0}


def part(rng, spot=None):
    pixels = rng.integers(60, 120, (32, 48, 3), np.uint8)
    if spot is not None:
        pixels[spot[1] - 2 : spot[1] + 3, spot[0] - 2 : spot[0] + 3] = 250
    return pixels


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Three spotted parts lie among the sound ones."""
    root, rng = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    for number in range(240):
        spot = rng.integers(4, (44, 28)) if number % 2 else None
        wrong = number in (1, 3, 5)
        folder = "sound" if spot is None or wrong else "=spotted"
        save(root / "data" / folder / f"{'wrong' * wrong}{rng.bytes(5).hex()}.png", part(rng, spot))
    options = {"normal": "sound", "sensitivity": 0.8, "target_accuracy": 0.8, "trials": 1, "workers": 1, "plan": PLAN}
    convsmith.train(SPOT_FINDER, root / "data", root / "run", progress=False, guess_groups="none", **options)
    return root


def test_an_image_out_of_focus_is_unfamiliar(parts):
    rng = np.random.default_rng(2)
    blurred = [gaussian_filter(part(rng, None), (1.5, 1.5, 0)) for _ in range(10)]
    assert {answer.flag for answer in convsmith.load(parts / "run").answers(blurred)} == {"unfamiliar"}


def test_predict_and_model_py_apply_one_rule_and_flag_a_blank_frame(parts, tmp_path):
    rng, decision = np.random.default_rng(1), json.loads((parts / "run/model/model.json").read_text())["decision"]
    images = [part(rng, (9, 9) if number % 2 else None) for number in range(30)]
    images += [np.full((32, 48, 3), level, np.uint8) for level in (0, 90, 255)]
    files = [str(save(tmp_path / f"{number}.png", image)) for number, image in enumerate(images)]
    cli("predict", parts / "run", *files, "--out", tmp_path / "p.csv")
    rows = table(tmp_path / "p.csv")
    assert list(rows[0])[-1] == "flag" and [row["flag"] for row in rows[30:]] == ["unfamiliar"] * 3
    assert sum(row["flag"] == "unfamiliar" for row in rows[:30]) <= 1
    assert all(float(row["p_sound"]) > decision["normal_above"] for row in rows if row["label"] == "sound")
    command = sys.executable, parts / "run/model/model.py", "--flags", *files
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line.split("\t")[1:] for line in lines] == [[row["label"].lstrip("'"), row["flag"]] for row in rows]


def test_the_test_split_reports_the_rates_of_its_answers(parts):
    run, data = convsmith.load(parts / "run"), Dataset.load(parts / "run/data")
    test, rows = run.best["test"], data.rows(2)
    passed, sound = (
        np.array(run.predict(data.pixels[rows])) == "sound",
        data.labels[rows] == data.classes.index("sound"),
    )
    assert (test["sensitivity"], test["specificity"]) == ((~passed)[~sound].mean(), passed[sound].mean())
    assert test["intervals"]["sensitivity"][0] < test["sensitivity"] and test["accuracy_when_sure"] >= 0.8


def test_the_hottest_point_is_on_the_spot_in_the_originals_pixels(parts, tmp_path):
    spots = [(8, 6), (40, 25), (30, 10)]
    for number, spot in enumerate(spots):
        save(tmp_path / f"new/{number}.png", part(np.random.default_rng(number), spot).repeat(3, 0).repeat(3, 1))
    (tmp_path / "new/broken.png").write_bytes(b"no")
    script = "import sys; sys.modules['torch'] = None; from convsmith.cli.app import main; main()"
    subprocess.run(
        [sys.executable, "-c", script, "explain", parts / "run", "new", "--out", "maps"], check=True, cwd=tmp_path
    )
    rows = table(tmp_path / "maps/index.csv")
    assert all((tmp_path / "maps" / row["picture"]).is_file() for row in rows)
    assert np.abs([(int(row["x"]), int(row["y"])) for row in rows] - 3 * np.array(spots)).max() <= 15


def test_a_model_without_maps_is_explained_by_hiding_its_parts(parts):
    model = runtime.Model(parts / "run/model")
    model.about["maps"] = []
    heat = model.heat(part(np.random.default_rng(0), (33, 10)))[1]
    assert np.abs(np.unravel_index(heat.argmax(), heat.shape) - np.array([10, 33])).max() <= 4


@pytest.mark.parametrize(
    "text",
    [
        "Unit(8,3,2) GlobalAvg Dropout(0.1)",
        "Resize(224,448) Local(dinov2_small,6,1,attention)",
        "Subnetwork(mobilenetv3_small,9,w88888888,none,2,mean)",
        "Local(mobilenetv3_small,4,2,mean)",
        "Local(mobilenetv3_small,3,2,moments)",
        "Subnetwork(mobilenetv3_small,9,w88888888,none,2,max)",
    ],
)
@torch.no_grad()
def test_a_heat_maps_mean_is_the_lead_of_the_class(text):
    torch.manual_seed(0)
    problem = Problem(Shape(3, 64, 64), 2, (0.0,) * 3, (1.0,) * 3)
    network = Network(Architecture.parse(f"{text} Softmax(2)"), problem, load_pretrained=False)
    for weight in network.parameters():
        weight.normal_(0, 0.1)
    network.layers[-1].bias.zero_()
    tapped = Tapped(Predictor(problem, [network], {"members": [{"scale": 2.0, "views": [[]]}]})).eval()
    outputs = tapped(torch.randn(1, 64, 64, 3))
    (entries, heads), values = tapped.maps(outputs, [2.0]), dict(zip(tapped.tapped, outputs[1:], strict=True))
    maps, odds = [(own, values[own["name"]].numpy(), heads[own["name"]]) for own in entries], outputs[0][0].numpy()
    assert activation_heat(maps, np.array([-1.0, 1]), (64, 64)).mean() == pytest.approx(
        np.log(odds[1] / odds[0]), rel=0.05
    )


def test_a_mark_that_two_places_share_is_hottest_between_them():
    places = np.zeros((1, 1, 4, 4))
    places[..., 1, 1:3] = 1
    heat = activation_heat(
        [({"tiles": (1, 1), "grid": (4, 4), "tokens": False}, places, np.ones((1, 1)))], [1], (84, 84)
    )
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    assert row == 31 and abs(column - 41.5) < 1


def test_wrong_labels_head_the_suspects_and_an_update_keeps_every_split(parts, tmp_path):
    rows, old = table(parts / "run/suspects.csv"), Dataset.load(parts / "run/data")
    assert sorted(row["id"].lstrip("'") for row in rows) == sorted(np.array(old.ids)[old.splits < 2])
    wrong = [row for row in rows if "wrong" in row["id"]]
    assert wrong and wrong == rows[: len(wrong)] and wrong[0]["suggested"] == "'=spotted"

    shutil.copytree(parts / "data", tmp_path / "data")
    for file in (tmp_path / "data/sound").glob("wrong*"):
        file.rename(tmp_path / "data/=spotted" / file.name)
    rng = np.random.default_rng(5)
    for _ in range(60):
        save(tmp_path / "data/sound" / f"{rng.bytes(5).hex()}.png", part(rng))
    run = convsmith.update(parts / "run", tmp_path / "data", tmp_path / "new", progress=False)
    new = Dataset.load(tmp_path / "new/data")
    splits = dict(zip(new.digests.tolist(), new.splits.tolist(), strict=True))
    assert [splits[digest] for digest in old.digests.tolist()] == old.splits.tolist()
    assert len(new.rows(2)) > len(old.rows(2)) and run.best["test"]["accuracy"] > 0.9
    assert "began with the weights of trial 2" in (tmp_path / "new/report.html").read_text("utf-8")
    found = json.loads(cli("compare", tmp_path / "new", parts / "run", "--json").stdout)
    assert found["images"] == len(old.rows(2)) and found["p"] > 0.05
    assert convsmith.compare(run, parts / "run", tmp_path / "data")["images"] == len(new.rows(2))


def test_the_card_has_the_files_hash_and_a_command_that_trains_as_long(parts, tmp_path, monkeypatch):
    card = (parts / "run/model/README.md").read_text("utf-8")
    assert hashlib.sha256((parts / "run/model/model.onnx").read_bytes()).hexdigest() in card and "RGB" in card
    assert str(parts) not in card
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(parts / "data")
    (tmp_path / "settings.toml").write_text(textwrap.dedent(card.rpartition("`settings.toml`:")[2]))
    app([*shlex.split(re.search("    convsmith (train .*)", card)[1]), "--workers", "1"], standalone_mode=False)
    first, again = (convsmith.store.Store(folder).trials()[-1] for folder in (parts / "run", tmp_path / "run"))
    assert again.recipe == first.recipe and again.result.images == pytest.approx(first.result.images, rel=0.02)


def test_folds_answer_once_for_each_image_and_learn_nothing_from_a_copy(tmp_path):
    """The labels are random, so only a copy in the training split could give one away."""
    images, rng = labelled(30)[0], np.random.default_rng(0)
    labels, options = rng.integers(2, size=60), QUICK | {"trials": 1, "folds": 3, "progress": False}
    run = convsmith.search((np.r_[images, images], np.r_[labels, labels]), tmp_path / "run", **options)
    rows, scores = table(tmp_path / "run/out_of_fold.csv"), run.best["cross_validation"]
    assert list(rows[0]) == ["id", "label", "confidence", "p_0", "p_1", "flag", "truth"] and run.best["test"] is None
    assert len({row["id"] for row in rows}) == len(rows) == scores["images"] == 120
    assert scores["accuracy"] == np.mean([row["label"] == row["truth"] for row in rows])
    assert scores["interval"][0] < 0.5 < scores["interval"][1]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sensitivity": 0.9}, "needs --normal"), ({"normal": "2"}, "no class '2'"), ({"folds": 20}, "too few")],
)
def test_a_decision_that_cannot_be_made_is_refused(options, message, tmp_path):
    with pytest.raises(convsmith.InputError, match=message):
        convsmith.search(labelled(6), tmp_path / "run", **QUICK, **options)
    assert not (tmp_path / "run").exists()


def test_the_live_view_shows_a_members_epoch_and_loss_and_what_tells_networks_apart():
    texts = "Resize(64,48) Whiten(2,2) Unit(16,3) Unit(24,3) GlobalMax Softmax(2)", "Local(resnet18,3,2,max) Softmax(2)"
    running = tuple(replace(trial_of(text), id=number, stage="finish") for number, text in enumerate(texts, 1))
    console = Console(file=io.StringIO(), width=110)
    with Live(console=console, auto_refresh=False) as live:
        LiveView(live, "auc").status(Status("finish", 60, 20, 1, running, None, {1: (12.34, 0.5)}))
    shown = console.file.getvalue()
    assert "epoch 12.3, loss 0.500" in shown and "48x64 16-24 GlobalMax" in shown and "resnet18 3 2 max" in shown
