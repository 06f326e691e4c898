"""Keep the workers busy with one stage's trials, and record each result once."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from convsmith.core.errors import RunError
from convsmith.core.trial import Result, Stage, Trial
from convsmith.core.work import Assignment, Outcome, TrainingData
from convsmith.engine.history import TrialHistory
from convsmith.engine.progress import Clock, Listener, Status
from convsmith.engine.rounds import Round
from convsmith.families import FAMILIES
from convsmith.store import Store, write_atomically
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Task, TaskError, WorkerLostError

T = TypeVar("T")
_TICK_SECONDS = 0.25
_SAVE_CLOCK_SECONDS = 1.0
_HOPELESS_FAILURES = 12
_GRACE_SECONDS = 30  # before a silent worker counts as hung


@dataclass
class _Flight:
    trial: Trial
    cut_off: float | None  # the stage's
    ends: float | None = None  # set when a worker first takes it up
    retried: bool = False
    sent: float = 0.0  # when a worker last took it up
    pass_share: float = 1.0


@dataclass
class Dispatcher:
    history: TrialHistory
    worker_pool: WorkerPool
    data: TrainingData
    clock: Clock
    round: Round
    listener: Listener
    assign: Callable[[Trial], Assignment]
    expected_seconds: Callable[[Trial], float]
    function: str | None = None  # in place of each family's own
    run_store: Store | None = None  # which keeps the clock, where the trials are an outer fold's
    _flights: dict[Future[Any], _Flight] = field(default_factory=dict)
    _clock_saved: float = 0.0

    def run(
        self,
        stage: Stage,
        next_trial: Callable[[], Trial | None],
        deadline: float | None = None,
        on_result: Callable[[Trial], None] = lambda _: None,
        lanes: int | None = None,
    ) -> None:
        """Until `next_trial` has nothing and no trial is running. Those that a stop interrupted go first."""
        unfinished = [trial for trial in self.history.of(stage, self.round.number) if trial.result.state == "running"]
        while True:
            while len(self._flights) < (lanes or len(self.worker_pool)):
                cut_off = deadline
                if unfinished:
                    trial = unfinished.pop(0)
                    if stage != "finish" and trial.fidelity.seconds:  # starting up again used the stage's time
                        cut_off = self.round.end
                elif fresh := next_trial():
                    trial = self.history.add(replace(fresh, round=self.round.number))
                else:
                    break
                self._send(_Flight(trial, cut_off))
            if not self._flights:
                return
            self.tick(stage)
            for future in sorted(wait(self._flights, _TICK_SECONDS, FIRST_COMPLETED).done, key=self._id_of):
                if closed := self._receive(future):
                    on_result(closed)

    def _id_of(self, future: Future[Any]) -> int:
        return self._flights[future].trial.id

    def _send(self, flight: _Flight) -> None:
        self._flights[self.worker_pool.submit(lambda: self._task(flight))] = flight

    def _task(self, flight: _Flight) -> Task:
        """Made when a worker is free, so that time spent waiting for one is neither lost nor added."""
        trial, now = flight.trial, self.clock()
        flight.sent = now
        ends = (flight.ends, flight.cut_off, trial.fidelity.seconds and now + trial.fidelity.seconds)
        flight.ends = min(filter(None, ends), default=None)
        seconds = None if flight.ends is None else max(flight.ends - now, 1e-3)
        job = self.history.supplied(self.assign(replace(trial, fidelity=replace(trial.fidelity, seconds=seconds))))
        spare = max(flight.cut_off - flight.ends, 0) if flight.cut_off and flight.ends else 0.0
        job = replace(job, spare_seconds=spare, pass_share=flight.pass_share)
        expected = seconds or 5 * self.expected_seconds(trial)
        family = FAMILIES[trial.family]
        if family.iterative and trial.fidelity.folds == 1:
            expected = min(expected, 2 * job.pause_after)
        return Task(self.function or family.fit, (self.data, job), timeout=2 * expected + _GRACE_SECONDS)

    def _receive(self, future: Future[Any]) -> Trial | None:
        flight = self._flights.pop(future)
        try:
            outcome: Outcome = future.result()
        except TaskError as error:
            seconds = self.clock() - flight.sent
            if isinstance(error, WorkerLostError) and not flight.retried:
                self._retry(replace(flight, trial=self.history.charge(flight.trial, seconds)), error)
                return None
            outcome = Outcome(Result("failed", seconds=seconds, error=str(error)))
        if outcome.checkpoint:
            write_atomically(self.history.store.trial_file(flight.trial.id, "checkpoint"), outcome.checkpoint)
            self._send(replace(flight, trial=self.history.charge(flight.trial, outcome.result.seconds), retried=False))
            return None
        trial = self.history.close(flight.trial, outcome, self.clock())
        self.listener.finished(trial)
        if self.history.best is None and self.history.results >= _HOPELESS_FAILURES:
            raise every_trial_failed(self.history)
        return trial

    def _retry(self, flight: _Flight, error: WorkerLostError) -> None:
        trial = flight.trial
        self.listener.note(f"Trial {trial.id}: {error}. Trying it once more on a new worker.")
        if error.out_of_memory and not self.history.store.trial_file(trial.id, "checkpoint").exists():
            trial = replace(trial, recipe=trial.recipe | {"batch": max(2, trial.recipe["batch"] // 2)})
        pass_share = flight.pass_share / (4 if error.out_of_memory else 1)
        ends = flight.ends if trial.stage == "finish" else None  # the time after it is kept for delivery
        self._send(_Flight(trial, flight.cut_off, ends, retried=True, pass_share=pass_share))

    def tick(self, stage: str) -> None:
        now = self.clock()
        if now - self._clock_saved > _SAVE_CLOCK_SECONDS:
            (self.run_store or self.history.store).set(clock=now)
            self._clock_saved = now
        left = None if self.round.end is None else max(self.round.end - now, 0)
        running = tuple(flight.trial for flight in self._flights.values())
        history = self.history
        curves = {t.id: point for t in running if t.stage == "finish" and (point := history.progress(t))}
        self.listener.status(Status(stage, self.round.budget, left, history.results, running, history.best, curves))

    def wait_for(self, future: Future[T], stage: str) -> T:
        while not wait([future], _TICK_SECONDS).done:
            self.tick(stage)
        return future.result()


def every_trial_failed(history: TrialHistory) -> RunError:
    errors = [trial.result.error for trial in history.trials.values() if trial.result.error]
    return RunError(f"every trial failed. The last cause: {errors[-1]}")
