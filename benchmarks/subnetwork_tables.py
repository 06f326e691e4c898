"""Record tables for tables.py from the sub-network space: `python benchmarks/subnetwork_tables.py FOLDER SET...`.

Each holds the screening merit, in percent, of every choice of resolution, last blocks, taps and pooling for
MobileNetV3-small under one limit on the arithmetic. `convsmith.compare_strategies` reads them too.
"""

import argparse
import csv
import tempfile
from functools import cache
from itertools import product
from pathlib import Path

from harness import RESULTS
from versus import split_of

from convsmith.core.backbones import BACKBONES
from convsmith.core.config import Config
from convsmith.core.layers import POOLINGS
from convsmith.data.preparation import prepare
from convsmith.spaces.subnetworks import SubnetworkSpace
from convsmith.tasks import task_of
from convsmith.training.screening import Screen, held_out_outputs

NAME, IMAGES, MOST_MACS = "mobilenetv3_small", 300, 12e6
DECISIONS = {
    f"{NAME}.resolution": (80, 96, 112),
    **{
        f"{NAME}.block{place}": ("kept", "halved", "skipped")[: 2 + BACKBONES[NAME].blocks[place].residual]
        for place in range(6, 11)
    },
    "taps": (1, 2, 3),
    "pooling": POOLINGS,
}


def record(source, target):
    with tempfile.TemporaryDirectory() as scratch:
        data = prepare(str(source), Config(test_fraction=0), Path(scratch)).training_data(0)
        space = SubnetworkSpace(data.problem, [NAME], lambda found: found.cost(data.problem.shape).macs <= MOST_MACS)
        screen, task = Screen(data, IMAGES, "float32"), task_of(data.problem, "accuracy")
        truth, folds = data.truth[screen.sample], data.folds[screen.sample]

        @cache
        def merit(architecture):
            outputs = held_out_outputs(screen.features(architecture), task.dense(truth), truth, folds, 0)
            return round(100 * task.merit(outputs, truth), 3)

        rows = [
            (*values, merit(space.complete(dict(zip(DECISIONS, values, strict=True))).candidate.architecture))
            for values in product(*DECISIONS.values())
        ]
    with target.open("w", newline="") as file:
        csv.writer(file).writerows([(*DECISIONS, "score"), *rows])
    print(target.name, len(rows), "rows of", merit.cache_info().currsize, "networks")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", nargs="+")
    args = parser.parse_args()
    (RESULTS / "tables").mkdir(parents=True, exist_ok=True)
    for name in args.sets:
        if not (target := RESULTS / "tables" / f"{name}.csv").exists():
            record(split_of(args.folder / name, "train"), target)


if __name__ == "__main__":
    main()
