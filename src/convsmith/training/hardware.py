"""Set a worker's process up for speed, and measure that speed."""

import ctypes
import platform
import time
from collections.abc import Callable
from functools import cache

import torch

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.core.work import Machine, Problem
from convsmith.modules.network import Network
from convsmith.training.devices import Device, detect

_REFERENCE = "Whiten(2,1) Unit(32,3,1,2) Unit(32,3,1,1) Unit(64,3,1,2) Unit(64,3,1,1) GlobalMax Softmax(2)"
_REFERENCE_IMPORT_SECONDS = 2.2  # of processor time, on the machine that the time estimates come from


@cache
def hardware() -> Device:
    """Workers are shown one card at most. The first call also sets the process up."""
    torch.set_flush_denormal(True)  # denormals slow convolutions many times over
    if platform.libc_ver()[0] == "glibc":
        for threshold in (-1, -3):  # trim and mmap: keep freed buffers, so that each step doesn't fault them in again
            ctypes.CDLL(None).mallopt(threshold, 2**30)
    return detect()


def device() -> torch.device:
    return torch.device(hardware().name)


@cache
def has_bfloat16() -> bool:
    return hardware().has_bfloat16()


def number_type(precision: str) -> torch.dtype:
    return torch.bfloat16 if precision == "auto" and has_bfloat16() else torch.float32


def autocast(precision: str) -> torch.autocast:
    # A cached cast of the weights would go stale inside a captured graph.
    return torch.autocast(device().type, torch.bfloat16, number_type(precision) == torch.bfloat16, cache_enabled=False)


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        hardware().synchronise()
        times.append(time.perf_counter() - start)
    return min(times)


def warm_up(with_timm: bool, threads: int, precision: str = "auto") -> Machine:
    """Pay for the imports while the data is being decoded, then measure."""
    where = device()
    torch.set_num_threads(threads)
    torch.optim.AdamW([torch.zeros(1)])  # the first optimiser imports much of torch
    slowness = time.process_time() / _REFERENCE_IMPORT_SECONDS
    if with_timm:
        import timm  # noqa: F401

    batch, side = hardware().timing_batch, hardware().timing_side
    architecture, problem = Architecture.parse(_REFERENCE), Problem(Shape(3, 32, 32), 2)
    network = Network(architecture, problem).to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.randn(batch, 32, 32, 3, device=where).permute(0, 3, 1, 2)

    def step() -> None:
        with autocast(precision):
            network(images).sum().backward()

    exact = torch.randn(512, 512)
    quick = torch.randn(side, side, device=where, dtype=number_type(precision))
    return Machine(
        device=where.type,
        cards=hardware().cards(),
        training_macs=batch * architecture.cost(problem.shape).macs / _seconds(step),
        inference_macs=side**3 / _seconds(lambda: quick @ quick),
        export_macs=512**3 / _seconds(lambda: exact @ exact) / threads,
        python_slowness=min(max(slowness, 0.7), 4.0),
    )
