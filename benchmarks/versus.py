"""convsmith beside its rivals, on one machine: `python benchmarks/versus.py FOLDER PART...`.

FOLDER holds the sets, each with `train` and `test` as class folders or `.npz` files. Everyone trains on all of
`train`, and scoring `test` is outside everyone's time.
"""

import argparse
import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import geometric_mean, mean

from harness import CONVSMITH, HERE, commit, print_table, saved, timed

SETS = ("cifar10", "flowers", "histology", "breastmnist")
OTHER_SETS = ("fashion", "rare", "numbers", "defects")  # from made_sets.py
RIVALS = ("optuna_loop", "fixed_net", "fine_tuned", "linear_probe")
RIVAL_SECONDS = 120
AUTOKERAS = {"cifar10": 0.614, "flowers": 0.56, "histology": 0.836, "breastmnist": 0.833}  # 120 s, on 2 Zen 3 cores
# The small sets are noisy, so a rival counts with the best that any run of its method has scored in 120 s.
OTHER_RUNS = {
    ("optuna_loop", "flowers"): 0.667,
    ("optuna_loop", "breastmnist"): 0.878,
    ("fixed_net", "flowers"): 0.757,
    ("fixed_net", "histology"): 0.846,
    ("fixed_net", "breastmnist"): 0.904,
    ("fine_tuned", "histology"): 0.852,
    ("fine_tuned", "breastmnist"): 0.885,
    ("linear_probe", "histology"): 0.85,
}


def rival(name, folder):
    def measure():
        return json.loads(timed(sys.executable, HERE / "rivals.py", name, folder, RIVAL_SECONDS)[0])

    here = saved("rivals", measure, rival=name, data=folder.name, seconds=RIVAL_SECONDS)["accuracy"]
    return max(here, OTHER_RUNS.get((name, folder.name), 0))


def ours(folder, seconds, *options, seed=0):
    train, test = (
        next(path for path in folder.glob(f"{split}*") if path.suffix != ".csv") for split in ("train", "test")
    )

    def measure():
        with tempfile.TemporaryDirectory() as run:
            split = ("--test-fraction", 0)
            command = (*CONVSMITH, "search", train, "--out", run, "--budget", seconds, "--seed", seed, *split, *options)
            with chdir(HERE):
                _, cost = timed(*command, memory=True)
            shown = json.loads(timed(*CONVSMITH, "show", run, "--json")[0])
            scores = json.loads(timed(*CONVSMITH, "evaluate", run, test, "--json")[0])
        model = {key: shown["best"][key] for key in ("params", "latency_ms", "size_mb", "architecture")}
        model |= {"metric": shown["metric"], "score": scores[shown["metric"]]}
        candidates = sum(trial["stage"] == "find" for trial in shown["trials"])
        log = [
            [trial[key] for key in ("stage", "architecture", "score", "ended", "seconds", "merit")]
            for trial in shown["trials"]
        ]
        return {"accuracy": scores["accuracy"], "candidates": candidates, "trials": log} | cost | model

    key = {"data": folder.name, "budget": seconds, "options": " ".join(map(str, options)), "seed": seed}
    return saved("versus", measure, commit=commit(), **key)


def percent(share):
    return f"{100 * share:.1f}"


def against(root, title, rivals, seconds, *options, seeds=1, sets=SETS):
    """The ratio of test errors to the best of the rivals, for each set."""
    runs = {name: [ours(root / name, seconds, *options, seed=seed) for seed in range(seeds)] for name in sets}
    accuracy = {name: mean(run["accuracy"] for run in runs[name]) for name in sets}
    best = {name: max(rival(r, root / name) for r in rivals) if rivals else AUTOKERAS[name] for name in sets}
    ratios = [(1 - accuracy[name]) / (1 - best[name]) for name in sets]
    rows = [
        ("Accuracy", *(percent(accuracy[name]) for name in sets), ""),
        ("To beat", *(percent(best[name]) for name in sets), ""),
        ("Ratio of errors", *(f"{ratio:.2f}" for ratio in ratios), f"{geometric_mean(ratios):.2f}"),
        *(
            (label, *(max(run[key] for run in runs[name]) for name in sets), "")
            for label, key in (("Seconds", "seconds"), ("GB", "pss_gb"))
        ),
    ]
    print_table((title, *sets, "Geometric mean"), rows)


def listed(rows):
    keys = ("candidates", "params", "seconds", "pss_gb")
    print_table(
        ("Run", "Accuracy", *keys), [(name, percent(r["accuracy"]), *(r[key] for key in keys)) for name, r in rows]
    )


def ablation(folder, seconds):
    ways = {
        "default": (),
        "random": ("--strategy", "random"),
        "first candidate alone": ("--config", "first_candidate.toml"),
    }
    listed([(name, ours(folder, seconds, "--no-pretrained", *options)) for name, options in ways.items()])


def main():
    parts = {
        "rivals": lambda root: print_table(
            ("Rival", *SETS), [(r, *(percent(rival(r, root / s)) for s in SETS)) for r in RIVALS]
        ),
        "20s": lambda root: against(root, "20 s, against AutoKeras", (), 20),
        "60s": lambda root: against(root, "60 s", RIVALS, 60),
        "120s": lambda root: against(root, "120 s", RIVALS, 120, seeds=args.seeds),
        "scratch": lambda root: against(root, "120 s from scratch", ("fixed_net",), 120, "--no-pretrained"),
        "float32": lambda root: against(root, "60 s in float32", RIVALS, 60, "--config", "float32.toml"),
        "others": lambda root: against(root, "120 s", RIVALS[1:], 120, sets=OTHER_SETS),
        "small": lambda root: listed([("100,000 parameters", ours(root / "cifar10", 300, "--max-params", 100_000))]),
        "ablation": lambda root: ablation(root / "cifar10", 600),
        "other_ablation": lambda root: ablation(root / "defects", 120),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", type=int, default=3, help="for the part 120s")
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args.folder.resolve())


if __name__ == "__main__":
    main()
