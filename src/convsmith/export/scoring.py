"""Run an exported model's PyTorch twin on a card, for more images than the CPU has time for."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from convsmith import runtime
from convsmith.core.errors import InputError
from convsmith.export.folder import read_module
from convsmith.export.taps import Tapped
from convsmith.training.hardware import device, hardware
from convsmith.training.images import forget_images

_MOST_IMAGES = 128  # small ones may be enlarged for a backbone


class TwinModel(runtime.Model):
    """It answers as the ONNX file does in float32, with the same rule and flags, on this process's device."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._tapped = Tapped(read_module(self.folder)).to(device())
        self.batch = min(_MOST_IMAGES, max(1, hardware().pixels_a_pass // (self.layout.height * self.layout.width)))

    @torch.no_grad()
    def outputs(self, pixels: np.ndarray, names: Sequence[str]) -> list[np.ndarray]:
        with self._lock, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            probabilities, *values = self._tapped(torch.tensor(pixels, device=device()).float())
        by_name = dict(zip(self._tapped.tapped, values, strict=True))
        return [own.cpu().numpy() for own in (probabilities, *map(by_name.__getitem__, names))]


def on_card(folder: Path, kind: str) -> TwinModel:
    if hardware().name != kind:
        raise InputError(f"--device {kind}: {hardware().fault or 'PyTorch finds no such GPU.'}")
    return TwinModel(folder)


def answers_for(folder: Path, path: Path, rows: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The probabilities and flags for rows of an NHWC .npy file."""
    forget_images()
    return TwinModel(folder).judge_rows(np.load(path, mmap_mode="r"), rows)
