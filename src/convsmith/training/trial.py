"""What a worker does with an assignment."""

import time
from dataclasses import replace

import numpy as np
import torch

from convsmith import metrics
from convsmith.core.trial import Result
from convsmith.core.work import Assignment, Lesson, Outcome, Pool
from convsmith.modules.network import to_bytes
from convsmith.training.distilling import principal_components
from convsmith.training.hardware import device
from convsmith.training.probe import fit_probe
from convsmith.training.scoring import symmetries_of
from convsmith.training.trainer import Trainer

_SYMMETRY_IMAGES = 400
_MACS_A_THREAD = 10**9  # with less in a step, threads spend their time waiting for each other


def run_trial(pool: Pool, job: Assignment) -> Outcome:
    began, deadline = time.monotonic(), _set_up(pool, job)
    try:
        outcome = (_probe if job.trial.family == "frozen" else _train)(pool, job, deadline)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise MemoryError(str(error)[:200] or "out of memory") from None
        raise
    return replace(outcome, result=replace(outcome.result, seconds=time.monotonic() - began))


def teach(pool: Pool, job: Assignment) -> tuple[Result, Lesson]:
    """How well a frozen backbone does, and what it sees in each image."""
    probe = fit_probe(pool, job, _set_up(pool, job))
    features = principal_components(probe.features, torch.from_numpy(pool.folds[probe.places] > 0))
    return _scored(probe.logits, pool.labels[: len(probe.logits)], job), Lesson(probe.places, features)


def _set_up(pool: Pool, job: Assignment) -> float | None:
    """Returns the deadline."""
    fidelity = job.trial.fidelity
    device()
    work = job.trial.macs * min(job.trial.recipe["batch"], len(pool.rows))
    torch.set_num_threads(min(fidelity.threads, 1 + work // _MACS_A_THREAD))
    return None if fidelity.seconds is None else time.monotonic() + fidelity.seconds


def _scored(logits: np.ndarray, labels: np.ndarray, job: Assignment) -> Result:
    score = metrics.score(metrics.softmax(logits.astype(np.float64)), labels, job.metric)
    merit = metrics.merit(logits, labels, job.metric) if job.smooth_score else score
    return Result("done", score, merit - job.handicap, len(labels))


def _sets_record(result: Result, job: Assignment) -> bool:
    return result.merit is not None and result.merit > job.record


def _probe(pool: Pool, job: Assignment, deadline: float | None) -> Outcome:
    began = time.monotonic()
    head, logits, places, _ = fit_probe(pool, job, deadline)
    result = _scored(logits, pool.labels[: len(logits)], job)
    result = replace(result, images=len(places), images_per_second=len(places) / (time.monotonic() - began))
    return Outcome(result, logits, to_bytes(head) if _sets_record(result, job) else None)


def _train(pool: Pool, job: Assignment, deadline: float | None) -> Outcome:
    """Fold 0 comes last, so that the weights which are kept never saw the validation split."""
    fidelity = job.trial.fidelity
    folds = [fold for fold in reversed(range(fidelity.folds)) if 0 < (pool.folds == fold).sum() < len(pool.folds)]
    all_logits, all_places = [], []
    for done, fold in enumerate(folds):
        val = np.flatnonzero(pool.folds == fold)[: fidelity.val_images]
        trainer = Trainer(pool, job, np.flatnonzero(pool.folds != fold), val)
        seconds = deadline and (deadline - time.monotonic()) / (len(folds) - done)
        if not trainer.run(seconds, job.pause_after if len(folds) == 1 else np.inf):
            return Outcome(Result(), checkpoint=trainer.checkpoint())
        all_logits.append(trainer.score_validation() if trainer.val_logits is None else trainer.val_logits)
        all_places.append(val)
    progress, logits = trainer.progress, all_logits[-1]
    result = replace(
        _scored(np.concatenate(all_logits), pool.labels[np.concatenate(all_places)], job),
        state="stopped" if progress.cut_short else "done",
        images=progress.step * trainer.batch,
        images_per_second=progress.step * trainer.batch / progress.seconds,
        curve=progress.curve[:: max(1, len(progress.curve) // 20)],
    )
    if not _sets_record(result, job):
        return Outcome(result)
    if job.check_symmetries:
        few = val[:_SYMMETRY_IMAGES]
        found = symmetries_of(trainer.network, trainer.images, few, pool.labels[few], logits[: len(few)])
        result = replace(result, symmetries=found)
    return Outcome(result, logits, to_bytes(trainer.network.state_dict()))
