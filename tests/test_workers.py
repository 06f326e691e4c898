import os
import sqlite3
import sys
from dataclasses import replace

import psutil
import pytest
from support import trial_of

from convsmith import InputError, RunError
from convsmith.core.trial import Result
from convsmith.core.work import Assignment
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.history import TrialHistory
from convsmith.engine.progress import Clock, Listener
from convsmith.engine.rounds import Round
from convsmith.store import Store
from convsmith.workers.local import LocalWorker
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Task, TaskError, WorkerLostError

PID = Task("chores:pid")


@pytest.fixture
def worker_pool():
    with WorkerPool([LocalWorker("", 1)], PID) as worker_pool:
        yield worker_pool


def test_a_worker_outlives_an_error_and_dies_with_its_crew(worker_pool):
    first = worker_pool.ready.result()
    with pytest.raises(TaskError, match="ValueError: no such luck"):
        worker_pool.submit(Task("chores:misbehave", ("raise",))).result()
    assert worker_pool.submit(PID).result() == first != os.getpid()
    worker_pool.close()
    assert not psutil.pid_exists(first)


@pytest.mark.parametrize(
    ("how", "words"), [("die", "killed"), ("hang", "no answer"), ("memory", "out of memory"), ("card", "illegal")]
)
def test_a_lost_worker_is_replaced(worker_pool, how, words):
    first = worker_pool.ready.result()
    with pytest.raises(WorkerLostError, match=words):
        worker_pool.submit(Task("chores:misbehave", (how,), timeout=1 if how == "hang" else 60)).result()
    assert worker_pool.submit(PID).result() != first and not psutil.pid_exists(first)


def test_a_users_module_in_the_current_folder_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "queue.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    with WorkerPool([LocalWorker("", 1)], PID) as worker_pool:
        assert worker_pool.ready.result() > 0


def dispatch(folder, worker_pool, scripts):
    history, waiting = TrialHistory(Store.create(folder)), iter(scripts)
    dispatcher = Dispatcher(
        history,
        worker_pool,
        str(folder),
        Clock(0),
        Round(0, 0, None, 1),
        Listener(),
        lambda trial: Assignment(trial, 0, "accuracy"),
        lambda _: 1,
        "chores:scripted_trial",
    )
    dispatcher.run(
        "find", lambda: (script := next(waiting, None)) and replace(trial_of("Softmax(2)"), architecture=script)
    )
    return history.store


def test_a_lost_trial_is_tried_once_more_and_one_that_raises_is_not(tmp_path, worker_pool):
    store = dispatch(tmp_path, worker_pool, ["memory once", "die", "raise", "fine"])
    assert [trial.result.state for trial in store.trials()] == ["done", "failed", "failed", "done"]
    assert [(tmp_path / f"{i}.log").read_text().split() for i in (1, 2, 3)] == [["128", "64"], ["128", "64"], ["128"]]
    assert "no such luck" in store.trials()[2].result.error
    kept = {path.name for path in (tmp_path / "trials").iterdir()}  # of the donor and the leader
    assert kept == {f"{trial}.{kind}" for trial in (1, 4) for kind in ("logits.npy", "weights.safetensors")}


def test_a_retry_after_running_out_of_memory_scores_in_smaller_batches(tmp_path, worker_pool):
    dispatch(tmp_path, worker_pool, ["memory once", "card once"])
    assert [(tmp_path / f"{i}.shares").read_text().split() for i in (1, 2)] == [["1.0", "0.25"], ["1.0", "1.0"]]


def test_when_every_trial_fails_it_stops_with_the_cause(tmp_path, worker_pool):
    with pytest.raises(RunError, match=r"every trial failed.*no such luck"):
        dispatch(tmp_path, worker_pool, ["raise"] * 1000)


def test_a_finished_trials_record_never_changes(tmp_path):
    with Store.create(tmp_path) as store:
        trial = replace(trial_of("Softmax(2)"), id=1)
        for result in (Result(), Result("done", 0.7), Result("done", 0.9)):
            store.save(replace(trial, result=result))
        assert [trial.result.score for trial in store.trials()] == [0.7]


def test_a_second_coordinator_is_refused(tmp_path):
    with Store.create(tmp_path) as store, Store(tmp_path) as other:
        with store.exclusive():
            assert other.status == "running"
            with pytest.raises(InputError, match="in use"), other.exclusive():
                pass
        assert other.status == "interrupted"


def test_a_run_in_a_newer_format_is_refused(tmp_path):
    with Store.create(tmp_path):
        sqlite3.connect(tmp_path / "run.sqlite").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(InputError, match="newer"):
        Store(tmp_path)
