"""A candidate on a share of the machine: how far it gets in a given time, and the trial that does so."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from convsmith.core.architecture import Architecture
from convsmith.core.trial import Fidelity, Stage, Trial
from convsmith.core.work import MOST_RIDGE_IMAGES, fewest_probe_images, head_fitting_macs
from convsmith.engine.context import PlanningContext
from convsmith.engine.parameters import SPEED_MARGIN
from convsmith.families import FAMILIES
from convsmith.families.base import Features
from convsmith.spaces.networks import Candidate

_SMALLEST_BATCH = 8  # with fewer, batch norm is mostly noise
_FEWEST_STEPS = 4
_SCORING_COST = 1 / 3  # of an image, against training on it


def features_of(context: PlanningContext, family: str, candidate: Candidate, images: float) -> Features:
    """The forecast's terms after training on this many images, counting repeats."""
    kind = FAMILIES[family]
    distinct = context.train_images
    terms = kind.features(candidate, context.data.problem, kind.effective_images(images, distinct), distinct)
    tuned = [pair for pair in candidate.recipe if pair[0] != "unfreeze"]
    return {"level": 1.0, **terms} | ({f"recipe:{tuned}": 1.0} if tuned else {})


class Job:
    def __init__(
        self,
        context: PlanningContext,
        stage: Stage,
        candidate: Candidate,
        fidelity: Fidelity,
        symmetries: Sequence[str] = (),
        parent: int | None = None,
    ) -> None:
        """`fidelity.epochs` is the most that it may take."""
        self.context, self.candidate, self.fidelity, self._symmetries = context, candidate, fidelity, symmetries
        self.sketch = replace(context.trial(stage, candidate, fidelity, symmetries), parent=parent)
        self.family = FAMILIES[self.sketch.family]
        self.speed = context.costs.images_per_second(self.sketch, candidate.architecture)
        self.most_images = fidelity.epochs * context.train_images if self.family.iterative else len(context.data.rows)

    @cached_property
    def scored_on(self) -> int:
        return min(self.fidelity.val_images or self.context.val_images, self.context.val_images)

    @cached_property
    def delivery(self) -> float:
        return self.context.costs.delivery(self.sketch, self.candidate.architecture)

    @cached_property
    def _overhead(self) -> float:
        """The seconds of one fold that train nothing."""
        context, scoring = self.context, _SCORING_COST * self.scored_on * len(self.sketch.test_time_flips)
        scoring /= self.sketch.recipe["crop"] ** 2
        images = scoring * self.family.iterative + self.family.preparation(context.data.problem, context.train_images)
        return context.costs.loading(self.sketch, self.candidate.architecture) + images / self.speed

    @cached_property
    def _seconds_an_image(self) -> float:
        if self.family.iterative:
            return 1 / self.speed
        problem = self.context.data.problem
        features = Architecture(self.candidate.architecture.layers[:-1]).cost(problem.shape).shape.size
        machine, images = self.context.costs.machine, min(len(self.context.data.rows), MOST_RIDGE_IMAGES // 2)
        fitting = head_fitting_macs(images, features, problem.classes) / images / machine.inference_macs
        return len(self.sketch.test_time_flips) / self.speed + fitting

    def seconds_for(self, images: float) -> float:
        images = min(images, self.most_images)
        saved = min(images, self._known) / self.speed
        return self.fidelity.folds * (self._overhead + images * self._seconds_an_image - saved)

    @cached_property
    def _known(self) -> int:
        """The images whose features it needn't compute."""
        shared = self.context.shared
        return shared.count(self.sketch, self.context.data.rows) if shared and self.context.timed else 0

    def images_in(self, seconds: float) -> float:
        images = (seconds / self.fidelity.folds - self._overhead + self._known / self.speed) / self._seconds_an_image
        return min(max(images, self._fewest_images), self.most_images)

    @cached_property
    def _fewest_images(self) -> float:
        if self.family.iterative:
            return self.fidelity.least_steps * min(self._batch(0), self.context.train_images)
        return fewest_probe_images(self.context.data.problem.classes)

    def _batch(self, images: float) -> int:
        """A step can't be cut short, so when the time allows only a few, they are made smaller."""
        context, batch = self.context, self.sketch.recipe["batch"]
        given = "batch" in context.config.recipe.model_fields_set or "batch" in self.sketch.decided
        return batch if given or not context.timed else min(batch, max(_SMALLEST_BATCH, int(images / _FEWEST_STEPS)))

    @cached_property
    def least_seconds(self) -> float:
        """What it takes even when its time has run out."""
        return self.seconds_for(self._fewest_images)

    @cached_property
    def safe_seconds(self) -> float:
        """The same with room for a wrong guess at its speed. It isn't planned with less."""
        measured = self.context.costs.has_measured(self.sketch, self.candidate.architecture)
        return self.least_seconds * SPEED_MARGIN[measured]

    @cached_property
    def most_seconds(self) -> float:
        return self.seconds_for(math.inf)

    def features(self, images: float) -> Features:
        if not self.family.iterative:  # the images that it reads include those that it is scored on
            images -= min(images / 4, self.scored_on)
        elif self.sketch.stage == "finish" and (earlier := self.context.inherited.get(self.sketch.architecture)):
            images += earlier.result.images
        return features_of(self.context, self.family.name, self.candidate, images)

    def trial(self, seconds: float | None, reason: str) -> Trial:
        """Without a budget, the seconds become a number of epochs. None: it takes all of its fidelity's."""
        context, fidelity = self.context, self.fidelity
        if seconds is not None:
            fidelity = replace(fidelity, epochs=self.images_in(seconds) / context.train_images)
        sized = context.trial(self.sketch.stage, self.candidate, fidelity, self._symmetries)
        if seconds is not None and context.timed:
            fidelity = replace(self.fidelity, seconds=max(seconds, 0.01))
        images = round(self.most_images if seconds is None else self.images_in(seconds))
        if self.family.iterative and seconds is not None and images < self.most_images:
            sized = replace(sized, recipe=sized.recipe | {"batch": min(sized.recipe["batch"], self._batch(images))})
        return replace(sized, fidelity=fidelity, parent=self.sketch.parent, reason=reason, planned_images=images)
