"""The training data as batches on the device, standardised and at a network's resolution."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from convsmith.core.layers import Shape
from convsmith.core.work import Problem, TrainingData
from convsmith.modules.basic import Resizing
from convsmith.modules.predictor import Standardise
from convsmith.training.hardware import device, hardware

_CHUNK_VALUES = 2**21


class Images:
    """Indexed by position in the training data. They stream from the decoded file, unless keeping them saves work."""

    def __init__(self, path: str, rows: np.ndarray, problem: Problem, shape: Shape) -> None:
        self.shape, self._rows = shape, rows
        self._pixels = np.asarray(np.load(path, mmap_mode="r"))
        self._standardise = Standardise(problem).to(device())
        self._resize = Resizing(problem.shape, *shape[1:]).to(device()) if shape != problem.shape else None
        self._chunk = max(1, _CHUNK_VALUES // max(problem.shape.size, shape.size))
        room = hardware().bytes_for_images(resized=shape.area < problem.shape.area)
        self._held: Tensor | None = None
        if 2 * len(rows) * shape.size <= room:
            self._held = torch.empty(len(rows), *shape[1:], shape.channels, dtype=torch.float16, device=device())
            self._missing = np.ones(len(rows), bool)
            if hardware().holds_images:
                self._hold(np.arange(len(rows)))

    @property
    def on_card(self) -> bool:
        return self._held is not None and hardware().holds_images

    def __getitem__(self, indices: Tensor) -> Tensor:
        if self._held is None:
            parts = list(self._read(indices.cpu().numpy()))
            images = parts[0] if len(parts) == 1 else torch.cat(parts)
            return images.contiguous(memory_format=torch.channels_last)
        if not self.on_card:  # filled as needed, so that a short trial reads only what it uses
            self._hold(np.unique(indices.numpy()[self._missing[indices.numpy()]]))
        return self._held[indices].float().permute(0, 3, 1, 2)

    def _hold(self, indices: np.ndarray) -> None:
        assert self._held is not None
        for start, images in zip(range(0, len(indices), self._chunk), self._read(indices), strict=True):
            part = torch.from_numpy(indices[start : start + self._chunk]).to(device())
            self._held[part] = images.permute(0, 2, 3, 1).clamp(-6e4, 6e4).half()
        self._missing[indices] = False

    def _read(self, indices: np.ndarray) -> Iterator[Tensor]:
        for start in range(0, len(indices), self._chunk):
            levels = torch.from_numpy(self._pixels[self._rows[indices[start : start + self._chunk]]])
            images = self._standardise(levels.to(device()).float())
            yield self._resize(images) if self._resize else images


@lru_cache(maxsize=2)
def _kept(path: str, rows: bytes, problem: Problem, shape: Shape) -> Images:
    return Images(path, np.frombuffer(rows, np.int64), problem, shape)


def images_of(data: TrainingData, shape: Shape) -> Images:
    return _kept(data.path, data.rows.astype(np.int64).tobytes(), data.problem, shape)
