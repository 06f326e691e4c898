"""The Q paper's first experiment: random images, labelled by a random network."""

import numpy as np
import torch
from torch import nn

from convsmith.core.architecture import Architecture
from convsmith.core.config import Planted
from convsmith.core.layers import Shape
from convsmith.core.work import Problem
from convsmith.modules.network import Network
from convsmith.training.trainer import xavier


@torch.no_grad()
def plant(settings: Planted, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """NHWC images and their labels."""
    teacher, shape = Architecture.parse(settings.teacher), Shape(3, settings.side, settings.side)
    classes = teacher.cost(shape).shape.channels
    teacher.check(shape, classes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = Network(teacher, Problem(shape, classes)).eval()
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                xavier(module)
        images = torch.randn(settings.samples, settings.side, settings.side, 3)
        logits = torch.cat([network(part.permute(0, 3, 1, 2)) for part in images.split(512)])
        if settings.centred:  # otherwise each class's constant offset outweighs the image
            logits -= logits.mean(0)
            logits /= logits.std()
        return images.numpy(), (logits + settings.noise**0.5 * torch.randn_like(logits)).argmax(1).numpy()
