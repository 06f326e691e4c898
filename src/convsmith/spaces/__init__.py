"""Which candidates exist."""

from convsmith.spaces.networks import NetworkSpace
from convsmith.spaces.papers import BayesPaperSpace, MetaQnnSpace, QPaperSpace
from convsmith.spaces.staged import CellSpace, DenseSpace, ModernSpace, ParallelSpace, RecurrentSpace, ResidualSpace

FROM_SCRATCH: dict[str, type[NetworkSpace]] = {
    "modern": ModernSpace,
    "residual": ResidualSpace,
    "dense": DenseSpace,
    "parallel": ParallelSpace,
    "recurrent": RecurrentSpace,
    "cell": CellSpace,
    "qpaper": QPaperSpace,
    "metaqnn": MetaQnnSpace,
    "bayespaper": BayesPaperSpace,
}
SPACE_NAMES = ("auto", "pretrained", *FROM_SCRATCH)
