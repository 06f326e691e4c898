"""The ways to make a model. Each is one file, and the planner treats all alike."""

from convsmith.families.base import Family
from convsmith.families.pretrained import FineTuned, Frozen
from convsmith.families.scratch import Scratch
from convsmith.spaces.networks import Candidate

FAMILIES: dict[str, Family] = {family.name: family for family in (Scratch(), Frozen(), FineTuned())}


def register(family: Family) -> None:
    """It joins the default space, and has the first claim on a candidate."""
    FAMILIES[family.name] = family


def family_of(candidate: Candidate) -> Family:
    return next(family for family in reversed(FAMILIES.values()) if family.claims(candidate))
