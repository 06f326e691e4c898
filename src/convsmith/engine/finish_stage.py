"""Run the finish, planning again whenever a worker comes free."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from convsmith.core.trial import Trial
from convsmith.engine.context import PlanningContext, candidate_of
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.exporting import Exporter
from convsmith.engine.finishing import Finisher
from convsmith.engine.portfolio import Allocation
from convsmith.engine.standings import Standings
from convsmith.engine.teaching import with_live_teaching, worth_distilling
from convsmith.families import FAMILIES
from convsmith.families.base import can_memorise
from convsmith.store import trial_from

_NEARLY = 0.9


@dataclass
class FinishStage:
    context: PlanningContext
    dispatcher: Dispatcher
    exporter: Exporter
    finalists: Sequence[Trial]
    grow: bool
    most: int  # members that it may add
    untimed_seconds: float
    delivered: Sequence[Trial] = ()  # by an earlier round, which the new members join
    optional: bool = False  # a trial of the search may be delivered in its place
    timings: int = 5  # of untrained networks, to find one that meets a latency limit
    _distilled: bool = False
    _ends: dict[int, float] = field(default_factory=dict)  # of the planned members, by their place

    def run(self, resumed: bool = False) -> str:
        """Returns why it ended. What is planned is stored first, so that a resumed run keeps to it."""
        context, dispatcher, history = self.context, self.dispatcher, self.dispatcher.history
        fact, number, end = dispatcher.round.fact("finish"), dispatcher.round.number, dispatcher.round.end
        planned = list(map(trial_from, history.store.get(fact))) if resumed else history.of("finish", number)
        first = 0 if resumed else len(planned)
        lanes, refused_at = self._lanes_of(planned[first:]), -1

        def next_trial() -> Trial | None:
            nonlocal lanes, refused_at
            started = history.of("finish", number)
            running = [place for place, trial in enumerate(started) if trial.result.state == "running"]
            if len(running) >= lanes or refused_at == history.results:
                return None
            if len(planned) == len(started) and (len(planned) == first or context.timed):
                added = self._plan(started, first, running, lanes)
                lanes = lanes if running else self._lanes_of(added)
                planned.extend(added)
                history.store.set(**{fact: list(map(asdict, planned))})
            if len(planned) == len(started):
                refused_at = history.results
                return None
            self._ends[len(started)] = dispatcher.clock() + (planned[len(started)].fidelity.seconds or 0)
            return planned[len(started)]

        # A resumed member has lost time, so the delivery of all that are planned is kept free.
        dispatcher.run("finish", next_trial, end and end - context.costs.closing - self._delivery(planned[first:]))
        if len(planned) - first >= self.most:
            return "the model had as many networks as the plan allows"
        return "no further network was expected to lower the error in the time left"

    def _lanes_of(self, members: Sequence[Trial]) -> int:
        context = self.context
        counts = [
            n for n in self._lane_counts() if members and context.among(n, members[-1].fidelity) == members[-1].fidelity
        ]
        return max(counts, default=1)

    def _lane_counts(self) -> list[int]:
        most = min(self.context.workers, self.most)
        return sorted({most, *(2**power for power in range(most.bit_length()))})

    def _delivery(self, members: Sequence[Trial]) -> float:
        costs = list(map(self.context.costs.delivery, members))
        return max(costs, default=0) if self.context.limited else sum(costs)

    def _seconds(self) -> float:
        end = self.dispatcher.round.end
        return (
            self.untimed_seconds
            if end is None
            else max(end - self.dispatcher.clock() - self.context.costs.closing, 0.01)
        )

    def _plan(self, started: Sequence[Trial], first: int, running: Sequence[int], lanes: int) -> list[Trial]:
        """The members to start now, or without a budget all of them."""
        context, own = self.context, started[first:]
        members = [*self.delivered, *(trial for trial in own if trial.result.state != "failed")]
        if len(own) >= self.most:
            return []
        timed, tries = set[str](), 0
        while True:
            finisher = Finisher(Standings(context, self.dispatcher.history), self.grow, self._distilled)
            seconds = self._seconds() - (0 if context.limited else self._delivery(members))
            busy = max((self._ends.get(place, math.inf) for place in running), default=0) - self.dispatcher.clock()
            share = ([lanes], lanes - len(running), seconds - busy) if running else (self._lane_counts(),)
            plan = finisher.plan(self.finalists, members, seconds, self.most - len(own), *share)
            if plan is None and own:
                return []
            if plan is None and members:  # a round was asked for, so it offers a rival to what was delivered
                members = []
                continue
            added = self._members(finisher, plan, started) if plan else [finisher.quickest(self.finalists, seconds)]
            if plan is None and self._adds_nothing(added[0]):
                return []
            untimed = dict.fromkeys(
                candidate_of(trial).architecture for trial in added if trial.architecture not in timed
            )
            # A hard limit can't rest on an estimate. But beside a running member, a timing would be too high.
            if context.config.max_latency and untimed and not running and (tries := tries + 1) <= self.timings:
                timed.update(map(str, untimed))
                self.exporter.timer.measure(list(untimed), "finish")
            elif running or not self._begins_distilling(added[0]):
                return added

    def _adds_nothing(self, member: Trial) -> bool:
        """It is late already, and wouldn't train for longer than a network that can be delivered as it is."""
        history, fidelity = self.dispatcher.history, member.fidelity
        leader = history.leaders.get(member.family)
        images = max(member.planned_images, fidelity.least_steps * member.recipe["batch"])
        late = self.optional and self.context.timed and not self.context.config.max_latency
        return bool(late and leader and history.has_weights(leader) and leader.result.images >= images)

    def _members(self, finisher: Finisher, plan: Allocation, started: Sequence[Trial]) -> list[Trial]:
        merit, count = finisher.standings.percent(plan.log_error), sum(map(len, plan.lanes))
        reason = f"It is part of the best plan for the time left: {count} more, for a forecast merit of {merit}."
        members: list[Trial] = []
        for lane in plan.lanes:
            for job, seconds in lane[: 1 if self.context.timed else None]:
                if seconds >= _NEARLY * job.most_seconds:  # it shouldn't fall just short
                    seconds = min(job.family.stretch * seconds, plan.span)
                member = finisher.member(job, seconds, [*started, *members], reason)
                members.append(with_live_teaching(self.context, self.dispatcher.history.store.get("teacher"), member))
        return members

    def _begins_distilling(self, student: Trial) -> bool:
        """A teacher is worth its time only to a small network that would run out of things to learn from the labels."""
        context, images = self.context, self.context.train_images
        if self._distilled or not (
            context.limited and context.config.plan.distil and FAMILIES[student.family].iterative
        ):
            return False
        if student.parent and can_memorise(student.params, images, student.planned_images / images):
            known = self.dispatcher.history.store.get("teacher")
            self._distilled = worth_distilling(context, self.dispatcher, student, self._seconds())
            return self._distilled or known != self.dispatcher.history.store.get("teacher")  # the time left has changed
        return False
