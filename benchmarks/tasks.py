"""Several labels, numbers and volumes: `python benchmarks/tasks.py FOLDER PART...`.

FOLDER holds `scenes_multilabel` and `elpv`, each with train.csv and test.csv, and `adrenalmnist3d` and `retinamnist`,
each with train.npz, val.npz and test.npz. The scores are scikit-learn's, of what `predict` writes.
"""

import csv
import json
import shutil
import sys

import numpy as np
from harness import CONVSMITH, HERE, run_parts, saved, timed
from sklearn.metrics import average_precision_score, cohen_kappa_score, roc_auc_score
from versus import SECONDS, kept_run

import convsmith


def searched(name, data, test, seconds, *options):
    """The rows that `predict` writes for the test images, and facts about the run."""
    shutil.rmtree(run := kept_run(name), ignore_errors=True)
    _, cost = timed(*CONVSMITH, "search", data, "--out", run, "--budget", seconds, "--test-fraction", 0, *options)
    rows = list(csv.DictReader(timed(*CONVSMITH, "predict", run, test)[0].splitlines()))
    best = convsmith.load(run).best
    return rows, cost | {key: best[key] for key in ("architecture", "size_mb", "latency_ms")}


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def labels_in(table):
    with table.open(newline="", encoding="utf-8") as file:
        return [row["label"] for row in csv.DictReader(file)]


def probe(root, task):
    def measure():
        return json.loads(timed(sys.executable, HERE / "linear_head.py", root, task, SECONDS)[0])

    return saved("rivals", measure, rival="linear_head", data=root.name, seconds=SECONDS)


def scenes(folder):
    root = folder / "scenes_multilabel"
    rows, about = searched("scenes", root / "train.csv", root / "test.csv", SECONDS, "--task", "multilabel")
    names = [key[2:] for key in rows[0] if key.startswith("p_")]
    truth = [[name in label.split(";") for name in names] for label in labels_in(root / "test.csv")]
    error = 1 - average_precision_score(truth, np.transpose([column(rows, f"p_{name}") for name in names]))
    rival = probe(root, "multilabel")
    return {"error": error, "rival": rival, "ratio": error / rival["error"]} | about


def elpv(folder):
    root = folder / "elpv"
    rows, about = searched("elpv values", root / "train.csv", root / "test.csv", SECONDS, "--task", "regression")
    truth, rival = np.array(labels_in(root / "test.csv"), float), probe(root, "regression")
    error = np.abs(column(rows, "value") - truth).mean()
    coverage = np.mean((column(rows, "low") <= truth) & (truth <= column(rows, "high")))
    return {"error": error, "rival": rival, "ratio": error / rival["error"], "coverage": coverage} | about


def medmnist(root):
    """Its training and validation images in one file, and the test labels."""
    parts = {split: dict(np.load(root / f"{split}.npz")) for split in ("train", "val", "test")}
    (path := kept_run(f"{root.name}.npz")).parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        path, **{f"{split}_{key}": own for split in ("train", "val") for key, own in parts[split].items()}
    )
    return path, parts["test"]["labels"]


def adrenal(folder):
    data, truth = medmnist(root := folder / "adrenalmnist3d")
    rows, about = searched("adrenal", data, root / "test.npz", 300, "--volumes")
    return {"auc": roc_auc_score(truth, column(rows, "p_1"))} | about


def retina(folder):
    (data, truth), results = medmnist(root := folder / "retinamnist"), {}
    for task, answer in (("regression", "value"), ("classification", "label")):
        rows, about = searched(f"retina {task}", data, root / "test.npz", SECONDS, "--task", task)
        results[task] = {"kappa": cohen_kappa_score(truth, column(rows, answer).round(), weights="quadratic")} | about
    return results


if __name__ == "__main__":
    run_parts("tasks", __doc__, {part.__name__: part for part in (scenes, elpv, adrenal, retina)})
