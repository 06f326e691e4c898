"""Build a network for training, with a sub-network's narrowed blocks fitted to the data."""

import numpy as np
import torch
from torch import Tensor

from convsmith.core.architecture import Architecture
from convsmith.core.work import TrainingData
from convsmith.modules.network import Network
from convsmith.modules.subnetwork import SubnetworkBackbone
from convsmith.spaces.subnetworks import resized
from convsmith.training.images import Images

# These give the last map more places than any block has channels.
_IMAGES, _SIDE = 64, 128


def fitting_images(data: TrainingData) -> Tensor:
    """The same for every candidate, so that a block is fitted once."""
    problem, train = data.problem, np.flatnonzero(data.folds > 0)[:_IMAGES]
    shape = Architecture(resized(problem.shape, _SIDE)).cost(problem.shape).shape
    return Images(data.path, data.rows[train], problem, shape)[torch.arange(len(train))].cpu()


def network_for(architecture: Architecture, data: TrainingData) -> Network:
    network = Network(architecture, data.problem)
    for module in network.layers:
        if isinstance(module, SubnetworkBackbone):
            module.inherit(fitting_images(data))
    return network
