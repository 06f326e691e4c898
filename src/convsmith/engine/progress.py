"""The run's clock, and what it tells whoever is watching."""

import time
from dataclasses import dataclass

from convsmith.core.trial import Trial


class Clock:
    """Seconds that the run has been going, over all its sittings."""

    def __init__(self, started: float, before: float = 0.0) -> None:
        self._origin = started - before

    def __call__(self) -> float:
        return time.monotonic() - self._origin


@dataclass(frozen=True)
class Round:
    """One pass through the stages. The first is the search, and each extension or export adds one."""

    number: int
    start: float  # on the run's clock
    budget: float | None
    trials: int | None

    def fact(self, name: str) -> str:
        """The store's name for something about this round."""
        return f"round {self.number}: {name}"

    @property
    def end(self) -> float | None:
        return None if self.budget is None else self.start + self.budget


@dataclass(frozen=True)
class Status:
    stage: str
    budget: float | None = None
    seconds_left: float | None = None
    trials: int = 0
    running: tuple[Trial, ...] = ()
    best: Trial | None = None


class Listener:
    """Silent. The terminal's view overrides these."""

    def status(self, status: Status) -> None: ...

    def finished(self, trial: Trial) -> None: ...

    def note(self, message: str) -> None: ...
