"""What the spaces of networks have in common."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from convsmith.core.architecture import Architecture
from convsmith.core.config import Layers
from convsmith.core.layers import Chain, Layer, Resize, Shape, Softmax
from convsmith.core.work import Problem
from convsmith.spaces.base import Choose, Space


class Candidate(NamedTuple):
    architecture: Architecture
    recipe: tuple[tuple[str, Any], ...] = ()  # training values that the space decided


class NetworkSpace(Space[Candidate]):
    """Subclass it, and write `design`.

    `problem` has the images' shape and the number of classes, and `settings` is the config's `layers` section.
    """

    leading_starts = 1  # of its starts, those that go before other spaces' later ones

    def __init__(self, problem: Problem, settings: Layers | None = None) -> None:
        self.problem, self.settings = problem, settings or Layers()

    def ending(self, layers: Sequence[Layer], **recipe: Any) -> Candidate:
        """These layers and the classifier, as a candidate. Keywords are values of its training recipe."""
        return Candidate(Architecture((*layers, Softmax(self.problem.classes))), tuple(recipe.items()))


class FixedSpace(NetworkSpace):
    """One given network."""

    def __init__(self, problem: Problem, architecture: Architecture, frozen: bool = False) -> None:
        super().__init__(problem)
        self._candidate = Candidate(architecture, (("unfreeze", 0.0),) if frozen and architecture.backbone else ())

    def design(self, choose: Choose) -> Candidate:
        return self._candidate


def side_of(shape: Shape) -> int:
    """The side of a square with the same area."""
    return round(math.sqrt(shape.area))


def resize_to(shape: Shape, side: int, multiple: int = 1, smallest: int = 1) -> Chain:
    """The layer, if one is needed, that brings images to a side while keeping their proportions."""
    scale = side / side_of(shape)
    height, width = (max(smallest, multiple * round(length * scale / multiple)) for length in shape[1:])
    return () if (height, width) == shape[1:] else (Resize(height, width),)
