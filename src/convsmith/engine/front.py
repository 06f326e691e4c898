"""Measure the Pareto front's networks, on a core that the export leaves idle."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convsmith.core.trial import pareto_front
from convsmith.engine.exporting import Exporter
from convsmith.store import MEASURED
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Task, TaskError

_MOST = 8
_SLOWEST_MS = 50  # timing a slower one would take seconds


@contextmanager
def measuring_the_front(exporter: Exporter, idle: WorkerPool, seconds: float) -> Iterator[None]:
    """They are written untrained for about `seconds` meanwhile, and timed afterwards, when the machine is quiet."""
    context, dispatcher = exporter.context, exporter.dispatcher
    store, problem, end = dispatcher.history.store, context.data.problem, dispatcher.round.end or math.inf
    known = store.get(MEASURED, {})
    front = [t for t in pareto_front(dispatcher.history.trials.values()) if t.latency_ms < _SLOWEST_MS]
    wanted = [trial for trial in front[:: 1 + len(front) // (_MOST + 1)] if str(trial.id) not in known]
    if len(front) < 2 or not wanted or (idle is exporter.workers and len(idle) == 1):
        yield
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        arguments = [(trial.architecture, trial.int8) for trial in wanted], problem, Path(folder), seconds
        writing = idle.submit(Task("convsmith.export.latency:write_some", arguments, timeout=60 + seconds))
        yield
        with suppress(TaskError):  # the estimates stand, and are shown as such
            if not writing.done() and context.timed:
                return
            files = dispatcher.wait_for(writing, "export")
            if dispatcher.clock() < end:
                timing = idle.submit(Task("convsmith.export.latency:time_files", (files, problem), timeout=60))
                for trial, file, latency in zip(wanted, files, dispatcher.wait_for(timing, "export"), strict=False):
                    known[trial.id] = {"latency_ms": round(1000 * latency, 4), "size_mb": file.stat().st_size / 1e6}
                store.set(**{MEASURED: known})
