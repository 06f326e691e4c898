"""The papers' experiments on real data: `python benchmarks/papers.py EXPERIMENT DATA [--scale 0.01]`.

DATA is anything that convsmith reads, with its test split in it or given by --test. Scale 1 is the paper's size.
Below that, trials shrink with the scale, epochs with its fourth root and the images' side with its fifth.
"""

import argparse
import json
import tempfile
import tomllib
from pathlib import Path

import numpy as np
from harness import HERE, RESULTS, saved
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

import convsmith

# Trials, and the epochs of find, tune and finish.
FULL_SIZE = {"qpaper": (2700, 10, 10, 10), "bayespaper": (600, 40, 60, 10_000)}
VGG16 = " ".join(
    f"Conv({width},3,1) " * depth + "Pool(2,2)" for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
)
COMPARED = {
    "hand-picked": "Conv(32,3,1) Pool(2,2) Conv(64,3,1) Pool(2,2) Dense(64) Softmax(2)",
    "VGG-16": f"{VGG16} Dense(512) Dense(512) Softmax(2)",
}


def scaled(scale, preset, side, copies=1):
    trials, *epochs = FULL_SIZE[preset]
    find, tune, finish = (max(1, round(copies * count * scale**0.25)) for count in epochs)
    plan = {"find_epochs": find, "tune_epochs": tune, "finish_epochs": max(find, round(finish * scale**0.75))}
    if preset == "bayespaper":
        plan["patience"] = max(5, round(50 * scale**0.25))
    return {
        "preset": preset,
        "trials": max(2, round(trials * scale)),
        "image_size": round(side * scale**0.2),
        "plan": plan,
    }


def searched(name, data, **options):
    """The run is kept for its report and figures, and resumed if it was stopped."""
    folder = RESULTS / "runs" / name
    shown = (convsmith.resume(folder) if folder.exists() else convsmith.search(data, folder, **options)).show()
    found = [trial for trial in shown["trials"] if trial["stage"] == "find" and trial["score"] is not None]
    scores, best = [trial["score"] for trial in found], shown["best"]
    return {
        "options": options,
        "seconds": shown["seconds"],
        "top_three": [(t["architecture"], round(t["score"], 4)) for t in sorted(found, key=lambda t: -t["score"])[:3]],
        "first_and_last_third": [round(float(np.mean(part)), 4) for part in np.array_split(scores, 3)[::2]],
        "stopped": sum(trial["state"] == "stopped" for trial in shown["trials"]),
        "delivered": best["architecture"],
        "validation": best["validation"]["accuracy"],
        "test": {key: best["test"][key] for key in ("accuracy", "interval", "majority_baseline", "images")},
    }


def first_images(data, count):
    """The Q paper trains on 10,000 images and validates on 1,000."""
    if not data.endswith(".npz"):
        return data
    with np.load(data) as arrays:
        return arrays["images"][:count], arrays["labels"][:count]


def prostatex(data, scale):
    """AUC of the predictions of five folds of patients. The search is run anew inside each fold."""
    with np.load(data) as arrays:
        images, labels, groups = (arrays[key] for key in ("images", "labels", "groups"))
    options = scaled(scale, "qpaper", images.shape[1], copies=16)
    options["recipe"] = tomllib.loads((HERE.parent / "examples/prostatex.toml").read_text())["recipe"]
    folds = list(StratifiedGroupKFold(5, shuffle=True, random_state=0).split(images, labels, groups))

    def predicted(architecture, train, test):
        own = (
            {"architecture": architecture, "trials": 1, "plan": options["plan"] | {"find_epochs": 0.1}}
            if architecture
            else {}
        )
        with tempfile.TemporaryDirectory() as folder:
            known = images[train], labels[train], groups[train]
            run = convsmith.search(known, folder, test_fraction=0, progress=False, **options | own)
            return run.predict_proba(images[test])[:, 1].tolist()

    results = {"options": options, "majority": float(1 - labels.mean())}
    for name, architecture in {"searched": None, **COMPARED}.items():
        aucs, right = [], 0
        for fold, (train, test) in enumerate(folds):
            key = {"model": name, "fold": fold, "scale": scale}
            odds = np.array(saved("prostatex", lambda a=architecture, t=train, h=test: predicted(a, t, h), **key))
            aucs.append(roc_auc_score(labels[test], odds))
            right += int(((odds > 0.5) == labels[test]).sum())
        results[name] = {
            "auc": np.mean(aucs),
            "standard_error": np.std(aucs, ddof=1) / 5**0.5,
            "accuracy": right / len(labels),
        }
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["cifar10", "cifar100", "mnist", "prostatex", "histology", "merged"])
    parser.add_argument("data")
    parser.add_argument("--test")
    parser.add_argument("--scale", type=float, default=0.01)
    parser.add_argument("--trials", type=int, help="for the Q paper's experiments: this many, whatever the scale")
    parser.add_argument("--group-pattern")
    parser.add_argument("--merge", nargs="+", help="for the merged experiment: NEW=OLD,OLD ...")
    args = parser.parse_args()
    name, given = f"{args.experiment}-{args.scale}", {"test": args.test, "group_pattern": args.group_pattern}
    if args.experiment == "prostatex":
        result = prostatex(Path(args.data), args.scale)
    elif args.experiment == "histology":
        result = searched(name, args.data, **given, **scaled(args.scale, "bayespaper", 50))
    elif args.experiment == "merged":
        options = given | scaled(args.scale, "bayespaper", 50)
        result = {"all classes": searched(name, args.data, **options)}
        result["merged for training"] = searched(f"{name}-two", args.data, merge=args.merge, **options)
        late = convsmith.load(RESULTS / "runs" / name).evaluate(args.test or args.data, merge=args.merge)
        result["merged at evaluation"] = {key: late[key] for key in ("accuracy", "interval")}
    else:
        options = given | scaled(args.scale, "qpaper", 28 if args.experiment == "mnist" else 32)
        if args.trials:
            name, options["trials"] = f"{name}-{args.trials}", args.trials
        result = searched(name, first_images(args.data, 11_000), **options)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
