"""Do short trials predict the finished networks? `python benchmarks/ranking.py CIFAR10_NPZ`.

Twelve variations of the first candidate train briefly under three rules. Each is then widened to about the same cost
and trained for nine times as long. Every training has one core, and is scored on a quarter of the images.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from harness import print_table, saved
from scipy.stats import spearmanr

from convsmith.core.config import DataOptions
from convsmith.core.recipe import Recipe
from convsmith.core.trial import Fidelity, Trial
from convsmith.core.work import Assignment, Machine
from convsmith.data.preparation import prepare
from convsmith.engine.exploring import time_factor
from convsmith.families import FAMILIES
from convsmith.spaces.staged import ModernSpace

FIRST = {"resolution": 32, "stem": 1, "stages": 3, "width": 16, "growth": 2.0, "depth1": 1, "depth2": 1, "depth3": 1}
DEEP = {"depth2": 2, "depth3": 2, "residual1": True, "residual2": True, "residual3": True}
CHANGES = (
    {},
    {"depth1": 0, "depth2": 0, "depth3": 0},
    DEEP | {"depth1": 2},
    DEEP | {"depth1": 0},
    {"depth1": 0},
    {"stages": 2},
    {"stages": 4, "growth": 1.5, "depth4": 1, "head": "mean"},
    {"head": "mean"},
    {"stem": 2},
    {"down": "stride"},
    {"stages": 4, "depth1": 0},
    {"depth3": 0},
)
SECONDS, FINISHED_SECONDS, FINISHED_MACS = 5, 45, 24e6


def merit(data, network, epochs, seconds, mirror=False):
    from convsmith.training.trial import run_trial

    recipe, fidelity = (
        Recipe(batch=64, mirror=mirror).model_dump(),
        Fidelity(epochs, seconds, test_time_augmentation=True),
    )
    trial = Trial("find", str(network), recipe, fidelity, 0, 0, 0)
    return run_trial(data, Assignment(trial, 0, "accuracy", pause_after=1e9)).result.merit


def merits(data, changes):
    space, machine = ModernSpace(data.problem), Machine(training_macs=1)

    def cost(network):
        return 1 / FAMILIES["scratch"].images_per_second(network, network.cost(data.problem.shape).macs, machine)

    first, network = (space.complete(answers).candidate.architecture for answers in (FIRST, FIRST | changes))
    wide = min((network.widened(tenths / 10) for tenths in range(5, 60)), key=lambda w: abs(cost(w) - FINISHED_MACS))
    ways = {
        "Equal seconds": (network, 100, SECONDS),
        "Equal epochs": (network, 2, None),
        "The find stage's rule": (network, 100, SECONDS * time_factor(cost(network) / cost(first))),
        "finished": (wide, 100, FINISHED_SECONDS, True),
    }
    return {
        name: saved("ranking", partial(merit, data, *way), way=name, network=str(network)) for name, way in ways.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor() as processes:
        data = prepare(
            parser.parse_args().data, DataOptions(test_fraction=0, val_fraction=0.25), Path(folder)
        ).training_data(0)
        rows = list(processes.map(partial(merits, data), CHANGES))
    finished, table = [row.pop("finished") for row in rows], []
    for way in rows[0]:
        short = [row[way] for row in rows]
        regret = max(finished) - finished[short.index(max(short))]
        table.append((way, f"{spearmanr(short, finished).statistic:.2f}", f"{100 * regret:.1f}"))
    print_table(("Short trials", "Spearman correlation", "Points that its pick is behind the best"), table)


if __name__ == "__main__":
    main()
