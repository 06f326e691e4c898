"""Workers as long-lived Ray actors. No file system is shared: each node is sent the data once."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from threading import Lock
from typing import Any

from convsmith.core.errors import InputError
from convsmith.core.work import TrainingData
from convsmith.workers.tasks import Reply, Task, WorkerLostError, perform

_CHUNK_BYTES = 2**25
_PLACEMENT_SECONDS = 60
_SHARED_PACKAGES = ("convsmith", "torch", "timm")


def _versions() -> dict[str, str]:
    return {name: version(name).partition("+")[0] for name in _SHARED_PACKAGES}


class _Actor:
    def about(self) -> tuple[str, dict[str, str]]:
        import ray

        return ray.get_runtime_context().get_node_id(), _versions()

    def write(self, name: str, offset: int, chunk: bytes) -> str:
        path = os.path.join(tempfile.gettempdir(), name)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(chunk)
        return path

    def perform(self, task: Task) -> Reply:
        return perform(task)


class Cluster:
    def __init__(self, ray: Any) -> None:
        self.ray = ray
        self.cards = int(ray.cluster_resources().get("GPU", 0))
        self.cores = int(ray.cluster_resources().get("CPU", 0))
        self.copies: dict[tuple[str, str], str] = {}  # node and our path: the path there
        self.sending: dict[str, Lock] = defaultdict(Lock)

    def workers(self, count: int | None, use_cards: bool) -> list["RayWorker"]:
        cards = self.cards * use_cards
        count = count or cards or self.cores
        if not 0 < count <= (4 * cards or self.cores):
            raise InputError(f"--ray: the cluster's {self.cores} cores and {cards} GPUs can't hold {count} workers")
        resources = {"num_cpus": 0, "num_gpus": 1 / -(-count // cards)} if cards else {"num_cpus": 1}
        return [RayWorker(self, resources) for _ in range(count)]


class RayWorker:
    def __init__(self, cluster: Cluster, resources: dict[str, Any]) -> None:
        self._cluster, self._ray, self._resources = cluster, cluster.ray, resources
        self._patient = False

    def start(self) -> None:
        self._actor = self._ray.remote(_Actor).options(scheduling_strategy="SPREAD", **self._resources).remote()
        self._node = ""

    def call(self, task: Task) -> Reply:
        try:
            if not self._node:
                self._introduce()
            arguments = tuple(self._sent(x) if isinstance(x, TrainingData) else x for x in task.arguments)
            reply: Reply = self._ray.get(
                self._actor.perform.remote(replace(task, arguments=arguments)), timeout=task.timeout
            )
        except self._ray.exceptions.RayError as error:
            memory = isinstance(error, self._ray.exceptions.OutOfMemoryError)
            raise WorkerLostError(f"{type(error).__name__}: {str(error)[-300:]}", memory) from None
        return reply

    def _introduce(self) -> None:
        # A replacement waits for as long as it takes a node to come back. The others carry on meanwhile.
        timeout, self._patient = None if self._patient else _PLACEMENT_SECONDS, True
        node, theirs = self._ray.get(self._actor.about.remote(), timeout=timeout)
        if theirs != _versions():
            raise InputError(f"--ray: a node has {theirs}, and this machine {_versions()}. Install the same on all")
        self._node = node

    def _sent(self, data: TrainingData) -> TrainingData:
        return replace(data, path=self._copy(data.path), detail_path=data.detail_path and self._copy(data.detail_path))

    def _copy(self, source: str) -> str:
        key = self._node, source
        with self._cluster.sending[self._node]:
            if key not in self._cluster.copies:
                name = f"convsmith-{os.urandom(8).hex()}.npy"
                with open(source, "rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        path = self._ray.get(self._actor.write.remote(name, file.tell() - len(chunk), chunk))
                self._cluster.copies[key] = path
        return self._cluster.copies[key]

    def stop(self) -> None:
        with suppress(self._ray.exceptions.RayError):
            self._ray.kill(self._actor)


@contextmanager
def connected(address: str) -> Iterator[Cluster]:
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray: in convsmith's source folder, pip install '.[ray]'") from None
    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except ConnectionError as error:
        raise InputError(f"--ray: can't reach {address}: {str(error)[:300]}") from None
    cluster = Cluster(ray)
    try:
        yield cluster
    finally:
        _remove_copies(cluster)
        ray.shutdown()


def _remove_copies(cluster: Cluster) -> None:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    remove = cluster.ray.remote(num_cpus=0)(lambda path: Path(path).unlink(missing_ok=True))
    removals = [
        remove.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(path)
        for (node, _), path in cluster.copies.items()
    ]
    if removals:
        cluster.ray.wait(removals, num_returns=len(removals), timeout=5)
