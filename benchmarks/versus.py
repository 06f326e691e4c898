"""convsmith beside its rivals, on one machine: `python benchmarks/versus.py FOLDER RIVALS PART...`.

FOLDER holds the sets, each with `train` and `test` as class folders or `.npz` files. RIVALS holds scripts that take
SET SECONDS [SIDE] and print JSON with `accuracy` and `balanced`. Everyone trains on all of `train`, and scoring `test`
is outside everyone's time.
"""

import argparse
import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from statistics import geometric_mean

from harness import CONVSMITH, HERE, RESULTS, commit, print_table, saved, timed

SECONDS = 120
# For each set, the scripts that are likeliest to do best, some with a side.
SETS = {
    "cifar10": ("linear_probe", "fixed_net"),
    "flowers": ("linear_probe", "mobile_probe 288"),
    "grocery": ("linear_probe", "pretrained", "mobile 224"),
    "eurosat": ("linear_probe", "pretrained", "fixed_net"),
    "gtsrb": ("pretrained", "fixed_net"),
    "elpv": ("linear_probe", "pretrained", "fixed_net", "tiled 288"),
    "kolektorsdd": ("tiled 512",),
    "bach": ("linear_probe",),
    "histology": ("linear_probe", "pretrained"),
    "breastmnist": ("linear_probe", "fixed_net"),
}
RIVAL_KEYS = {"accuracy": "accuracy", "balanced_accuracy": "balanced"}


def rival(scripts, name, folder, side=None):
    def measure():
        return json.loads(timed(sys.executable, scripts / f"{name}.py", folder, SECONDS, *[side] * bool(side))[0])

    return saved("rivals", measure, rival=name, data=folder.name, seconds=SECONDS, side=side)


def split_of(folder, split):
    return next(path for path in folder.glob(f"{split}*") if path.suffix != ".csv")


def kept_run(name):
    """The latest run of a set and its options stays on disk, for other benchmarks to look at."""
    return RESULTS.resolve() / "runs" / name


def ours(folder, seconds, *options, seed=0):
    key = {"data": folder.name, "budget": seconds, "options": " ".join(map(str, options)), "seed": seed}

    def measure():
        shutil.rmtree(run := kept_run(f"{folder.name} {seconds} {key['options']}".strip()), ignore_errors=True)
        given = "--out", run, "--budget", seconds, "--seed", seed, "--test-fraction", 0, *options
        with chdir(HERE):
            _, cost = timed(*CONVSMITH, "search", split_of(folder, "train"), *given, memory=True)
        shown = json.loads(timed(*CONVSMITH, "show", run, "--json")[0])
        scores = json.loads(timed(*CONVSMITH, "evaluate", run, split_of(folder, "test"), "--json")[0])
        model = {key: shown["best"][key] for key in ("params", "latency_ms", "size_mb", "architecture")}
        model |= {"metric": shown["metric"], "score": scores[shown["metric"]], "scores": scores | {"per_class": None}}
        candidates = sum(trial["stage"] == "find" for trial in shown["trials"])
        log = [
            [trial[key] for key in ("stage", "architecture", "score", "ended", "seconds", "merit")]
            for trial in shown["trials"]
        ]
        return {"accuracy": scores["accuracy"], "candidates": candidates, "trials": log} | cost | model

    return saved("versus", measure, commit=commit(), **key)


def percent(share):
    return f"{100 * share:.1f}"


def against_rivals(args, seconds):
    """Half an image is added to both sides' errors, or a flawless score would have no ratio."""
    rows, ratios = [], []
    for name in args.sets:
        run, folder = ours(args.folder / name, seconds), args.folder / name
        scripts = (text.split() for text in SETS[name])
        results = {script: rival(args.rivals, script, folder, *map(int, side)) for script, *side in scripts}
        theirs, best = max((result[RIVAL_KEYS[run["metric"]]], script) for script, result in results.items())
        half = 0.5 / run["scores"]["images"]
        ratios.append((1 - run["score"] + half) / (1 - theirs + half))
        model = f"{run['size_mb']:.0f}", f"{run['latency_ms']:.3g}", round(run["seconds"])
        rows.append((f"`{name}`", percent(run["score"]), percent(theirs), f"`{best}`", f"{ratios[-1]:.2f}", *model))
    header = f"{seconds} s", "convsmith", "The best rival", "Which is", "Ratio of errors", "MB", "ms", "Seconds"
    print_table(header, [*rows, ("Geometric mean", "", "", "", f"{geometric_mean(ratios):.2f}", "", "", "")])


def main():
    parts = {"120s": lambda args: against_rivals(args, 120), "40s": lambda args: against_rivals(args, 40)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("rivals", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
