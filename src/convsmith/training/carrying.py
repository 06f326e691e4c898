"""Start a network from another design's weights, so that a short training can score it (after Chen et al. 2016)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from convsmith.modules.network import Network

Place = tuple[int, int]  # a stage, and a turn in it


def _units(network: Network) -> Iterator[tuple[Place, nn.Conv2d, nn.BatchNorm2d]]:
    stage = turn = 0
    for unit in network.modules():
        match list(unit) if isinstance(unit, nn.Sequential) else None:
            case [nn.Conv2d() as conv, *pooling, nn.BatchNorm2d() as norm, nn.ReLU()]:
                stage, turn = (stage + 1, 0) if pooling or conv.stride != (1, 1) else (stage, turn + 1)
                yield (stage, turn), conv, norm


def _copy_overlap(target: Tensor, source: Tensor) -> None:
    """The first channels, and the middle of a kernel. What the source never read has no say at first."""
    sides = list(zip(target.shape, source.shape, strict=True))
    target[: len(source)] = 0

    def overlap(side: int) -> tuple[slice, ...]:
        starts = [(pair[side] - min(pair)) // 2 * (axis > 1) for axis, pair in enumerate(sides)]
        return tuple(slice(start, start + min(pair)) for start, pair in zip(starts, sides, strict=True))

    target[overlap(0)] = source[overlap(1)]


@torch.no_grad()
def carry(network: Network, donor: Network) -> None:
    """Each unit takes what fits from the donor's at its place. One that the donor lacks passes its input on."""
    known = {place: parts for place, *parts in _units(donor)}
    for place, conv, norm in _units(network):
        if place not in known:
            middle = conv.kernel_size[0] // 2
            conv.weight.mul_(0.3)[:, :, middle, middle].diagonal().add_(1)
            continue
        for own, other in zip((conv, norm), known[place], strict=True):
            for target, source in zip(own.parameters(), other.parameters(), strict=True):
                _copy_overlap(target, source)
    for target, source in zip(network.layers[-1].parameters(), donor.layers[-1].parameters(), strict=True):
        _copy_overlap(target, source)
