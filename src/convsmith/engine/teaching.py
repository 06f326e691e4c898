"""Under a limit, a large pretrained network that can't be delivered may still teach the small one."""

import io
from dataclasses import replace

import numpy as np

from convsmith.core.backbones import TEACHERS
from convsmith.core.trial import Fidelity, Trial
from convsmith.engine.context import PlanningContext
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.jobs import Job
from convsmith.engine.parameters import TEACHER_SHARE
from convsmith.families import family_of
from convsmith.families.base import Bounds
from convsmith.spaces.pretrained import PretrainedSpace
from convsmith.store import TEACHER_FEATURES, write_atomically
from convsmith.workers.tasks import Task, TaskError

_LEAST_SIDE = 98
_LEAST_COVER = 0.3  # of the images


def teacher_for(context: PlanningContext, seconds: float) -> Trial | None:
    """The largest that can look at every image in its share of the seconds, or a small one that sees enough."""
    if TEACHERS[0] not in context.backbones:
        return None
    problem, images, seconds = context.data.problem, len(context.data.rows), TEACHER_SHARE * seconds
    least = PretrainedSpace(problem, TEACHERS[:1]).complete({f"{TEACHERS[0]}.resolution": _LEAST_SIDE}).candidate
    ladder = family_of(least).ladder(least, Bounds(problem, images, context.backbones))
    sharp = [rung for rung in ladder if rung.architecture.input_shape(problem.shape).area >= 0.9 * _LEAST_SIDE**2]
    fidelity = context.among(1, Fidelity(2))
    jobs = [Job(context, "finish", rung, fidelity) for rung in sharp or [least]]
    if jobs[0].seconds_for(_LEAST_COVER * images) > seconds:
        return None
    job = [jobs[0], *(job for job in jobs if job.most_seconds <= seconds)][-1]
    trial = job.trial(seconds, "It teaches the small network.")
    val_images = max(3 * problem.classes, 300, round(job.images_in(seconds) / 6))
    return replace(trial, fidelity=replace(trial.fidelity, val_images=val_images))


def worth_distilling(context: PlanningContext, dispatcher: Dispatcher, student: Trial, seconds: float) -> bool:
    """Compute the teacher's features, once in a run. They are used if it does better than the student has so far."""
    store = dispatcher.history.store
    if store.get("teacher") is None:
        if (teacher := teacher_for(context, seconds)) is None:
            return False
        arguments = context.data, context.assignment(teacher, np.inf)
        task = Task("convsmith.training.trial:teach", arguments, 60 + 5 * context.expected_seconds(teacher))
        try:
            result, teacher_features = dispatcher.wait_for(dispatcher.worker_pool.submit(task), "finish")
        except TaskError as error:
            dispatcher.listener.note(f"Going on without a teacher: {error}")
            return False
        np.savez(buffer := io.BytesIO(), **vars(teacher_features))
        write_atomically(store.folder / TEACHER_FEATURES, buffer.getvalue())
        store.set(teacher={"architecture": teacher.architecture, "score": result.score, "merit": result.merit})
    return bool(store.get("teacher")["merit"] > student.merit)
