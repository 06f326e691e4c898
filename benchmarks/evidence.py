"""How well the decisions and their evidence hold: `python benchmarks/evidence.py FOLDER PART...`.

FOLDER holds the sets, as for versus.py, whose runs are used again.
"""

import csv
import shutil
import sys
from pathlib import Path

import numpy as np
from harness import CONVSMITH, run_parts, timed
from PIL import Image
from scipy.ndimage import distance_transform_edt
from versus import SECONDS, kept_run, ours, percent

import convsmith

KINDS = ("elpv", "flowers", "histology")
SCRATCH = 30, ("--no-pretrained",)


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def images(folder, split="train"):
    return sorted(folder.glob(f"{split}/*/*"))


def searched(name, files, labels, *options):
    """On a manifest of these files. Returns the run and its seconds."""
    shutil.rmtree(run := kept_run(name), ignore_errors=True)
    seconds = timed(*CONVSMITH, "search", manifest(name, files, labels), "--out", run, *options)[1]["seconds"]
    return convsmith.load(run), seconds


def manifest(name, files, labels):
    (path := kept_run(f"{name}.csv")).parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *zip(files, labels, strict=True)])
    return path


def sensitivity(folder):
    root = folder / "histology"
    normal = max((root / "train").iterdir(), key=lambda path: len(list(path.iterdir()))).name
    scores = ours(root, 40, "--normal", normal, "--sensitivity", 0.95)["scores"]
    return {name: [scores[name], *scores["intervals"][name]] for name in ("sensitivity", "specificity")}


def unfamiliar(folder, runs=((SECONDS, ()), SCRATCH)):
    """The share flagged: of all of a model's own test images, of 100 of each other set's, and of blank frames."""
    shares = {}
    for name in KINDS:
        for seconds, options in runs:
            own = ours(folder / name, seconds, *options)["scores"]["unfamiliar"]
            model = convsmith.load(kept_run(" ".join([name, str(seconds), *options])))
            others = {other: images(folder / other, "test") for other in KINDS if other != name}
            others = {other: files[:: len(files) // 100][:100] for other, files in others.items()}
            others["blank"] = [np.full((64, 64, 3), level, np.uint8) for level in (0, 64, 128, 192, 255)]
            flagged = {key: [a.flag == "unfamiliar" for a in model.answers(given)] for key, given in others.items()}
            shares[" ".join([name, *options])] = {name: own} | {key: float(np.mean(f)) for key, f in flagged.items()}
    return shares


def heat(folder):
    root = folder / "kolektorsdd"
    ours(root, SECONDS)
    shutil.rmtree(out := kept_run("heat"), ignore_errors=True)
    masks = {str(root / row["path"]): root / row["mask"] for row in table(root / "test.csv") if row["label"] != "good"}
    pictures = convsmith.load(kept_run(f"kolektorsdd {SECONDS}")).explain(list(masks), out)["pictures"]
    away = [
        distance_transform_edt(np.array(Image.open(masks[row["id"]]).convert("L")) == 0)[row["y"], row["x"]]
        for row in pictures
    ]
    return {"within 30 px": int(np.sum(np.array(away) <= 30)), "of": len(away)}


def suspects(folder):
    files, rng = images(folder / "eurosat"), np.random.default_rng(0)
    names, truth = np.unique([file.parent.name for file in files], return_inverse=True)
    flipped = rng.permutation(len(files)) < len(files) // 20
    labels = names[(truth + flipped * rng.integers(1, len(names), len(files))) % len(names)]
    run, seconds = searched("flipped", files, labels, "--budget", SECONDS, "--test-fraction", 0)
    rows, wrong = table(run.folder / "suspects.csv"), {file.name for file in np.array(files)[flipped]}
    found = np.mean([Path(row["id"]).name in wrong for row in rows[: len(wrong)]])
    return {"found": found, "scored": sum(bool(row["score"]) for row in rows), "seconds": seconds}


def folds(folder):
    files = [file for file in sorted(folder.glob("brain_mri/*/*")) if file.is_file()]
    labels, results = [file.parent.name for file in files], {}
    for name, own, budget in (("true", labels, 180), ("random", np.random.default_rng(0).permutation(labels), 60)):
        run, seconds = searched(f"folds {name}", files, own, "--budget", budget, "--folds", 5)
        scores = run.best["cross_validation"]
        results[name] = {key: [scores[key], *scores["intervals"][key]] for key in ("accuracy", "auc")}
        results[name] |= {"baseline": scores["majority_baseline"], "images": scores["images"], "seconds": seconds}
    return results


def update(folder, name):
    """From a search on ten elevenths of the training images."""
    root, fresh = folder / name, ours(folder / name, SECONDS)
    files = images(root)
    fewer = [file for place, file in enumerate(files) if place % 11]
    options = "--budget", SECONDS, "--test-fraction", 0
    old, _ = searched("before", fewer, [file.parent.name for file in fewer], *options)
    shutil.rmtree(new := kept_run("after"), ignore_errors=True)
    seconds = timed(*CONVSMITH, "update", old.folder, root / "train", "--out", new)[1]["seconds"]
    updated = convsmith.load(new).evaluate(root / "test")[fresh["metric"]]
    return {"fresh": percent(fresh["score"]), "updated": percent(updated), "seconds": seconds}


def commands(folder):
    """Seconds from a cold start, for the command and its Python twin, with the models of `unfamiliar` from scratch."""
    run, files, seconds = kept_run("histology 30 --no-pretrained"), images(folder / "histology", "test"), {}
    for count in (90, 900):
        some = files[:: len(files) // count]
        data, out = manifest("timed", some, [file.parent.name for file in some]), kept_run("timed")
        cases = {
            "explain": (
                ["explain", run, data, "--out", out],
                f"load({str(run)!r}).explain({str(data)!r}, {str(out)!r})",
            ),
            "compare": (["compare", run, run, data], f"compare({str(run)!r}, {str(run)!r}, {str(data)!r})"),
        }
        for name, (arguments, code) in cases.items():
            for command in ((*CONVSMITH, *arguments), (sys.executable, "-c", f"import convsmith; convsmith.{code}")):
                shutil.rmtree(out, ignore_errors=True)
                seconds.setdefault(f"{name} {count}", []).append(timed(*command)[1]["seconds"])
    return seconds


def budgets(folder):
    """Seconds of `--folds` and `update`, each with a budget of 30 s, on few images and on ten times the usual 5,000."""
    with np.load(folder / "mnist" / "train.npz") as arrays:
        pixels, labels, seconds = arrays["images"], arrays["labels"], {}
    for count in (200, 50_000):
        old, new, before, after = (kept_run(f"budgets {name}") for name in ("old.npz", "new.npz", "before", "after"))
        for path, end in ((old, count), (new, count + count // 10)):
            np.savez(path, images=pixels[:end], labels=labels[:end])
        for run in (before, after):
            shutil.rmtree(run, ignore_errors=True)
        options = "--budget", 30, "--folds", 3, "--no-pretrained"
        seconds[f"--folds {count}"] = timed(*CONVSMITH, "search", old, "--out", before, *options)[1]["seconds"]
        code = f"import convsmith; convsmith.update({str(before)!r}, {str(new)!r}, {str(after)!r})"
        seconds[f"update {count}"] = timed(sys.executable, "-c", code)[1]["seconds"]
    return seconds


def main():
    parts = {part.__name__: part for part in (sensitivity, unfamiliar, heat, suspects, folds, commands, budgets)}
    parts["unfamiliar_from_scratch"] = lambda folder: unfamiliar(folder, [SCRATCH])
    parts |= {f"update_{name}": lambda folder, name=name: update(folder, name) for name in ("flowers", "gtsrb")}
    run_parts("evidence", __doc__, parts)


if __name__ == "__main__":
    main()
