"""Under a limit, a large pretrained network that can't be delivered may still teach the small one."""

import io

import numpy as np

from convsmith.core.backbones import TEACHERS
from convsmith.core.trial import Fidelity, Trial
from convsmith.engine.context import PlanningContext, candidate_of
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.sizing import ladder, largest_probe
from convsmith.spaces.pretrained import PretrainedSpace
from convsmith.store import TEACHER_FEATURES, write_atomically
from convsmith.workers.tasks import Task, TaskError

_SHARE = 0.15  # of the finish's time
_LEAST_SIDE = 98
_LEAST_COVER = 0.3  # of the images


def teacher_for(context: PlanningContext, seconds: float) -> Trial | None:
    """The largest that can look at every image in its share of the seconds, or a small one that sees enough."""
    if TEACHERS[0] not in context.backbones:
        return None
    images, threads = len(context.data.rows), context.most_threads
    rungs = ladder(context, PretrainedSpace(context.data.problem, TEACHERS[:1]).complete({}).candidate, _LEAST_SIDE)
    if _SHARE * seconds * context.images_per_second(rungs[0], threads) < _LEAST_COVER * images:
        return None
    probe = largest_probe(context, rungs, _SHARE * seconds, Fidelity(1, threads=threads), images)
    return context.trial("finish", candidate_of(probe), probe.fidelity)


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
