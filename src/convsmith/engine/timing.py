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
# Seconds of further timing before a network counts as too slow. A written one gets more, since replacing it costs more.
_PATIENCE, _PATIENCE_ONCE_WRITTEN = 2.0, 4.0
_SURPRISE = 1.25  # times the estimate: beyond that, a quieter moment is waited for
_WORTH_TIMING = 3  # times the limit, by the estimate

Calls = Callable[[str, str, Iterable[tuple[object, ...]]], list[Any]]  # a stage, a function of `export`, its arguments
Kind = tuple[str, bool]  # and whether it is in int8


@dataclass
class Timer:
    """The first network of each kind is kept, and timed again beside later ones. What has slowed it is taken out."""

    context: PlanningContext
    store: Store
    calls: Calls
    folder: Path
    _references: dict[Kind, tuple[Path, float]] = field(default_factory=dict)  # each with its lowest latency
    _numbers: Iterable[int] = field(default_factory=count)

    def _time(self, stage: str, files: Mapping[Path, Kind], hoped: float | None, patience: float) -> list[float]:
        context, kinds = self.context, [kind for kind in self._references if kind in files.values()]
        paths = [*files, *(self._references[kind][0] for kind in kinds)]
        (times,) = self.calls(stage, "latency:time_files", [(paths, context.data.problem, hoped, patience)])
        load = {}
        for kind, now in zip(kinds, times[len(files) :], strict=True):
            file, lowest = self._references[kind]
            self._references[kind], load[kind] = (file, min(lowest, now)), max(now / lowest, 1)
        return [time / load.get(kind, 1) for time, kind in zip(times, files.values(), strict=False)]

    def time_written(self, file: Path, architecture: Architecture, int8: bool) -> float:
        limit = self.context.config.max_latency
        return self._time("export", {file: (kind_of(architecture), int8)}, limit, _PATIENCE_ONCE_WRITTEN)[0]

    def measure(self, architectures: Sequence[Architecture], stage: str) -> None:
        """Time them untrained, and correct the estimates for all of their kinds."""
        footprints, problem = self.context.footprints, self.context.data.problem
        if not architectures:
            return
        forms = [(one, int8) for one in architectures for int8 in sorted({False, footprints.int8_is_quicker(one)})]
        files = {form: self.folder / f"{number}.onnx" for form, number in zip(forms, self._numbers, strict=False)}
        writing = [(str(one), problem, files[one, False], files.get((one, True))) for one in architectures]
        self.calls(stage, "latency:write_untrained", writing)
        # Only now, or one core's work would slow the other's.
        kinds = {file: (kind_of(one), int8) for (one, int8), file in files.items()}
        latencies = self._time(stage, kinds, _SURPRISE * footprints.latency(architectures[0]), _PATIENCE)
        for ((one, int8), file), latency in zip(files.items(), latencies, strict=True):
            self.correct(one, [Footprint(latency, 0, int8)])  # the two exporters' sizes differ
            if self._references.setdefault(kinds[file], (file, latency))[0] != file:
                file.unlink(missing_ok=True)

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
