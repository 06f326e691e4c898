"""Keep the workers busy with one stage's trials, and record each result once."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from convsmith.core.errors import RunError
from convsmith.core.trial import Result, Stage, Trial
from convsmith.core.work import Assignment, Outcome, Pool
from convsmith.engine.ledger import Ledger
from convsmith.engine.progress import Clock, Listener, Round, Status
from convsmith.store import write_atomically
from convsmith.workers.crew import Crew
from convsmith.workers.tasks import Task, TaskError, WorkerLostError

T = TypeVar("T")
TRAIN = "convsmith.training.trial:run_trial"
_TICK_SECONDS = 0.25
_SAVE_CLOCK_SECONDS = 1.0
_HOPELESS_FAILURES = 12


@dataclass
class _Flight:
    trial: Trial
    deadline: float | None
    attempt: Trial  # as sent: a retry may have a smaller batch
    retried: bool = False


@dataclass
class Dispatcher:
    ledger: Ledger
    crew: Crew
    pool: Pool
    clock: Clock
    round: Round
    listener: Listener
    assign: Callable[[Trial], Assignment]
    expected_seconds: Callable[[Trial], float]
    function: str = TRAIN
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
        unfinished = [trial for trial in self.ledger.of(stage, self.round.number) if trial.result.state == "running"]
        while True:
            while len(self._flights) < (lanes or len(self.crew)):
                if unfinished:
                    trial = unfinished.pop(0)
                elif fresh := next_trial():
                    trial = self.ledger.add(replace(fresh, round=self.round.number))
                else:
                    break
                ends = [deadline, trial.fidelity.seconds and self.clock() + trial.fidelity.seconds]
                self._send(_Flight(trial, min(filter(None, ends), default=None), trial))
            if not self._flights:
                return
            self.tick(stage)
            for future in sorted(wait(self._flights, _TICK_SECONDS, FIRST_COMPLETED).done, key=self._id_of):
                if closed := self._receive(future):
                    on_result(closed)

    def _id_of(self, future: Future[Any]) -> int:
        return self._flights[future].trial.id

    def _send(self, flight: _Flight) -> None:
        seconds = None if flight.deadline is None else max(flight.deadline - self.clock(), 1e-3)
        trial = replace(flight.attempt, fidelity=replace(flight.attempt.fidelity, seconds=seconds))
        job = self.assign(trial)
        if (checkpoint := self.ledger.store.trial_file(trial.id, "checkpoint")).exists():
            job = replace(job, checkpoint=checkpoint.read_bytes())
        expected = seconds or 5 * self.expected_seconds(trial)
        if trial.family != "frozen" and trial.fidelity.folds == 1:
            expected = min(expected, 2 * job.pause_after)
        self._flights[self.crew.submit(Task(self.function, (self.pool, job), timeout=2 * expected + 30))] = flight

    def _receive(self, future: Future[Any]) -> Trial | None:
        flight = self._flights.pop(future)
        try:
            outcome: Outcome = future.result()
        except TaskError as error:
            if isinstance(error, WorkerLostError) and not flight.retried:
                self._retry(flight, error)
                return None
            outcome = Outcome(Result("failed", error=str(error)))
        if outcome.checkpoint:
            write_atomically(self.ledger.store.trial_file(flight.trial.id, "checkpoint"), outcome.checkpoint)
            self._send(replace(flight, retried=False))
            return None
        trial = self.ledger.close(replace(flight.trial, recipe=flight.attempt.recipe), outcome, self.clock())
        self.listener.finished(trial)
        if self.ledger.best is None and self.ledger.results >= _HOPELESS_FAILURES:
            raise every_trial_failed(self.ledger)
        return trial

    def _retry(self, flight: _Flight, error: WorkerLostError) -> None:
        trial = flight.attempt
        self.listener.note(f"Trial {trial.id}: {error}. Trying it once more on a new worker.")
        if error.out_of_memory and not self.ledger.store.trial_file(trial.id, "checkpoint").exists():
            trial = replace(trial, recipe=trial.recipe | {"batch": max(2, trial.recipe["batch"] // 2)})
        deadline = flight.deadline
        if trial.stage != "finish" and trial.fidelity.seconds:  # it gets its time again, if the round has that
            deadline = min(self.clock() + trial.fidelity.seconds, self.round.end or self.clock())
        self._send(_Flight(flight.trial, deadline, trial, retried=True))

    def tick(self, stage: str) -> None:
        now = self.clock()
        if now - self._clock_saved > _SAVE_CLOCK_SECONDS:
            self.ledger.store.set(clock=now)
            self._clock_saved = now
        left = None if self.round.end is None else max(self.round.end - now, 0)
        running = tuple(flight.trial for flight in self._flights.values())
        self.listener.status(Status(stage, self.round.budget, left, self.ledger.results, running, self.ledger.best))

    def wait_for(self, future: Future[T], stage: str) -> T:
        while not wait([future], _TICK_SECONDS).done:
            self.tick(stage)
        return future.result()


def every_trial_failed(ledger: Ledger) -> RunError:
    errors = [trial.result.error for trial in ledger.trials.values() if trial.result.error]
    return RunError(f"every trial failed. The last cause: {errors[-1]}")
