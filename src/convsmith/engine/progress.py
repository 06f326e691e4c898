"""The run's clock, and what it tells whoever is watching."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from convsmith.core.trial import Trial


class Clock:
    """Seconds that the run has been going, over all its invocations."""

    def __init__(self, started: float, before: float = 0.0) -> None:
        self._origin = started - before

    def __call__(self) -> float:
        return time.monotonic() - self._origin


@dataclass(frozen=True)
class Status:
    stage: str
    budget: float | None = None
    seconds_left: float | None = None
    trials: int = 0
    running: tuple[Trial, ...] = ()
    best: Trial | None = None
    curves: Mapping[int, tuple[float, float]] = field(default_factory=dict)  # by running trial, its epoch and loss


class Listener:
    """Silent. The terminal's view overrides these."""

    def status(self, status: Status) -> None: ...

    def finished(self, trial: Trial) -> None: ...

    def note(self, message: str) -> None: ...
