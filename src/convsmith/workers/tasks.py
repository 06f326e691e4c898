"""What a worker is asked to do, and how it answers."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

from convsmith.core.work import DeviceError


@dataclass(frozen=True)
class Task:
    function: str  # "module:name", so that the coordinator needn't import torch to name it
    arguments: tuple[Any, ...] = ()
    timeout: float | None = None  # after which the worker counts as hung


class TaskError(Exception):
    """The task raised."""


class WorkerLostError(TaskError):
    """The worker was killed, hung, ran out of memory or lost its card. Another try may succeed."""

    def __init__(self, message: str, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class DeviceLostError(WorkerLostError):
    """The worker can't use its card."""


class Reply(NamedTuple):
    value: Any = None
    error: str | None = None
    out_of_memory: bool = False
    device_lost: bool = False

    def unwrap(self) -> Any:
        if self.device_lost:
            raise DeviceLostError(self.error or "the GPU failed")
        if self.out_of_memory:
            raise WorkerLostError(f"out of memory: {self.error}", out_of_memory=True)
        if self.error is not None:
            raise TaskError(self.error)
        return self.value


def perform(task: Task) -> Reply:
    module, _, name = task.function.partition(":")
    try:
        return Reply(getattr(import_module(module), name)(*task.arguments))
    except DeviceError as error:
        return Reply(error=str(error)[:1000], device_lost=True)
    except Exception as error:  # one candidate's fault must not end the search
        return Reply(None, f"{type(error).__name__}: {error}"[:1000], isinstance(error, MemoryError))
