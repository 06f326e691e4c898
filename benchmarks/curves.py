"""Learning curves of every family of networks on real data, for the planner's simulator.

python benchmarks/curves.py WORK NAME=DATA ...   decode training data into WORK
python benchmarks/curves.py WORK                 record what WORK lacks, and write curves.json
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import pickle
import sys
import time
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path
from random import Random
from typing import NamedTuple

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

from convsmith import metrics
from convsmith.core.architecture import Architecture
from convsmith.core.backbones import DEFAULTS
from convsmith.core.config import Config
from convsmith.core.layers import Pretrained, Softmax
from convsmith.core.trial import Fidelity, Trial
from convsmith.core.work import Assignment
from convsmith.data.dataset import INDEX, Dataset
from convsmith.data.preparation import prepare
from convsmith.engine.recipes import recipe_for
from convsmith.spaces.networks import Candidate
from convsmith.spaces.pretrained import backbone_layers
from convsmith.spaces.staged import ModernSpace
from convsmith.tasks import Classification, task_of

METHOD = (
    "benchmarks/curves.py. Each set's training data alone, decoded and split as a search does it. One seed. Sets under "
    "1,000 images: the mean of 3 rotated folds. Trained networks: a whole schedule for each record, with the default "
    "recipe and no test-time augmentation. Frozen: heads fitted on at most 10,000 images. Ensembles: the mean of "
    "temperature-scaled logits. Their members and temperatures are chosen on the images that score them."
)
MOST_EPOCHS = {"scratch": 200, "fine-tuned": 50}
FINE_TUNED = (*(("resnet18", 3, side) for side in (64, 96, 128)), ("resnet18", 4, 128), ("mobilenetv4_small", 4, 128))
HEAD_IMAGES = (150, 600, 1800, 10_000)


class Job(NamedTuple):
    name: str
    family: str
    architecture: str
    images: int = 0
    symmetries: tuple[str, ...] | None = ()  # None: find them


@cache
def folds_of(work, name):
    """The set's training data, once for each fold that is held out."""
    data = Dataset.load(work / name).training_data(0)
    rotations = []
    for fold in range(3 if len(data.rows) < 1000 else 1):
        order = (data.folds != fold).argsort(kind="stable")
        folds = (data.folds[order] - fold) % (data.folds.max() + 1)
        rotations.append(replace(data, rows=data.rows[order], labels=data.labels[order], folds=folds))
    return rotations


def metric_of(data):
    return Classification.default_metric(data.labels)


def assignment(job, data):
    architecture, metric, train = Architecture.parse(job.architecture), metric_of(data), int((data.folds > 0).sum())
    candidate = Candidate(architecture, (("unfreeze", float(job.family != "frozen")),))
    _, params, macs = architecture.cost(data.problem.shape)
    recipe = recipe_for(
        candidate, params, Config(), Classification(metric), train, job.images / train, job.symmetries or ()
    )
    trial = Trial("find", job.architecture, recipe, Fidelity(job.images / train), params, macs, 0.0)
    return Assignment(trial, 0, metric, check_symmetries=job.symmetries is None, pause_after=np.inf)


def trained(job, rotations):
    from convsmith.training.trial import run_trial

    outcomes = [run_trial(data, assignment(job, data)) for data in rotations[: 1 if job.symmetries is None else None]]
    images = round(np.mean([outcome.result.images for outcome in outcomes]))
    return [{"images": images, "logits": [o.logits for o in outcomes], "symmetries": outcomes[0].result.symmetries}]


def frozen(job, rotations):
    import torch

    from convsmith.core.recipe import Recipe
    from convsmith.modules.network import Network
    from convsmith.training.heads import fit_head
    from convsmith.training.probe import features_of, reading_order

    def read(data, images):
        order = reading_order(data, None)
        return np.concatenate([order[data.folds[order] == 0], order[data.folds[order] > 0][:images]])

    first = rotations[0]
    order = read(first, HEAD_IMAGES[-1])
    network = Network(Architecture.parse(job.architecture), first.problem)
    features = dict(zip(first.rows[order], features_of(network, first, order, Recipe(), None).cpu(), strict=True))
    train, records = int((first.folds > 0).sum()), []
    for images in sorted({min(images, train) for images in HEAD_IMAGES}):
        logits = []
        for data in rotations:
            order = read(data, images)
            known = torch.stack([features[row] for row in data.rows[order]])
            given = assignment(job, data)
            head = fit_head(
                data, order, known, task_of(data.problem, given.metric), given.trial.recipe["balance"], refit=False
            )
            logits.append(head.logits[data.folds[order] == 0])
        records.append({"images": images, "logits": logits})
    return records


def file_of(work, job):
    return work / job.name / f"{hashlib.sha256(repr(job).encode()).hexdigest()[:16]}.pickle"


def record(task):
    work, job = task
    if not file_of(work, job).exists():
        try:
            records = (frozen if job.family == "frozen" else trained)(job, folds_of(work, job.name))
        except Exception as error:  # the others are still worth having
            print(job, repr(error)[:300], file=sys.stderr, flush=True)
            return job
        partial = work / f"{os.getpid()}.partial"
        partial.write_bytes(pickle.dumps(records))
        partial.replace(file_of(work, job))
    return job


def results_of(work, job):
    return pickle.loads(file_of(work, job).read_bytes()) if file_of(work, job).exists() else []


def jobs_of(work, name):
    """The first finds the symmetries, which the other trained ones wait for."""
    data = folds_of(work, name)[0]
    problem, train, space = data.problem, int((data.folds > 0).sum()), ModernSpace(data.problem)
    first, *others = (space.complete(start).candidate.architecture for start in space.starts())
    others += [space.complete({}, Random(seed)).candidate.architecture for seed in range(6)]

    def pretrained(backbone, depth, side):
        return str(
            Architecture((*backbone_layers(problem.shape, Pretrained(backbone, depth), side), Softmax(problem.classes)))
        )

    jobs = [Job(name, "scratch", str(first), min(150_000, MOST_EPOCHS["scratch"] * train), None)]
    for backbone in DEFAULTS.values():
        sides = (56, 112, 168, 224) if backbone.patch else (backbone.sides[0], 128, 224)
        jobs += [Job(name, "frozen", pretrained(backbone.name, max(backbone.cuts), side)) for side in sides]
    jobs += [Job(name, "frozen", pretrained(*cut)) for cut in (("dinov2_small", 6, 112), ("resnet18", 3, 128))]
    for found in results_of(work, jobs[0]):
        lengths = (1500, 5000, 15_000, 50_000, 150_000, 400_000)
        wanted = [("scratch", first.widened(width), images) for width in (0.5, 1, 2, 4) for images in lengths]
        wanted += [("scratch", other, images) for other in others for images in (3000, 40_000)]
        wanted += [("fine-tuned", pretrained(*n), images) for n in FINE_TUNED for images in (600, 2500, 10_000, 40_000)]
        jobs += [
            Job(name, family, str(network), min(images, MOST_EPOCHS[family] * train), tuple(found["symmetries"]))
            for family, network, images in wanted
        ]
    return list(dict.fromkeys(jobs))


def record_all(work, names, processes, seconds):
    """In a random order, so that those which wait for the CPU overlap those which wait for a GPU. Long ones go last."""
    deadline = time.monotonic() + seconds
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        sent, waiting = set(), []
        while time.monotonic() < deadline:
            waiting = [result for result in waiting if not result.ready()]
            jobs = [job for name in names for job in jobs_of(work, name) if job not in sent]
            if not jobs and not waiting:
                return
            Random(0).shuffle(jobs)
            jobs.sort(key=lambda job: (job.symmetries is not None, job.images >= 2000 * MOST_EPOCHS.get(job.family, 1)))
            for job in jobs[: max(0, 8 * processes - len(waiting))]:
                sent.add(job)
                waiting.append(pool.apply_async(record, [(work, job)]))
            time.sleep(1)


def summary(work, name):
    rotations = folds_of(work, name)
    data, metric = rotations[0], metric_of(rotations[0])
    labels = [own.labels[own.folds == 0] for own in rotations]

    def scores(logits):
        pairs = [(own.astype(np.float64), truth) for own, truth in zip(logits, labels, strict=True)]
        return {
            "score": round(float(np.mean([metrics.score(metrics.softmax(x), y, metric) for x, y in pairs])), 4),
            "merit": round(float(np.mean([metrics.merit(x, y, metric) for x, y in pairs])), 4),
        }

    first, *jobs = jobs_of(work, name)
    found = [(job, result) for job in jobs for result in results_of(work, job)]
    records = [
        {"family": job.family, "architecture": job.architecture, "unfreeze": float(job.family != "frozen")}
        | {"images": result["images"], **scores(result["logits"]), "scored_on": sum(map(len, labels))}
        for job, result in found
    ]

    def best(family, count):
        """Each of another architecture."""
        ranked = sorted((i for i, r in enumerate(records) if r["family"] == family), key=lambda i: -records[i]["merit"])
        places = {}
        for place in ranked:
            places.setdefault(records[place]["architecture"], place)
        return list(places.values())[:count]

    def ensemble(members):
        def scaled(place):
            pairs = zip(found[place][1]["logits"], labels, strict=True)
            return [metrics.inverse_temperature(x, y, metric) * x for x, y in pairs]

        return {"members": members} | scores([np.mean(fold, 0) for fold in zip(*map(scaled, members), strict=True)])

    leaders = [*best("scratch", 1), *best("fine-tuned", 1), *best("frozen", 1)]
    teams = [best("scratch", 2), best("scratch", 4), best("fine-tuned", 2), best("frozen", 2)]
    teams += [*map(list, combinations(leaders, 2)), leaders]
    return {
        "shape": list(data.problem.shape),
        "classes": data.problem.classes,
        "counts": np.bincount(data.labels).tolist(),
        "images": len(data.rows),
        "val_images": len(labels[0]),
        "metric": metric,
        "symmetries": [symmetry for result in results_of(work, first) for symmetry in result["symmetries"]],
        "records": records,
        "ensembles": [ensemble(members) for members in teams if len(members) > 1],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("sets", nargs="*", metavar="NAME=DATA")
    parser.add_argument("--processes", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop recording after this long")
    parser.add_argument("--note", default="", help="added to the method")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_suffix(".json"))
    options = parser.parse_args()
    for name, data in (text.split("=", 1) for text in options.sets):
        prepare(data, Config(test_fraction=0), options.work / name).save()
    if options.sets:
        return
    names = sorted(index.parent.name for index in options.work.glob(f"*/{INDEX}"))
    record_all(options.work, names, options.processes, options.seconds)
    missing = [job for name in names for job in jobs_of(options.work, name) if not file_of(options.work, job).exists()]
    gaps = f"{len(missing)} of the grid's jobs are not recorded. " * bool(missing)
    print(gaps)
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        sets = dict(zip(names, pool.starmap(summary, [(options.work, name) for name in names]), strict=True))
    text = json.dumps({"method": f"{METHOD} {gaps}{options.note}".strip(), "sets": sets}, separators=(",", ":"))
    for start in ('{"family"', '{"members"', *(f'"{name}":{{' for name in names)):
        text = text.replace(start, "\n" + start)
    options.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
