"""Start the right workers for this machine or cluster."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from convsmith.core.config import Config
from convsmith.core.errors import InputError, RunError
from convsmith.core.work import Machine
from convsmith.runtime import CORES
from convsmith.workers.cluster import connected
from convsmith.workers.local import LocalWorker
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Task, TaskError

MOST_WORKERS = 16  # by default: each takes most of a gigabyte
_WORKERS_A_CARD = 4


@dataclass(frozen=True)
class Resources:
    trainers: WorkerPool
    exporters: WorkerPool  # always on this machine, since they write into the run
    threads: int
    most_threads: int

    def machine(self) -> Machine:
        return _measured(self.trainers)


def _measured(worker_pool: WorkerPool) -> Machine:
    try:
        machine: Machine = worker_pool.ready.result()
    except TaskError as error:
        raise RunError(f"a worker couldn't start: {error}") from None
    return machine


@contextmanager
def acquire_resources(config: Config, with_timm: bool) -> Iterator[Resources]:
    def warm_up(with_timm: bool, threads: int) -> Task:
        return Task("convsmith.training.hardware:warm_up", (with_timm, threads, config.recipe.precision), timeout=600)

    with ExitStack() as stack:
        if config.ray:
            cluster = stack.enter_context(connected(config.ray, use_cards=config.device != "cpu"))
            if config.device == "cuda" and not cluster.cards:
                raise InputError("--device cuda: the cluster has no GPU")
            trainers = stack.enter_context(WorkerPool(cluster.workers(config.workers), warm_up(with_timm, 1)))
            yield Resources(trainers, stack.enter_context(WorkerPool([LocalWorker("", 1)], warm_up(False, 1))), 1, 1)
            return
        if config.device == "cuda" or (config.device is None and shutil.which("nvidia-smi")):
            worker_pool = stack.enter_context(WorkerPool([LocalWorker(None, 1)], warm_up(with_timm, 1)))
            if cards := _measured(worker_pool).cards:
                visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(cards)))).split(",")
                count = config.workers or max(cards, min(cards * _WORKERS_A_CARD, CORES))
                worker_pool.add([LocalWorker(visible[place % cards], 1) for place in range(1, count)])
                yield Resources(worker_pool, worker_pool, 1, 1)
                return
            worker_pool.close()
            if config.device == "cuda":
                raise InputError("--device cuda: PyTorch finds no CUDA GPU here. Use --device cpu")
        count = config.workers or min(CORES, MOST_WORKERS)
        threads = max(1, CORES // count)
        worker_pool = stack.enter_context(
            WorkerPool([LocalWorker("", threads) for _ in range(count)], warm_up(with_timm, threads))
        )
        yield Resources(worker_pool, worker_pool, threads, CORES)
