"""Small models beside their rivals: `python benchmarks/limits.py FOLDER RIVALS PART...`.

FOLDER holds the sets, as for versus.py. RIVALS holds scripts that take SET SECONDS [SIDE] and print JSON with
`accuracy` and `balanced`.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

from harness import print_table
from versus import RIVAL_KEYS, SECONDS, ours, percent, rival

SETS = ("flowers", "grocery", "eurosat", "cifar10", "gtsrb", "elpv")
FAR_BEHIND = {("fixed_net", "flowers"), ("fixed_net", "grocery")}  # few large photographs, from scratch
STARTS_ALONE = ("--strategy", "starts")


def rivals(folder, scripts, sides):
    return {
        name: rival(scripts, name, folder, side)
        for name, side in sides.items()
        if (name, folder.name) not in FAR_BEHIND
    }


def row(title, values, form=percent):
    return title, *map(form, values), ""


def ratios(title, scores, others):
    each = [(1 - score) / (1 - other) for score, other in zip(scores, others, strict=True)]
    return title, *(f"{ratio:.2f}" for ratio in (*each, geometric_mean(each)))


def against_rivals(args, share=None):
    """With a `share`, the limit is that much of the best rival's latency."""
    runs, names, theirs, limits = [], [], [], []
    for folder in (args.folder / name for name in args.sets):
        results = rivals(folder, args.rivals, args.sides)
        # Which score counts is the product's choice, so the run at 2 ms comes first.
        key = RIVAL_KEYS[at(folder, 2)["metric"]]
        names.append(best := max(results, key=lambda name: results[name][key]))
        theirs.append(results[best][key])
        limits.append(round(share * args.latencies.get(best, results[best]["ms"]), 2) if share else 2)
        runs.append(at(folder, limits[-1]))
    scores = [run["score"] for run in runs]
    rows = [
        row("Limit, ms", limits, str),
        row("convsmith", scores),
        row("Its ms", runs, lambda run: f"{run['latency_ms']:.2f}"),
        row("Its seconds", runs, lambda run: round(run["seconds"])),
        row("Candidates", runs, lambda run: run["candidates"]),
        row("The best rival", theirs),
        row("Which is", names, str),
        ratios("Ratio of errors", scores, theirs),
    ]
    print_table(("", *args.sets, "Geometric mean"), rows)


def at(folder, milliseconds, *options):
    return ours(folder, SECONDS, "--max-latency", f"{milliseconds}ms", *options)


def strategies(args):
    ways = {"Strong starts alone": STARTS_ALONE, "`bayes`": ()}
    ways |= {f"`{name}`": ("--strategy", name) for name in ("qlearning", "random")}
    # Set by set, so that a machine whose load drifts treats the strategies alike.
    runs = [[at(args.folder / name, 0.5, *options)["score"] for options in ways.values()] for name in args.sets]
    scores = dict(zip(ways, zip(*runs, strict=True), strict=True))
    rows = [(*row(way, own)[:-1], ratios("", own, scores["Strong starts alone"])[-1]) for way, own in scores.items()]
    print_table(("", *args.sets, "Errors, to the starts'"), rows)


def listed(runs):
    keys = "latency_ms", "size_mb", "seconds"
    print_table(("", "Score", *keys), [(name, percent(r["score"]), *map(r.get, keys)) for name, r in runs.items()])


def main():
    parts = {
        "2ms": against_rivals,
        "half": lambda args: against_rivals(args, 0.5),
        "strategies": strategies,
        "size": lambda args: listed({"cifar10": ours(args.folder / "cifar10", 300, "--max-size", "250KB")}),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("rivals", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--sets", nargs="+", default=SETS)
    sides = {"mobile_probe": 288, "mobile": 224, "fixed_net": None}
    parser.add_argument("--sides", type=json.loads, default=sides, help="each rival's largest that meets 2 ms")
    latencies = {"mobile_probe": 1.75, "mobile": 1.92}
    parser.add_argument("--latencies", type=json.loads, default=latencies, help="at those, on the quiet machine")
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
