"""Tasks for real workers to run in the tests of faults."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from convsmith.core.trial import Result
from convsmith.core.work import DeviceError, Outcome


def pid():
    print("noise on stdout must not reach the pipe")
    return os.getpid()


def misbehave(how):
    if how == "raise":
        raise ValueError("no such luck")
    if how == "memory":
        raise MemoryError("too much")
    if how == "card":
        raise DeviceError("an illegal memory access")
    if how == "hang":
        time.sleep(600)
    os.kill(os.getpid(), signal.SIGKILL)


def scripted_trial(data, job):
    """`data` is a folder here. The architecture's text says what to do, and whether only once."""
    how, _, once = job.trial.architecture.partition(" ")
    with Path(data, f"{job.trial.id}.log").open("a") as log:
        first = not log.tell()
        print(job.trial.recipe["batch"], file=log)
    with Path(data, f"{job.trial.id}.shares").open("a") as log:
        print(job.pass_share, file=log)
    if how != "fine" and (first or not once):
        misbehave(how)
    return Outcome(Result("done", 0.5, 0.5 + job.trial.id / 100), np.zeros((1, 2)), b"weights")
