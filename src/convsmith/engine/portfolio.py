"""Share the time that is left among the networks whose ensemble is expected to err least."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convsmith.core.architecture import Architecture
from convsmith.core.trial import Trial
from convsmith.engine.forecast import Forecast, log_error
from convsmith.engine.jobs import Job
from convsmith.engine.parameters import (
    DIVERSITY_GAIN,
    ENSEMBLE_GAIN,
    LEAST_GAIN,
    RESIZING_GAIN,
    SHORTFALL,
    SHORTFALL_CHANCE,
)
from convsmith.families import FAMILIES
from convsmith.families.base import Features

_DRAWS = 64
_GRID = 12  # points on each learning curve
_SHORTLIST = 3  # of each family, for each length of training

Lanes = Sequence[Sequence[int]]  # for each lane, the places of the jobs that it runs in turn


@dataclass(frozen=True)
class Allocation:
    lanes: list[list[tuple[Job, float]]]  # each job with its seconds
    log_error: float  # expected of the delivered model
    span: float  # the seconds before delivery must begin


class _Member(NamedTuple):
    family: str
    frozen: str | None  # its backbone, if that isn't trained
    draws: np.ndarray  # of its log error


def _frozen_backbone(family: str, architecture: Architecture) -> str | None:
    return architecture.backbone.name if architecture.backbone and not FAMILIES[family].iterative else None


class Portfolio:
    def __init__(
        self, forecast: Forecast, jobs: Sequence[Job], members: Sequence[tuple[Trial, Features]], single: bool
    ) -> None:
        """The `members` have ended or are running. A limit allows a `single` one."""
        self.jobs, self._single = jobs, single
        self._grids = [
            np.linspace(math.log(min(50, job.most_images / 2)), math.log(job.most_images), _GRID) for job in jobs
        ]
        queries = [job.features(math.exp(x)) for job, grid in zip(jobs, self._grids, strict=True) for x in grid]
        mean, root = forecast([features for _, features in members] + queries)
        normal = np.random.default_rng(0).normal(size=(root.shape[1], _DRAWS // 2))
        # A member's luck helps only as far as the validation images will show it, and they have shown all they can
        # of one that has ended.
        context = jobs[0].context
        variance, images = np.square(root).sum(1), context.effective_images(context.val_images)
        shown = np.sqrt(variance / (variance + [forecast.noise(odds, images) for odds in mean]))
        shown[: len(members)] *= [not trial.scored for trial, _ in members]
        draws = log_error(mean[:, None] + shown[:, None] * (root @ np.hstack([normal, -normal])))
        can_hedge = not single and len({job.family.iterative for job in jobs}) > 1
        self._shortfall = can_hedge * math.log(SHORTFALL[context.are_few(context.val_images)])
        self._members = [
            _Member(trial.family, _frozen_backbone(trial.family, Architecture.parse(trial.architecture)), draw)
            for (trial, _), draw in zip(members, draws, strict=False)
        ]
        self._kinds = [(job.family.name, _frozen_backbone(job.family.name, job.candidate.architecture)) for job in jobs]
        # Less training never helps, whatever a drawn slope says.
        longest_first = draws[len(members) :].reshape(len(jobs), _GRID, _DRAWS)[:, ::-1]
        self._curves = np.maximum.accumulate(longest_first, 1)[:, ::-1]

    def _draws(self, place: int, seconds: float) -> np.ndarray:
        grid, curve = self._grids[place], self._curves[place]
        at = min(max((math.log(self.jobs[place].images_in(seconds)) - grid[0]) / (grid[1] - grid[0]), 0), _GRID - 1.001)
        return curve[int(at)] + (at % 1) * (curve[int(at) + 1] - curve[int(at)])

    def _value(self, members: Sequence[_Member]) -> float:
        if not members:
            return math.inf
        if not self._shortfall:
            return self._together(members)
        short = [own._replace(draws=own.draws + self._shortfall * FAMILIES[own.family].iterative) for own in members]
        return (1 - SHORTFALL_CHANCE) * self._together(members) + SHORTFALL_CHANCE * self._together(short)

    def _together(self, members: Sequence[_Member]) -> float:
        """A soft minimum: equal members help each other, and a weak one adds nothing."""
        if self._single:
            return float(np.min([member.draws for member in members], 0).mean())
        grouped: dict[str, dict[str | int, list[np.ndarray]]] = {}
        for place, member in enumerate(members):
            grouped.setdefault(member.family, {}).setdefault(member.frozen or place, []).append(member.draws)
        families = [
            _soft_minimum([_soft_minimum(sizes, RESIZING_GAIN) for sizes in networks.values()], ENSEMBLE_GAIN)
            for networks in grouped.values()
        ]
        return float(_soft_minimum(families, DIVERSITY_GAIN).mean())

    def _delivery(self, lanes: Lanes) -> float:
        costs = [self.jobs[place].delivery for lane in lanes for place in lane]
        return max(costs, default=0) if self._single else sum(costs)

    def _seconds(self, lanes: Lanes, seconds: float, for_delivery: float) -> list[list[float]] | None:
        """A lane's jobs share it equally, but none takes more than it can use. None if they don't fit."""
        if (delivery := self._delivery(lanes)) > for_delivery:
            return None
        result = []
        for lane in lanes:
            left, given = seconds - delivery, [0.0] * len(lane)
            for done, turn in enumerate(sorted(range(len(lane)), key=lambda turn: self.jobs[lane[turn]].most_seconds)):
                job = self.jobs[lane[turn]]
                if (share := left / (len(lane) - done)) < job.safe_seconds:
                    return None
                given[turn] = min(share, job.most_seconds)
                left -= given[turn]
            result.append(given)
        return result

    def _shortlist(self, seconds: float) -> list[int]:
        chosen: set[int] = set()
        for share in (1, 1 / 2, 1 / 6):
            scores: dict[str, list[tuple[float, int]]] = {}
            for place, job in enumerate(self.jobs):
                if (own := share * seconds - job.delivery) >= job.safe_seconds:
                    scores.setdefault(job.family.name, []).append((float(self._draws(place, own).mean()), place))
            chosen |= {place for kin in scores.values() for _, place in sorted(kin)[:_SHORTLIST]}
        return sorted(chosen)

    def best(self, lane_count: int, seconds: float, places: int, for_delivery: float = math.inf) -> Allocation | None:
        """Adds the best job while that gains enough, and after each looks again at those before it."""
        shortlist, before = self._shortlist(seconds), self._value(self._members)

        def value(lanes: Lanes) -> float:
            chosen = [place for lane in lanes for place in lane]
            once = [place for place in chosen if not self.jobs[place].family.iterative]  # a repeat would be the same
            if len(set(once)) < len(once) or (given := self._seconds(lanes, seconds, for_delivery)) is None:
                return math.inf
            times = [own for lane in given for own in lane]
            added = [_Member(*self._kinds[p], self._draws(p, own)) for p, own in zip(chosen, times, strict=True)]
            return self._value(self._members + added) + LEAST_GAIN * len(chosen)

        def changed(lanes: Lanes, lane: int, turn: int) -> list[Lanes]:
            row = list(lanes[lane])
            return [[*lanes[:lane], [*row[:turn], job, *row[turn + 1 :]], *lanes[lane + 1 :]] for job in shortlist]

        plan: Lanes = [[] for _ in range(lane_count)]
        lowest = before
        for _ in range(places if shortlist else 0):
            load = [sum(min(self.jobs[place].most_seconds, seconds) for place in lane) for lane in plan]
            lane = load.index(min(load))
            wider = min(changed(plan, lane, len(plan[lane])), key=value)
            for lane, turn in [(lane, turn) for lane, row in enumerate(wider) for turn in range(len(row))][:3]:
                wider = min(changed(wider, lane, turn), key=value)
            if value(wider) >= lowest:
                break
            plan, lowest = wider, value(wider)
        if not any(plan):
            return None
        given = self._seconds(plan, seconds, for_delivery) or []
        # The best goes first: its result tells most, and it is safe from a slow machine.
        lanes = [
            sorted(zip(lane, own, strict=True), key=lambda pair: self._draws(*pair).mean())
            for lane, own in zip(plan, given, strict=True)
        ]
        lowest -= LEAST_GAIN * sum(map(len, plan))
        jobs = [[(self.jobs[place], own) for place, own in lane] for lane in lanes if lane]
        return Allocation(jobs, lowest, seconds - self._delivery(plan))


def _soft_minimum(draws: Sequence[np.ndarray], softness: float) -> np.ndarray:
    return draws[0] if len(draws) == 1 else -softness * np.logaddexp.reduce(np.divide(draws, -softness), 0)
