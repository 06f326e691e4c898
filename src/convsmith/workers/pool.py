"""A set of replaceable workers behind one `submit`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, Protocol

from convsmith.core.errors import InputError
from convsmith.workers.tasks import DeviceLostError, Reply, Task, TaskError, WorkerLostError


class Worker(Protocol):
    def start(self) -> None: ...

    def call(self, task: Task) -> Reply:
        """Blocks until the answer comes. Raises WorkerLostError if it never will."""
        ...

    def stop(self) -> None: ...


class WorkerPool:
    """Each worker runs `warm_up` when it starts, and again when it is replaced. One that fails at it takes no tasks.

    `ready` has the first answer, or the last failure if all fail.
    """

    def __init__(self, workers: Sequence[Worker], warm_up: Task) -> None:
        self.ready: Future[Any] = Future()
        self._workers: list[Worker] = []
        self._waiting: SimpleQueue[tuple[Task | Callable[[], Task], Future[Any]] | None] = SimpleQueue()
        self._lock, self._closed, self._retired = Lock(), False, 0
        self.add(workers, warm_up)

    def __len__(self) -> int:
        """The tasks that it takes at once. With no worker left it still takes one, to refuse it."""
        return max(1, len(self._workers) - self._retired)

    def add(self, workers: Sequence[Worker], warm_up: Task) -> None:
        with self._lock:  # all are counted before any can fail
            for worker in workers:
                worker.start()
                self._workers.append(worker)
                Thread(target=self._serve, args=(worker, warm_up), daemon=True).start()

    def submit(self, task: Task | Callable[[], Task]) -> Future[Any]:
        """A function is called for its task when a worker is free."""
        future: Future[Any] = Future()
        self._waiting.put((task, future))
        return future

    def _serve(self, worker: Worker, warm_up: Task) -> None:
        failure = self._prepare(worker, warm_up)
        while not (failure or self._closed) and (item := self._waiting.get()):
            task, future = item
            try:
                future.set_result(worker.call(task() if callable(task) else task).unwrap())
            except Exception as error:
                future.set_exception(error)
                if isinstance(error, WorkerLostError) and self._replace(worker):
                    failure = self._prepare(worker, warm_up)
        if failure:
            self._retire(worker, failure)

    def _prepare(self, worker: Worker, warm_up: Task, tries: int = 3) -> Exception | None:
        """Returns why it failed."""
        try:
            answer = worker.call(warm_up).unwrap()
        except (TaskError, ValueError) as error:  # ValueError: a node is refused, or its files were closed under it
            # A card that has never worked won't for a new process either.
            hopeless = isinstance(error, DeviceLostError) and not self.ready.done()
            if isinstance(error, WorkerLostError) and not hopeless and tries > 1 and self._replace(worker):
                return self._prepare(worker, warm_up, tries - 1)
            return error
        with self._lock:
            if not self.ready.done():
                self.ready.set_result(answer)
        return None

    def _retire(self, worker: Worker, failure: Exception) -> None:
        with self._lock:
            self._retired += 1
            last = self._retired == len(self._workers)
            if (last or isinstance(failure, InputError)) and not self.ready.done():
                self.ready.set_exception(failure)
            if not self._closed:
                worker.stop()
        while last and not self._closed and (item := self._waiting.get()):
            item[1].set_exception(TaskError(f"no worker could start: {failure}"))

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
