"""The cores and the memory that a container or a batch system allows this process."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def _own_groups(controller: str, root: Path) -> Iterator[Path]:
    """Its control groups of either version, and those above them, since each limit holds for all below it."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, own = root / "sys/fs/cgroup" / (controllers and controller), Path(name.lstrip("/"))
                yield from (top / part for part in (own, *own.parents))


def _limits(controller: str, root: Path, *files: str) -> Iterator[list[int]]:
    for group in _own_groups(controller, root):
        with suppress(OSError, ValueError):  # it has no such file, or says "max"
            yield [int(word) for file in files for word in (group / file).read_text().split()]


def usable_cores(root: Path = Path("/")) -> int:
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    quotas = [*_limits("cpu", root, "cpu.max"), *_limits("cpu", root, "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    counts += [math.ceil(quota / period) for quota, period in quotas if quota > 0]
    granted = os.environ.get("SLURM_CPUS_PER_TASK", "")  # which not every cluster enforces
    return max(1, min([*counts, *([int(granted)] if granted.isdigit() else [])]))


def memory_limit(root: Path = Path("/")) -> float:
    """In bytes, or infinity."""
    files = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = [limit for file in files for (limit,) in _limits("memory", root, file)]
    granted = os.environ.get("SLURM_MEM_PER_NODE", "")  # in MiB; 0 is the whole node
    return min([math.inf, *limits, *([int(granted) * 2**20] if granted.isdigit() and int(granted) else [])])


CORES = usable_cores()
