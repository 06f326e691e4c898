"""One invocation's work on a stored run: carry it on to a model, or export one of its trials."""

import errno
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from operator import methodcaller
from pathlib import Path
from threading import Thread
from typing import Any

from threadpoolctl import threadpool_info, threadpool_limits

from convsmith.api.reading import dataset_of
from convsmith.api.terminal import watching
from convsmith.core.config import Config, checked
from convsmith.core.errors import InputError, RunError
from convsmith.data.dataset import Dataset
from convsmith.engine.opening import opened
from convsmith.engine.progress import Clock
from convsmith.engine.rounds import Round, next_round
from convsmith.report.wording import trial_metric
from convsmith.runtime import CORES
from convsmith.store import DATABASE, Store
from convsmith.strategies import strategy_named
from convsmith.tasks import task_named

PathLike = str | os.PathLike[str]
_EXPORT_BUDGET = 120.0


def export_trial(
    run: PathLike, trial: int, out: PathLike, budget: str | float | None, progress: bool, started: float | None
) -> dict[str, Any]:
    clock = Clock(started or time.monotonic())
    with Store(run) as store, store.exclusive(), new_folder(Path(out)) as folder:
        chosen = next((found for found in store.trials() if found.id == trial), None)
        if chosen is None or not chosen.scored:
            raise InputError(f"--trial {trial}: the run has no such trial with a score. `convsmith show` lists them")
        config = checked(Config, store.get("config"))
        seconds = checked(Config, {"budget": budget}).budget or (config.budget and min(config.budget, _EXPORT_BUDGET))
        current, run_clock = Round(next_round(store), 0.0, seconds, None), store.get("clock", 0.0)
        try:
            with (
                watching(progress, _trial_metric(config)) as listener,
                opened(store, config, current, clock, listener, lambda: Dataset.load(store.folder / "data")) as session,
            ):
                best = session.export(chosen, folder)
        finally:
            store.set(clock=run_clock)  # an export takes nothing from the run's own budget
        _write_report(store, folder, best)
        return best


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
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


def carry_on(store: Store, started: float, progress: bool, custom: dict[str, Any], data: Any) -> None:
    config, clock = checked(Config, store.get("config")), Clock(started, store.get("clock", 0.0))
    strategy = custom.get("strategy") or strategy_named(config.strategy)
    # NumPy starts a thread for each of the host's cores, whatever the quota.
    with (
        watching(progress, _trial_metric(config)) as listener,
        _resumable(store),
        threadpool_limits(_blas_threads(), "blas"),
    ):
        dataset = cache(lambda: dataset_of(store, config, data, listener))
        while rounds := store.get("rounds"):
            current = Round(**rounds[0])
            search = methodcaller("search", custom.get("space"), strategy)
            with opened(store, config, current, clock, listener, dataset, search) as session:
                # On a core that export leaves idle.
                Thread(target=import_module, args=["convsmith.report.page"]).start()
                session.deliver()
            store.set(clock=clock())
            _write_report(store, store.folder / "model", store.get("delivered"), "finished")
            over = clock() - (current.end or clock())
            later = [record | {"start": clock()} for record in rounds[1:]]
            overran = round(over, 1) if current.budget and over > max(3, 0.05 * current.budget) else None
            store.set(rounds=later, finished=not later, clock=clock(), overran=overran)


def _trial_metric(config: Config) -> str | None:
    return trial_metric(config.metric or task_named(config.task).metrics[0])


def _blas_threads() -> int:
    return min([CORES, *(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")])


@contextmanager
def _resumable(store: Store) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError, RunError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if full or any(words in str(error) for words in ("disk is full", "No space left")):
            raise RunError(f"the disk is full. Free some space, then run `convsmith resume {store.folder}`") from None
        raise


def _write_report(store: Store, model: Path, best: dict[str, Any], status: str | None = None) -> None:
    from convsmith.report.card import write_card
    from convsmith.report.page import write_report

    write_card(store, model, best)
    write_report(store, status=status)
