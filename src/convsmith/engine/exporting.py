"""What the coordinator asks of its exporting workers: write a model within the limits, in float32 or int8."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from convsmith import metrics
from convsmith.core.architecture import Architecture
from convsmith.core.errors import RunError
from convsmith.core.work import Footprint, Member, TrainingData
from convsmith.engine.context import PlanningContext
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.parameters import MOST_INT8_HARM
from convsmith.engine.timing import Timer
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Task, TaskError, WorkerLostError

_LATENESS = 0.05  # of the budget, that int8 may cost when no limit needs it: half of what a run is allowed


class OverLimitError(RunError):
    """The exported model is over `--max-latency` or `--max-size`."""


@dataclass(frozen=True)
class Exporter:
    workers: WorkerPool
    context: PlanningContext
    dispatcher: Dispatcher
    scratch: Path

    @cached_property
    def timer(self) -> Timer:
        return Timer(self.context, self.dispatcher.history.store, self._calls, self.scratch)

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

    def write(
        self, data: TrainingData, members: list[Member], about: dict[str, Any], folder: Path, logits: np.ndarray
    ) -> Footprint:
        """In float32 if that meets the limits and earns its latency. `logits` are for the first validation images."""
        context, file, began = self.context, folder / "model.onnx", self.dispatcher.clock()
        networks = [Architecture.parse(member.trial.architecture) for member in members]
        slowest = max(networks, key=context.footprints.latency)

        def settled(form: Footprint, path: Path) -> Footprint:
            if form.latency <= (context.config.max_latency or np.inf):
                return form
            return replace(form, latency=min(form.latency, self.timer.time_written(path, slowest, form.int8)))

        exact = self._call("export", "folder:write_model", data, members, about, folder)
        written = exact = exact if members[0].trial.int8 and slowest.int8_method != "weights" else settled(exact, file)
        quantisable = slowest.is_transformer or all(map(context.footprints.int8_is_quicker, networks))
        needed = context.footprints.int8_helps(slowest, *self._breaks(exact))
        wanted = context.measured.worth_quantising(slowest) and self._has_time_to_quantise(exact, began)
        if (needed or (quantisable and wanted)) and (small := self._quantise(data, file, slowest, exact, logits)):
            written = settled(small, file)
        if not self._meets_limits(written):
            self.timer.correct(slowest, dict.fromkeys((exact, written)))
            limit = "--max-size" if self._breaks(written)[0] else "--max-latency"
            raise OverLimitError(
                f"the model takes {1000 * written.latency:.3g} ms and {written.size / 1e6:.3g} MB: over {limit}"
            )
        return written  # type: ignore[no-any-return]

    def _quantise(
        self, data: TrainingData, file: Path, slowest: Architecture, exact: Footprint, logits: np.ndarray
    ) -> Footprint | None:
        """Puts an int8 copy in the file's place, unless that harms it more than it is worth."""
        context, copy = self.context, file.with_name("int8.onnx")
        small, noise = self._call("export", "folder:quantised_copy", data, file, copy, slowest.int8_method)
        harm = context.task.harm_of_noise(noise, logits, context.data.truth[: len(logits)])
        if self._meets_limits(exact):
            taken = self._meets_limits(small) and harm <= metrics.latency_price(small.latency, exact.latency, floor=0)
        elif not (taken := harm <= MOST_INT8_HARM):
            context.footprints.refuse_int8(slowest)
        if not taken:
            copy.unlink()
            return None
        copy.replace(file)
        _note_int8(file.with_name("model.json"))
        return small  # type: ignore[no-any-return]

    def _has_time_to_quantise(self, exact: Footprint, began: float) -> bool:
        """It takes about half as long as the export just did, and about halves the time of the test."""
        costs, current, now = self.context.measured, self.dispatcher.round, self.dispatcher.clock()
        if current.end is None or current.budget is None:
            return True
        quantising, testing = (now - began) / 2, exact.latency * costs.test_images / costs.cores
        return quantising < testing / 2 or now + quantising + testing / 2 < current.end + _LATENESS * current.budget

    def _meets_limits(self, footprint: Footprint) -> bool:
        return not any(self._breaks(footprint))

    def _breaks(self, footprint: Footprint) -> tuple[bool, bool]:
        """The limit on the size, and that on the latency."""
        config = self.context.config
        return footprint.size > (config.max_size or np.inf), footprint.latency > (config.max_latency or np.inf)


def _note_int8(path: Path) -> None:
    about = json.loads(path.read_text("utf-8")) | {"int8": True}
    path.write_text(json.dumps(about, indent=1, ensure_ascii=False), "utf-8")
