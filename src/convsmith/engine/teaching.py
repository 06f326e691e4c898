"""Under a limit, a large network that can't be delivered may still teach the small one."""

from dataclasses import replace

import numpy as np

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES, TEACHERS
from convsmith.core.layers import Pretrained
from convsmith.core.trial import Fidelity, Trial
from convsmith.engine.context import PlanningContext, candidate_of
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.jobs import Job
from convsmith.engine.parameters import LIVE_TEACHING, TEACHER_SHARE, WIDE_TEACHER_SHARE
from convsmith.engine.standings import symmetries
from convsmith.families import FAMILIES, family_of
from convsmith.families.base import Bounds
from convsmith.spaces.pretrained import PretrainedSpace, backbone_layers
from convsmith.store import TEACHER_FEATURES, TEACHER_WEIGHTS, write_arrays, write_atomically
from convsmith.workers.tasks import Task, TaskError

_LEAST_SIDE = 98
_LEAST_COVER = 0.3  # of the images
_WIDENINGS = (3, 2, 1.5)


def pretrained_teacher(context: PlanningContext, seconds: float) -> Trial | None:
    """The largest that can look at every image in its share of the seconds, or a small one that sees enough."""
    problem, images, seconds = context.data.problem, len(context.data.rows), TEACHER_SHARE * seconds
    last_depth = Pretrained(TEACHERS[0], max(BACKBONES[TEACHERS[0]].cuts))  # the student learns only a few components
    least = PretrainedSpace(problem, TEACHERS).ending(
        backbone_layers(problem.shape, last_depth, _LEAST_SIDE), unfreeze=0.0
    )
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


def wide_teacher(context: PlanningContext, student: Trial, symmetric: list[str], seconds: float) -> Trial | None:
    """The student's own design, as wide as can be trained to near its best in its share of the seconds."""
    found, epochs, seconds = (
        candidate_of(student),
        FAMILIES[student.family].useful_repeats,
        WIDE_TEACHER_SHARE * seconds,
    )
    for wide in () if found.architecture.backbone else map(found.architecture.widened, _WIDENINGS):
        if context.bounds.valid(wide) and wide != found.architecture:
            fidelity = context.among(1, Fidelity(2 * epochs))
            job = Job(context, "finish", found._replace(architecture=wide), fidelity, symmetric)
            if job.seconds_for(epochs * context.train_images) <= seconds:
                return job.trial(seconds, "It teaches the small network.")
    return None


def worth_distilling(context: PlanningContext, dispatcher: Dispatcher, student: Trial, seconds: float) -> bool:
    """Prepare the teacher, once in a run. It is used if it does better than the student's design has so far."""
    history, store = dispatcher.history, dispatcher.history.store
    if store.get("teacher") is None:
        if TEACHERS[0] in context.backbones:
            trial = pretrained_teacher(context, seconds)
        else:
            trial = wide_teacher(context, student, symmetries(history), seconds)
        if trial is None:
            return False
        arguments = context.data, context.assignment(trial, -np.inf)
        task = Task("convsmith.training.trial:teach", arguments, 60 + 5 * context.expected_seconds(trial))
        try:
            result, teacher = dispatcher.wait_for(dispatcher.worker_pool.submit(task), "finish")
        except TaskError as error:
            dispatcher.listener.note(f"Going on without a teacher: {error}")
            return False
        write_arrays(
            store.folder / TEACHER_FEATURES, teacher.indices, teacher.features, teacher.axes, teacher.architecture
        )
        if teacher.weights:
            write_atomically(store.folder / TEACHER_WEIGHTS, teacher.weights)
        about = {"architecture": trial.architecture, "score": result.score, "merit": result.merit}
        store.set(teacher=about | {"family": trial.family, "macs": trial.macs})
    return bool(store.get("teacher")["merit"] > history.trials[student.parent or 0].merit)


def with_live_teaching(context: PlanningContext, teacher: dict[str, object], student: Trial) -> Trial:
    """The teacher sees as many of each batch's augmented images as it can in its share of a step."""
    if not student.fidelity.distilled or "macs" not in teacher:  # a run of an earlier release kept only features
        return student
    kind, machine = FAMILIES[str(teacher["family"])], context.costs.machine
    speed = kind.images_per_second(Architecture.parse(str(teacher["architecture"])), teacher["macs"], machine)  # type: ignore[arg-type]
    own = FAMILIES[student.family].images_per_second(Architecture.parse(student.architecture), student.macs, machine)
    share = min(LIVE_TEACHING * speed * (3 if kind.iterative else 1) / own, 1)
    # A few images would cost a pass through all its layers, and change little.
    images = round(share * student.recipe["batch"]) if share >= 0.1 else 0
    return replace(student, fidelity=replace(student.fidelity, live_images=images))
