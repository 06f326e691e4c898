"""Threads wait for each other at every layer, so on a busy machine fewer can be many times as fast."""

import math

import torch

_SECONDS = 4.0  # between comparisons
_STEPS = 3  # with the other count; the first may build new kernels
_BETTER = 0.85


class ThreadCount:
    """Told each step's time, it now and then tries another number of threads, and keeps the quicker."""

    def __init__(self) -> None:
        self._most = self._kept = torch.get_num_threads()
        self._usual: list[float] = []
        self._tried: list[float] | None = None
        self._rounds = 0

    def note(self, seconds: float) -> None:
        if self._tried is None:
            self._usual.append(seconds)
            if (
                self._most > 1
                and len(self._usual) > _STEPS
                and sum(self._usual) > _SECONDS / (1 if self._rounds else 4)
            ):
                self._rounds, self._tried = self._rounds + 1, []
                torch.set_num_threads(self._other())
            return
        self._tried.append(seconds)
        if len(self._tried) == _STEPS:
            usual = sum(self._usual[1:]) / len(self._usual[1:])
            if sum(self._tried[1:]) / (_STEPS - 1) < _BETTER * usual:
                self._kept = torch.get_num_threads()
            torch.set_num_threads(self._kept)
            self._usual, self._tried = [], None

    def _other(self) -> int:
        fewer, more = math.ceil(self._kept / 2), min(2 * self._kept, self._most)
        return more if self._kept == 1 or (self._rounds % 2 and more > self._kept) else fewer
