"""Under a limit, a large pretrained network that can't be delivered may still teach the small one."""

import io

import numpy as np

from convsmith.core.backbones import TEACHERS
from convsmith.core.trial import Fidelity, Trial
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.setting import Setting, candidate_of
from convsmith.engine.sizing import ladder, largest_probe
from convsmith.spaces.pretrained import PretrainedSpace
from convsmith.store import LESSON, write_atomically
from convsmith.workers.tasks import Task, TaskError

_SHARE = 0.15  # of the finish's time
_LEAST_SIDE = 98
_LEAST_COVER = 0.3  # of the images


def teacher_for(setting: Setting, seconds: float) -> Trial | None:
    """The largest that can look at every image in its share of the seconds, or a small one that sees enough."""
    if TEACHERS[0] not in setting.backbones:
        return None
    images, threads = len(setting.pool.rows), setting.most_threads
    rungs = ladder(setting, PretrainedSpace(setting.pool.problem, TEACHERS[:1]).complete({}).candidate, _LEAST_SIDE)
    if _SHARE * seconds * setting.images_per_second(rungs[0], threads) < _LEAST_COVER * images:
        return None
    probe = largest_probe(setting, rungs, _SHARE * seconds, Fidelity(1, threads=threads), images)
    return setting.trial("finish", candidate_of(probe), probe.fidelity)


def is_taught(setting: Setting, dispatcher: Dispatcher, pupil: Trial, seconds: float) -> bool:
    """Have a lesson made, once in a run. It is used if the teacher does better than the pupil has so far."""
    store = dispatcher.ledger.store
    if store.get("teacher") is None:
        if (teacher := teacher_for(setting, seconds)) is None:
            return False
        arguments = setting.pool, setting.assignment(teacher, np.inf)
        task = Task("convsmith.training.trial:teach", arguments, 60 + 5 * setting.expected_seconds(teacher))
        try:
            result, lesson = dispatcher.wait_for(dispatcher.crew.submit(task), "finish")
        except TaskError as error:
            dispatcher.listener.note(f"Going on without a teacher: {error}")
            return False
        np.savez(buffer := io.BytesIO(), **vars(lesson))
        write_atomically(store.folder / LESSON, buffer.getvalue())
        store.set(teacher={"architecture": teacher.architecture, "score": result.score, "merit": result.merit})
    return bool(store.get("teacher")["merit"] > pupil.merit)
