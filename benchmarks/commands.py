"""Every command and its Python twin, from a cold start: `python benchmarks/commands.py SCRATCH PHOTO_FOLDER`.

The inputs are crops of the photographs, made in SCRATCH. `reading.py` can share that folder.
"""

import argparse
import shutil
import sys
import tempfile
from collections import defaultdict
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import CONVSMITH, print_table, saved, timed
from reading import photographs, small_files

from convsmith.store import Store

SIZES = {"small": (100, 30, 10), "usual": (10_000, 3000, None), "large": (100_000, 30_000, 30)}  # files, trials, budget
NETWORK = "Unit(16,3,1,2) Unit(32,3,1,2) GlobalMax Softmax(10)"
PLAIN_PREDICT = """
import os, sys, torch, convsmith
from torchvision import datasets, transforms
model = convsmith.load(sys.argv[1]).module()
files = datasets.ImageFolder(sys.argv[2], transforms.PILToTensor())
with torch.no_grad():
    for images, _ in torch.utils.data.DataLoader(files, 64, num_workers=os.cpu_count()):
        model(images.permute(0, 2, 3, 1).float())
"""


def with_many_trials(run, copy, count):
    if not copy.exists():
        with Store(shutil.copytree(run, copy)) as store:
            trials = store.trials()
            found = [trial for trial in trials if trial.stage == "find"]
            for number in range(len(trials) + 1, count + 1):
                trial = found[number % len(found)]
                result = replace(trial.result, score=trial.result.score * (1 - number * 7919 % 1000 / 5000))
                store.save(replace(trial, id=number, result=result, ended=number, latency_ms=0.1 + number % 97 / 50))
    return copy


def quick_cases(run, long_run, files):
    """The command's arguments, and the same in Python."""
    load, load_long = (f"convsmith.load({str(folder)!r})" for folder in (run, long_run))
    return {
        "show": (["show", long_run], f"{load_long}.show()"),
        "report": (["report", long_run], f"{load_long}.report()"),
        "inspect": (["inspect", files], f"convsmith.inspect({str(files)!r})"),
        "predict": (["predict", run, files], f"{load}.predict(list(Path({str(files)!r}).rglob('*.png')))"),
        "evaluate": (["evaluate", run, files], f"{load}.evaluate({str(files)!r})"),
    }


def training_cases(files, budget):
    """Each goes on from the one before, in a folder for the commands and one for Python."""
    limit = ["--budget", budget]
    return {
        "search": (
            ["search", files, "--out", "a", "--no-pretrained", *limit],
            f"convsmith.search({str(files)!r}, 'b', pretrained=False, budget={budget})",
        ),
        "resume": (["resume", "a", *limit], f"convsmith.resume('b', budget={budget})"),
        "export": (
            ["export", "a", "--trial", 1, "--out", "c", *limit],
            f"convsmith.load('b').export(1, 'd', budget={budget})",
        ),
        "train": (
            ["train", NETWORK, files, "--out", "e", *limit],
            f"convsmith.train({NETWORK!r}, {str(files)!r}, 'f', budget={budget})",
        ),
    }


def seconds(*command):
    """The best of two, if it is quick."""
    first = timed(*command)[1]["seconds"]
    return first if first > 5 else min(first, timed(*command)[1]["seconds"])


def both(arguments, twin):
    python = (sys.executable, "-c", f"import convsmith; from pathlib import Path; {twin}")
    return [seconds(*CONVSMITH, *arguments), seconds(*python)]


def trainings(files, budget):
    with tempfile.TemporaryDirectory(dir=files.parent) as folder, chdir(folder):
        return {name: both(*case) for name, case in training_cases(files, budget).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    args = parser.parse_args()
    scratch, photos = args.scratch.resolve(), photographs(args.photos)
    usual, run = small_files(scratch, photos, SIZES["usual"][0]), scratch / "run"
    if not run.exists():
        timed(*CONVSMITH, "search", usual, "--out", run, "--budget", "20s", "--no-pretrained")

    rows = defaultdict(dict)
    for size in args.sizes:
        count, trials, budget = SIZES[size]
        files, long_run = small_files(scratch, photos, count), with_many_trials(run, scratch / f"run-{trials}", trials)
        for name, case in quick_cases(run, long_run, files).items():
            rows[name][size] = saved("commands", partial(both, *case), case=name, size=size)
        if budget:
            for name, pair in saved("commands", partial(trainings, files, budget), case="training", size=size).items():
                rows[name][size] = pair
        print(f"The report of {trials:,} trials takes {(long_run / 'report.html').stat().st_size / 1e6:.1f} MB.")
    print_table(
        ("Seconds: command / Python", *args.sizes),
        [(name, *(" / ".join(map(str, row.get(size, ()))) for size in args.sizes)) for name, row in rows.items()],
    )

    one = next(usual.rglob("*.png"))
    others = {
        "--help": partial(seconds, *CONVSMITH, "search", "--help"),
        "predict, one image": partial(
            both, ["predict", run, one], f"convsmith.load({str(run)!r}).predict({str(one)!r})"
        ),
        "PyTorch and a DataLoader, usual size": partial(seconds, sys.executable, "-c", PLAIN_PREDICT, run, usual),
    }
    print_table(("", "Seconds"), [(name, saved("commands", measure, case=name)) for name, measure in others.items()])


if __name__ == "__main__":
    main()
