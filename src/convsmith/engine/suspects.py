"""Rank the training and validation images by how likely their labels are to be wrong."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from convsmith.core.trial import Fidelity, Trial
from convsmith.engine.context import PlanningContext, candidate_of
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.jobs import Job
from convsmith.engine.parameters import SUSPECTS_SHARE
from convsmith.engine.sharing import shares_features
from convsmith.spaces.networks import Candidate
from convsmith.store import SUSPECTS, write_arrays
from convsmith.workers.tasks import Task, TaskError

_UNTIMED_SECONDS = 300.0
_LATENESS = 0.04  # of the budget, that it may add to a run
_MEMORISING_EPOCHS = 20  # a network that trained for longer may agree with every label


@contextmanager
def ranking_suspects(context: PlanningContext, dispatcher: Dispatcher, members: list[Trial]) -> Iterator[None]:
    """From cross-validation that the search has done anyway, or else on a core that the export leaves idle."""
    history, count = dispatcher.history, len(context.data.rows)
    trials = [trial for trial in (*members, *history.leaders.values()) if history.has_weights(trial)]
    trials.sort(key=lambda trial: -trial.merit)
    if complete := [trial for trial in trials if trial.result.scored_on == count == len(history.logits(trial))]:
        yield
        _store(context, dispatcher, np.arange(count), history.logits(complete[0]))
        return
    seconds, current = _UNTIMED_SECONDS, dispatcher.round
    if current.budget and current.end:
        beside_export = context.workers > 1 or context.costs.machine.cards > 0
        left = max(current.end - dispatcher.clock(), 0) * beside_export
        seconds = min(SUSPECTS_SHARE * current.budget, left + _LATENESS * current.budget)
    known = {trial.id: history.features(trial) for trial in trials if shares_features(trial)}

    def fault(trial: Trial) -> tuple[float, bool]:
        network = candidate_of(trial).architecture
        job = Job(context, "find", Candidate(network, (("unfreeze", 0.0),)), Fidelity(1))
        unread = count - (len(own.rows) if (own := known.get(trial.id)) else 0)
        needed = unread / job.speed / (3 if job.family.iterative else 1)
        memorised = trial.family == "local" or trial.result.images > _MEMORISING_EPOCHS * count
        return max(needed / seconds, 1), memorised

    source = min(trials, key=fault)
    weights = history.store.trial_file(source.id, "weights").read_bytes()
    arguments = context.data, context.task, source, weights, known.get(source.id), seconds
    ranking = dispatcher.worker_pool.submit(
        Task("convsmith.training.held_out:cross_validated", arguments, 60 + seconds)
    )
    yield
    try:
        _store(context, dispatcher, *dispatcher.wait_for(ranking, "export"))
    except TaskError as error:
        dispatcher.listener.note(f"Going on without suspects.csv: {error}")


def _store(context: PlanningContext, dispatcher: Dispatcher, indices: np.ndarray, logits: np.ndarray) -> None:
    suggested, scores = context.task.suspicion(logits, context.data.truth[indices])
    order = (-scores).argsort(kind="stable")
    found = {"rows": context.data.rows[indices][order], "suggested": suggested[order], "scores": scores[order]}
    write_arrays(dispatcher.history.store.folder / SUSPECTS, **found)
