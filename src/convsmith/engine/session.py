"""The order of events in one invocation of a run: from wherever it stands to a delivered model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from convsmith.core.architecture import Architecture
from convsmith.core.errors import InputError, RunError
from convsmith.core.trial import Fidelity, Trial
from convsmith.engine.choosing import choose, combined
from convsmith.engine.context import PlanningContext
from convsmith.engine.delivery import Delivery
from convsmith.engine.dispatch import Dispatcher, every_trial_failed
from convsmith.engine.exploring import Explorer
from convsmith.engine.exporting import Exporter, OverLimitError
from convsmith.engine.finish_stage import FinishStage
from convsmith.engine.finishing import Finisher
from convsmith.engine.history import TrialHistory
from convsmith.engine.jobs import Job
from convsmith.engine.parameters import UNTIMED_FINISH
from convsmith.engine.schedulers import scheduler_for
from convsmith.engine.screening import Screener
from convsmith.engine.standings import Standings
from convsmith.families import is_screened
from convsmith.spaces.networks import Candidate, NetworkSpace
from convsmith.store import CROSS_VALIDATION, PREDICTIONS, STAGE_ENDS, Store
from convsmith.strategies.base import Strategy

_DELIVERIES = 5


@dataclass
class Session:
    store: Store
    context: PlanningContext
    dispatcher: Dispatcher
    exporter: Exporter
    delivery: Delivery

    @property
    def _history(self) -> TrialHistory:
        return self.dispatcher.history

    def search(self, custom: type[NetworkSpace] | None, strategy: type[Strategy]) -> None:
        context, store, history, plan = self.context, self.store, self._history, self.context.config.plan
        screener = Screener(context, self.dispatcher, strategy)
        if context.config.max_latency:
            self.exporter.timer.measure_starts(filter(None, (screener.space(), context.space(custom))))
        if store.get(self._key("began")) is None:
            self._warn_if_too_short()
            self._ended("screen", screener.run())
            store.set(**{self._key("began"): self.dispatcher.clock()})
        screened = any(map(is_screened, history.trials.values()))
        scheduler = scheduler_for(context, self.dispatcher.round, store.get(self._key("began")), screened)
        grow = plan.grow and not context.config.architecture
        explorer = Explorer(
            context, self.dispatcher, scheduler, strategy, lambda: Finisher(Standings(context, history), grow)
        )
        if not store.get(self._key("find")):
            if screened:
                explorer.confirm(len(searched.starts()) if (searched := screener.space()) else 0)
            space = context.space(custom, screened)
            self._ended("find", explorer.find(space) if space else None)
            if not history.trials:
                raise InputError("no network of this space is within --max-params, --max-latency and --max-size")
            store.set(**{self._key("find"): True})
        if history.best is None:
            raise every_trial_failed(history)
        if not store.get(self._key("tune")):
            self._ended("tune", "the best screened networks had been fitted" if screened else explorer.tune())
            store.set(**{self._key("tune"): True})
        most = plan.ensemble if context.timed else min(plan.ensemble, 2)  # no time has to be filled
        if plan.finish_epochs or not grow or (context.limited and not context.timed):
            most = 1
        finish = self._finish(self._finalists(), UNTIMED_FINISH * scheduler.seconds("find"), grow, most)
        ids = (store.get("delivered") or {}).get("trials", ())
        finish.optional = True
        finish.delivered = [
            history.trials[key] for key in ids if history.trials[key].round < self.dispatcher.round.number
        ]
        self._ended("finish", finish.run(resumed=store.get(self._key("finish")) is not None))

    def _warn_if_too_short(self) -> None:
        context, current = self.context, self.dispatcher.round
        if current.end is None or current.budget is None or not context.measured.exports:
            return
        given = context.config.architecture
        network = Candidate(Architecture.parse(given)) if given else context.usual_network
        job = Job(context, "finish", network, context.among(1, Fidelity(1)))
        late = self.dispatcher.clock() + job.least_seconds + job.delivery + context.costs.closing - current.end
        if late > 0:
            self.dispatcher.listener.note(
                f"Reading the data and making one model take about {current.budget + late:.0f} s here, which is over "
                "the budget. The model will hardly be trained."
            )

    def _finalists(self) -> list[Trial]:
        finalists = Standings(self.context, self._history).finalists()
        return finalists if self.context.config.plan.promote else finalists[:1]

    def deliver(self) -> None:
        """A model that breaks a limit gives way to the next best, and the last of those to a smaller one."""
        store, history, too_slow, end = self.store, self._history, set[str](), self.dispatcher.round.end
        for attempts_left in reversed(range(_DELIVERIES)):
            seconds = None if end is None else end - self.dispatcher.clock()
            if (choice := choose(history, self.context, too_slow, seconds)) is None:
                finalists = Standings(self.context, history).finalists()
                # The written model's latency has corrected the estimates, and an untrained one's would undo that.
                replace(self._finish(finalists, max(finalists[0].result.seconds, 1)), timings=0).run()
                choice = choose(history, self.context, too_slow) or choose(history, self.context)
            assert choice
            if (store.get("delivered") or {}).get("trials") == [trial.id for trial in choice.trials]:
                break
            try:
                best = self.delivery(choice, store.folder / "model", with_suspects=True)
            except OverLimitError as error:
                if not attempts_left or choice.trials[0].architecture in too_slow:
                    raise
                self.dispatcher.listener.note(f"Trial {choice.trials[0].id} gives way to the next best, as {error}.")
                too_slow.add(choice.trials[0].architecture)
                continue
            (store.folder / "model" / PREDICTIONS).replace(store.folder / PREDICTIONS)
            folds = store.get(CROSS_VALIDATION)
            store.set(delivered=best | ({CROSS_VALIDATION: folds} if folds else {}))
            break
        for trial in history.of("finish"):
            history.discard_files(trial)

    def export(self, chosen: Trial, target: Path) -> dict[str, Any]:
        """Finish one trial as it is, unless it is finished already."""
        if not (chosen.stage == "finish" and self._history.has_weights(chosen)):
            self._finish([chosen], UNTIMED_FINISH * max(chosen.result.seconds, 1)).run()
            chosen = self._history.of("finish", self.dispatcher.round.number)[-1]
            if not chosen.scored:
                raise RunError(f"the training failed: {chosen.result.error}")
        best = self.delivery(combined([chosen], self._history, self.context), target)
        (target / PREDICTIONS).unlink()
        if chosen.round == self.dispatcher.round.number:  # any other belongs to the search, which may yet deliver it
            self._history.discard_files(chosen)
        return best

    def _key(self, name: str) -> str:
        return self.dispatcher.round.fact(name)

    def _finish(self, finalists: Sequence[Trial], untimed: float, grow: bool = False, most: int = 1) -> FinishStage:
        return FinishStage(self.context, self.dispatcher, self.exporter, finalists, grow, most, untimed)

    def _ended(self, stage: str, reason: str | None) -> None:
        number, ends = self.dispatcher.round.number, self.store.get(STAGE_ENDS, [])
        ends = [end for end in ends if (end["round"], end["stage"]) != (number, stage)]
        if reason:
            ends.append({"round": number, "stage": stage, "at": round(self.dispatcher.clock(), 1), "reason": reason})
        self.store.set(**{STAGE_ENDS: ends})
