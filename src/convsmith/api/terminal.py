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
from convsmith.report.wording import counted, duration, megabytes, score_text, short_count, sketch

_STAGES = ("read", "find", "tune", "finish", "export", "test")
_QUIET_SECONDS = 30


def _standing(status: Status, metric: str | None) -> str:
    parts = [f"{duration(status.seconds_left)} left"] if status.seconds_left is not None else []
    parts += [counted(status.trials, "trial")] * bool(status.trials)
    parts += [f"best so far {_outcome(status.best, metric)}"] if status.best else []
    return ", ".join(parts)


def _outcome(trial: Trial, metric: str | None) -> str:
    return "failed" if trial.result.error else score_text(trial.result.score, metric)


def _training(status: Status, trial: Trial) -> str:
    point = status.curves.get(trial.id)
    return f"epoch {point[0]:.1f}, loss {point[1]:.3f}" if point else "training"


class PlainLines(Listener):
    def __init__(self, metric: str | None) -> None:
        self.metric, self._status, self._last_line = metric, Status(""), 0.0

    def note(self, message: str) -> None:
        print(printable(message), file=sys.stderr, flush=True)
        self._last_line = time.monotonic()

    def status(self, status: Status) -> None:
        if status.stage != self._status.stage or time.monotonic() - self._last_line > _QUIET_SECONDS:
            curves = "".join(f"; trial {t.id}: {_training(status, t)}" for t in status.running if t.id in status.curves)
            self.note(f"[{status.stage}] {_standing(status, self.metric)}{curves}".rstrip())
        self._status = status

    def finished(self, trial: Trial) -> None:
        outcome = _outcome(trial, self.metric)
        self.note(f"[{trial.stage}] trial {trial.id}: {outcome}  {trial.result.error or trial.architecture}")


class LiveView(Listener):
    def __init__(self, live: Live, metric: str | None) -> None:
        self._live, self.metric = live, metric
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
        rows = [(trial, f"best {_outcome(trial, self.metric)}", "bold green") for trial in best]
        rows += [(trial, _outcome(trial, self.metric), "") for trial in self._recent if trial not in best]
        rows += [(trial, _training(status, trial), "cyan") for trial in status.running[:4]]
        for trial, outcome, style in rows:
            table.add_row(
                str(trial.id),
                trial.stage,
                outcome,
                short_count(trial.params),
                megabytes(trial.size_mb),
                Text(sketch(trial.architecture)),
                style=style,
            )
        heading = Table.grid(padding=(0, 2))
        heading.add_row(bar, _standing(status, self.metric))
        self._live.update(Group(stages, heading, table), refresh=True)


@contextmanager
def watching(progress: bool, metric: str | None = None) -> Iterator[Listener]:
    if not progress:
        yield Listener()
    elif not sys.stderr.isatty():
        yield PlainLines(metric)
    else:
        with Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as live:
            yield LiveView(live, metric)
