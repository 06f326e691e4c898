"""The scheduler's error in the simulator, with each set left out of the priors in turn.

    python benchmarks/planner.py OUT.json [SEEDS]

Results are saved as they come, and not made twice.
"""

import json
import sys
from itertools import product
from pathlib import Path

import numpy as np
from priors import fit
from recorded import SETS
from simulator import World, simulate

from convsmith.engine.forecast import PRIORS

BUDGETS = (30, 120, 600)
FIRST_SEED = 100  # the parameters were chosen on lower ones
JUDGED = [name for name in SETS if name != "mnist"]


def leave_out(name):
    PRIORS.update(fit([other for other in SETS if other != name], rounds=25))


def main(path, seeds=8):
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in JUDGED:
        runs = {f"{name} {budget} {seed}": (budget, seed) for budget, seed in product(BUDGETS, range(seeds))}
        if runs.keys() - results.keys():
            leave_out(name)
        for key in sorted(runs.keys() - results.keys()):
            budget, seed = runs[key]
            run = simulate(World(name, seed=FIRST_SEED + seed), budget=budget)
            results[key] = {"error": max(run.error, 1e-3), "seconds": run.seconds}
            path.write_text(json.dumps(results))
    errors = np.array([[[results[f"{n} {b} {s}"]["error"] for s in range(seeds)] for b in BUDGETS] for n in JUDGED])
    print(f"{'Error, %':16}", *(f"{budget:>6}s" for budget in BUDGETS))
    for name, row in [
        *zip(JUDGED, errors.mean(2), strict=True),
        ("geometric mean", np.exp(np.log(errors.mean(2)).mean(0))),
    ]:
        print(f"{name:16}", *(f"{100 * error:7.2f}" for error in row))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
