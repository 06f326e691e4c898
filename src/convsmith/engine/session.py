"""One invocation of a run: from wherever it stands to a delivered model."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import within
from convsmith.core.config import Config
from convsmith.core.errors import RunError
from convsmith.core.trial import Trial
from convsmith.core.work import Member
from convsmith.data.dataset import Dataset
from convsmith.engine import delivery
from convsmith.engine.calibration import Calibration
from convsmith.engine.choosing import Choice, calibration_of, choose, combined
from convsmith.engine.context import PlanningContext, candidate_of
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.exploring import Explorer
from convsmith.engine.finishing import Finisher
from convsmith.engine.history import TrialHistory
from convsmith.engine.resources import Resources
from convsmith.engine.standings import spares, symmetries
from convsmith.engine.teaching import worth_distilling
from convsmith.spaces import FROM_SCRATCH
from convsmith.spaces.base import Space
from convsmith.spaces.networks import Candidate, FixedSpace, NetworkSpace
from convsmith.spaces.pretrained import PretrainedSpace, RaceSpace
from convsmith.spaces.staged import ModernSpace
from convsmith.store import PREDICTIONS, Store, trial_from
from convsmith.strategies.base import Strategy
from convsmith.workers.tasks import Task, TaskError, WorkerLostError

_UNTIMED_FINISH = 30  # times a find trial, when there is no budget
_LATENCY_MARGIN = 1.12


@dataclass
class Session:
    store: Store
    config: Config
    dataset: Dataset
    resources: Resources
    context: PlanningContext
    dispatcher: Dispatcher

    @property
    def _history(self) -> TrialHistory:
        return self.dispatcher.history

    def search(self, space: type[NetworkSpace] | None, strategy: type[Strategy]) -> None:
        context, store = self.context, self.store
        began = self._once("began", self.dispatcher.clock)
        explorer = Explorer(context, self.dispatcher, self._space(space), strategy, began)
        for stage in (explorer.find, explorer.tune):
            if not store.get(self._key(stage.__name__)):
                stage()
                store.set(**{self._key(stage.__name__): True})
        most, grow = self.config.plan.ensemble, self.config.plan.grow and not self.config.architecture
        most = most if context.timed else min(most, 2)  # with no budget, there is no time that must be filled
        winners = explorer.winners()
        finisher = replace(self._finisher(grow), spares=spares(self._history, winners), start=explorer.start)
        self._finish(finisher, winners, most, _UNTIMED_FINISH * explorer.pace.find_seconds)

    def deliver(self) -> None:
        store = self.store
        choice, earlier = choose(self._history, self.context), store.get("delivered")
        if not earlier or earlier["trials"] != [trial.id for trial in choice.trials]:
            best = self._deliver(choice, store.folder / "model")
            (store.folder / "model" / PREDICTIONS).replace(store.folder / PREDICTIONS)
            store.set(delivered=best)
        for trial in self._history.of("finish"):
            self._history.discard_files(trial)

    def export(self, chosen: Trial, target: Path) -> dict[str, Any]:
        """Finish one trial as it is, unless it is finished already."""
        if not (chosen.stage == "finish" and self._history.has_weights(chosen)):
            self._finish(self._finisher(grow=False), [chosen], 1, _UNTIMED_FINISH * max(chosen.result.seconds, 1))
            chosen = self._history.of("finish", self.dispatcher.round.number)[-1]
            if not chosen.scored:
                raise RunError(f"the training failed: {chosen.result.error}")
        best = self._deliver(combined([chosen], self._history, self.context), target)
        (target / PREDICTIONS).unlink()
        if chosen.round == self.dispatcher.round.number:  # any other belongs to the search, which may yet deliver it
            self._history.discard_files(chosen)
        return best

    def _key(self, name: str) -> str:
        return self.dispatcher.round.fact(name)

    def _once(self, name: str, compute: Callable[[], Any]) -> Any:
        """A decision of this round that a resumed run must not take anew."""
        if self.store.get(self._key(name)) is None:
            self.store.set(**{self._key(name): compute()})
        return self.store.get(self._key(name))

    def _space(self, custom: type[NetworkSpace] | None) -> Space[Candidate]:
        config, problem = self.config, self.context.data.problem
        backbones = within(self.context.backbones, config.max_params)
        if config.architecture:
            return FixedSpace(problem, Architecture.parse(config.architecture))
        if custom or config.space in FROM_SCRATCH:
            return (custom or FROM_SCRATCH[config.space])(problem, config.layers)
        if config.space == "pretrained":
            return PretrainedSpace(problem, backbones)
        return RaceSpace(problem, backbones) if backbones else ModernSpace(problem)

    def _finisher(self, grow: bool) -> Finisher:
        return Finisher(self.context, symmetries(self._history), grow, self._history.leaders)

    def _planned(self, finisher: Finisher, winners: list[Trial], most: int, untimed_seconds: float) -> list[Trial]:
        context, dispatcher, end = self.context, self.dispatcher, self.dispatcher.round.end

        def seconds() -> float:
            return untimed_seconds if end is None else max(end - dispatcher.clock() - context.costs.closing, 0.01)

        best = winners[0]
        small = context.limited and best.family == "scratch"
        if small and self.config.plan.distil and finisher.short_of_data(best, seconds()):
            finisher = replace(finisher, distilled=worth_distilling(context, dispatcher, best, seconds()))
        for _ in range(5):
            members = finisher.plan(winners, seconds(), most)
            if not (limit := self.config.max_latency):
                break
            # A hard limit can't rest on an estimate: time the network before spending the budget on it.
            measured = _LATENCY_MARGIN * self._exported("measure_latency", [Member(members[0], None)]) / 1000
            estimated = context.measured.latency(candidate_of(members[0]).architecture, members[0].macs)
            if measured <= limit:
                break
            finisher = replace(finisher, slowdown=max(1.05 * finisher.slowdown, measured / estimated))
        return members

    def _finish(self, finisher: Finisher, winners: list[Trial], most: int, untimed_seconds: float) -> None:
        context, dispatcher, end = self.context, self.dispatcher, self.dispatcher.round.end
        plan = self._once("finish", lambda: list(map(asdict, self._planned(finisher, winners, most, untimed_seconds))))
        members = list(map(trial_from, plan))
        waiting = iter(members[len(self._history.of("finish", dispatcher.round.number)) :])
        deadline = end and end - context.costs.closing - sum(map(context.costs.delivery, members))

        def next_trial() -> Trial | None:
            member = next(waiting, None)
            hurried = member and deadline and deadline - dispatcher.clock() < 0.3 * (member.fidelity.seconds or 0)
            return None if hurried and self._history.of("finish", dispatcher.round.number) else member

        lanes = min(context.workers, max(1, context.most_threads // members[0].fidelity.threads))
        dispatcher.run("finish", next_trial, deadline, lanes=lanes if context.most_threads > 1 else None)

    def _exported(
        self, function: str, members: list[Member], calibration: Calibration | None = None, *arguments: object
    ) -> float:
        facts = delivery.model_facts(self.dataset, self.config.merge, self.context.metric, calibration)
        task = Task(
            f"convsmith.export.folder:{function}", (self.context.data, members, facts, *arguments), timeout=1800
        )
        try:
            with suppress(WorkerLostError):  # then once more, on its replacement
                return self.dispatcher.wait_for(self.resources.exporters.submit(task), "export")
            return self.dispatcher.wait_for(self.resources.exporters.submit(task), "export")
        except TaskError as error:
            raise RunError(f"the export failed: {error}") from None

    def _deliver(self, choice: Choice, target: Path) -> dict[str, Any]:
        partial = target.with_name(f".{target.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        paths = [str(self.store.trial_file(trial.id, "weights")) for trial in choice.trials]
        calibration = calibration_of(choice, self.context)
        members = list(map(Member, choice.trials, paths, [calibration.scale * scale for scale in choice.scales]))
        try:
            latency = self._exported("write_model", members, calibration, partial)
            if (limit := self.config.max_latency) and latency > 1000 * limit:
                latency = min(latency, self._exported("measure_latency", members))  # the machine may have been busy
                if latency > 1000 * limit:
                    raise RunError(f"the smallest model found takes {latency:.3g} ms here, which is over --max-latency")
            self.resources.trainers.close()
            self.dispatcher.tick("test")
            best = delivery.evaluate_on_test(
                self.store, self.dataset, self.context.data.rows, choice, calibration, partial, latency
            )
            delivery.move_into_place(partial, target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return best
