"""Run a network on validation images, and find out which mirrorings leave their classes unchanged."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from convsmith import metrics
from convsmith.modules.network import Network
from convsmith.modules.predictor import averaged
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
    network: Network, images: Images, indices: np.ndarray, labels: np.ndarray, logits: np.ndarray, pass_share: float
) -> list[str]:
    """A network that never saw mirrored images does as well on them only if the classes are symmetric.

    Short trials can't show this by training with and without: augmentation pays only later.
    """
    right = logits.argmax(1) == labels
    chance = 1 / len(np.unique(labels))
    if metrics.score(logits, labels, "balanced_accuracy") < chance + 0.1 * (1 - chance):
        return []  # it has learned too little to tell

    def holds(name: str) -> bool:
        changed = logits_of(network, images, indices, transform=_TRANSFORMS[name], pass_share=pass_share)
        return not harmed(right, changed.argmax(1) == labels, labels)

    if not holds("mirror"):
        return ["flip"] * holds("flip")
    if not holds("flip"):
        return ["mirror"]
    return ["mirror", "flip"] + ["turn"] * (images.shape.height == images.shape.width and holds("turn"))


def harmed(before: np.ndarray, after: np.ndarray, labels: np.ndarray) -> bool:
    """McNemar's test on the whole, and on each class, since one pair of classes may be mirror images."""
    lost, gained = np.bincount(labels, before & ~after), np.bincount(labels, after & ~before)
    overall = lost.sum() - gained.sum() > max(2.3 * np.sqrt(lost.sum() + gained.sum()), 0.03 * before.sum())
    class_loss = lost - gained
    most_of_a_class = (class_loss > 0.6 * np.bincount(labels, before)) & (class_loss > 2.6 * np.sqrt(lost + gained))
    return bool(overall or most_of_a_class.any())
