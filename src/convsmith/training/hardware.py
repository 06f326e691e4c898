"""Set a worker's process up for speed, and say what it computes on and in."""

import ctypes
import platform
from functools import cache

import torch

from convsmith.training.devices import Device, detect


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
