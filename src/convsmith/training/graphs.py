"""Replay a training step as one CUDA graph: small networks are otherwise bound by kernel launches."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_WARM_UP_STEPS = 3


@cache
def _stream() -> torch.cuda.Stream:
    """One for the process. A worker has one graph alive at a time, so none frees another's workspace."""
    return torch.cuda.Stream()


class Graphed:
    """The first calls run as usual, so that every buffer exists. The next is captured, and the rest replay it."""

    def __init__(self, step: Callable[[Tensor], None]) -> None:
        self._step, self._calls = step, 0
        self._graph = torch.cuda.CUDAGraph()
        self._batch = torch.empty(0)

    def __call__(self, batch: Tensor) -> None:
        self._calls += 1
        if self._calls <= _WARM_UP_STEPS:
            _stream().wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(_stream()):
                self._step(batch)
            torch.cuda.current_stream().wait_stream(_stream())
            return
        if self._calls == _WARM_UP_STEPS + 1:
            self._batch = batch.clone()
            with torch.cuda.graph(self._graph, stream=_stream()):
                self._step(self._batch)
        self._batch.copy_(batch)
        self._graph.replay()
