"""The strategies, and Optuna's, on tables of networks: `python benchmarks/tables.py FOLDER`.

FOLDER holds `macro_cifar10.csv` (NAS-Bench-Macro) and `nb201_cifar10.csv` (NAS-Bench-201), of which a search sees one
training seed's accuracy. The other tables are those that subnetwork_tables.py has recorded. The gap is a table's best
mean score less that of the network which the search picked.
"""

import argparse
import csv
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import fmean, geometric_mean

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the seeds run side by side

import optuna
from harness import RESULTS, commit, print_table, saved

import convsmith

SAMPLERS = {"tpe": optuna.samplers.TPESampler, "gp": optuna.samplers.GPSampler}
# Only a strategy with no schedule has a shorter search as the start of a longer one.
TRIALS = {"bayes": (35, 50, 100), "tpe": (35, 100), "gp": (35, 50)}
TRIALS |= dict.fromkeys(("qlearning", "hybrid", "evolution", "progressive", "controller", "random"), (100,))
_SMALLEST_GAP = 0.01  # in the geometric mean, or one solved table would decide it


@cache
def read_table(path):
    """Each point's scores."""
    with path.open() as file:
        rows = list(csv.DictReader(file))
    if "score" in rows[0]:
        return {tuple(row.values())[:-1]: [float(row["score"])] for row in rows}
    return {tuple(row["code"]): [float(row[f"acc_{i}"]) for i in range(3) if row[f"acc_{i}"]] for row in rows}


def by_optuna(sampler, score, space, trials):
    """A repeat is free, as ours never repeat. It gives up after three times as many draws."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study, tried = optuna.create_study(direction="maximize", sampler=sampler), {}
    while len(tried) < trials and len(study.get_trials(deepcopy=False)) < 3 * trials:
        trial = study.ask()
        point = {name: trial.suggest_categorical(name, options) for name, options in space.items()}
        study.tell(trial, tried.setdefault(tuple(point.values()), (point, score(point)))[1])
    return list(tried.values())


def gaps(job):
    """After each number of trials."""
    path, strategy, counts, seed = job
    table = read_table(path)
    space = {f"position{place}": sorted(set(options)) for place, options in enumerate(zip(*table, strict=True))}

    def score(point):
        runs = table[tuple(point.values())]
        return runs[seed % len(runs)]

    if strategy in SAMPLERS:
        tried = by_optuna(SAMPLERS[strategy](seed=seed), score, space, max(counts))
    else:
        tried = convsmith.optimize(score, space, strategy=strategy, trials=max(counts), seed=seed).trials
    best, picks = max(map(fmean, table.values())), (max(tried[:count], key=lambda own: own[1]) for count in counts)
    return [round(best - fmean(table[tuple(point.values())]), 4) for point, _ in picks]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--strategies", nargs="+", default=TRIALS, choices=TRIALS)
    args = parser.parse_args()
    paths = {name: args.folder / f"{name}_cifar10.csv" for name in ("macro", "nb201")}
    paths |= {path.stem: path for path in sorted(RESULTS.glob("tables/*.csv"))}
    rows = []
    with ProcessPoolExecutor() as pool:
        for strategy in args.strategies:
            columns = []
            for name, path in paths.items():
                jobs = [(path, strategy, TRIALS[strategy], seed) for seed in range(args.seeds)]
                key = {"table": name, "strategy": strategy, "seeds": args.seeds}
                key["version"] = optuna.__version__ if strategy in SAMPLERS else commit()
                by_seed = saved("tables", lambda jobs=jobs: list(pool.map(gaps, jobs)), **key)
                columns.append(map(fmean, zip(*by_seed, strict=True)))
            for trials, *means in zip(TRIALS[strategy], *columns, strict=True):
                overall = geometric_mean(max(mean, _SMALLEST_GAP) for mean in means)
                rows.append((f"`{strategy}`", trials, *(f"{mean:.2f}" for mean in (*means, overall))))
    print_table(("Strategy", "Trials", *paths, "Geometric mean"), rows)


if __name__ == "__main__":
    main()
