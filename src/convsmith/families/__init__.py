"""The ways to make a model. Each is one file, and the planner treats all alike."""

from convsmith.core.trial import Trial
from convsmith.families.base import Family
from convsmith.families.local import Attended
from convsmith.families.pretrained import FineTuned, Frozen
from convsmith.families.scratch import Scratch
from convsmith.families.subnetworks import Healed, Inherited
from convsmith.families.volumes import Volumetric
from convsmith.spaces.networks import Candidate

SCREENED = Inherited()  # its find trials are so quick that they have a search of their own, and leave no weights
FAMILIES: dict[str, Family] = {
    family.name: family for family in (Scratch(), Volumetric(), Frozen(), FineTuned(), Attended(), SCREENED, Healed())
}


def register(family: Family) -> None:
    """It joins the default space, and has the first claim on a candidate."""
    FAMILIES[family.name] = family


def family_of(candidate: Candidate) -> Family:
    return next(family for family in reversed(FAMILIES.values()) if family.claims(candidate))


def is_screened(trial: Trial) -> bool:
    return trial.stage == "find" and trial.family == SCREENED.name
