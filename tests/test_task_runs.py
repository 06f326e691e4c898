"""Multi-label and regression, from the data to each deliverable."""

import csv
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn import metrics as theirs
from support import QUICK, cli, field, save
from torch.utils.data import TensorDataset

import convsmith
from convsmith import Arrays, InputError
from convsmith.core.config import DataOptions
from convsmith.data.preparation import prepare
from convsmith.tasks import task_of
from convsmith.training.heads import fit_head

COLOURS = ("blue", "green", "red")


def spotted(count, seed):
    """A square of each colour that the image is labelled with, in its own corner."""
    rng = np.random.default_rng(seed)
    images, flags = rng.integers(0, 60, (count, 16, 16, 3), np.uint8), rng.random((count, 3)) < 0.45
    for k, (top, left) in enumerate(((1, 1), (1, 10), (10, 5))):
        images[flags[:, k], top : top + 5, left : left + 5, 2 - k] += 180
    return images, flags


def lit(count, seed):
    """The value falls as the picture gets brighter."""
    rng = np.random.default_rng(seed)
    light = rng.uniform(0, 150, count)
    images = rng.integers(0, 100, (count, 12, 12, 3)) + light[:, None, None, None]
    return images.astype(np.uint8), (50 - light + rng.normal(0, 4, count)).round(2)


def written(folder, images, header, rows):
    names = [save(folder / "images" / f"{chr(97 + i % 26)}{i}.png", own).name for i, own in enumerate(images)]
    with (table := folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("path", *header), *((f"images/{n}", *r) for n, r in zip(names, rows, strict=True))]
        )
    return table


def joined(flags):
    return [";".join(np.array(COLOURS)[row]) for row in flags]


@pytest.fixture(scope="module", params=["multilabel", "regression"])
def run(request, tmp_path_factory):
    folder, task = tmp_path_factory.mktemp(request.param), request.param
    images, truth = (spotted if task == "multilabel" else lit)(200, 0)
    table = written(folder, images, ["label"], zip(joined(truth) if task == "multilabel" else truth))
    options = {"task": task, "folds": 2, "test_fraction": 0.2, "guess_groups": "none", **QUICK}
    return task, table, convsmith.search(table, folder / "run", progress=False, **options)


def test_the_model_learns_and_every_way_to_predict_agrees(run, tmp_path):
    task, _, found = run
    images, truth = (spotted if task == "multilabel" else lit)(60, 1)
    table = written(tmp_path, images, ["label"], zip(joined(truth) if task == "multilabel" else truth))
    for _ in range(2):  # its own table may be written over
        cli("predict", found.folder, table, "--out", tmp_path / "out.csv")
    rows, scores = list(csv.DictReader((tmp_path / "out.csv").open())), found.evaluate(table)
    said, files = found.predict(images), [str(tmp_path / row["id"]) for row in rows[:5]]
    alone = subprocess.check_output([sys.executable, found.model_folder / "model.py", *files], text=True)
    alone = [line.split("\t")[1] for line in alone.splitlines()]
    if task == "multilabel":
        assert list(rows[0]) == ["id", "label", "confidence", "p_blue", "p_green", "p_red", "flag"]
        assert said == [row["label"] for row in rows] and alone == said[:5] and "" in said
        assert np.mean(np.array(said) == joined(truth)) > 0.9
        expected = theirs.average_precision_score(truth, found.predict_proba(images))
        assert scores["mean_average_precision"] == pytest.approx(expected) and scores["images"] == 60
        return
    assert list(rows[0]) == ["id", "value", "low", "high", "flag"]
    numbers = np.array([[row["value"], row["low"], row["high"]] for row in rows], float)
    np.testing.assert_allclose(np.c_[said, found.predict_interval(images)], numbers, atol=1e-3)
    assert list(map(float, alone)) == pytest.approx(said[:5], abs=1e-3)
    assert scores["mae"] == pytest.approx(theirs.mean_absolute_error(truth, said), rel=1e-4)
    assert scores["mae"] < scores["baseline"] / 4 and scores["coverage"] > 0.7
    with pytest.raises(InputError, match="no probabilities"):
        found.predict_proba(images)


def test_the_evidence_speaks_of_the_task(run, tmp_path):
    task, table, found = run
    page, card = (found.folder / "report.html").read_text(), (found.model_folder / "README.md").read_text()
    words, plot = ("mean average precision", "precision_recall") if task == "multilabel" else ("MAE", "intervals")
    assert words in page and words in card and f"--task {task}" in card and "largest class" not in page + card
    assert (found.folder / "figures" / f"{plot}.svg").exists() and words in cli("show", found.folder).stdout
    assert words in cli("evaluate", found.folder, table).stdout
    given = {row["path"]: row["label"] for row in csv.DictReader(table.open())}
    for name, column, count in (("out_of_fold.csv", "truth", 160), ("suspects.csv", "label", 160)):
        rows = list(csv.DictReader((found.folder / name).open()))
        assert len(rows) == pytest.approx(count, abs=3) and all(row[column] == given[row["id"]] for row in rows)
    assert found.best["cross_validation"]["metric"] == found.best["test"]["metric"] == found.show()["metric"]
    same = convsmith.compare(found, found)
    assert (same["difference"], same["p"], same["a"]) == (0, 1, pytest.approx(found.best["test"][same["metric"]]))
    assert "either is better" in cli("compare", found.folder, found.folder).stdout
    json.dumps(found.show(), allow_nan=False)


def test_a_heat_map_points_at_its_label(run, tmp_path):
    task, _, found = run
    images, flags = spotted(40, 2)
    only_green = save(tmp_path / "a.png", images[(flags == [0, 1, 0]).all(1)][0])
    (row,) = found.explain(only_green, tmp_path / "heat")["pictures"]
    assert row["label"] == found.predict(only_green)[0]
    assert task == "regression" or (row["label"] == "green" and row["x"] > 6 and row["y"] < 10)


def test_the_three_ways_to_give_several_labels_agree(tmp_path):
    images, flags = spotted(40, 0)
    np.savez(tmp_path / "a.npz", images=images, labels=flags.astype(int))
    sources = (
        written(tmp_path / "a", images, ["tags"], zip(joined(flags))),
        written(tmp_path / "b", images, COLOURS, 1 * flags),
    )
    for data in (*sources, tmp_path / "b"):
        found = convsmith.inspect(data, task="multilabel")
        assert sorted(field(found, "label").values()) == sorted(joined(flags))
        assert found["classes"] == dict(zip(COLOURS, flags.sum(0), strict=True))
    assert list(convsmith.inspect(tmp_path / "a.npz", task="multilabel")["classes"].values()) == flags.sum(0).tolist()
    for data in (*sources, tmp_path / "a.npz"):
        with pytest.raises(InputError, match="--task multilabel"):
            convsmith.inspect(data)


def test_each_column_of_flags_is_a_label_whatever_it_is_called_and_a_stray_cell_is_named(tmp_path):
    images, flags = spotted(40, 0)
    flags[8:, 1] = False
    found = convsmith.inspect(
        table := written(tmp_path, images, ["person", "train", "dog"], 1 * flags), task="multilabel"
    )
    assert found["classes"] == dict(zip(["person", "train", "dog"], flags.sum(0), strict=True))
    table.write_text(table.read_text() + "images/a0.png,0,0,NA\n")
    with pytest.raises(InputError, match="row 42: 'dog' is NA"):
        convsmith.inspect(table, task="multilabel")


@pytest.mark.parametrize("per", ["image", "folder"])
def test_patients_with_a_value_each_are_grouped_and_their_numbers_are_not_the_target(tmp_path, per):
    (images, ages), names = lit(90, 0), [f"{100 + place // 3}/{'abc'[place % 3]}.png" for place in range(90)]
    for name, image in zip(names, images, strict=True):
        save(tmp_path / name, image)
    rows = [f"{name},{ages[place // 3]}" for place, name in enumerate(names)]
    rows = rows if per == "image" else [row.replace("/a.png", "") for row in rows[::3]]
    (tmp_path / "ages.csv").write_text("\n".join([f"{'path' if per == 'image' else 'patient'},age", *rows]))
    found = convsmith.inspect(tmp_path, task="regression", guess_groups="names")
    assert field(found, "label") == dict(zip(names, ages[:30].repeat(3), strict=True))
    assert field(found, "group") == {name: name[:3] for name in names}


def test_the_finished_head_of_several_labels_is_scored_only_on_folds_that_it_left_out(tmp_path):
    data = prepare(Arrays(*spotted(100, 0)), DataOptions(task="multilabel", test_fraction=0), tmp_path).training_data(0)
    task, noise = task_of(data.problem, "auc"), torch.randn(100, 300, generator=torch.Generator().manual_seed(0))
    for features, least, most in ((noise, 0.3, 0.65), (noise[:, :3] / 5 + torch.tensor(data.truth), 0.98, 1)):
        assert least < task.score(fit_head(data, np.arange(100), features, task, 0, True).logits, data.truth) <= most


def test_minus_one_is_a_value_in_a_torch_dataset():
    data = TensorDataset(torch.tensor(lit(30, 0)[0]), torch.arange(30) % 3 - 1.0)
    assert (
        sorted(field(convsmith.inspect(data, task="regression"), "label").values()) == [-1] * 10 + [0] * 10 + [1] * 10
    )


def test_options_of_another_task_are_refused(tmp_path):
    for options, words in (
        ({"metric": "f1"}, "mae, rmse"),
        ({"normal": "0"}, "classification"),
        ({"merge": "a=1,2"}, "none"),
    ):
        with pytest.raises(InputError, match=words):
            convsmith.search(lit(30, 0), tmp_path / "run", task="regression", **options)
    assert (
        "the values from"
        in cli(
            "inspect", written(tmp_path, *lit(60, 0)[:1], ["age"], zip(lit(60, 0)[1])), "--task", "regression"
        ).stdout
    )


def test_the_estimators():
    options = {"options": {"plan": QUICK["plan"]}, "trials": 1, "workers": 1, "pretrained": False}
    (images, flags), (pictures, values) = spotted(160, 0), lit(160, 0)
    flags = np.c_[np.zeros(160, int), flags]  # a label that no image has
    classifier = convsmith.ImageClassifier(**options).fit(images[:120], flags[:120])
    assert classifier.score(images[120:], flags[120:]) > 0.85 and not classifier.predict_proba(images[:3])[:, 0].any()
    regressor = pickle.loads(pickle.dumps(convsmith.ImageRegressor(**options).fit(pictures[:120], values[:120])))
    assert regressor.score(pictures[120:], values[120:]) > 0.9 and regressor.predict_interval(pictures[:3]).shape == (
        3,
        2,
    )
