"""What a worker computes on. Nothing else in training asks which kind it has."""

from collections.abc import Callable

import torch
from torch import Tensor

from convsmith.training.graphs import Graphed

Step = Callable[[Tensor], None]


class Device:
    """The CPU. Another kind of device overrides what differs."""

    name = "cpu"
    holds_images = False  # in memory of its own, filled all at once
    captures_steps = False  # then the optimiser must keep its state and rates on the device
    pixels_a_pass = 2**17  # in a batch that is only scored
    timing_batch, timing_side = 32, 512  # of the work by which its speed is measured

    def cards(self) -> int:
        return 0

    def has_bfloat16(self) -> bool:
        return bool(torch.cpu._is_avx512_bf16_supported())  # elsewhere it is emulated, and slower than float32

    def bytes_for_images(self, resized: bool) -> int:
        """For each resolution. At their own, the images are as quick to read from the decoded file."""
        return 100 * 2**20 * resized

    def feature_batch(self, area: int) -> int:
        return max(4, self.pixels_a_pass * torch.get_num_threads() // area)

    def synchronise(self) -> None:
        """Wait for the work that is queued."""

    def accelerated(self, step: Step) -> Step:
        """For a training step whose images the device holds."""
        return step


class Cuda(Device):
    name = "cuda"
    holds_images = True
    captures_steps = True
    pixels_a_pass = 2**21
    timing_batch, timing_side = 512, 4096

    def cards(self) -> int:
        return torch.cuda.device_count()

    def has_bfloat16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def bytes_for_images(self, resized: bool) -> int:
        return torch.cuda.mem_get_info()[0] // 16

    def feature_batch(self, area: int) -> int:
        return 256

    def synchronise(self) -> None:
        torch.cuda.synchronize()

    def accelerated(self, step: Step) -> Step:
        return Graphed(step)


def detect() -> Device:
    return Cuda() if torch.cuda.is_available() else Device()
