"""Small networks in three dimensions, as a space."""

from collections.abc import Mapping, Sequence
from typing import Any

from convsmith.core import layers as L
from convsmith.spaces.base import Choose
from convsmith.spaces.networks import Candidate, NetworkSpace

_SMALLEST_MAP = 3  # places a side


class VolumeSpace(NetworkSpace):
    """Resolution within a slice, stem, stages, widths, depths and head."""

    sizes = ("volume.width", "volume.scale")

    def design(self, choose: Choose) -> Candidate:
        assert self.problem.grid
        (rows, columns), shape = self.problem.grid, self.problem.shape
        scale = choose("volume.scale", (0.7, 1.0, *([1.7] if self.problem.detail else ())))
        height, width = (max(2, round(scale * side)) for side in (shape.height // rows, shape.width // columns))
        resize = [L.Resize(rows * height, columns * width)] * (scale != 1)
        filters, side = choose("volume.width", (8, 16, 24)), max(height, width) / 2
        units = [L.Unit(filters, choose("volume.stem", (3, 5)), 2)]
        for stage in range(1, 1 + choose("volume.stages", (2, 3))):
            stride = 1 + (side >= 1.5 * _SMALLEST_MAP)
            filters, side = 2 * filters, side / stride
            units += [L.Unit(filters, 3, stride)] + [L.Unit(filters, 3)] * choose(f"volume.depth{stage}", (0, 1))
        pooling = L.GlobalAvg() if choose("volume.head", ("mean", "max")) == "mean" else L.GlobalMax()
        return self.ending([*resize, L.Volume((tuple(units),), rows, columns), pooling])

    def starts(self) -> Sequence[Mapping[str, Any]]:
        usual = {"volume.scale": 1.0, "volume.width": 8, "volume.stages": 2, "volume.depth1": 1, "volume.depth2": 1}
        return [usual, usual | {"volume.head": "max", "volume.stages": 3}]
