"""Recover a planted network: `python benchmarks/planted.py repaired|new|noise|paper`.

`repaired` searches 259 structures for each narrow teacher that the settings were tuned on, training a third of them.
`new` draws five other teachers. `noise` repeats the first teacher with noise on its outputs. `paper` is the
experiment as the Q paper describes it, at `--scale`.
"""

import argparse
import re
import tempfile
from itertools import product
from random import Random

from harness import commit, print_table, saved
from papers import PAPER_TRIALS

import convsmith

TEACHERS = (
    "Conv(4,3,1) Conv(4,3,1) Pool(3,2)",
    "Conv(4,5,1) Pool(2,2)",
    "Conv(4,4,1) Pool(5,3)",
    "Conv(4,3,1) Pool(2,2) Conv(4,3,1)",
    "Pool(2,2) Conv(4,3,1)",
    "Conv(4,5,1) Conv(4,3,1) Pool(2,2)",
    "Conv(4,5,1) Conv(4,4,1) Pool(3,2)",
    "Conv(4,5,1) Pool(3,2)",
    "Conv(4,3,1) Conv(4,4,1) Pool(3,2)",
    "Pool(2,2) Conv(4,5,1) Conv(4,5,1)",
    "Pool(3,2) Conv(4,3,1)",
    "Conv(4,4,1) Conv(4,3,1) Pool(5,3)",
)
PAPER_TEACHER = "Conv(64,3,1) Conv(32,3,1) Pool(3,2)"
SPACE_SIZE = 1 + 6 + 6**2 + 6**3

REPAIRED = {
    "space": "qpaper",
    "strategy": "qlearning",
    "trials": SPACE_SIZE // 3,
    "layers": {"filters": [16], "depth": 3},  # a student as narrow as its teacher gets stuck
    "recipe": {"batch": 128, "rate": 0.15, "shift": 0, "label_smoothing": 0, "weight_decay": 0},
    # A student with a larger kernel or a spare layer can copy the teacher as well, so size has to cost something.
    "plan": {
        "parsimony": 0.03,
        "parsimony_by": "params",
        "find_epochs": 2.5,
        "finish_epochs": 0.01,
        "tune_ratio": 0,
        "adapt": False,
        "grow": False,
        "stop_hopeless": False,
    },
    "val_fraction": 0.1,
    "metric": "accuracy",
}


def new_teachers(seed):
    """Of the form of the others: two or three layers, of which one is a pool."""
    layers = "Conv(4,3,1)", "Conv(4,4,1)", "Conv(4,5,1)", "Pool(2,2)", "Pool(3,2)", "Pool(5,3)"
    every = (" ".join(own) for depth in (2, 3) for own in product(layers, repeat=depth))
    return Random(seed).sample([text for text in every if text.count("Pool") == 1 and text not in TEACHERS], 5)


def structure(architecture):
    """Layer types, order, kernels and pools. Widths can't be recovered."""
    return re.sub(r"Conv\(\d+,(\d+),1\)", r"Conv\1", architecture).replace("Softmax(4)", "").strip()


def run(teacher, planted, **options):
    with tempfile.TemporaryDirectory() as folder:
        planted = {"teacher": f"{teacher} Softmax(4)", **planted}
        shown = convsmith.search("planted", folder, planted=planted, test_fraction=0, progress=False, **options).show()
    found = sorted(
        (t for t in shown["trials"] if t["stage"] == "find" and t["score"] is not None), key=lambda t: -t["merit"]
    )
    return {
        "best": structure(found[0]["architecture"]),
        "score": found[0]["score"],
        "next": [(structure(trial["architecture"]), trial["score"]) for trial in found[1:4]],
        "median": found[len(found) // 2]["score"],
        "greedy": structure(shown["greedy"]),
        "majority": shown["best"]["validation"]["majority_baseline"],
        "trials": len(found),
        "seconds": shown["seconds"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["repaired", "new", "noise", "paper"])
    parser.add_argument("--seed", type=int, default=2, help="that draws the new teachers")
    parser.add_argument("--scale", type=float, default=0.01, help="of the paper's version; 1 is its full size")
    parser.add_argument("--samples", type=int, default=64_000, help="for the repaired version")
    args = parser.parse_args()
    cases = {
        "repaired": [(teacher, 0.0) for teacher in TEACHERS],
        "new": [(teacher, 0.0) for teacher in new_teachers(args.seed)],
        "noise": [(TEACHERS[0], noise) for noise in (0.0, 0.1, 0.5)],
        "paper": [(PAPER_TEACHER, noise) for noise in (0.1, 0.01)],
    }[args.experiment]
    planted, options = {"samples": args.samples}, REPAIRED
    if args.experiment == "paper":
        plan = dict.fromkeys(("find_epochs", "finish_epochs"), max(1, round(10 * args.scale**0.25)))
        trials = max(2, round(PAPER_TRIALS["qpaper"] * args.scale))
        options = {"preset": "qpaper", "trials": trials, "plan": plan, "val_fraction": 100 / 5100}
        planted = {"side": round(32 * args.scale**0.2), "samples": 5100, "centred": False}
    rows = []
    for teacher, noise in cases:
        given = planted | {"noise": noise}
        row = saved(
            "planted",
            lambda t=teacher, g=given: run(t, g, **options),
            commit=commit(),
            teacher=teacher,
            trials=options["trials"],
            **given,
        )
        scores = (f"{100 * row[key]:.1f}" for key in ("score", "median", "majority"))
        rows.append((structure(teacher), noise, row["best"], row["greedy"], *scores, row["trials"]))
    print_table(("Teacher", "Noise", "Best trial", "Greedy policy", "Best %", "Median %", "Majority %", "Trials"), rows)


if __name__ == "__main__":
    main()
