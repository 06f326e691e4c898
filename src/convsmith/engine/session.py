"""The order of events in one invocation of a run: from wherever it stands to a delivered model."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from convsmith.core.errors import RunError
from convsmith.core.trial import Trial
from convsmith.engine.choosing import choose, combined
from convsmith.engine.context import PlanningContext, candidate_of
from convsmith.engine.delivery import Delivery, TooSlowError
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.exploring import Explorer
from convsmith.engine.exporting import Exporter
from convsmith.engine.finishing import Finisher
from convsmith.engine.history import TrialHistory
from convsmith.engine.standings import runners_up, spares, symmetries
from convsmith.engine.teaching import worth_distilling
from convsmith.spaces.base import Space
from convsmith.spaces.networks import Candidate
from convsmith.store import PREDICTIONS, Store, trial_from
from convsmith.strategies.base import Strategy

_UNTIMED_FINISH = 30  # times a find trial, when there is no budget
_SHRINKINGS = 4  # of one network, to meet a latency limit
_DELIVERIES = 5
_WORTH_A_CHALLENGER = 0.15  # of the budget, still left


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

    def search(self, space: Space[Candidate], strategy: type[Strategy]) -> None:
        context, store, config = self.context, self.store, self.context.config
        if config.max_latency:
            self.exporter.measure_starts(space)
        if store.get(self._key("began")) is None:
            store.set(**{self._key("began"): self.dispatcher.clock()})
        explorer = Explorer(context, self.dispatcher, space, strategy, store.get(self._key("began")))
        for name, stage in (("find", explorer.find), ("tune", explorer.tune)):
            if not store.get(self._key(name)):
                stage()
                store.set(**{self._key(name): True})
        # With no budget, there is no time that must be filled.
        most = config.plan.ensemble if context.timed else min(config.plan.ensemble, 2)
        winners, finisher = explorer.winners(), self._finisher(grow=config.plan.grow and not config.architecture)
        finisher = replace(finisher, spares=spares(self._history, winners), start=explorer.start)
        if store.get(self._key("finish")) is None:
            others = runners_up(self._history)
            self._plan_finish(finisher, winners, most, _UNTIMED_FINISH * explorer.pace.find_seconds, others)
        self._finish()
        if challenger := self._challenger():
            self._plan_finish(finisher, [challenger], 1, 0)
            self._finish()

    def _challenger(self) -> Trial | None:
        """Under a limit one network is delivered. Frozen features leave time to train another, which may beat them."""
        current, finished = self.dispatcher.round, self._history.of("finish", self.dispatcher.round.number)
        if not (self.context.limited and current.budget and current.end):
            return None
        if current.end - self.dispatcher.clock() < _WORTH_A_CHALLENGER * current.budget:
            return None
        trained = [trial for trial in self._history.leaders.values() if trial.family != "frozen"]
        only_frozen = all(trial.family == "frozen" for trial in finished)
        return max(trained, key=lambda trial: trial.merit, default=None) if only_frozen else None

    def deliver(self) -> None:
        """A model that proves too slow gives way to the next best, and the last of those to a smaller one."""
        store, history, too_slow = self.store, self._history, set[str]()
        for attempts_left in reversed(range(_DELIVERIES)):
            if (choice := choose(history, self.context, too_slow)) is None:
                first, *others = runners_up(history)
                self._plan_finish(self._finisher(grow=False), [first], 1, max(first.result.seconds, 1), others)
                self._finish()
                choice = choose(history, self.context, too_slow) or choose(history, self.context)
            assert choice
            if (store.get("delivered") or {}).get("trials") == [trial.id for trial in choice.trials]:
                break
            try:
                best = self.delivery(choice, store.folder / "model")
            except TooSlowError:
                if not attempts_left or choice.trials[0].architecture in too_slow:
                    raise
                too_slow.add(choice.trials[0].architecture)
                continue
            (store.folder / "model" / PREDICTIONS).replace(store.folder / PREDICTIONS)
            store.set(delivered=best)
            break
        for trial in history.of("finish"):
            history.discard_files(trial)

    def export(self, chosen: Trial, target: Path) -> dict[str, Any]:
        """Finish one trial as it is, unless it is finished already."""
        if not (chosen.stage == "finish" and self._history.has_weights(chosen)):
            self._plan_finish(self._finisher(grow=False), [chosen], 1, _UNTIMED_FINISH * max(chosen.result.seconds, 1))
            self._finish()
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

    def _finisher(self, grow: bool) -> Finisher:
        return Finisher(self.context, symmetries(self._history), grow, self._history.leaders)

    def _plan_finish(
        self, finisher: Finisher, winners: list[Trial], most: int, untimed: float, others: list[Trial] | None = None
    ) -> None:
        """Stored, so that a resumed run doesn't plan anew. `others` stand in if a winner can't meet a latency limit."""
        context, dispatcher, end = self.context, self.dispatcher, self.dispatcher.round.end

        def seconds() -> float:
            return untimed if end is None else max(end - dispatcher.clock() - context.costs.closing, 0.01)

        best = winners[0]
        if context.config.max_latency:  # a hard limit can't rest on an estimate
            fitting = (
                trial for trial in [*winners, *(others or ())] if self._can_meet_limit(finisher, trial, seconds())
            )
            winners = [best := next(fitting, best)]
        small = context.limited and best.family == "scratch"
        if small and context.config.plan.distil and finisher.short_of_data(best, seconds()):
            finisher = replace(finisher, distilled=worth_distilling(context, dispatcher, best, seconds()))
        started = list(map(asdict, self._history.of("finish", dispatcher.round.number)))
        self.store.set(**{self._key("finish"): started + list(map(asdict, finisher.plan(winners, seconds(), most)))})

    def _can_meet_limit(self, finisher: Finisher, winner: Trial, seconds: float) -> bool:
        """Each measurement corrects the estimate by which the next plan is sized."""
        timed: set[str] = set()
        for _ in range(_SHRINKINGS):
            (member,) = finisher.plan([winner], seconds, 1)
            if member.architecture in timed:
                break
            timed.add(member.architecture)
            self.exporter.measure(candidate_of(member).architecture, "finish")
        (member,) = finisher.plan([winner], seconds, 1)
        return self.context.quick_enough(candidate_of(member).architecture)

    def _finish(self) -> None:
        context, dispatcher, end = self.context, self.dispatcher, self.dispatcher.round.end
        members = list(map(trial_from, self.store.get(self._key("finish"))))
        waiting = members[len(self._history.of("finish", dispatcher.round.number)) :]
        deadline = end and end - context.costs.closing - (max if context.limited else sum)(
            map(context.costs.delivery, members)
        )

        def next_trial() -> Trial | None:
            member = waiting.pop(0) if waiting else None
            hurried = member and deadline and deadline - dispatcher.clock() < 0.3 * (member.fidelity.seconds or 0)
            # Under a limit, a further member is planned only because the earlier ones won't do.
            dispensable = not context.limited and self._history.of("finish", dispatcher.round.number)
            return None if hurried and dispensable else member

        lanes = min(context.workers, max(1, context.most_threads // members[-1].fidelity.threads))
        dispatcher.run("finish", next_trial, deadline, lanes=lanes if context.most_threads > 1 else None)
