"""Runs that are stopped in the ways that real ones are."""

import errno
import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest
from support import COMMAND, QUICK, class_folders, cli

import convsmith
from convsmith.engine import history

SETTINGS = """
trials = 20
workers = 2
no_pretrained = true
strategy = 'qlearning'
[plan]
find_epochs = 8
finish_epochs = 30
tune_ratio = 0
"""


def finished_trials(run):
    with suppress(convsmith.InputError):
        return [trial for trial in convsmith.Run(run).show()["trials"] if trial["state"] != "running"]
    return []


def wait_for(run, count, process):
    while len(finished_trials(run)) < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def test_no_kill_loses_a_trial_or_records_one_twice(tmp_path):
    class_folders(tmp_path / "data")
    (tmp_path / "settings.toml").write_text(SETTINGS)
    run, rng, kept = tmp_path / "run", random.Random(0), []
    arguments = ["search", "data", "--out", "run", "--config", "settings.toml"]
    for victim in ("coordinator", "ctrl-c", "sigterm", "worker"):
        with psutil.Popen(
            [*COMMAND, *arguments],
            cwd=tmp_path if "search" in arguments else "/",
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(
                signal.SIGINT, signal.default_int_handler
            ),  # a background shell ignores it
        ) as process:
            wait_for(run, len(kept) + 2, process)
            assert convsmith.Run(run).show()["status"] == "running"
            time.sleep(rng.random() / 10)
            workers = process.children()
            if victim == "worker":
                workers[0].kill()
            else:
                process.send_signal({"ctrl-c": signal.SIGINT, "sigterm": signal.SIGTERM}.get(victim, signal.SIGKILL))
            errors = process.communicate(timeout=200)[1]
        assert "Traceback" not in errors
        assert process.returncode == {"coordinator": -9, "ctrl-c": 130, "sigterm": 143, "worker": 0}[victim]
        assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, 10)[1])
        assert convsmith.Run(run).show()["status"] == ("finished" if victim == "worker" else "interrupted")
        assert all(trial in finished_trials(run) for trial in kept)
        kept, arguments = finished_trials(run), ["resume", str(run)]
        if victim == "coordinator":
            assert "no model yet" in convsmith.Run(run).report().read_text("utf-8")
    found = [trial for trial in convsmith.Run(run).show()["trials"] if trial["stage"] == "find"]
    assert len(found) == len({trial["architecture"] for trial in found}) == 20
    assert {trial["state"] for trial in found} <= {"done", "stopped"}


def test_a_full_disk_changed_data_and_the_same_trials_in_the_end(tmp_path, monkeypatch):
    class_folders(data := tmp_path / "data")
    options = QUICK | {"trials": 6, "progress": False}
    undisturbed = convsmith.search(data, tmp_path / "first", **options).show()

    close = history.TrialHistory.close

    def until_full(self, trial, *arguments):
        if trial.id == 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return close(self, trial, *arguments)

    with monkeypatch.context() as patch, pytest.raises(convsmith.RunError, match=r"disk is full.*resume"):  # noqa: PT012
        patch.setattr(history.TrialHistory, "close", until_full)
        convsmith.search(data, tmp_path / "run", **options)
    shutil.copy(data / "red/r0.png", data / "green/g0.png")
    assert "changed since this run began: green/g0.png" in cli("resume", tmp_path / "run", status=2).stderr
    resumed = convsmith.resume(tmp_path / "run", original_data=True, progress=False).show()

    def essentials(shown):
        return [[trial[key] for key in ("id", "stage", "architecture", "state", "merit")] for trial in shown["trials"]]

    assert essentials(resumed) == essentials(undisturbed)


def test_a_budget_too_short_still_leaves_a_model_and_says_so(tmp_path):
    truth = class_folders(tmp_path / "data")
    assert (
        "overran"
        in cli("search", tmp_path / "data", "--out", tmp_path / "run", "--budget", "1ms", "--no-pretrained").stdout
    )
    assert convsmith.load(tmp_path / "run").predict([tmp_path / "data" / name for name in truth]) == list(
        truth.values()
    )
