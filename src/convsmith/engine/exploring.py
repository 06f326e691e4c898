"""The find and tune stages: many short trainings, then longer ones for the promising."""

import math
from dataclasses import replace

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES
from convsmith.core.errors import InputError
from convsmith.core.trial import Fidelity, Stage, Trial
from convsmith.data.splits import FOLDS
from convsmith.engine.dispatch import Dispatcher, every_trial_failed
from convsmith.engine.ledger import Ledger
from convsmith.engine.proposer import Proposer, as_proposed
from convsmith.engine.recipes import usual_ranges
from convsmith.engine.setting import Setting, candidate_of, is_frozen
from convsmith.spaces.base import Space
from convsmith.spaces.limited import Limited
from convsmith.spaces.networks import Candidate
from convsmith.spaces.staged import ModernSpace
from convsmith.spaces.tuning import TuningSpace
from convsmith.strategies.base import Strategy

_CONTENDING = 1.6  # a family stays in the race while its error is within this factor of the best
_STILL_CONTENDING = 1.25
_HEAD_START = 0.12  # of its error
_FEWEST_IMAGES = 1200  # that a find trial must be able to train on, or it says nothing
_FEWEST_FEATURES = 80  # a frozen backbone always reads 200, so it may take 2.5 times as long as the others
_SMALL_VALIDATION = 300  # below this, the tune stage cross-validates if it can afford to


def _outlook(trial: Trial) -> float:
    """Its error, discounted for a frozen transformer: short trials starve it, and it gains most from the finish."""
    layer = Architecture.parse(trial.architecture).backbone if trial.family == "frozen" else None
    return (1 - trial.merit) * (0.6 if layer and BACKBONES[layer.name].patch else 1)


def _cautious_error(trial: Trial) -> float:
    """One standard error worse than it scored, so that luck on a few images doesn't end the race."""
    error = min(max(1 - trial.merit, 0.0), 1.0)
    return error + math.sqrt(error * (1 - error) / max(trial.result.scored_on, 1))


def contenders(ledger: Ledger) -> list[Trial]:
    """The best find trial of each family that may still win, best first."""
    best: dict[str, Trial] = {}
    for trial in sorted(filter(lambda t: t.scored, ledger.of("find")), key=_outlook):
        best.setdefault(trial.family, trial)
    if not best:
        raise every_trial_failed(ledger)
    least_error = min(map(_cautious_error, best.values()))
    close = [trial for trial in best.values() if 1 - trial.merit <= _CONTENDING * least_error + 0.01]
    return sorted(close, key=lambda trial: -trial.merit)


def symmetries(ledger: Ledger) -> list[str]:
    """As judged by the best network that was checked."""
    checked = [trial for trial in ledger.of("find") if trial.result.symmetries is not None]
    return (max(checked, key=lambda trial: trial.merit).result.symmetries or []) if checked else []


class Explorer:
    def __init__(
        self, setting: Setting, dispatcher: Dispatcher, space: Space[Candidate], strategy: type[Strategy], began: float
    ) -> None:
        """`began` is when this round's first trial could start."""
        self.setting, self.dispatcher = setting, dispatcher
        self.ledger, self.round = dispatcher.ledger, dispatcher.round
        self._space, self._strategy, self._began = space, strategy, began
        plan, problem = setting.config.plan, setting.pool.problem
        modern = ModernSpace(problem)
        self._usual_speed = setting.images_per_second(modern.complete(modern.starts()[0]).candidate, setting.threads)
        self._most_epochs = max(40, 8000 / setting.train_images)
        if self.round.end is None:
            assert self.round.trials
            self._find_end = self._tune_end = None
            self.find_seconds = max(2 * setting.train_images, 10_000) / self._usual_speed
            self._tunes = round(plan.tune_ratio * self.round.trials)
            self._tune_seconds = 3 * self.find_seconds
            return
        usable = max(self.round.end - began - setting.costs.closing, 1e-3)
        # Counted trials are all wanted, so they may eat into the finish.
        self._find_end = began + usable * max(plan.find_share, 0.6 * bool(self.round.trials))
        self._tune_end = self._find_end + usable * plan.tune_share
        waves = max(2, round(5.5 * math.sqrt(usable / 100)))
        planned = self.round.trials or waves * setting.workers
        self.find_seconds = usable * plan.find_share / math.ceil(planned / setting.workers)
        tune_waves = max(1, waves // 4)
        self._tune_seconds = usable * plan.tune_share / tune_waves
        self._tunes = tune_waves * setting.workers * (self._tune_seconds > 1.5 * self.find_seconds)
        if plan.tune_epochs:
            self._tunes = round(plan.tune_ratio * self.round.trials) if self.round.trials else 10**9

    def _fidelity(self, epochs: float | None, seconds: float) -> Fidelity:
        setting = self.setting
        fidelity = Fidelity(
            epochs or self._most_epochs, threads=setting.threads, stop_hopeless=setting.config.plan.stop_hopeless
        )
        if epochs:
            return fidelity
        # Scoring costs a third as much as training, and may take a fifth of the time.
        val_images = max(100, 3 * setting.pool.problem.classes, round(0.6 * seconds * self._usual_speed))
        return replace(fidelity, seconds=seconds, val_images=val_images)

    def _affordable(self, candidate: Candidate) -> bool:
        setting = self.setting
        if setting.config.plan.find_epochs:
            return True
        images = self.find_seconds * setting.images_per_second(candidate, setting.threads)
        if candidate.architecture.backbone:
            return images >= min(
                _FEWEST_FEATURES if is_frozen(candidate) else _FEWEST_IMAGES / 2, len(setting.pool.rows)
            )
        return images >= min(_FEWEST_IMAGES, self.find_seconds * self._usual_speed / 3)

    def _fits(self, candidate: Candidate) -> bool:
        return self.setting.within_limits(candidate.architecture)

    def _progress(self, stage: Stage, count: int | None, start: float, end: float | None) -> float:
        by_count = len(self.ledger.of(stage, self.round.number)) / count if count else 0.0
        by_clock = (self.dispatcher.clock() - start) / max(end - start, 1e-9) if end is not None else 0.0
        return max(by_count, by_clock)

    def find(self) -> None:
        config, number = self.setting.config, self.round.number
        thrifty = True
        space = Limited(
            self._space, lambda candidate: self._fits(candidate) and (not thrifty or self._affordable(candidate))
        )
        proposer = Proposer(self._strategy(space, config), self.ledger.of("find"))
        fidelity = self._fidelity(config.plan.find_epochs, self.find_seconds)
        started = len(self.ledger.of("find", number))
        earlier = len(proposer.strategy.proposed) - started

        def next_trial() -> Trial | None:
            nonlocal started, thrifty
            by_clock = self._progress("find", None, self._began, self._find_end)
            progress = max(by_clock, started / self.round.trials if self.round.trials else 0)
            if (started or earlier) and (progress >= 1 or self._too_late(self._find_end, fidelity) or self._decided()):
                return None
            # An extension goes on from where the schedule ended, and doesn't explore afresh.
            progress = 1.0 if earlier else min(progress, 1.0)
            if (proposal := proposer.strategy.ask(progress)) is None and thrifty:
                thrifty = False  # a slow candidate is better than none
                proposal = (
                    proposer.strategy.ask(progress) if self.round.trials or not proposer.strategy.proposed else None
                )
            if proposal is None:
                return None
            started += 1
            return as_proposed(self.setting.trial("find", proposal.point.candidate, fidelity), proposal)

        self.dispatcher.run("find", next_trial, self._cut_off(self._find_end, fidelity), proposer.tell)
        if greedy := proposer.strategy.greedy():
            self.ledger.store.set(greedy=str(greedy.candidate.architecture))
        if not self.ledger.of("find"):
            raise InputError("no network of this space is within --max-params and --max-latency")

    def _cut_off(self, end: float | None, fidelity: Fidelity) -> float | None:
        return end and end + 0.5 * (fidelity.seconds or 0)

    def _too_late(self, end: float | None, fidelity: Fidelity) -> bool:
        return end is not None and self.dispatcher.clock() + 0.4 * (fidelity.seconds or 0) > end

    def _decided(self) -> bool:
        """Frozen features far ahead of all else gain more from the time than the search would."""
        if self.round.trials or self.setting.limited or not {"frozen", "scratch"} <= self.ledger.leaders.keys():
            return False
        return [trial.family for trial in contenders(self.ledger)] == ["frozen"] and self.find_seconds < 10

    def tune(self) -> None:
        setting, config, number = self.setting, self.setting.config, self.round.number
        leaders = [trial for trial in contenders(self.ledger) if trial.family != "frozen"]
        if not leaders or not (tunes := self._tunes or (config.tune and config.plan.tune_share and 4)):
            return
        fidelity = self._fidelity(config.plan.tune_epochs, self._tune_seconds)
        if setting.val_images < _SMALL_VALIDATION and config.plan.smooth_score and not config.plan.tune_epochs:
            affordable = self._tune_seconds * self._usual_speed / (20 * setting.train_images)
            fidelity = replace(fidelity, folds=int(min(max(affordable, 1), FOLDS)))
        allowed = symmetries(self.ledger)
        promoted = self._promising(leaders, tunes) if config.plan.promote else []
        done = {trial.parent for trial in self.ledger.of("tune", number) if trial.answers is None}
        waiting = [trial for trial in promoted if trial.id not in done]
        winner = leaders[0]
        ranges = config.tune or usual_ranges(winner.recipe, winner.family != "scratch")
        if config.architecture:  # the user fixed the network, so only its training is tuned
            ranges = {name: options for name, options in ranges.items() if name in winner.recipe}
        space = Limited(TuningSpace(candidate_of(winner), ranges), self._fits)
        proposer = Proposer(self._strategy(space, config), self.ledger.of("tune", number))
        start = min(self._find_end or 0, self.dispatcher.clock())
        end = self._tune_end and self._find_end and start + self._tune_end - self._find_end

        def next_trial() -> Trial | None:
            progress = self._progress("tune", None if fidelity.seconds and setting.timed else tunes, start, end)
            if progress >= 1 or self._too_late(end, fidelity):
                return None
            if waiting:
                parent = waiting.pop(0)
                return replace(setting.trial("tune", candidate_of(parent), fidelity, allowed), parent=parent.id)
            if proposal := proposer.strategy.ask(progress):
                trial = setting.trial("tune", proposal.point.candidate, fidelity, allowed)
                return as_proposed(replace(trial, parent=winner.id), proposal)
            return None

        self.dispatcher.run("tune", next_trial, self._cut_off(end, fidelity), proposer.tell)

    def _promising(self, leaders: list[Trial], tunes: int) -> list[Trial]:
        """Each family's best, then the first strong start, which short training tends to undersell, then the rest."""
        families = {trial.family for trial in leaders}
        found = [trial for trial in self.ledger.of("find") if trial.scored and trial.family in families]
        start = found[:1] if self._space.starts() else []
        ordered = {trial.id: trial for trial in leaders + start + sorted(found, key=lambda trial: -trial.merit)}
        count = 1 if self.setting.config.tune else max(2, math.ceil(tunes * 2 / 3))
        return list(ordered.values())[:count]

    def _standing(self, trial: Trial) -> float:
        """Short training favours shallow networks, so the strong start keeps its place unless clearly beaten."""
        start = self.ledger.of("find")[0]
        if self._space.starts() and trial.architecture == start.architecture:
            return trial.merit + _HEAD_START * (1 - trial.merit)
        return trial.merit

    def winners(self) -> list[Trial]:
        """What each contending family should finish, best first. Longer training outranks shorter."""
        tuned = [trial for trial in self.ledger.of("tune", self.round.number) if trial.scored]
        chosen = []
        for leader in contenders(self.ledger):
            rivals = [trial for trial in tuned if trial.family == leader.family]
            if not rivals or not self.setting.config.plan.promote:
                rivals += [leader, *(t for t in self.ledger.of("find")[:1] if t.scored and t.family == leader.family)]
            chosen.append(max(rivals, key=self._standing))
        # After longer training a family has less excuse for being behind.
        bar = _STILL_CONTENDING * min(map(_cautious_error, chosen)) + 0.01
        kept = [trial for trial in chosen if trial.stage == "find" or 1 - trial.merit <= bar]
        return kept or chosen
