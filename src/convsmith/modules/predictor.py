"""Everything that one prediction runs, as one module."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from convsmith.core.work import Problem
from convsmith.modules.basic import per_channel, sides_of
from convsmith.modules.links import link_for
from convsmith.modules.network import Network


class Standardise(nn.Module):
    """Scales each channel of NCHW levels as the training images were. It follows any resizing, which is less work."""

    mean: Tensor
    std: Tensor

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(problem.mean))
        self.register_buffer("std", torch.tensor(problem.std))

    def forward(self, images: Tensor) -> Tensor:
        return per_channel(images, 1 / self.std[:, None, None], -(self.mean / self.std)[:, None, None])


def _reversed(images: Tensor, axis: int) -> Tensor:
    """Not `flip`: that is exported as a backward slice, which OpenCV misreads."""
    return images.index_select(axis, torch.tensor(range(images.shape[axis])[::-1], device=images.device))


def averaged(network: Network, images: Tensor, views: Sequence[Sequence[int]]) -> Tensor:
    """The mean logits over views of resized images. A view lists the axes that it reverses."""
    if len(views) == 1:
        return network.classify(reduce(_reversed, views[0], images))
    logits = network.classify(torch.cat([reduce(_reversed, axes, images) for axes in views]))
    return logits.reshape(len(views), -1, *sides_of(logits)).mean(0)


class Predictor(nn.Module):
    """Takes float32 NHWC images at the model's size, with their levels as decoded. Returns the model's outputs."""

    def __init__(self, problem: Problem, networks: Sequence[Network], about: Mapping[str, Any]) -> None:
        """`about` is the content of model.json."""
        super().__init__()
        self.link = link_for(about, problem.classes)
        self.standardise = Standardise(problem)
        self.networks = nn.ModuleList(networks)
        self._members = list(zip(networks, about["members"], strict=True))

    def forward(self, images: Tensor) -> Tensor:
        # Planes first: ONNX Runtime is many times slower at broadcasting along a last axis of three.
        planes = images.permute(0, 3, 1, 2)
        logits = [
            about["scale"] * averaged(network, self.standardise(network.resize(planes)), about["views"])
            for network, about in self._members
        ]
        return self.link(sum(logits[1:], logits[0]))  # type: ignore[no-any-return]
