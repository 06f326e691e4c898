"""A run on disk: its facts and trials in SQLite, and the files beside them."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from convsmith.core.backbones import DEFAULTS, Backbone, register
from convsmith.core.errors import InputError
from convsmith.core.trial import Fidelity, Result, Trial

FORMAT_VERSION = 2
DATABASE = "run.sqlite"
PREDICTIONS = "predictions.npz"  # of the delivered model, on the test split or else the validation split
OUT_OF_FOLD, SUSPECTS = "out_of_fold.npz", "suspects.npz"  # the tables of the same names are written from them
CROSS_VALIDATION = "cross_validation"  # a fact: its scores
EARLIER = "earlier"  # a fact: the folder of the run that this one updates
STAGE_ENDS = "stage_ends"  # a fact: when and why each stage ended
LEARNED = "learned"  # a fact: what the strategy made of its results
MEASURED = "measured"  # a fact: by trial, the latency and size of networks on the Pareto front
BACKBONE_DESCRIPTIONS = "backbone_descriptions"  # a fact
TEACHER_FEATURES = "trials/lesson.npz"  # its arrays are the first fields of a Teacher
TEACHER_WEIGHTS = "trials/teacher.safetensors"
# Format 1's names for the fields of a Fidelity.
_RENAMED = {"averaged_views": "test_time_augmentation", "taught": "distilled", "carried_from": "warm_start"}
_SUFFIXES = {"logits": "npy", "features": "npz", "progress": "txt"}
_SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE trials (id INTEGER PRIMARY KEY, state TEXT NOT NULL, architecture TEXT NOT NULL, record TEXT NOT NULL);
"""


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def write_arrays(path: Path, *arrays: Any, **named: Any) -> None:
    """As an .npz."""
    import numpy as np  # `show` starts without it

    with replacing(path) as file:
        np.savez(file, *arrays, **named)


class Store:
    """Only the holder of `exclusive` writes trials. It uses no WAL, which fails on network file systems."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).resolve()
        if not (self.folder / DATABASE).is_file():
            raise InputError(f"{folder} is not a convsmith run: it has no {DATABASE}")
        self._db = sqlite3.connect(self.folder / DATABASE, timeout=60)
        if self._db.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a newer convsmith")

    @classmethod
    def create(cls, folder: Path, **facts: Any) -> "Store":
        database = sqlite3.connect(":memory:")
        database.executescript(_SCHEMA)
        with database:
            database.executemany("INSERT INTO facts VALUES (?, ?)", [(k, json.dumps(v)) for k, v in facts.items()])
        write_atomically(folder / DATABASE, database.serialize())
        database.close()
        return cls(folder)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Be the run's one coordinator. The system frees the lock when the process ends, however it ends."""
        lock = FileLock(self.folder / "run.lock")
        try:
            lock.acquire(timeout=1)  # `status` holds it for a moment
        except Timeout:
            raise InputError(f"{self.folder} is in use: another convsmith is running it") from None
        try:
            self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")  # it may now gain a model of this format
            yield
        finally:
            lock.release()

    @property
    def status(self) -> str:
        if self.get("finished"):
            return "finished"
        try:
            with FileLock(self.folder / "run.lock", timeout=0.1):
                return "interrupted"
        except Timeout:
            return "running"

    def get(self, name: str, default: Any = None) -> Any:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else default

    def set(self, **facts: Any) -> None:
        with self._db:
            self._db.executemany("REPLACE INTO facts VALUES (?, ?)", [(k, json.dumps(v)) for k, v in facts.items()])

    def own_backbones(self) -> tuple[Backbone, ...]:
        """Those of `--backbone`. This registers them, so that the run's architectures can be measured and built."""
        records = self.get(BACKBONE_DESCRIPTIONS, [])
        own = tuple(Backbone.restored(record) for record in records if record["name"] not in DEFAULTS)
        register(own)
        return own

    def save(self, trial: Trial) -> None:
        """Add a trial, or update one that is running. A finished trial's record never changes."""
        record = json.dumps(vars(trial), default=vars)
        with self._db:
            self._db.execute(
                "INSERT INTO trials VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE "
                "SET state = excluded.state, record = excluded.record WHERE state = 'running'",
                (trial.id, trial.result.state, trial.architecture, record),
            )

    def trials(self, ids: Sequence[int] | None = None) -> list[Trial]:
        wanted = "" if ids is None else f"WHERE id IN ({','.join('?' * len(ids))})"
        rows = self._db.execute(f"SELECT record FROM trials {wanted} ORDER BY id", ids or ()).fetchall()
        return [trial_from(json.loads(record)) for (record,) in rows]

    def trial_file(self, trial_id: int, kind: str) -> Path:
        """`kind` is one of _SUFFIXES, or for tensors: weights, unrefitted, inherited or checkpoint."""
        return self.folder / "trials" / f"{trial_id}.{kind}.{_SUFFIXES.get(kind, 'safetensors')}"


def trial_from(record: dict[str, Any]) -> Trial:
    fidelity = {_RENAMED.get(key, key): value for key, value in record["fidelity"].items()}
    parts: dict[str, Any] = {"fidelity": Fidelity(**fidelity), "result": Result(**record["result"])}
    return Trial(**record | parts)
