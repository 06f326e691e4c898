"""Time networks against a limit, whatever else the machine is doing just then."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from convsmith.core.architecture import Architecture
from convsmith.core.work import Footprint
from convsmith.engine.context import PlanningContext
from convsmith.engine.footprints import kind_of
from convsmith.spaces.base import Space
from convsmith.spaces.limited import Limited
from convsmith.spaces.networks import Candidate
from convsmith.store import Store

LATENCY_FACTORS = "latency_factors"  # the store's fact
# Seconds of waiting for a quiet moment. A written model gets more, since replacing it costs more.
_PATIENCE, _PATIENCE_ONCE_WRITTEN = 2.5, 4.0
_PATIENCE_SHARE = 0.025  # of the budget
_WORTH_TIMING = 3  # times the limit, by the estimate

Calls = Callable[[str, str, Iterable[tuple[object, ...]]], list[Any]]  # a stage, a function of `export`, its arguments
Key = tuple[str, bool]  # a kind of network or one architecture, and whether it is in int8


@dataclass
class Timer:
    """Each network is timed beside an earlier one, as like it as there is. What has slowed that one is taken out."""

    context: PlanningContext
    store: Store
    calls: Calls
    folder: Path
    _references: dict[Key, tuple[Path, float]] = field(default_factory=dict)  # each with its lowest latency
    _numbers: Iterable[int] = field(default_factory=count)

    def _time(self, stage: str, files: Mapping[Path, Key], hoped: float | None, patience: float) -> list[float]:
        keys = [key for key in self._references if key in files.values()]
        paths = [*files, *(self._references[key][0] for key in keys)]
        (times,) = self.calls(stage, "latency:time_files", [(paths, self.context.data.problem, hoped, patience)])
        load = {}
        for key, now in zip(keys, times[len(files) :], strict=True):
            file, lowest = self._references[key]
            self._references[key], load[key] = (file, min(lowest, now)), max(now / lowest, 1)
        return [time / load.get(key, 1) for time, key in zip(times, files.values(), strict=False)]

    def time_written(self, file: Path, architecture: Architecture, int8: bool) -> float:
        """Beside its untrained twin, if it has one: the two are slowed exactly alike."""
        int8 = int8 and architecture.int8_method != "weights"
        key = (str(architecture) if (str(architecture), int8) in self._references else kind_of(architecture)), int8
        patience = _PATIENCE / 2 if key in self._references else _PATIENCE_ONCE_WRITTEN
        return self._time("export", {file: key}, self.context.config.max_latency, patience)[0]

    def measure(self, architectures: Sequence[Architecture], stage: str) -> None:
        """Time them untrained, and correct the estimates for all of their kinds."""
        context, problem = self.context, self.context.data.problem
        if not architectures:
            return
        quicker = context.footprints.int8_is_quicker
        forms = [(one, int8) for one in architectures for int8 in sorted({False, quicker(one)})]
        files = {form: self.folder / f"{number}.onnx" for form, number in zip(forms, self._numbers, strict=False)}
        writing = [(str(one), problem, files[one, False], files.get((one, True))) for one in architectures]
        self.calls(stage, "latency:write_untrained", writing)
        # Only now, or one core's work would slow the other's. All later timings rest on the first, so it is long.
        kinds = {file: (kind_of(one), int8) for (one, int8), file in files.items()}
        patience = 0 if self._references else min(_PATIENCE, _PATIENCE_SHARE * (context.config.budget or 0))
        for ((one, int8), file), latency in zip(files.items(), self._time(stage, kinds, 0, patience), strict=True):
            self.correct(one, [Footprint(latency, 0, int8)])  # untrained, it isn't tidied up, so its size says little
            self._references[str(one), int8] = file, latency
            self._references.setdefault(kinds[file], (file, latency))

    def measure_starts(self, spaces: Iterable[Space[Candidate]]) -> None:
        """One network of each kind that may meet the limit, before any trial keeps the machine busy."""
        context, kinds = self.context, dict[str, Architecture]()
        for space in spaces:
            near = Limited(space, lambda candidate: context.quick_enough(candidate.architecture, _WORTH_TIMING))
            starts = [found for start in near.starts() if near.allows(found := space.complete(start).candidate)]
            for architecture, _ in starts or [space.complete({}).candidate]:
                kinds.setdefault(kind_of(architecture), architecture)
        self.measure([one for kind, one in kinds.items() if kind not in context.footprints.factors], "read")

    def correct(self, architecture: Architecture, forms: Iterable[Footprint]) -> None:
        for form in forms:
            self.context.footprints.correct(architecture, form, self.context.config.max_latency)
        self.store.set(**{LATENCY_FACTORS: self.context.footprints.factors})
