"""Replay a training step as one CUDA graph: small networks are otherwise bound by kernel launches."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

Step = Callable[..., None]  # of tensors whose shapes never change
START_UP_STEPS = 3  # the last of them is captured
_BRANCHES = 8


@cache
def _streams() -> list[torch.cuda.Stream]:
    """A fixed set for the process. A worker has one graph alive at a time, so none frees another's workspace."""
    return [torch.cuda.Stream() for _ in range(1 + _BRANCHES)]


def _forked(streams: Sequence[torch.cuda.Stream], tasks: Sequence[Callable[[], object]]) -> None:
    trunk, streams = torch.cuda.current_stream(), streams[: len(tasks)]
    for stream in streams:
        stream.wait_stream(trunk)
    for place, task in enumerate(tasks):
        with torch.cuda.stream(streams[place % len(streams)]):
            task()
    for stream in streams:
        trunk.wait_stream(stream)


def on_branches(tasks: Sequence[Callable[[], object]]) -> None:
    """In a graph they become parallel branches, so that chains of tiny kernels overlap."""
    _forked(_streams()[1:], tasks)


class Graphed:
    """The first calls run as usual, so that every buffer exists. The next is captured, and the rest replay it."""

    def __init__(self, step: Step) -> None:
        self._step, self._calls = step, 0
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> None:
        self._calls += 1
        if self._calls < START_UP_STEPS:
            _forked(_streams()[:1], [lambda: self._step(*inputs)])
            return
        if self._calls == START_UP_STEPS:
            self._inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self._graph, stream=_streams()[0]):
                self._step(*self._inputs)
        for captured, tensor in zip(self._inputs, inputs, strict=True):
            captured.copy_(tensor)
        self._graph.replay()
