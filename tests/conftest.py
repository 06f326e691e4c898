import os
from collections import defaultdict

import pytest

# Test files run side by side, and threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from convsmith.engine import resources
from convsmith.workers.local import LocalWorker


@pytest.fixture(scope="session", autouse=True)
def _warm_workers():
    """Most of a small search is its workers' imports, so searches in this process hand their idle workers on.

    Those of the commands, and of the tests of workers, start afresh.
    """
    idle = defaultdict(list)

    class Reused:
        def __init__(self, *arguments):
            self.arguments, self.worker, self.fit = arguments, None, False

        def start(self):
            self.spares = idle[self.arguments, os.environ.get("HF_HUB_CACHE")]
            self.worker, self.fit = self.spares.pop() if self.spares else None, True
            if self.worker is None:
                self.worker = LocalWorker(*self.arguments)
                self.worker.start()

        def call(self, task):
            if self.worker is None:
                raise ValueError("it was stopped")
            self.fit = False
            reply = self.worker.call(task)
            self.fit = not (reply.out_of_memory or reply.device_lost)
            return reply

        def stop(self):
            worker, self.worker = self.worker, None
            if worker:
                self.spares.append(worker) if self.fit else worker.stop()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resources, "LocalWorker", Reused)
        yield
    for spares in idle.values():
        for worker in spares:
            worker.stop()
