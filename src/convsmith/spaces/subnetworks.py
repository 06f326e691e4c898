"""Sub-networks of pretrained CNNs as a space."""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES
from convsmith.core.layers import POOLINGS, UNSTRIDED, Shape, Subnetwork
from convsmith.core.work import Problem
from convsmith.spaces.base import Choose
from convsmith.spaces.networks import Candidate, NetworkSpace, resize_to, side_of

_SIDES = (32, 48, 64, 80, 96, 112, 128, 160, 192, 224)
_USUAL_SIDE = 128
_ENLARGED_SIDE = 192  # small images gain up to here, since the backbones learned from large ones


def sides_for(shape: Shape) -> list[int]:
    return [side for side in _SIDES if side <= max(_ENLARGED_SIDE, side_of(shape))]


def resized(shape: Shape, side: int) -> tuple[Any, ...]:
    """A stride rounds up, so a side just over a multiple of 16 would cost as much as the next."""
    return () if side == side_of(shape) else resize_to(shape, side, 16, 16)


class SubnetworkSpace(NetworkSpace):
    """Backbone, resolution, strides, the cut, each block's width, and which depths are pooled how.

    A network ends early where its next block would break a limit. So what one decision saves, a later block gets.
    """

    def __init__(self, problem: Problem, backbones: Sequence[str], fits: Callable[[Architecture], bool] = bool) -> None:
        super().__init__(problem)
        self._backbones, self._fits = [name for name in backbones if BACKBONES[name].blocks], fits
        self._deepest = lru_cache(maxsize=2**12)(self._deepest_that_fits)

    def design(self, choose: Choose) -> Candidate:
        name = choose("backbone", self._backbones)
        backbone = BACKBONES[name]
        side = choose(f"{name}.resolution", sides_for(self.problem.shape))
        # While the image has more detail to give, a higher resolution buys larger maps for the same work.
        unstrided = choose("unstrided", UNSTRIDED if side >= side_of(self.problem.shape) else UNSTRIDED[:1])
        depth = choose(f"{name}.cut", backbone.depths[::-1])
        usual, widths = choose("width", (8, 6, 4)), "w"
        for place, block in enumerate(backbone.blocks[1:depth], 1):
            options = {"kept": usual if block.hidden else 8}
            if place >= backbone.strided_blocks[-3]:  # larger maps cost too much to keep, so all candidates share them
                options |= {"halved": usual // 2} if block.hidden else {}
                options |= {"skipped": 0} if block.residual else {}
            widths += str(options[choose(f"{name}.block{place}", tuple(options), widths[-1])])
        return self._deepest(name, side, widths, unstrided, choose("taps", (2, 1, 3)), choose("pooling", POOLINGS))

    def _deepest_that_fits(
        self, name: str, side: int, widths: str, unstrided: str, taps: int, pooling: str
    ) -> Candidate:
        backbone, resize = BACKBONES[name], resized(self.problem.shape, side)

        def cut(depth: int) -> Candidate:
            layer = Subnetwork(name, depth, widths[:depth], unstrided, taps, pooling)
            return self.ending([*resize, layer], unfreeze=0.0)

        depths = range(backbone.depths[0], len(widths) + 1)
        return cut(depths[max(bisect(depths, False, key=lambda depth: not self._fits(cut(depth).architecture)) - 1, 0)])

    def starts(self) -> Sequence[Mapping[str, Any]]:
        """Each backbone at the highest resolution that leaves it whole, and then without its last stage."""
        starts = []
        for whole in (True, False):
            for name in self._backbones:
                depth = BACKBONES[name].depths[-1] if whole else BACKBONES[name].strided_blocks[-1]
                for side in reversed(sides_for(self.problem.shape)):
                    start = {"backbone": name, f"{name}.resolution": side, f"{name}.cut": depth}
                    architecture = self.complete(start).candidate.architecture
                    if self._fits(architecture) and architecture.layers[-2].depth == depth:  # type: ignore[attr-defined]
                        starts.append(start)
                        break
        return starts or [start for name in self._backbones for start in self._cut_short(name)]

    def _cut_short(self, name: str) -> list[dict[str, Any]]:
        """Where a limit leaves no stage whole, as a small size does: as deep as fits, at a usual resolution."""
        start = {"backbone": name, f"{name}.resolution": _USUAL_SIDE}
        return [start] if self._fits(self.complete(start).candidate.architecture) else []
