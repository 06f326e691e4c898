"""Each quick command and its Python twin, from a cold start: `python benchmarks/commands.py SCRATCH_FOLDER`.

SCRATCH_FOLDER is that of `reading.py`, whose small files this uses.
"""

import argparse
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from harness import CONVSMITH, print_table, saved, timed

from convsmith.store import Store

PLAIN_PREDICT = """
import os, sys, torch, convsmith
from torchvision import datasets, transforms
model = convsmith.load(sys.argv[1]).module()
files = datasets.ImageFolder(sys.argv[2], transforms.PILToTensor())
with torch.no_grad():
    for images, _ in torch.utils.data.DataLoader(files, 64, num_workers=os.cpu_count()):
        model(images.permute(0, 2, 3, 1).float())
"""


def with_many_trials(run, copy, count=3000):
    if not copy.exists():
        with Store(shutil.copytree(run, copy)) as store:
            trials = store.trials()
            found = [trial for trial in trials if trial.stage == "find"]
            for number in range(len(trials) + 1, count + 1):
                trial = found[number % len(found)]
                result = replace(trial.result, score=trial.result.score * (1 - number * 7919 % 1000 / 5000))
                store.save(replace(trial, id=number, result=result, ended=number, latency_ms=0.1 + number % 97 / 50))
    return copy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    scratch = parser.parse_args().scratch.resolve()
    files, run = scratch / "10000", scratch / "run"
    if not run.exists():
        timed(*CONVSMITH, "search", files, "--out", run, "--budget", "20s", "--no-pretrained")
    long_run, one = with_many_trials(run, scratch / "long-run"), next(files.rglob("*.png"))
    load = f"convsmith.load({str(run)!r})"
    cases = {
        "`--help`": (["search", "--help"], None),
        "`show`": (["show", run], f"{load}.show()"),
        "`show`, 3,000 trials": (["show", long_run], f"convsmith.load({str(long_run)!r}).show()"),
        "`predict`, 1 image": (["predict", run, one], f"{load}.predict([{str(one)!r}])"),
        "`predict`, 10,000 files": (
            ["predict", run, files],
            f"{load}.predict(list(Path({str(files)!r}).rglob('*.png')))",
        ),
        "`evaluate`, 10,000 files": (["evaluate", run, files], f"{load}.evaluate({str(files)!r})"),
        "`inspect`, 10,000 files": (["inspect", files], f"convsmith.inspect({str(files)!r})"),
        "`report`, 3,000 trials": (["report", long_run], f"convsmith.load({str(long_run)!r}).report()"),
    }

    def seconds(name, *command):
        return saved("commands", lambda: min(timed(*command)[1]["seconds"] for _ in range(2)), case=name)

    rows = []
    for name, (arguments, twin) in cases.items():
        python = twin and seconds(
            f"{name} in Python", sys.executable, "-c", f"import convsmith; from pathlib import Path; {twin}"
        )
        rows.append((name, seconds(name, *CONVSMITH, *arguments), python or ""))
    rows.append(
        (
            "PyTorch and a DataLoader, 10,000 files",
            "",
            seconds("plain", sys.executable, "-c", PLAIN_PREDICT, run, files),
        )
    )
    print_table(("Seconds", "Command", "Python"), rows)
    print(f"The report of 3,000 trials takes {(long_run / 'report.html').stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
