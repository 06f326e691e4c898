"""convsmith beside its rivals, on one machine: `python benchmarks/versus.py FOLDER RIVALS PART...`.

FOLDER holds the sets, each with `train` and `test` as class folders or `.npz` files. RIVALS holds scripts that take
SET SECONDS [SIDE] and print JSON with `accuracy` and `balanced`. Everyone trains on all of `train`, and scoring `test`
is outside everyone's time. The part `rivals` measures the scripts alone. AutoGluon needs an environment of its own.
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
    "cifar10": ("linear_probe",),
    "flowers": ("linear_probe",),
    "grocery": ("mobile 224", "linear_probe"),
    "eurosat": ("fixed_net", "pretrained"),
    "gtsrb": ("fixed_net", "pretrained"),
    "elpv": ("linear_probe", "pretrained"),
    "kolektorsdd": ("tiled 512",),
    "bach": ("linear_probe",),
    "histology": ("linear_probe", "pretrained"),
    "breastmnist": ("fixed_net", "linear_probe"),
}
RIVAL_KEYS = {"accuracy": "accuracy", "balanced_accuracy": "balanced"}


def rival(scripts, name, folder, side=None, python=None):
    def measure():
        runner = [python or sys.executable] + [HERE / "same_arithmetic.py"] * (name == "linear_probe")
        printed, _ = timed(*runner, scripts / f"{name}.py", folder, SECONDS, *[side] * bool(side))
        return json.loads(printed.splitlines()[-1])

    return saved("rivals", measure, rival=name, data=folder.name, seconds=SECONDS, side=side)


def experts(args, name):
    scripts = (text.split() for text in SETS[name])
    return {script: rival(args.rivals, script, args.folder / name, *map(int, side)) for script, *side in scripts}


def autogluon(args, name):
    return rival(args.rivals, "autogluon_default", args.folder / name, python=args.autogluon)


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
        run = ours(args.folder / name, seconds)
        metric = RIVAL_KEYS[run["metric"]]
        theirs, best = max((result[metric], script) for script, result in experts(args, name).items())
        automl = percent(autogluon(args, name)[metric]) if args.autogluon else ""
        half = 0.5 / run["scores"]["images"]
        ratios.append((1 - run["score"] + half) / (1 - theirs + half))
        model = f"{run['size_mb']:.0f}", f"{run['latency_ms']:.3g}", round(run["seconds"])
        rows.append((f"`{name}`", percent(run["score"]), *model, automl, percent(theirs), best, f"{ratios[-1]:.2f}"))
    header = f"{seconds} s", "convsmith", "MB", "ms", "Seconds", "AutoGluon", "The best script", "Which is", "Ratio"
    print_table(header, [*rows, ("Geometric mean", *[""] * 7, f"{geometric_mean(ratios):.2f}")])


def main():
    parts = {"120s": lambda args: against_rivals(args, 120), "40s": lambda args: against_rivals(args, 40)}
    parts["rivals"] = lambda args: [experts(args, name) for name in args.sets]
    parts["autogluon"] = lambda args: [autogluon(args, name) for name in args.sets]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("rivals", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--autogluon", metavar="PYTHON", help="the interpreter that has it")
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
