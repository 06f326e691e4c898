"""What every stage plans with: the data's size, the machine's speed and the user's limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import within
from convsmith.core.config import Config
from convsmith.core.trial import Fidelity, Stage, Trial, family_of
from convsmith.core.work import Assignment, Machine, TrainingData, fewest_probe_images, head_fitting_macs
from convsmith.engine.costs import Costs, speed_up
from convsmith.engine.recipes import recipe_for
from convsmith.spaces import FROM_SCRATCH
from convsmith.spaces.base import Space
from convsmith.spaces.networks import Candidate, FixedSpace, NetworkSpace
from convsmith.spaces.pretrained import PretrainedSpace, RaceSpace
from convsmith.spaces.staged import ModernSpace

_FREE_MACS_A_PIXEL = 1000  # below this, halving a network's work earns next to nothing


def candidate_of(trial: Trial) -> Candidate:
    return Candidate(Architecture.parse(trial.architecture), tuple(trial.decided.items()))


def is_frozen(candidate: Candidate) -> bool:
    return family_of(candidate.architecture, dict(candidate.recipe).get("unfreeze", 1.0)) == "frozen"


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
        return self.measured if self.timed else replace(self.measured, machine=Machine())

    @cached_property
    def train_images(self) -> int:
        return int(np.count_nonzero(self.data.folds))

    @cached_property
    def usual_speed(self) -> float:
        """Images a second on one worker, for the default space's first network."""
        modern = ModernSpace(self.data.problem)
        return self.images_per_second(modern.complete(modern.starts()[0]).candidate, self.threads)

    @property
    def val_images(self) -> int:
        return len(self.data.folds) - self.train_images

    @property
    def limited(self) -> bool:
        return bool(self.config.max_params or self.config.max_latency)

    def space(self, custom: type[NetworkSpace] | None) -> Space[Candidate]:
        config, problem = self.config, self.data.problem
        backbones = within(self.backbones, config.max_params)
        if config.architecture:
            return FixedSpace(problem, Architecture.parse(config.architecture))
        if custom or config.space in FROM_SCRATCH:
            return (custom or FROM_SCRATCH[config.space])(problem, config.layers)
        if config.space == "pretrained":
            return PretrainedSpace(problem, backbones)
        return RaceSpace(problem, backbones) if backbones else ModernSpace(problem)

    def valid(self, architecture: Architecture) -> bool:
        return architecture.takes(self.data.problem.shape)

    def small_enough(self, architecture: Architecture) -> bool:
        return architecture.cost(self.data.problem.shape).params <= (self.config.max_params or math.inf)

    def quick_enough(self, architecture: Architecture, allowance: float = 1.0) -> bool:
        latency = self.measured.latency(architecture, architecture.cost(self.data.problem.shape).macs)
        return latency <= allowance * (self.config.max_latency or math.inf)

    def within_limits(self, architecture: Architecture) -> bool:
        return not self.limited or (self.small_enough(architecture) and self.quick_enough(architecture))

    def images_per_second(self, candidate: Candidate, threads: int) -> float:
        macs = candidate.architecture.cost(self.data.problem.shape).macs
        return self.costs.images_per_second(candidate.architecture, macs, is_frozen(candidate)) * speed_up(threads)

    def trial(self, stage: Stage, candidate: Candidate, fidelity: Fidelity, symmetries: Sequence[str] = ()) -> Trial:
        """`fidelity.seconds` is the time that it may take. Without a budget, that becomes a number of epochs."""
        epochs = fidelity.epochs
        if fidelity.seconds is not None:
            images = fidelity.seconds / fidelity.folds * self.images_per_second(candidate, fidelity.threads)
            epochs = min(epochs, images / self.train_images)
            fidelity = fidelity if self.timed else replace(fidelity, epochs=epochs, seconds=None)
        _, params, macs = candidate.architecture.cost(self.data.problem.shape)
        recipe = recipe_for(candidate, params, self.config, self.metric, self.train_images, epochs, symmetries)
        latency = round(1000 * self.measured.latency(candidate.architecture, macs), 4)
        return Trial(
            stage, str(candidate.architecture), recipe, fidelity, params, macs, latency, decided=dict(candidate.recipe)
        )

    def least_seconds(self, candidate: Candidate, fidelity: Fidelity) -> float:
        """What a trial takes even when its time has run out: its first steps or images, and its scoring."""
        speed, classes = self.images_per_second(candidate, fidelity.threads), self.data.problem.classes
        if is_frozen(candidate):
            images = min(fewest_probe_images(classes), len(self.data.rows))
            features = Architecture(candidate.architecture.layers[:-1]).cost(self.data.problem.shape).shape.size
            return images / speed + head_fitting_macs(images, features, classes) / self.costs.machine.export_macs
        batch = min(self.trial("find", candidate, fidelity).recipe["batch"], self.train_images)
        return (fidelity.least_steps * batch + min(fidelity.val_images or math.inf, self.val_images) / 3) / speed

    def expected_seconds(self, trial: Trial) -> float:
        architecture, fidelity = Architecture.parse(trial.architecture), trial.fidelity
        speed = self.measured.images_per_second(architecture, trial.macs, trial.family == "frozen")
        return fidelity.folds * fidelity.epochs * len(self.data.folds) / speed

    def assignment(self, trial: Trial, record: float) -> Assignment:
        plan = self.config.plan
        # Symmetry shows only in a network that has never seen mirrored images, its pretraining included.
        # Where there is none, a fine-tuned one at least shows classes that are each other's mirror images.
        only_pretrained = self.config.space == "pretrained" or bool(self.config.architecture)
        check = plan.adapt and trial.stage == "find" and (trial.family == "scratch" or only_pretrained)
        complexity_penalty = plan.parsimony * math.log2(
            1 + trial.macs / (_FREE_MACS_A_PIXEL * self.data.problem.shape.area)
        )
        seed = self.config.seed + 7919 * trial.id
        return Assignment(trial, seed, self.metric, plan.smooth_score, complexity_penalty, record, check)
