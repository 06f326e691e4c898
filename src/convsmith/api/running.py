"""Start, resume and extend runs."""

import os
import platform
import time
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from convsmith import __version__
from convsmith.api.invocations import PathLike, carry_on, new_folder
from convsmith.api.options import gathered, located
from convsmith.api.reading import check_unchanged
from convsmith.api.runs import Run
from convsmith.core.architecture import Architecture
from convsmith.core.config import Config, checked
from convsmith.core.errors import InputError
from convsmith.data.dataset import INDEX
from convsmith.engine.presets import CUSTOM, configure
from convsmith.engine.rounds import Round, extend
from convsmith.runtime import CORES
from convsmith.store import EARLIER, Store

_SHORTEST_UPDATE = 30.0  # seconds: starting and exporting take most of that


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
    return _start(settings, data, out, started, progress, custom)


def update(
    run: PathLike,
    data: Any,
    out: PathLike,
    *,
    budget: str | float | None = None,
    trials: int | None = None,
    progress: bool = True,
    started: float | None = None,
    **custom: type,
) -> Run:
    """A new run on the grown or corrected `data`, with the settings of `run` and from what that learned.

    Its images keep their splits. By default only the finish is done again, in a third of the time. With a `budget` or
    `trials`, the search goes on too.
    """
    started = started or time.monotonic()
    with Store(run) as earlier:
        if not earlier.get("finished") or not (earlier.folder / "data" / INDEX).exists():
            raise InputError(f"{run} must be a finished run that still has its data/ folder")
        _check_custom(earlier, custom)
        values, number = earlier.get("config"), earlier.get("last_round", 0) + 1
        usual = {"budget": values["budget"] and max(values["budget"] / 3, min(values["budget"], _SHORTEST_UPDATE))}
        # Inherited trials have seen every fold, so a cross-validation would have to start afresh.
        values |= {"folds": None, "private": earlier.get("private", values["private"])}
        audit = earlier.get("audit")  # what it took the data for isn't in doubt any more
        values |= {"task": audit.get("task", "classification"), "volumes": bool(audit["input"].get("grid"))}
        settings = checked(Config, values | ({"budget": budget, "trials": trials} if budget or trials else usual))
        facts = {EARLIER: str(earlier.folder), "finish_only": not (budget or trials), "last_round": number}
    return _start(settings, data, out, started, progress, custom, **facts)


def _check_custom(store: Store, custom: dict[str, Any]) -> None:
    for key in ("space", "strategy"):
        if (name := store.get("config")[key]).startswith(CUSTOM) and key not in custom:
            raise InputError(f"resume or update this run from Python, with {key}={name.removeprefix(CUSTOM)}")


def _start(
    settings: Config, data: Any, out: PathLike, started: float, progress: bool, custom: dict[str, Any], **facts: Any
) -> Run:
    with new_folder(Path(out)) as folder:
        store = Store.create(
            folder,
            config=settings.stored(),
            private=settings.private,
            data=located(data) if isinstance(data, str | os.PathLike) else None,
            rounds=[vars(Round(facts.get("last_round", 0), 0.0, settings.budget, settings.trials))],
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            versions={"convsmith": __version__, "python": platform.python_version(), "torch": version("torch")},
            host=f"{CORES} cores, {platform.system()} {platform.machine()}",
            **facts,
        )
        with store, store.exclusive():
            carry_on(store, started, progress, custom, data)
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
            _check_custom(store, custom)
            if not original_data:
                check_unchanged(store)
            extend(store, added.budget, added.trials)
            carry_on(store, started, progress, custom, store.get("data"))
    return Run(run)
