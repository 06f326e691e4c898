"""Which candidates exist."""

from convsmith.spaces.networks import NetworkSpace
from convsmith.spaces.papers import BayesPaperSpace, MetaQnnSpace, QPaperSpace
from convsmith.spaces.staged import (
    CellSpace,
    DenseSpace,
    DepthwiseSpace,
    ModernSpace,
    ParallelSpace,
    RecurrentSpace,
    ResidualSpace,
)

FROM_SCRATCH: dict[str, type[NetworkSpace]] = {
    "modern": ModernSpace,
    "residual": ResidualSpace,
    "depthwise": DepthwiseSpace,
    "dense": DenseSpace,
    "parallel": ParallelSpace,
    "recurrent": RecurrentSpace,
    "cell": CellSpace,
    "qpaper": QPaperSpace,
    "metaqnn": MetaQnnSpace,
    "bayespaper": BayesPaperSpace,
}
ONLY_BACKBONES = ("pretrained", "subnetwork")
WITH_BACKBONES = ("auto", *ONLY_BACKBONES)
SPACE_NAMES = (*WITH_BACKBONES, *FROM_SCRATCH)
