"""What every stage plans with: the data's size, the machine's speed and the user's limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES, within
from convsmith.core.config import Config
from convsmith.core.layers import Subnetwork
from convsmith.core.trial import Fidelity, Stage, Trial
from convsmith.core.work import Assignment, Machine, TrainingData
from convsmith.engine.costs import Costs
from convsmith.engine.footprints import Footprints
from convsmith.engine.parameters import FEW_SCORED_IMAGES
from convsmith.engine.recipes import recipe_for
from convsmith.engine.sharing import SharedFeatures
from convsmith.families import FAMILIES, SCREENED, family_of, is_screened
from convsmith.families.base import Bounds
from convsmith.spaces import FROM_SCRATCH
from convsmith.spaces.base import Space
from convsmith.spaces.networks import Candidate, FixedSpace, NetworkSpace
from convsmith.spaces.pretrained import PretrainedSpace, strongest_start
from convsmith.spaces.race import RaceSpace
from convsmith.spaces.staged import ModernSpace
from convsmith.tasks import Task, task_of

_FREE_MACS_A_PIXEL = 1000  # below this, halving a network's work earns next to nothing
_FREE_PARAMS = 1000  # likewise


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
    shared: SharedFeatures | None = None  # among the outer folds, or from the run that this one updates
    inherited: Mapping[str, Trial] = field(default_factory=dict)  # that run's trained members, by architecture

    @cached_property
    def costs(self) -> Costs:
        """Without a budget nothing may depend on the clock, so work is sized for a nominal machine."""
        measured = self.measured
        nominal = replace(measured.footprints, machine=Machine(), factors={})
        return measured if self.timed else Costs(Machine(), measured.cores, measured.test_images, nominal)

    @cached_property
    def task(self) -> Task:
        return task_of(self.data.problem, self.metric)

    @property
    def footprints(self) -> Footprints:
        """On the real machine, which is where the limits hold."""
        return self.measured.footprints

    @cached_property
    def train_images(self) -> int:
        return int(np.count_nonzero(self.data.folds))

    @property
    def val_images(self) -> int:
        return len(self.data.folds) - self.train_images

    def effective_images(self, count: int) -> int:
        """What a score on this many is worth: less where the metric rests on a rare class."""
        return max(1, round(count * self._effective_share))

    @cached_property
    def _effective_share(self) -> float:
        return self.task.effective_images(self.data.truth) / len(self.data.truth)

    def are_few(self, count: int) -> bool:
        return self.effective_images(count) < FEW_SCORED_IMAGES

    @cached_property
    def usual_network(self) -> Candidate:
        """The default space's first, by which trials are sized."""
        modern = ModernSpace(self.data.problem)
        return modern.complete(modern.starts()[0]).candidate

    @property
    def limited(self) -> bool:
        return self.config.limited

    @cached_property
    def bounds(self) -> Bounds:
        checks = (self.quick_enough, self.small_enough, True) if self.limited else ()
        return Bounds(self.data.problem, self.train_images, self.backbones, *checks)

    def space(self, custom: type[NetworkSpace] | None, screened: bool = False) -> Space[Candidate] | None:
        """Of the candidates that are trained. None if all are screened."""
        config, problem = self.config, self.data.problem
        bounds = replace(self.bounds, backbones=within(self.backbones, config.most_params))
        if config.architecture:
            return FixedSpace(problem, Architecture.parse(config.architecture), frozen=not config.recipe.unfreeze)
        if custom or config.space in FROM_SCRATCH:
            return (custom or FROM_SCRATCH[config.space])(problem, config.layers)
        if config.space != "auto":
            return PretrainedSpace(problem, bounds.backbones, self.limited) if config.space == "pretrained" else None
        if screened:  # whole, they would add little to their sub-networks
            bounds = replace(bounds, backbones=[name for name in bounds.backbones if not BACKBONES[name].blocks])
        families = (family for family in FAMILIES.values() if family.origin != SCREENED.origin)
        return RaceSpace(problem, {family.origin: space for family in families if (space := family.space(bounds))})

    def screened_space(self, most_macs: float = math.inf) -> Space[Candidate] | None:
        """By default it is searched only under a limit that rules the strongest start out."""
        config, problem = self.config, self.data.problem
        if config.architecture or config.space not in ("auto", SCREENED.origin):
            return None
        if config.space == "auto" and self.within_limits(strongest_start(problem).architecture):
            return None

        def quick_enough(architecture: Architecture) -> bool:
            return self.quick_enough(architecture) and architecture.cost(problem.shape).macs <= most_macs

        backbones = within(self.backbones, config.most_params)
        return SCREENED.space(replace(self.bounds, backbones=backbones, quick_enough=quick_enough))

    def needs_int8(self, architecture: Architecture) -> bool:
        config, footprints = self.config, self.footprints
        too_large = config.max_size and footprints.size(architecture) > config.max_size
        too_slow = config.max_latency and footprints.latency(architecture) > config.max_latency
        return footprints.int8_helps(architecture, bool(too_large), bool(too_slow))

    def small_enough(self, architecture: Architecture) -> bool:
        config = self.config
        if config.max_size and self.footprints.size(architecture, self.needs_int8(architecture)) > config.max_size:
            return False
        return not config.max_params or architecture.cost(self.data.problem.shape).params <= config.max_params

    def quick_enough(self, architecture: Architecture, allowance: float = 1.0) -> bool:
        return not self.config.max_latency or self.latency(architecture) <= allowance * self.config.max_latency

    def latency(self, architecture: Architecture) -> float:
        return self.footprints.latency(architecture, self.needs_int8(architecture))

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
        recipe = recipe_for(candidate, params, self.config, self.task, self.train_images, fidelity.epochs, symmetries)
        latency = round(1000 * self.latency(candidate.architecture), 4)
        described = str(candidate.architecture), recipe, fidelity, params, macs, latency
        family, int8 = family_of(candidate).name, self.needs_int8(candidate.architecture)
        size = self.footprints.size(candidate.architecture, int8)
        return Trial(stage, *described, decided=dict(candidate.recipe), family=family, int8=int8, size=size)

    def expected_seconds(self, trial: Trial) -> float:
        """By its epochs, on the real machine."""
        speed = self.measured.images_per_second(trial, Architecture.parse(trial.architecture))
        return trial.fidelity.folds * trial.fidelity.epochs * len(self.data.folds) / speed

    def assignment(self, trial: Trial, record: float) -> Assignment:
        plan = self.config.plan
        # Symmetry shows only in a network that has never seen mirrored images, its pretraining included.
        # Where there is none, a fine-tuned one at least shows classes that are each other's mirror images.
        only_pretrained = self.config.space == "pretrained" or bool(self.config.architecture)
        family = FAMILIES[trial.family]
        check = (
            plan.adapt and trial.stage == "find" and (family.shows_symmetries or (only_pretrained and family.has_views))
        )
        macs = trial.macs / (_FREE_MACS_A_PIXEL * self.data.problem.shape.area)
        size = trial.params / _FREE_PARAMS if plan.parsimony_by == "params" else macs
        complexity_penalty = plan.parsimony * math.log2(1 + size)
        if is_screened(trial) and isinstance(layer := Architecture.parse(trial.architecture).backbone, Subnetwork):
            # Of a hundred edits some gain by luck, and healing needs what they remove. So they must beat the noise.
            complexity_penalty += layer.removed / math.sqrt(2 * trial.planned_images)
        seed = self.config.seed + 7919 * trial.id
        known = self.shared.of(trial) if self.shared else None
        return Assignment(trial, seed, self.metric, plan.smooth_score, complexity_penalty, record, check, known=known)
