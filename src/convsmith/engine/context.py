"""What every stage plans with: the data's size, the machine's speed and the user's limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import within
from convsmith.core.config import Config
from convsmith.core.trial import Fidelity, Stage, Trial
from convsmith.core.work import Assignment, Machine, TrainingData
from convsmith.engine.costs import Costs
from convsmith.engine.recipes import recipe_for
from convsmith.families import FAMILIES, family_of
from convsmith.families.base import Bounds
from convsmith.spaces import FROM_SCRATCH
from convsmith.spaces.base import Space
from convsmith.spaces.networks import Candidate, FixedSpace, NetworkSpace
from convsmith.spaces.pretrained import PretrainedSpace
from convsmith.spaces.race import RaceSpace
from convsmith.spaces.staged import ModernSpace

_FREE_MACS_A_PIXEL = 1000  # below this, halving a network's work earns next to nothing


def candidate_of(trial: Trial) -> Candidate:
    return Candidate(Architecture.parse(trial.architecture), tuple(trial.decided.items()))


@dataclass(frozen=True, eq=False)
class PlanningContext:
    config: Config
    metric: str
    data: TrainingData
    measured: Costs
    backbones: Sequence[str]
    workers: int
    threads: int  # for each worker, when all are busy
    most_threads: int  # for one worker alone
    timed: bool

    @cached_property
    def costs(self) -> Costs:
        """Without a budget nothing may depend on the clock, so work is sized for a nominal machine."""
        measured = self.measured
        return measured if self.timed else Costs(Machine(), measured.cores, measured.test_images, measured.image_values)

    @cached_property
    def train_images(self) -> int:
        return int(np.count_nonzero(self.data.folds))

    @property
    def val_images(self) -> int:
        return len(self.data.folds) - self.train_images

    @cached_property
    def usual_network(self) -> Candidate:
        """The default space's first, by which trials are sized."""
        modern = ModernSpace(self.data.problem)
        return modern.complete(modern.starts()[0]).candidate

    @property
    def limited(self) -> bool:
        return bool(self.config.max_params or self.config.max_latency)

    @cached_property
    def bounds(self) -> Bounds:
        checks = (self.quick_enough, self.small_enough) if self.limited else ()
        return Bounds(self.data.problem, self.train_images, self.backbones, *checks)

    def space(self, custom: type[NetworkSpace] | None) -> Space[Candidate]:
        config, problem = self.config, self.data.problem
        backbones = within(self.backbones, config.max_params)
        if config.architecture:
            return FixedSpace(problem, Architecture.parse(config.architecture))
        if custom or config.space in FROM_SCRATCH:
            return (custom or FROM_SCRATCH[config.space])(problem, config.layers)
        if config.space == "pretrained":
            return PretrainedSpace(problem, backbones)
        spaces = {family.origin: space for family in FAMILIES.values() if (space := family.space(problem, backbones))}
        return RaceSpace(problem, spaces)

    def small_enough(self, architecture: Architecture) -> bool:
        return architecture.cost(self.data.problem.shape).params <= (self.config.max_params or math.inf)

    def quick_enough(self, architecture: Architecture, allowance: float = 1.0) -> bool:
        return self.latency(architecture) <= allowance * (self.config.max_latency or math.inf)

    def latency(self, architecture: Architecture) -> float:
        return self.measured.latency(architecture, architecture.cost(self.data.problem.shape).macs)

    def within_limits(self, architecture: Architecture) -> bool:
        return not self.limited or self.bounds.allow(architecture)

    def among(self, lanes: int, fidelity: Fidelity) -> Fidelity:
        """With its share of the machine, when this many trials run side by side."""
        cards = 0 if self.config.ray else self.costs.machine.cards
        threads = max(self.threads, self.most_threads // lanes)
        return replace(fidelity, threads=threads, sharing=math.ceil(lanes / cards) if cards else 1)

    def trial(self, stage: Stage, candidate: Candidate, fidelity: Fidelity, symmetries: Sequence[str] = ()) -> Trial:
        """Its recipe suits the fidelity's epochs."""
        _, params, macs = candidate.architecture.cost(self.data.problem.shape)
        recipe = recipe_for(candidate, params, self.config, self.metric, self.train_images, fidelity.epochs, symmetries)
        latency = round(1000 * self.measured.latency(candidate.architecture, macs), 4)
        described = str(candidate.architecture), recipe, fidelity, params, macs, latency
        return Trial(stage, *described, decided=dict(candidate.recipe), family=family_of(candidate).name)

    def expected_seconds(self, trial: Trial) -> float:
        """By its epochs, on the real machine."""
        speed = self.measured.images_per_second(trial, Architecture.parse(trial.architecture))
        return trial.fidelity.folds * trial.fidelity.epochs * len(self.data.folds) / speed

    def assignment(self, trial: Trial, record: float) -> Assignment:
        plan = self.config.plan
        # Symmetry shows only in a network that has never seen mirrored images, its pretraining included.
        # Where there is none, a fine-tuned one at least shows classes that are each other's mirror images.
        only_pretrained = self.config.space == "pretrained" or bool(self.config.architecture)
        check = (
            plan.adapt and trial.stage == "find" and (only_pretrained or not FAMILIES[trial.family].has_seen_mirrors)
        )
        complexity_penalty = plan.parsimony * math.log2(
            1 + trial.macs / (_FREE_MACS_A_PIXEL * self.data.problem.shape.area)
        )
        seed = self.config.seed + 7919 * trial.id
        return Assignment(trial, seed, self.metric, plan.smooth_score, complexity_penalty, record, check)
