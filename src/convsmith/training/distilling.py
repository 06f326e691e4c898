"""Distillation: a small network learns to predict a large one's features, beside the labels (after FitNets)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convsmith.core.architecture import Architecture
from convsmith.core.layers import shapes_along
from convsmith.core.work import TeacherFeatures, TrainingData
from convsmith.modules.network import Network

_COMPONENTS = 64
_HIDDEN = 256
_WEIGHT = 2.0  # against the loss on the labels


def principal_components(features: Tensor, fitted_on: Tensor) -> np.ndarray:
    """Standardised features, along the axes in which the marked rows vary most."""
    known = features[fitted_on]
    _, axes = torch.linalg.eigh(known.T @ known)
    return (features @ axes[:, -_COMPONENTS:]).half().cpu().numpy()


class DistillationHead(nn.Module):
    """A second head on the network's last map. It exists only during training, so the limits don't count it."""

    targets: Tensor

    def __init__(
        self, network: Network, architecture: Architecture, data: TrainingData, teacher_features: TeacherFeatures
    ) -> None:
        super().__init__()
        layers = architecture.layers[-len(network.layers) :]
        _, *shapes = shapes_along(layers, network.shape)
        last = max(sum(shape.area > 1 for shape in shapes) - 1, 0)
        network.layers[last].register_forward_hook(self._keep)
        self.head = nn.Sequential(
            nn.Conv2d(shapes[last].channels, _HIDDEN, 1, bias=False),
            nn.BatchNorm2d(_HIDDEN),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(_HIDDEN, teacher_features.features.shape[1]),
        )
        # An image that is left at zero adds no gradient.
        targets = torch.zeros(len(data.rows), teacher_features.features.shape[1], dtype=torch.float16)
        targets[teacher_features.indices] = torch.tensor(teacher_features.features)
        self.register_buffer("targets", targets, persistent=False)

    def _keep(self, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        self._map = output

    def forward(self, indices: Tensor) -> Tensor:
        """The loss for the images that the network has just classified."""
        similarity = F.cosine_similarity(self.head(self._map).float(), self.targets[indices].float())
        return _WEIGHT * (1 - similarity).mean()
