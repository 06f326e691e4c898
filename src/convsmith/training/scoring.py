"""Run a network on validation images, and find out which mirrorings leave their labels unchanged."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from convsmith.modules.network import Network
from convsmith.modules.predictor import averaged
from convsmith.tasks import Task
from convsmith.training.hardware import autocast, hardware
from convsmith.training.images import Images

_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "mirror": lambda images: images.flip(3),
    "flip": lambda images: images.flip(2),
    "turn": lambda images: images.transpose(2, 3),
}


@torch.no_grad()
def logits_of(
    network: Network,
    images: Images,
    indices: np.ndarray,
    precision: str = "auto",
    views: Sequence[Sequence[int]] = ((),),
    transform: Callable[[Tensor], Tensor] = lambda images: images,
    pass_share: float = 1.0,
) -> np.ndarray:
    was_training = network.training
    network.eval()
    size = max(1, int(pass_share * hardware().pixels_a_pass) // (images.shape.area * len(views)))
    parts = []
    for part in torch.from_numpy(indices).split(size):
        batch = transform(images[part]).contiguous(memory_format=torch.channels_last)
        with autocast(precision):
            parts.append(averaged(network, batch, views).float())
    network.train(was_training)
    return torch.cat(parts).cpu().numpy()


def symmetries_of(
    network: Network,
    images: Images,
    indices: np.ndarray,
    task: Task,
    truth: np.ndarray,
    logits: np.ndarray,
    pass_share: float,
) -> list[str]:
    """A network that never saw mirrored images does as well on them only if the classes are symmetric.

    Short trials can't show this by training with and without: augmentation pays only later.
    """
    if not task.has_learned(logits, truth, share=0.1):
        return []  # it has learned too little to tell

    def holds(name: str) -> bool:
        changed = logits_of(network, images, indices, transform=_TRANSFORMS[name], pass_share=pass_share)
        return not task.harmed(logits, changed, truth)

    if not holds("mirror"):
        return ["flip"] * holds("flip")
    if not holds("flip"):
        return ["mirror"]
    return ["mirror", "flip"] + ["turn"] * (images.shape.height == images.shape.width and holds("turn"))
