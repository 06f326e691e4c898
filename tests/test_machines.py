"""Containers, batch systems, busy machines and Apple's GPU, on stand-ins."""

import math
import os

import pytest
import torch
from support import cli_json

from convsmith.core.config import Config
from convsmith.core.work import DeviceError
from convsmith.engine import resources
from convsmith.runtime.quota import memory_limit, usable_cores
from convsmith.training import selfcheck, threads
from convsmith.workers.local import LocalWorker
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Task

GB = 2**30
V1 = "5:memory:/docker/a1\n3:cpu,cpuacct:/docker/a1\n0::/"


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_MEM_PER_NODE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": GB, "memory.high": "max"}, 2, GB),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, math.inf),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/memory.max": 9, "job/memory.max": 7}, 4, 7),
        # A container of version 1 is told the host's path, and sees its own group at the top.
        (V1, {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 5}, 1, 5),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64, math.inf),
        (None, {}, 64, math.inf),
    ],
)
def test_the_limits_of_control_groups(tmp_path, host, membership, files, cores, memory):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (usable_cores(tmp_path), memory_limit(tmp_path)) == (cores, memory)


def test_what_slurm_granted_counts_where_nothing_enforces_it(tmp_path, host, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8192")
    assert (usable_cores(tmp_path), memory_limit(tmp_path)) == (6, 8 * GB)


@pytest.mark.parametrize(("memory", "asked", "expected"), [(64, None, 16), (8, None, 4), (1, None, 1), (1, 3, 3)])
def test_workers_follow_the_memory(monkeypatch, memory, asked, expected):
    monkeypatch.setattr(resources, "CORES", 32)
    monkeypatch.setattr(resources, "usable_memory", lambda: memory * GB)
    assert resources.worker_count(Config(workers=asked)) == expected


def test_a_training_gives_up_threads_while_the_machine_is_busy_and_takes_them_back(monkeypatch):
    count = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: count[0])
    monkeypatch.setattr(torch, "set_num_threads", lambda given: count.__setitem__(0, given))
    chooser = threads.ThreadCount()

    def steps_in_a_minute(free_cores):
        spent = steps = 0
        while spent < 60:
            chooser.note(seconds := 0.1 / count[0] if count[0] <= free_cores else 0.05 * count[0])
            spent, steps = spent + seconds, steps + 1
        return steps

    # With eight threads throughout, the first would be 150.
    assert steps_in_a_minute(2) > 0.65 * 1200 and steps_in_a_minute(8) > 0.65 * 4800


def test_a_worker_reads_its_tasks_from_another_handle_than_stdin():
    """On Windows, loading NumPy looks at stdin, and would wait for the read that is pending there."""
    with WorkerPool([LocalWorker("", 1)], Task("os:read", (0, 1), timeout=60)) as pool:
        assert pool.ready.result() == b""


@pytest.mark.parametrize(
    ("scale", "seconds", "must_be_quicker", "refusal"),
    [(1, 0.5, True, None), (1, 2, False, None), (1, 2, True, "no quicker"), (1.2, 0.5, False, "differ")],
)
def test_apples_gpu_must_agree_with_the_cpu_and_by_default_be_quicker(
    monkeypatch, scale, seconds, must_be_quicker, refusal
):
    real, known = selfcheck._gradients, []

    def gradients(*given):
        known.append(known[0] if known else real(*given)[0])
        return (known[0], 1) if len(known) == 1 else ([scale * gradient for gradient in known[0]], seconds)

    monkeypatch.setattr(selfcheck, "_gradients", gradients)
    said = None
    try:
        selfcheck.check_against_cpu(must_be_quicker)
    except DeviceError as error:
        said = str(error)
    assert len(known) == 2 and (refusal in said if refusal else said is None)


def test_the_doctor_says_what_a_search_would_use():
    found = cli_json("doctor", "--device", "cpu", "--workers", 1)
    assert found["libraries"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert found["would_use"]["device"] == "cpu" and found["would_use"]["threads"] == found["cores"] == usable_cores()
