"""The training data as batches on the device, standardised and at a network's resolution."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from convsmith.core.layers import Shape
from convsmith.core.work import Problem, TrainingData
from convsmith.modules.basic import Resizing
from convsmith.modules.predictor import Standardise
from convsmith.training.hardware import device, hardware

_CHUNK_VALUES = 2**21
_UPLOAD_SPEED = 1e9  # bytes a second, from the decoded file
_KEPT_RESOLUTIONS = 2
_LARGE_IMAGE_BYTES = 200_000


class Images:
    """Indexed by position in the training data. They stream from the decoded file, unless keeping them saves work."""

    def __init__(self, path: str, rows: np.ndarray, problem: Problem, shape: Shape) -> None:
        self.shape, self._rows, self._path = shape, rows, path
        self._pixels = np.asarray(np.load(path, mmap_mode="r"))
        self._level_type = torch.from_numpy(np.empty(0, self._pixels.dtype)).dtype
        self._standardise = Standardise(problem).to(device())
        # Black and white, standardised. Levels of no plain scale are taken to lie within three deviations.
        mean, std = (torch.tensor(values)[:, None, None] for values in (problem.mean, problem.std))
        ends = (0 * mean, 255 + 0 * mean) if problem.eight_bit else (mean - 3 * std, mean + 3 * std)
        self.extremes = ((torch.stack(ends) - mean) / std).to(device())
        self._resize = Resizing(problem.shape, *shape[1:]).to(device()) if shape != problem.shape else None
        self._chunk = max(1, _CHUNK_VALUES // max(problem.shape.size, shape.size))
        self._bytes, self._shrunk = 2 * len(rows) * shape.size, shape.area < problem.shape.area
        self._held: Tensor | None = None
        if not hardware().holds_images and self._bytes <= hardware().bytes_for_images(self._shrunk):
            self._make_room()

    @property
    def streams_to_card(self) -> bool:
        return self._held is None and hardware().holds_images

    def upload(self, seconds: float) -> None:
        """Put them all on the card, if there is room and it takes no longer than this."""
        if not self.streams_to_card or len(self._rows) * self._pixels[0].nbytes > seconds * _UPLOAD_SPEED:
            return
        if self._bytes <= (room := hardware().bytes_for_images(self._shrunk)):
            for other in _kept.values():
                if self._bytes + other._bytes > room:
                    other._held = None
            self._make_room()
            self._hold(np.arange(len(self._rows)))
            hardware().synchronise()

    def __getitem__(self, indices: Tensor) -> Tensor:
        if self._held is None:
            parts = list(self._read(indices.numpy()))
            return parts[0] if len(parts) == 1 else torch.cat(parts)
        if not hardware().holds_images:  # filled as needed, so that a short trial reads only what it uses
            self._hold(np.unique(indices.numpy()[self._missing[indices.numpy()]]))
        return self._held[indices].float().permute(0, 3, 1, 2)

    def levels(self, indices: np.ndarray) -> Tensor:
        """As decoded, on the device. It doesn't wait for the copy, so the next batch is read while this one trains."""
        buffer = hardware().host_buffer((len(indices), *self._pixels.shape[1:]), self._level_type)
        # What a mapping has read counts as the process's memory for as long as the mapping lasts.
        pixels = np.load(self._path, mmap_mode="r") if self._pixels[0].nbytes > _LARGE_IMAGE_BYTES else self._pixels
        pixels.take(self._rows[indices], 0, buffer.numpy(), "clip")  # the default mode copies twice
        return buffer.to(device(), non_blocking=hardware().copies_safely)

    def prepared(self, levels: Tensor) -> Tensor:
        planes = levels.permute(0, 3, 1, 2)
        if not self._resize:
            return self._standardise(planes.float())
        planes = planes.to(torch.float32, memory_format=torch.contiguous_format)
        # The two commute, so the scaling goes where there are fewer pixels.
        return self._standardise(self._resize(planes)) if self._shrunk else self._resize(self._standardise(planes))

    def _make_room(self) -> None:
        size = (len(self._rows), *self.shape[1:], self.shape.channels)
        self._held = torch.empty(size, dtype=torch.float16, device=device())
        self._missing = np.ones(len(self._rows), bool)

    def _hold(self, indices: np.ndarray) -> None:
        assert self._held is not None
        places = torch.from_numpy(indices).to(device())
        for start, images in zip(range(0, len(indices), self._chunk), self._read(indices), strict=True):
            self._held[places[start : start + self._chunk]] = images.permute(0, 2, 3, 1).clamp(-6e4, 6e4).half()
        self._missing[indices] = False

    def _read(self, indices: np.ndarray) -> Iterator[Tensor]:
        for start in range(0, len(indices), self._chunk):
            yield self.prepared(self.levels(indices[start : start + self._chunk]))


_kept: dict[object, Images] = {}  # the last used comes last


def images_of(data: TrainingData, shape: Shape) -> Images:
    data = data.source_for(shape)
    key = data.path, data.rows.tobytes(), data.problem, shape
    images = _kept.pop(key, None)
    while len(_kept) >= _KEPT_RESOLUTIONS:
        del _kept[next(iter(_kept))]
    _kept[key] = images or Images(data.path, data.rows, data.problem, shape)
    return _kept[key]


def forget_images() -> None:
    _kept.clear()
