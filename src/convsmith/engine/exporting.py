"""What the coordinator asks of its exporting workers: write a model, quantise it, and time one."""

import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from convsmith import metrics
from convsmith.core.architecture import Architecture
from convsmith.core.errors import RunError
from convsmith.core.work import Footprint, Member
from convsmith.engine.context import PlanningContext
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.footprints import kind_of
from convsmith.engine.parameters import MOST_INT8_HARM
from convsmith.spaces.base import Space
from convsmith.spaces.limited import Limited
from convsmith.spaces.networks import Candidate
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Task, TaskError, WorkerLostError

LATENCY_FACTORS = "latency_factors"  # the store's fact
# Seconds of further timing before a network counts as too slow. A written one gets more, since replacing it costs more.
_PATIENCE, _PATIENCE_ONCE_WRITTEN = 2.0, 4.0
_LATENESS = 0.05  # of the budget, that int8 may cost when no limit needs it: half of what a run is allowed
_WORTH_TIMING = 3  # times the limit, by the estimate


class OverLimitError(RunError):
    """The exported model is over `--max-latency` or `--max-size`."""


@dataclass(frozen=True)
class Exporter:
    workers: WorkerPool
    context: PlanningContext
    dispatcher: Dispatcher

    def _call(self, stage: str, function: str, *arguments: object) -> Any:
        return self._calls(stage, function, [arguments])[0]

    def _calls(self, stage: str, function: str, arguments: Iterable[tuple[object, ...]]) -> list[Any]:
        tasks, answers = [Task(f"convsmith.export.{function}", own, timeout=1800) for own in arguments], []
        try:
            for task, future in zip(tasks, list(map(self.workers.submit, tasks)), strict=True):
                try:
                    answers.append(self.dispatcher.wait_for(future, stage))
                except WorkerLostError:  # then once more, on its replacement
                    answers.append(self.dispatcher.wait_for(self.workers.submit(task), stage))
        except TaskError as error:
            raise RunError(f"the export failed: {error}") from None
        return answers

    def write(self, members: list[Member], about: dict[str, Any], folder: Path, logits: np.ndarray) -> Footprint:
        """In float32 if that meets the limits and earns its latency. `logits` are for the first validation images."""
        context, file = self.context, folder / "model.onnx"
        networks = [Architecture.parse(member.trial.architecture) for member in members]
        began = self.dispatcher.clock()
        exact = self._call("export", "folder:write_model", context.data, members, about, folder)
        forms, slowest = [exact], max(networks, key=context.footprints.latency)
        quantisable = slowest.is_transformer or all(map(context.footprints.can_quantise, networks))
        needed = context.footprints.can_quantise(slowest) and not self._meets_limits(exact)
        wanted = context.measured.worth_quantising(slowest) and self._has_time_to_quantise(exact, began)
        if quantisable and (needed or wanted):
            copy = folder / "int8.onnx"
            small, noise = self._call(
                "export", "folder:quantised_copy", context.data, file, copy, slowest.is_transformer
            )
            harm = metrics.harm_of_noise(noise, logits, context.data.labels[: len(logits)], context.metric)
            earned = harm > metrics.latency_price(small.latency, exact.latency, floor=0)
            if not self._meets_limits(exact) and harm > MOST_INT8_HARM:
                context.footprints.refuse_int8(slowest)
            elif not self._meets_limits(exact) or (self._meets_limits(small) and not earned):
                forms.append(small)
                copy.replace(file)
                _note_int8(folder / "model.json")
            copy.unlink(missing_ok=True)
        if forms[-1].latency > (most := context.config.max_latency or np.inf):
            again = self._call(
                "export", "latency:time_files", [file], context.data.problem, most, _PATIENCE_ONCE_WRITTEN
            )
            forms[-1] = replace(forms[-1], latency=min(forms[-1].latency, *again))
        if not self._meets_limits(written := forms[-1]):
            self._correct(slowest, forms)
            limit = "--max-size" if written.size > (context.config.max_size or np.inf) else "--max-latency"
            raise OverLimitError(
                f"the model takes {1000 * written.latency:.3g} ms and {written.size / 1e6:.3g} MB: over {limit}"
            )
        return written  # type: ignore[no-any-return]

    def _has_time_to_quantise(self, exact: Footprint, began: float) -> bool:
        """It takes about half as long as the export just did, and about halves the time of the test."""
        costs, current, now = self.context.measured, self.dispatcher.round, self.dispatcher.clock()
        if current.end is None or current.budget is None:
            return True
        quantising, testing = (now - began) / 2, exact.latency * costs.test_images / costs.cores
        return quantising < testing / 2 or now + quantising + testing / 2 < current.end + _LATENESS * current.budget

    def _meets_limits(self, footprint: Footprint) -> bool:
        config = self.context.config
        return footprint.latency <= (config.max_latency or np.inf) and footprint.size <= (config.max_size or np.inf)

    def measure(self, architectures: Sequence[Architecture], stage: str) -> None:
        """Time them untrained, and correct the estimates for all of their kinds."""
        context, problem = self.context, self.context.data.problem
        with tempfile.TemporaryDirectory() as folder:
            files = {
                (one, int8): Path(folder, f"{place}-{int8}.onnx")
                for place, one in enumerate(architectures)
                for int8 in sorted({False, context.footprints.can_quantise(one)})
            }
            writing = [(str(one), problem, files[one, False], files.get((one, True))) for one in architectures]
            self._calls(stage, "latency:write_untrained", writing)
            # Only now, or one core's work would slow the other's.
            arguments = list(files.values()), problem, context.config.max_latency, _PATIENCE
            latencies = self._call(stage, "latency:time_files", *arguments) if files else []
        for (one, int8), latency in zip(files, latencies, strict=True):
            self._correct(one, [Footprint(latency, 0, int8)])  # the two exporters' sizes differ

    def _correct(self, architecture: Architecture, forms: Iterable[Footprint]) -> None:
        for form in forms:
            self.context.footprints.correct(architecture, form, self.context.config.max_latency)
        self.dispatcher.history.store.set(**{LATENCY_FACTORS: self.context.footprints.factors})

    def measure_starts(self, spaces: Iterable[Space[Candidate]]) -> None:
        """One network of each kind that may meet the limit, before any trial keeps the machine busy."""
        context, kinds = self.context, dict[str, Architecture]()
        for space in spaces:
            near = Limited(space, lambda candidate: context.quick_enough(candidate.architecture, _WORTH_TIMING))
            starts = [found for start in near.starts() if near.allows(found := space.complete(start).candidate)]
            for architecture, _ in starts or [space.complete({}).candidate]:
                kinds.setdefault(kind_of(architecture), architecture)
        self.measure([one for kind, one in kinds.items() if kind not in context.footprints.factors], "read")


def _note_int8(path: Path) -> None:
    about = json.loads(path.read_text("utf-8")) | {"int8": True}
    path.write_text(json.dumps(about, indent=1, ensure_ascii=False), "utf-8")
