"""Start, resume and extend runs."""

import errno
import os
import platform
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from threading import Thread
from typing import Any

from convsmith import __version__
from convsmith.api.options import gathered, located
from convsmith.api.reading import check_unchanged, dataset_of
from convsmith.api.runs import Run
from convsmith.api.terminal import watching
from convsmith.core.architecture import Architecture
from convsmith.core.config import Config, checked
from convsmith.core.errors import InputError, RunError
from convsmith.data.dataset import Dataset
from convsmith.engine.opening import opened
from convsmith.engine.presets import CUSTOM, configure
from convsmith.engine.progress import Clock
from convsmith.engine.rounds import Round, extend, next_round
from convsmith.runtime import CORES
from convsmith.store import DATABASE, Store
from convsmith.strategies import strategy_named

PathLike = str | os.PathLike[str]
_EXPORT_BUDGET = 120.0


def search(
    data: Any,
    out: PathLike = "run",
    *,
    config: PathLike | None = None,
    progress: bool = True,
    started: float | None = None,
    **options: Any,
) -> Run:
    """Find, tune, train, test, export and report. `options` are those of the command, as keywords.

    `data` is a folder, archive, manifest, .npz or name; a data frame, a torch or Hugging Face dataset, or a tuple of
    images, labels and optionally groups; or a dict from splits to any of those. `space` and
    `strategy` may be your own subclasses of NetworkSpace and Strategy. `started` is the `time.monotonic()` from
    which the budget counts.
    """
    started = started or time.monotonic()
    custom = {key: options[key] for key in ("space", "strategy") if isinstance(options.get(key), type)}
    settings = configure(gathered(config, options | {key: CUSTOM + kind.__name__ for key, kind in custom.items()}))
    if settings.architecture:
        Architecture.parse(settings.architecture)
    with _new_folder(Path(out)) as folder:
        store = Store.create(
            folder,
            config=settings.stored(),
            private=settings.private,
            data=located(data) if isinstance(data, str | os.PathLike) else None,
            rounds=[vars(Round(0, 0.0, settings.budget, settings.trials))],
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            versions={"convsmith": __version__, "python": platform.python_version(), "torch": version("torch")},
            host=f"{CORES} cores, {platform.system()} {platform.machine()}",
        )
        with store, store.exclusive():
            _carry_on(store, started, progress, custom, data)
    return Run(out)


def train(architecture: str | Architecture, data: Any, out: PathLike = "run", **options: Any) -> Run:
    """Train one network, given in the text notation, to the same deliverables as `search`."""
    return search(data, out, architecture=str(architecture), **options)


def resume(
    run: PathLike,
    *,
    budget: str | float | None = None,
    trials: int | None = None,
    original_data: bool = False,
    progress: bool = True,
    started: float | None = None,
    **custom: type,
) -> Run:
    """Continue a run with the time that it had left. `budget` or `trials` adds that much, also to a finished run.

    If the data has changed, it refuses, unless `original_data` says to go on with the images as they were decoded.
    A run with your own `space` or `strategy` needs the class passed again.
    """
    started = started or time.monotonic()
    added = checked(Config, {"budget": budget, "trials": trials})
    with Store(run) as store, store.exclusive():
        if added.budget or added.trials or not store.get("finished"):
            for key in ("space", "strategy"):
                if (name := store.get("config")[key]).startswith(CUSTOM) and key not in custom:
                    raise InputError(f"resume this run from Python, with {key}={name.removeprefix(CUSTOM)}")
            if not original_data:
                check_unchanged(store)
            extend(store, added.budget, added.trials)
            _carry_on(store, started, progress, custom, store.get("data"))
    return Run(run)


def export_trial(
    run: PathLike, trial: int, out: PathLike, budget: str | float | None, progress: bool, started: float | None
) -> dict[str, Any]:
    clock = Clock(started or time.monotonic())
    with Store(run) as store, store.exclusive(), _new_folder(Path(out)) as folder:
        chosen = next((found for found in store.trials() if found.id == trial), None)
        if chosen is None or not chosen.scored:
            raise InputError(f"--trial {trial}: the run has no such trial with a score. `convsmith show` lists them")
        config = checked(Config, store.get("config"))
        seconds = checked(Config, {"budget": budget}).budget or (config.budget and min(config.budget, _EXPORT_BUDGET))
        current, run_clock = Round(next_round(store), 0.0, seconds, None), store.get("clock", 0.0)
        try:
            with (
                watching(progress) as listener,
                opened(store, config, current, clock, listener, lambda: Dataset.load(store.folder / "data")) as session,
            ):
                best = session.export(chosen, folder)
        finally:
            store.set(clock=run_clock)  # an export takes nothing from the run's own budget
        _write_report(store)
        return best


@contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """Wrong input leaves no files behind, or the corrected command would be refused too. Results are never deleted."""
    existed = path.exists()
    if existed and (not path.is_dir() or any(path.iterdir())):
        hint = f", or continue it with `convsmith resume {path}`" * (path / DATABASE).exists()
        raise InputError(f"{path} already holds files. Choose another --out{hint}")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {path}: {error.strerror}") from None
    try:
        yield path.resolve()
    except InputError as error:
        if _has_results(path):
            raise InputError(f"{error}. The trials so far are kept in {path}") from None
        for child in path.iterdir():
            shutil.rmtree(child) if child.is_dir() else child.unlink()
        if not existed:
            path.rmdir()
        raise


def _has_results(folder: Path) -> bool:
    if not (folder / DATABASE).is_file():
        return False
    with Store(folder) as store:
        return any(trial.scored for trial in store.trials())


def _carry_on(store: Store, started: float, progress: bool, custom: dict[str, Any], data: Any) -> None:
    config, clock = checked(Config, store.get("config")), Clock(started, store.get("clock", 0.0))
    strategy = custom.get("strategy") or strategy_named(config.strategy)
    with watching(progress) as listener, _resumable(store):
        dataset = cache(lambda: dataset_of(store, config, data, listener))
        while rounds := store.get("rounds"):
            current = Round(**rounds[0])
            with opened(store, config, current, clock, listener, dataset) as session:
                session.search(custom.get("space"), strategy)
                # On a core that export leaves idle.
                Thread(target=import_module, args=["convsmith.report.page"]).start()
                session.deliver()
            store.set(clock=clock())
            _write_report(store, "finished")
            over = clock() - (current.end or clock())
            later = [record | {"start": clock()} for record in rounds[1:]]
            overran = round(over, 1) if current.budget and over > max(3, 0.05 * current.budget) else None
            store.set(rounds=later, finished=not later, clock=clock(), overran=overran)


@contextmanager
def _resumable(store: Store) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError, RunError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if full or any(words in str(error) for words in ("disk is full", "No space left")):
            raise RunError(f"the disk is full. Free some space, then run `convsmith resume {store.folder}`") from None
        raise


def _write_report(store: Store, status: str | None = None) -> None:
    from convsmith.report.page import write_report

    write_report(store, status=status)
