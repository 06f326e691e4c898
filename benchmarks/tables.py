"""The strategies on two tables of trained networks: `python benchmarks/tables.py FOLDER`.

FOLDER holds `macro_cifar10.csv` (NAS-Bench-Macro) and `nb201_cifar10.csv` (NAS-Bench-201). A search sees one
training seed's accuracy. The gap is the table's best mean accuracy less that of the network which the search picked.
"""

import argparse
import csv
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the seeds run side by side

import numpy as np
from harness import print_table, saved

import convsmith
from convsmith.strategies import STRATEGIES

TABLES = ("macro", "nb201")


@cache
def read_table(path):
    with path.open() as file:
        return {
            row["code"]: [float(row[f"acc_{i}"]) for i in range(3) if row[f"acc_{i}"]] for row in csv.DictReader(file)
        }


def gap(job):
    path, strategy, trials, seed, settings = job
    table = read_table(path)
    length = len(next(iter(table)))
    space = {f"position{i}": sorted({code[i] for code in table}) for i in range(length)}

    def accuracy(point):
        runs = table["".join(point.values())]
        return runs[seed % len(runs)]

    found = convsmith.optimize(accuracy, space, strategy=strategy, trials=trials, seed=seed, **settings)
    return max(sum(runs) / len(runs) for runs in table.values()) - float(np.mean(table["".join(found.best.values())]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument(
        "--strategies", nargs="+", default=[name for name in STRATEGIES if name not in ("grid", "starts")]
    )
    args = parser.parse_args()
    rows = []
    with ProcessPoolExecutor() as pool:
        for strategy in args.strategies:
            for trials in (50, 100) if strategy == "bayes" else (100,):
                means = []
                for table in TABLES:
                    jobs = [
                        (args.folder / f"{table}_cifar10.csv", strategy, trials, seed, {}) for seed in range(args.seeds)
                    ]
                    key = {"table": table, "strategy": strategy, "trials": trials, "seeds": args.seeds}
                    means.append(
                        np.mean(saved("tables", lambda jobs=jobs: [round(g, 4) for g in pool.map(gap, jobs)], **key))
                    )
                rows.append(
                    (f"`{strategy}`", trials, *(f"{mean:.3f}" for mean in means), f"{np.prod(means) ** 0.5:.3f}")
                )
    print_table(("Strategy", "Trials", *TABLES, "Geometric mean"), rows)


if __name__ == "__main__":
    main()
