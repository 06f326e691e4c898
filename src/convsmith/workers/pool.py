"""A set of replaceable workers behind one `submit`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, Protocol

from convsmith.workers.tasks import Reply, Task, TaskError, WorkerLostError


class Worker(Protocol):
    def start(self) -> None: ...

    def call(self, task: Task) -> Reply:
        """Blocks until the answer comes. Raises WorkerLostError if it never will."""
        ...

    def stop(self) -> None: ...


class WorkerPool:
    """Each worker runs `warm_up` when it starts, and again when it is replaced. `ready` has the first answer."""

    def __init__(self, workers: Sequence[Worker], warm_up: Task) -> None:
        self.ready: Future[Any] = Future()
        self._warm_up = warm_up
        self._workers: list[Worker] = []
        self._waiting: SimpleQueue[tuple[Task | Callable[[], Task], Future[Any]] | None] = SimpleQueue()
        self._lock, self._closed = Lock(), False
        self.add(workers)

    def __len__(self) -> int:
        return len(self._workers)

    def add(self, workers: Sequence[Worker]) -> None:
        for worker in workers:
            worker.start()
            self._workers.append(worker)
            Thread(target=self._serve, args=(worker,), daemon=True).start()

    def submit(self, task: Task | Callable[[], Task]) -> Future[Any]:
        """A function is called for its task when a worker is free."""
        future: Future[Any] = Future()
        self._waiting.put((task, future))
        return future

    def _serve(self, worker: Worker) -> None:
        self._prepare(worker)
        while not self._closed and (item := self._waiting.get()):
            task, future = item
            try:
                future.set_result(worker.call(task() if callable(task) else task).unwrap())
            except Exception as error:
                future.set_exception(error)
                if isinstance(error, WorkerLostError) and self._replace(worker):
                    self._prepare(worker)

    def _prepare(self, worker: Worker, tries: int = 3) -> None:
        try:
            answer, failure = worker.call(self._warm_up).unwrap(), None
        except (TaskError, ValueError) as error:  # ValueError: its files were closed under it
            if isinstance(error, WorkerLostError) and tries > 1 and self._replace(worker):
                return self._prepare(worker, tries - 1)
            answer, failure = None, error
        with self._lock:
            if not self.ready.done():
                self.ready.set_exception(failure) if failure else self.ready.set_result(answer)
        return None

    def _replace(self, worker: Worker) -> bool:
        with self._lock:
            if not self._closed:
                worker.stop()
                worker.start()
            return not self._closed

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers:
            self._waiting.put(None)
            worker.stop()
