"""Distillation: a small network learns to predict a large one's features, beside the labels (after FitNets)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from safetensors.torch import load
from torch import Tensor, nn

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape, shapes_along
from convsmith.core.work import Problem, Teacher, TrainingData
from convsmith.modules.basic import Resizing
from convsmith.modules.network import Network
from convsmith.training.hardware import device, number_type
from convsmith.training.heads import standardising

_COMPONENTS = 64
_HIDDEN = 256
_WEIGHT = 2.0  # against the loss on the labels


def principal_axes(features: Tensor) -> Tensor:
    """The map from features to the axes in which, standardised, they vary most. Its last row is an offset."""
    centre, spread = standardising(features)
    known = (features - centre) / spread
    axes = torch.linalg.eigh(known.T @ known)[1][:, -_COMPONENTS:] / spread[:, None]
    return torch.cat([axes, -centre[None] @ axes])


def projected(features: Tensor, axes: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return torch.addmm(axes[-1], features.float(), axes[:-1])


def trained_teacher(text: str, weights: bytes | None, problem: Problem) -> Network:
    network = Network(Architecture.parse(text), problem)
    if weights:
        network.load_state_dict(load(weights))
    return network.eval().requires_grad_(False)


def _live(teacher: Teacher, problem: Problem, shape: Shape, precision: str) -> Callable[[Tensor], Tensor]:
    """From the student's images to its targets."""
    network, kind = trained_teacher(teacher.architecture, teacher.weights, problem), number_type(precision)
    resize = Resizing(shape, *network.shape[1:]).to(device()) if shape != network.shape else nn.Identity()
    body = network.layers[:-1].to(device(), kind, memory_format=torch.channels_last)  # type: ignore[call-overload]
    axes = torch.tensor(teacher.axes, device=device())
    return lambda images: projected(body(resize(images).to(kind, memory_format=torch.channels_last)).flatten(1), axes)


class DistillationHead(nn.Module):
    """A second head on the network's last map. It exists only during training, so the limits don't count it.

    The teacher sees the first `live_images` of a batch as they were augmented. The others' targets are of plain images.
    """

    targets: Tensor

    def __init__(
        self,
        network: Network,
        architecture: Architecture,
        data: TrainingData,
        teacher: Teacher,
        live_images: int = 0,
        precision: str = "auto",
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
            nn.Linear(_HIDDEN, teacher.features.shape[1]),
        )
        # An image that is left at zero adds no gradient.
        targets = torch.zeros(len(data.rows), teacher.features.shape[1], dtype=torch.float16)
        targets[teacher.indices] = torch.tensor(teacher.features)
        self.register_buffer("targets", targets, persistent=False)
        self._live_images = live_images
        self._teacher = _live(teacher, data.problem, network.shape, precision) if live_images else None

    def _keep(self, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        self._map = output

    def wanted(self, indices: Tensor, images: Tensor) -> Tensor:
        targets = self.targets[indices].float()
        if self._teacher:
            targets[: self._live_images] = self._teacher(images[: self._live_images])
        return targets

    def forward(self, indices: Tensor, images: Tensor) -> Tensor:
        """The loss for the images that the network has just classified."""
        return _WEIGHT * (1 - F.cosine_similarity(self.head(self._map).float(), self.wanted(indices, images))).mean()
