"""The training values of each family of networks, and how they adapt to the data."""

from collections.abc import Sequence
from typing import Any

from convsmith.core.backbones import BACKBONES
from convsmith.core.config import Config
from convsmith.core.ranges import Range
from convsmith.core.recipe import SYMMETRIES, Recipe
from convsmith.spaces.networks import Candidate
from convsmith.spaces.tuning import Ranges

_FINE_TUNING = {"optimiser": "adamw", "head_boost": 10, "batch": 32, "warmup": 0.15, "label_smoothing": 0.1}
BALANCE = {"accuracy": 0.0, "f1": 0.5, "balanced_accuracy": 1.0, "auc": 0.5}


def can_memorise(params: int, images: int, epochs: float) -> bool:
    """Until a network has the size and the time to learn its images by heart, a harder task only holds it back."""
    return epochs > 30 and epochs * params / images > 400


def recipe_for(
    candidate: Candidate,
    params: int,
    config: Config,
    metric: str,
    images: int,
    epochs: float,
    symmetries: Sequence[str],
) -> dict[str, Any]:
    """Later ones win: the defaults, what the data allows, the user's settings, and what the search decided."""
    values: dict[str, Any] = {}
    if backbone := candidate.architecture.backbone:
        values |= _FINE_TUNING | {"rate": BACKBONES[backbone.name].learning_rate}
    elif config.recipe.optimiser != "muon":
        values["rate"] = 1e-3
    if config.plan.adapt:
        values |= {"balance": BALANCE[metric], **{name: name in symmetries for name in SYMMETRIES}}
        if not backbone:
            values["batch"] = 128 if images * epochs > 100_000 and images > 2000 else 64
        # The more often an image comes round, the more it has to vary.
        if can_memorise(params, images, epochs):
            values |= {"shift": 0.11, "calm": 0.25}  # never cutout: it hides, and looks like, a small defect
            if epochs > 60:
                values |= {"zoom": 0.15, "contrast": 0.2, "rotate": 10.0}
    values |= config.recipe.model_dump(exclude_unset=True) | dict(candidate.recipe)
    return Recipe(**values).model_dump(mode="json")


def usual_ranges(recipe: dict[str, Any], pretrained: bool) -> Ranges:
    rate = Range(recipe["rate"] / 2.5, recipe["rate"] * 2.5, log=True)
    ranges: Ranges = {"rate": rate, "label_smoothing": (0.1, 0.2, 0.3), "contrast": (0.0, 0.2, 0.4)}
    return ranges if pretrained else {"width": (1.0, 1.5), **ranges}
