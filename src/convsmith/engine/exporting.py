"""What the coordinator asks of its exporting workers: write a model, and time one."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convsmith.core.architecture import Architecture
from convsmith.core.errors import RunError
from convsmith.core.work import Member
from convsmith.engine.context import PlanningContext
from convsmith.engine.costs import kind_of
from convsmith.engine.dispatch import Dispatcher
from convsmith.spaces.base import Space
from convsmith.spaces.limited import Limited
from convsmith.spaces.networks import Candidate
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Task, TaskError, WorkerLostError

LATENCY_FACTORS = "latency_factors"  # the store's fact
_MARGIN = 1.12  # on a measured latency, since the next measurement will differ
_TIMINGS = 4  # of a written model, before it counts as too slow: the machine may have been busy
_WORTH_TIMING = 2  # times the limit, by the estimate


@dataclass(frozen=True)
class Exporter:
    workers: WorkerPool
    context: PlanningContext
    dispatcher: Dispatcher

    def _call(self, stage: str, function: str, *arguments: object) -> Any:
        task = Task(f"convsmith.export.{function}", arguments, timeout=1800)
        try:
            with suppress(WorkerLostError):  # then once more, on its replacement
                return self.dispatcher.wait_for(self.workers.submit(task), stage)
            return self.dispatcher.wait_for(self.workers.submit(task), stage)
        except TaskError as error:
            raise RunError(f"the export failed: {error}") from None

    def write(self, members: list[Member], about: dict[str, Any], folder: Path) -> float:
        """Returns the model's latency in seconds."""
        data, limit = self.context.data, self.context.config.max_latency
        latencies = [self._call("export", "folder:write_model", data, members, about, folder)]
        while limit and min(latencies) > limit and len(latencies) < _TIMINGS:
            latencies.append(self._call("export", "latency:time_file", folder / "model.onnx", data.problem))
        return float(min(latencies))

    def measure(self, architecture: Architecture, stage: str) -> None:
        """Time it untrained, and correct the estimates for all of its kind."""
        problem = self.context.data.problem
        self.correct(architecture, self._call(stage, "latency:time_architecture", str(architecture), problem))

    def correct(self, architecture: Architecture, latency: float) -> None:
        costs = self.context.measured
        costs.correct_latency(architecture, architecture.cost(self.context.data.problem.shape).macs, _MARGIN * latency)
        self.dispatcher.history.store.set(**{LATENCY_FACTORS: costs.latency_factors})

    def measure_starts(self, space: Space[Candidate]) -> None:
        """One network of each kind that may meet the limit, before any trial keeps the machine busy."""
        context, factors = self.context, self.context.measured.latency_factors
        near = Limited(space, lambda candidate: context.quick_enough(candidate.architecture, _WORTH_TIMING))
        starts = [candidate for start in near.starts() if near.allows(candidate := space.complete(start).candidate)]
        for architecture, _ in starts or [space.complete({}).candidate]:
            if kind_of(architecture) not in factors:
                self.measure(architecture, "read")
