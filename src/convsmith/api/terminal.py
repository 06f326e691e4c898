"""Progress on stderr: a live view on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from convsmith.core.text import printable
from convsmith.core.trial import Trial
from convsmith.engine.progress import Listener, Status
from convsmith.report.wording import duration, megabytes, percent, short_count

_STAGES = ("read", "find", "tune", "finish", "export", "test")
_QUIET_SECONDS = 30


def _standing(status: Status) -> str:
    parts = [f"{duration(status.seconds_left)} left"] if status.seconds_left is not None else []
    parts += [f"{status.trials} trials"] * bool(status.trials)
    parts += [f"best so far {percent(status.best.result.score)}"] if status.best else []
    return ", ".join(parts)


def _outcome(trial: Trial) -> str:
    return "failed" if trial.result.error else percent(trial.result.score)


class PlainLines(Listener):
    def __init__(self) -> None:
        self._status, self._last_line = Status(""), 0.0

    def note(self, message: str) -> None:
        print(printable(message), file=sys.stderr, flush=True)
        self._last_line = time.monotonic()

    def status(self, status: Status) -> None:
        if status.stage != self._status.stage or time.monotonic() - self._last_line > _QUIET_SECONDS:
            self.note(f"[{status.stage}] {_standing(status)}".rstrip())
        self._status = status

    def finished(self, trial: Trial) -> None:
        self.note(f"[{trial.stage}] trial {trial.id}: {_outcome(trial)}  {trial.result.error or trial.architecture}")


class LiveView(Listener):
    def __init__(self, live: Live) -> None:
        self._live = live
        self._recent: deque[Trial] = deque(maxlen=6)

    def note(self, message: str) -> None:
        self._live.console.print(Text(printable(message)))

    def finished(self, trial: Trial) -> None:
        self._recent.append(trial)

    def status(self, status: Status) -> None:
        stages = Text(" > ", style="dim").join(
            Text(name, style="bold cyan not dim" if name == status.stage else "dim") for name in _STAGES
        )
        timed = status.budget and status.seconds_left is not None
        spent = (status.budget or 0) - (status.seconds_left or 0)
        bar = ProgressBar(status.budget if timed else None, spent, width=47, complete_style="cyan")
        table = Table.grid(padding=(0, 2), expand=True)
        for justify in ("right", "left", "right", "right", "right"):
            table.add_column(justify=justify, no_wrap=True)  # type: ignore[arg-type]
        table.add_column(no_wrap=True, overflow="ellipsis", ratio=1)
        best = [status.best] if status.best else []
        if best or status.running:
            table.add_row("trial", "stage", "score", "params", "size", "network", style="dim")
        rows = [(trial, f"best {_outcome(trial)}", "bold green") for trial in best]
        rows += [(trial, _outcome(trial), "") for trial in self._recent if trial not in best]
        rows += [(trial, "training", "cyan") for trial in status.running[:4]]
        for trial, outcome, style in rows:
            table.add_row(
                str(trial.id),
                trial.stage,
                outcome,
                short_count(trial.params),
                megabytes(trial.size_mb),
                Text(trial.architecture),
                style=style,
            )
        heading = Table.grid(padding=(0, 2))
        heading.add_row(bar, _standing(status))
        self._live.update(Group(stages, heading, table), refresh=True)


@contextmanager
def watching(progress: bool) -> Iterator[Listener]:
    if not progress:
        yield Listener()
    elif not sys.stderr.isatty():
        yield PlainLines()
    else:
        with Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as live:
            yield LiveView(live)
