"""Networks of stages, each halving the map: the default space, and those whose blocks aren't chains."""

from collections.abc import Mapping, Sequence
from typing import Any

from convsmith.core import layers as L
from convsmith.core.layers import round_width
from convsmith.spaces.base import Choose
from convsmith.spaces.networks import Candidate, NetworkSpace, resize_to, side_of
from convsmith.spaces.pretrained import cropping, large_sides

_SIDES = (16, 24, 32, 48, 64, 96, 128, 160, 224)
_USUAL_SIDE = 64
_LARGEST_FIRST_MAP = 56


class ModernSpace(NetworkSpace):
    """Resolution, stem, stages, widths, kernel, down-sampling, depth, residuals and head."""

    sizes = ("width", "resolution")

    def design(self, choose: Choose) -> Candidate:
        side = choose("resolution", self._sides())
        stride = choose("stem", self._strides(side))
        layers: list[L.Layer] = [*resize_to(self.problem.shape, side), L.Whiten(max(2, stride), stride)]
        stages = choose("stages", self._stage_counts(side // stride))
        width, growth = choose("width", (8, 16, 24, 32, 48)), choose("growth", (1.5, 2.0))
        kernel, pooled = choose("kernel", (3, 5)), choose("down", ("pool", "stride")) == "pool"
        for stage in range(stages):
            filters = round_width(width * growth ** min(stage, 3))
            size = kernel if stage == 0 else 3
            if min(L.chain_cost(tuple(layers), self.problem.shape).shape[1:]) < 4 and side // stride >> stage < 4:
                layers.append(L.Unit(filters, size))
            else:
                layers.append(L.Unit(filters, size, 1, 2) if pooled else L.Unit(filters, size, 2))
            layers += self.body(choose, stage + 1, filters)
        pooling = L.GlobalMax() if choose("head", ("max", "mean")) == "max" else L.GlobalAvg()
        return self.ending([*layers, pooling], **(cropping(side) if side > side_of(self.problem.shape) else {}))

    def body(self, choose: Choose, stage: int, filters: int) -> list[L.Layer]:
        """What follows a stage's first convolution."""
        units = (L.Unit(filters, 3),) * choose(f"depth{stage}", (0, 1, 2))
        return [L.Residual((units,))] if units and choose(f"residual{stage}", (False, True)) else list(units)

    def _sides(self) -> list[int]:
        native = side_of(self.problem.shape)
        # Tiny images are also tried at twice their size, where a shift by one pixel is gentler.
        return sorted(
            {native, *(side for side in _SIDES if native / 8 <= side < 0.85 * native)}
            | ({2 * native} if native < 16 else set())
            | {side for side in large_sides(self.problem) if side > 1.3 * native}
        )

    def _strides(self, side: int) -> list[int]:
        return [s for s in (1, 2, 3, 4) if side / s <= _LARGEST_FIRST_MAP and (s == 1 or side / s >= 14)] or [4]

    def _stage_counts(self, first_map: int) -> range:
        return range(2, 4 + (first_map >= 24) + (first_map >= 48))

    def starts(self) -> Sequence[Mapping[str, Any]]:
        sides = self._sides()
        usual = min(sides, key=lambda side: abs(side - _USUAL_SIDE))

        def start(side: int, **changes: Any) -> dict[str, Any]:
            stride = min(self._strides(side), key=lambda s: abs(side / s - 30))
            depths = {f"depth{stage}": 1 for stage in range(1, 6)}
            return {"resolution": side, "stem": stride, "stages": 3, "width": 16, "growth": 2.0} | depths | changes

        finer = next((side for side in sides if side >= 1.5 * usual), sides[-1])
        return [start(usual), start(usual, head="mean", stages=4, growth=1.5), start(finer), start(usual, width=8)]


class ResidualSpace(ModernSpace):
    def body(self, choose: Choose, stage: int, filters: int) -> list[L.Layer]:
        narrow = round_width(filters / 2)
        bottleneck = (L.Unit(narrow, 1), L.Unit(narrow, 3), L.Unit(filters, 1))
        units = (L.Unit(filters, 3),) * 2 if choose(f"block{stage}", ("basic", "bottleneck")) == "basic" else bottleneck
        blocks: list[L.Layer] = [L.Residual((units,))]
        return blocks * int(choose(f"depth{stage}", (1, 2, 3)))


class DepthwiseSpace(ModernSpace):
    def body(self, choose: Choose, stage: int, filters: int) -> list[L.Layer]:
        wide = L.Unit(round_width(filters * choose(f"expansion{stage}", (2, 4))), 1)
        blocks: list[L.Layer] = [L.Residual(((wide, L.Separable(filters, choose(f"kernel{stage}", (3, 5)))),))]
        return blocks * int(choose(f"depth{stage}", (1, 2, 3)))


class DenseSpace(ModernSpace):
    def body(self, choose: Choose, stage: int, filters: int) -> list[L.Layer]:
        unit = L.Unit(round_width(filters * choose(f"added{stage}", (0.25, 0.5))), 3)
        return [L.Densely(((unit,),) * choose(f"depth{stage}", (2, 3, 4))), L.Unit(filters, 1)]


class ParallelSpace(ModernSpace):
    def body(self, choose: Choose, stage: int, filters: int) -> list[L.Layer]:
        part = round_width(filters / 2)
        kinds: dict[str, L.Chain] = {
            "1x1": (L.Unit(part, 1),),
            "5x5": (L.Unit(part, 1), L.Unit(part, 5)),
            "3x3 twice": (L.Unit(part, 3), L.Unit(part, 3)),
            "pool": (L.Pool(3, 1), L.Unit(part, 1)),
        }
        others = [kinds[choose(f"branch{stage}.{i + 1}", tuple(kinds))] for i in range(choose(f"depth{stage}", (1, 2)))]
        return [L.Parallel(((L.Unit(part, 3),), *others))]


class RecurrentSpace(ModernSpace):
    def body(self, choose: Choose, stage: int, filters: int) -> list[L.Layer]:
        units = (L.Unit(filters, 3),) * choose(f"depth{stage}", (1, 2))
        return [L.Recurrent((units,), choose(f"passes{stage}", (2, 3, 4)))]


class CellSpace(NetworkSpace):
    """One searched cell, stacked in every stage of the default space's first network."""

    def design(self, choose: Choose) -> Candidate:
        cell = L.Cell(*(choose(f"edge{a}{b}", L.CELL_OPERATIONS) for a, b in L.CELL_EDGES))
        cells = [cell] * choose("cells", (1, 2))
        skeleton = ModernSpace(self.problem)
        bare = {**skeleton.starts()[0], **{f"depth{stage}": 0 for stage in range(1, 6)}}
        layers: list[L.Layer] = []
        for layer in skeleton.complete(bare).candidate.architecture.layers[:-1]:
            layers += [layer, *cells] if isinstance(layer, L.Unit) else [layer]
        return self.ending(layers)
