"""The papers' experiments on real data: `python benchmarks/papers.py EXPERIMENT DATA [--budget 90m]`.

DATA is anything that convsmith reads, with its test split in it or given by --test. Without --budget or --trials, a
search has its paper's number of trials.
"""

import argparse
import json
import tomllib
from itertools import groupby
from statistics import mean

import numpy as np
from harness import HERE, RESULTS

import convsmith
from convsmith.engine.presets import PRESETS

PAPER_TRIALS = {"qpaper": 2700, "bayespaper": 600}
EPOCH_KEYS = "find_epochs", "tune_epochs", "finish_epochs", "patience"
VGG16 = " ".join(
    f"Conv({width},3,1) " * depth + "Pool(2,2)" for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
)
COMPARED = {
    "hand-picked": "Conv(32,3,1) Pool(2,2) Conv(64,3,1) Pool(2,2) Dense(64) Softmax(2)",
    "VGG-16": f"{VGG16} Dense(512) Dense(512) Softmax(2)",
}


def kept(name, data, **options):
    """The run is kept for its report and figures, and resumed if it was stopped."""
    folder = RESULTS / "runs" / name
    return (convsmith.resume(folder) if folder.exists() else convsmith.search(data, folder, **options)).show()


def searched(name, data, **options):
    shown = kept(name, data, **options)
    trials, best = [trial for trial in shown["trials"] if trial["score"] is not None], shown["best"]
    found = [trial for trial in trials if trial["stage"] == "find"]
    scores = [trial["score"] for trial in found]
    return {
        "options": options,
        "seconds": shown["seconds"],
        "trials_and_best": {
            stage: (len(own), max(own))
            for stage in ("find", "tune", "finish")
            if (own := [trial["score"] for trial in trials if trial["stage"] == stage])
        },
        "top_three": [(t["architecture"], round(t["score"], 4)) for t in sorted(found, key=lambda t: -t["score"])[:3]],
        "first_and_last_third": [round(float(np.mean(part)), 4) for part in np.array_split(scores, 3)[::2]],
        "reward_by_epsilon": [
            (epsilon, round(mean(trial["score"] for trial in own), 4))
            for epsilon, own in groupby(found, lambda trial: trial.get("epsilon"))
        ],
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


def shortened(plan, share):
    return {key: max(1, round(share * plan[key])) for key in EPOCH_KEYS if key in plan}


def prostatex(name, data, model, length, share):
    """Over five folds of patients. A search runs anew inside each."""
    options = {}
    if model != "default":
        options = tomllib.loads((HERE.parent / "examples/prostatex.toml").read_text())
        options["plan"] |= shortened(options["plan"], share)
    if model in COMPARED:  # one trial that hardly trains, and then the finish
        length = {"architecture": COMPARED[model], "trials": 1}
        options["plan"]["find_epochs"] = 0.1
    shown = kept(f"{name} {model} {share}", data, folds=5, **options, **length)
    scores = shown["best"]["cross_validation"]
    return {key: [scores[key], *scores["intervals"][key]] for key in ("auc", "accuracy")} | {
        "majority_baseline": scores["majority_baseline"],
        "last_search": sum(trial["stage"] == "find" for trial in shown["trials"]),
        "seconds": shown["seconds"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["cifar10", "cifar100", "mnist", "prostatex", "bach"])
    parser.add_argument("data")
    parser.add_argument("--test")
    parser.add_argument("--budget")
    parser.add_argument("--trials", type=int)
    parser.add_argument("--model", choices=["searched", "default", *COMPARED], default="searched", help="for prostatex")
    parser.add_argument("--merge", nargs="+", help="for bach: NEW=OLD,OLD ...")
    parser.add_argument("--image-size", type=int, default=32, help="for bach: the paper gives none")
    parser.add_argument("--epochs", type=float, default=1, help="for bach and prostatex: the share of the paper's")
    args = parser.parse_args()
    preset = "bayespaper" if args.experiment == "bach" else "qpaper"
    length = {"budget": args.budget} if args.budget else {"trials": args.trials or PAPER_TRIALS[preset]}
    name = " ".join(map(str, (args.experiment, preset, *length.values())))
    options = {"preset": preset, "test": args.test, **length}
    if args.experiment == "prostatex":
        result = prostatex(name, args.data, args.model, length, args.epochs)
    elif args.experiment == "bach":
        plan = shortened(PRESETS[preset]["plan"], args.epochs)
        name += f" {args.image_size} {args.epochs}" + " merged" * bool(args.merge)
        result = searched(name, args.data, **options, image_size=args.image_size, plan=plan, merge=args.merge)
    else:
        result = searched(name, first_images(args.data, 11_000), **options)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
