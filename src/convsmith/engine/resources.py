"""Start the right workers for this machine or cluster."""

import os
import platform
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import NamedTuple

import psutil

from convsmith.core.config import Config
from convsmith.core.errors import InputError, RunError
from convsmith.core.work import Machine
from convsmith.runtime import CORES
from convsmith.runtime.quota import memory_limit
from convsmith.workers.cluster import connected
from convsmith.workers.local import LocalWorker
from convsmith.workers.pool import Worker, WorkerPool
from convsmith.workers.tasks import Task, TaskError

MOST_WORKERS = 16  # by default
_WORKER_BYTES, _OTHER_BYTES = 1.5 * 2**30, 2**30  # the second for the coordinator and the export
_START_SECONDS = 600


def usable_memory() -> float:
    return min(psutil.virtual_memory().total, memory_limit())


def _workers_in_memory() -> int:
    return max(1, int((usable_memory() - _OTHER_BYTES) // _WORKER_BYTES))


def worker_count(config: Config) -> int:
    """On this machine's cores."""
    return config.workers or min(CORES, MOST_WORKERS, _workers_in_memory())


class _Crew(NamedTuple):
    trainers: WorkerPool
    exporters: WorkerPool  # always on this machine, since they write into the run
    threads: int = 1
    most_threads: int = 1


class Resources:
    """Workers start at once. Whether a card works is settled when they are first asked for, after the data is read."""

    def __init__(self, config: Config, with_timm: bool, note: Callable[[str], None], stack: ExitStack) -> None:
        self._config, self._with_timm, self._note, self._stack = config, with_timm, note, stack
        self._cluster = stack.enter_context(connected(config.ray)) if config.ray else None
        if (
            self._cluster
            and config.device not in (None, "cpu")
            and not (config.device == "cuda" and self._cluster.cards)
        ):
            raise InputError(f"--device {config.device}: the cluster has no such GPU")
        apple = not self._cluster and (platform.system(), platform.machine()) == ("Darwin", "arm64")
        found = self._cluster.cards if self._cluster else apple or shutil.which("nvidia-smi")
        hidden = not self._cluster and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        self._card = config.device or ("mps" if apple else "cuda")
        self._try_cards = config.device != "cpu" and bool(config.device or (found and not hidden))
        self._first = self._on_cards() if self._try_cards else self._on_cores()

    @property
    def trainers(self) -> WorkerPool:
        return self._crew.trainers

    @property
    def exporters(self) -> WorkerPool:
        return self._crew.exporters

    @property
    def threads(self) -> int:
        return self._crew.threads

    @property
    def most_threads(self) -> int:
        return self._crew.most_threads

    def machine(self) -> Machine:
        try:
            machine: Machine = self.trainers.ready.result()
        except TaskError as error:
            raise RunError(f"a worker couldn't start: {error}") from None
        return machine

    @cached_property
    def _crew(self) -> _Crew:
        if not self._try_cards:
            return self._first
        try:
            machine: Machine = self._first.trainers.ready.result()
        except TaskError as error:
            if self._config.device:
                raise InputError(f"--device {self._card}: {error}") from None
            self._note(f"Training on the CPU. {error}")
            self._first.trainers.close()
            self._first.exporters.close()
            return self._on_cores()
        if not self._cluster:
            cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(machine.cards)))).split(",")
            count = self._config.workers or min(machine.cards * machine.workers_a_card, _workers_in_memory())
            others = [LocalWorker(cards[place % machine.cards], 1) for place in range(1, count)]
            self._first.trainers.add(others, self._warm_up(self._card, 1, machine.workers_a_card))
        return self._first

    def _on_cards(self) -> _Crew:
        """Here, one worker at first: it finds out how many the cards take."""
        if self._cluster:
            workers = self._cluster.workers(self._config.workers, use_cards=True)
            trainers = self._pool(workers, self._warm_up(self._card, 1, -(-len(workers) // self._cluster.cards)))
        else:
            trainers = self._pool([LocalWorker(None, 1)], self._warm_up(self._card, 1, self._config.workers))
        return _Crew(trainers, self._exporter())

    def _on_cores(self) -> _Crew:
        if self._cluster:
            workers = self._cluster.workers(self._config.workers, use_cards=False)
            return _Crew(self._pool(workers, self._warm_up("cpu", 1)), self._exporter())
        count = worker_count(self._config)
        threads = max(1, CORES // count)
        pool = self._pool([LocalWorker("", threads) for _ in range(count)], self._warm_up("cpu", threads))
        return _Crew(pool, pool, threads, CORES)

    def _exporter(self) -> WorkerPool:
        return self._pool([LocalWorker("", 1)], Task("convsmith.export.onnx_file:rehearse", timeout=_START_SECONDS))

    def _warm_up(self, device: str, threads: int, workers: int | None = None) -> Task:
        arguments = device, self._with_timm, threads, self._config.recipe.precision, workers, bool(self._config.device)
        return Task("convsmith.training.warmup:warm_up", arguments, _START_SECONDS)

    def _pool(self, workers: Sequence[Worker], warm_up: Task) -> WorkerPool:
        return self._stack.enter_context(WorkerPool(workers, warm_up))


@contextmanager
def acquire_resources(
    config: Config, with_timm: bool, note: Callable[[str], None] = warnings.warn
) -> Iterator[Resources]:
    with ExitStack() as stack:
        yield Resources(config, with_timm, note, stack)
