"""Does a screening score rank finished sub-networks? `python benchmarks/screening.py FOLDER/flowers`.

A search of that space under 2 ms screens them. Twenty, spread evenly over its ranking, are healed on one
core each for 8 epochs, and scored on the test images.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from harness import commit, print_table, saved
from scipy.stats import spearmanr
from versus import ours

from convsmith.core.architecture import Architecture
from convsmith.core.config import Config
from convsmith.core.trial import Fidelity, Trial
from convsmith.core.work import Assignment
from convsmith.data.preparation import prepare
from convsmith.data.splits import TEST
from convsmith.engine.recipes import recipe_for
from convsmith.spaces.networks import Candidate
from convsmith.tasks import Classification

NETWORKS, EPOCHS = 20, 8


def finished(data, text):
    from convsmith.training.trial import run_trial

    def measure():
        candidate, images = Candidate(Architecture.parse(text), (("unfreeze", 0.7),)), np.count_nonzero(data.folds)
        recipe = recipe_for(candidate, 0, Config(), Classification("accuracy"), images, EPOCHS, ["mirror"])
        trial = Trial("finish", text, recipe, Fidelity(EPOCHS), 0, 0, 0)
        result = run_trial(data, Assignment(trial, 0, "accuracy", pause_after=1e9)).result
        return {"accuracy": result.score, "merit": result.merit}

    return saved("screening", measure, commit=commit(), network=text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    folder = parser.parse_args().folder
    log = ours(folder, 120, "--max-latency", "2ms", "--space", "subnetwork")["trials"]
    screened = sorted((merit, text, end) for stage, text, _, end, _, merit in log if stage == "find" and "Subn" in text)
    print(f"Screened in the first minute: {len({text for _, text, end in screened if end <= 60})}\n")
    merits, texts, _ = zip(
        *(screened[round(place)] for place in np.linspace(0, len(screened) - 1, NETWORKS)), strict=True
    )
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor() as processes:
        dataset = prepare(str(folder / "train"), Config(test=str(folder / "test")), Path(scratch))
        data, test = dataset.training_data(0), dataset.rows(TEST)
        rows = np.r_[test, data.rows]  # the test images take the validation split's place
        data = replace(data, rows=rows, labels=dataset.labels[rows], folds=np.r_[0 * test, data.folds.clip(min=1)])
        results = list(processes.map(partial(finished, data), texts))
    table = [(name, f"{spearmanr(merits, [r[name] for r in results]).statistic:.2f}") for name in results[0]]
    print_table(("Finished", "Spearman correlation"), table)


if __name__ == "__main__":
    main()
