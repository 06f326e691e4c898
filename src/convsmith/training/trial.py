"""What a worker does with an assignment."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from convsmith.core.architecture import Architecture
from convsmith.core.recipe import Recipe
from convsmith.core.trial import Result
from convsmith.core.work import (
    FAMILIAR_IMAGES,
    Assignment,
    DeviceError,
    ImageFeatures,
    Outcome,
    Teacher,
    TrainingData,
    useful_threads,
)
from convsmith.families import FAMILIES
from convsmith.families.local import Attended
from convsmith.modules.network import to_bytes
from convsmith.runtime.familiar import map_statistics
from convsmith.tasks import task_of
from convsmith.training.attending import fit_attention
from convsmith.training.distilling import principal_axes, projected, trained_teacher
from convsmith.training.hardware import hardware
from convsmith.training.images import images_of
from convsmith.training.probe import features_of, fit_probe, passes
from convsmith.training.scoring import symmetries_of
from convsmith.training.trainer import Trainer

_NO_MEMORY = re.compile("allocate memory|out of memory|ALLOC(ATION)?_FAILED")
_SYMMETRY_IMAGES = 400
_MOST_KEPT_VALUES, _WIDEST_FEATURES = 2**25, 8192


def run_trial(data: TrainingData, job: Assignment) -> Outcome:
    with named_faults():
        deadline = _set_up(data, job)
        began = time.monotonic()
        outcome = (_train if FAMILIES[job.trial.family].iterative else _probe)(data, job, deadline)
    return replace(outcome, result=replace(outcome.result, seconds=time.monotonic() - began))


def teach(data: TrainingData, job: Assignment) -> tuple[Result, Teacher]:
    """How well a large network does, and what it sees in each image. One from scratch is trained first."""
    with named_faults():
        deadline, text, weights = _set_up(data, job), job.trial.architecture, None
        if FAMILIES[job.trial.family].iterative:
            outcome = _train(data, replace(job, pause_after=math.inf), deadline)
            result, weights, indices = outcome.result, outcome.weights, np.arange(len(data.rows))
            network = trained_teacher(text, weights, data.problem)
            features = features_of(network, data, indices, Recipe(**job.trial.recipe), None)
            indices = indices[: len(features)]
        else:
            _, logits, indices, features, _ = fit_probe(data, job, deadline)
            result = scored(data, logits, np.arange(len(logits)), job)
        axes = principal_axes(features[torch.from_numpy(data.folds[indices] > 0)])
        return result, Teacher(
            indices, projected(features, axes).half().cpu().numpy(), axes.cpu().numpy(), text, weights
        )


@contextmanager
def named_faults() -> Iterator[None]:
    """Tell the faults after which a worker must be replaced from those of one candidate."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
            raise MemoryError(str(error)[:200] or "out of memory") from None
        if isinstance(error, torch.AcceleratorError) or not hardware().works():
            raise DeviceError(str(error).partition("\n")[0]) from None
        raise


def _set_up(data: TrainingData, job: Assignment) -> float | None:
    """Returns the deadline. Later trials gain from an upload too, so it moves this one's, up to the stage's cut-off."""
    began, fidelity = time.monotonic(), job.trial.fidelity
    hardware()
    work = job.trial.macs * min(job.trial.recipe["batch"], len(data.rows))
    architecture = Architecture.parse(job.trial.architecture)
    torch.set_num_threads(min(fidelity.threads, useful_threads(work, architecture.is_depthwise)))
    images = images_of(data, architecture.input_shape(data.problem.shape))
    if fidelity.seconds is None:
        images.upload(math.inf)
        return None
    images.upload(min(job.spare_seconds, fidelity.seconds) + fidelity.seconds / 4)
    return fidelity.seconds + min(time.monotonic(), began + job.spare_seconds)


def scored(data: TrainingData, logits: np.ndarray, indices: np.ndarray, job: Assignment) -> Result:
    task, truth = task_of(data.problem, job.metric), data.truth[indices]
    score = task.score(logits, truth)
    merit = task.merit(logits, truth) if job.smooth_score else score
    return Result("done", score, merit - job.complexity_penalty, len(truth))


def _sets_record(result: Result, job: Assignment) -> bool:
    return result.merit is not None and result.merit > job.record


def _probe(data: TrainingData, job: Assignment, deadline: float | None) -> Outcome:
    began = time.monotonic()
    fit = fit_attention if job.trial.family == Attended.name else fit_probe
    head, logits, indices, features, views_dropped = fit(data, job, deadline)
    result = replace(scored(data, logits, np.arange(len(logits)), job), views_dropped=views_dropped)
    speed = 0 if job.known else len(indices) * len(job.trial.test_time_flips) / (time.monotonic() - began)
    result = replace(result, images=len(indices), images_per_second=speed)
    weights = to_bytes(head) if _sets_record(result, job) else None
    return Outcome(result, logits, weights, features=_packed(data, indices, features))


def _packed(data: TrainingData, indices: np.ndarray, features: torch.Tensor) -> ImageFeatures:
    kept = max(FAMILIAR_IMAGES, _MOST_KEPT_VALUES // features.shape[1])
    return ImageFeatures(data.rows[indices[:kept]], features[:kept].clamp(-6e4, 6e4).half().cpu().numpy())


def _sample_of_features(trainer: Trainer, images_trained: int) -> ImageFeatures | None:
    """For telling unfamiliar images, at a small share of the training's cost. The least trained on come first."""
    data, network = trainer.data, trainer.network
    indices = np.arange(min(len(data.rows), int(np.clip(images_trained / 20, FAMILIAR_IMAGES / 4, FAMILIAR_IMAGES))))
    if network.early:
        first = network.layers[: network.early]
        with torch.no_grad():
            maps = passes(network, first, data, indices, trainer.recipe)
            found = np.concatenate([map_statistics(own.float().cpu().numpy()) for own in maps])
        return ImageFeatures(data.rows[indices], found, early=True)
    if len(network.layers) == 1 or network.layers[-1].in_features > _WIDEST_FEATURES:  # type: ignore[operator]
        return None
    return _packed(data, indices, features_of(network, data, indices, trainer.recipe, None))


def _train(data: TrainingData, job: Assignment, deadline: float | None) -> Outcome:
    """Fold 0 comes last, so that the weights which are kept never saw the validation split."""
    fidelity = job.trial.fidelity
    folds = [fold for fold in reversed(range(fidelity.folds)) if 0 < (data.folds == fold).sum() < len(data.folds)]
    all_logits, all_indices = [], []
    for done, fold in enumerate(folds):
        val = np.flatnonzero(data.folds == fold)[: fidelity.val_images]
        trainer = Trainer(data, job, np.flatnonzero(data.folds != fold), val)
        seconds = deadline and (deadline - time.monotonic()) / (len(folds) - done)
        if not trainer.run(seconds, job.pause_after if len(folds) == 1 else np.inf):
            return Outcome(Result(), checkpoint=trainer.checkpoint())
        all_logits.append(trainer.score_validation() if trainer.val_logits is None else trainer.val_logits)
        all_indices.append(val)
    progress, logits = trainer.progress, all_logits[-1]
    result = replace(
        scored(data, np.concatenate(all_logits), np.concatenate(all_indices), job),
        state="stopped" if progress.cut_short else "done",
        views_dropped=progress.views_dropped,
        images=progress.step * trainer.batch,
        images_per_second=(progress.step - progress.untimed_steps) * trainer.batch / progress.seconds,
        curve=progress.curve[:: max(1, len(progress.curve) // 20)],
    )
    if not _sets_record(result, job):
        return Outcome(result)
    if job.check_symmetries:
        few = val[:_SYMMETRY_IMAGES]
        found = symmetries_of(
            trainer.network, trainer.images, few, trainer.task, data.truth[few], logits[: len(few)], job.pass_share
        )
        result = replace(result, symmetries=found)
    outcome = Outcome(result, logits, to_bytes(trainer.network.state_dict()))
    if job.trial.stage != "finish":
        return outcome
    return replace(outcome, features=_sample_of_features(trainer, result.images), unrefitted=trainer.unrefitted())
