"""A worker process on this machine."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from threading import Event, Timer

from convsmith.workers.tasks import Reply, Task, WorkerLostError


class LocalWorker:
    def __init__(self, card: str | None, threads: int) -> None:
        """`card` is the worker's CUDA_VISIBLE_DEVICES. None leaves it as it is."""
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path for path in sys.path if os.path.isabs(path)),
            "OMP_NUM_THREADS": str(threads),
            "GOMP_SPINCOUNT": "20000",  # threads that spin for long starve each other on a busy machine
            "OPENBLAS_NUM_THREADS": "1",
            "PYTORCH_ENABLE_MPS_FALLBACK": "1",  # Apple's GPU lacks some linear algebra
        }
        if card is not None:
            self._environment["CUDA_VISIBLE_DEVICES"] = card

    def start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "convsmith.workers.serve"],  # -P: no module from the current folder
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment,
            start_new_session=True,  # Ctrl-C is the coordinator's to handle
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same on Windows
        )

    def call(self, task: Task) -> Reply:
        process, hung = self._process, Event()
        assert process.stdin and process.stdout

        def give_up() -> None:
            hung.set()
            process.kill()

        watchdog = Timer(task.timeout or 0, give_up)
        watchdog.daemon = True
        if task.timeout:
            watchdog.start()
        try:
            pickle.dump(task, process.stdin, protocol=5)
            process.stdin.flush()
            reply: Reply = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            if hung.is_set():
                raise WorkerLostError(f"no answer in {task.timeout:.0f} s") from None
            raise self._cause_of_death() from None
        finally:
            watchdog.cancel()
        return reply

    def _cause_of_death(self) -> WorkerLostError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        status = self._process.returncode
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2][-300:]
        # The system's out-of-memory killer sends SIGKILL, and leaves no other sign.
        killed = os.name == "posix" and status == -signal.SIGKILL
        return WorkerLostError(
            "the worker was killed" if killed else f"the worker exited with {status}: {last_words}", killed
        )

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in (self._process.stdin, self._process.stdout, self._log):
            with suppress(OSError):
                assert file
                file.close()
