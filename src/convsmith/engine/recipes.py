"""A trial's training values."""

from collections.abc import Sequence
from typing import Any

from convsmith.core.config import Config
from convsmith.core.recipe import SYMMETRIES, Recipe
from convsmith.families import family_of
from convsmith.spaces.networks import Candidate
from convsmith.tasks import Task


def recipe_for(
    candidate: Candidate,
    params: int,
    config: Config,
    task: Task,
    images: int,
    epochs: float,
    symmetries: Sequence[str],
) -> dict[str, Any]:
    """Later ones win: the family's, what the data allows, the user's settings, and what the search decided."""
    values = family_of(candidate).recipe(candidate, config, params, images, epochs)
    if config.plan.adapt:
        values |= {"balance": task.balance, **{name: name in symmetries for name in SYMMETRIES}}
    values |= config.recipe.model_dump(exclude_unset=True) | dict(candidate.recipe)
    return Recipe(**values).model_dump(mode="json")
