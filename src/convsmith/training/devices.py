"""What a worker computes on. Nothing else in training asks which kind it has."""

import os
import warnings
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from convsmith.runtime import CORES
from convsmith.training import int8
from convsmith.training.graphs import START_UP_STEPS, Graphed, Step, on_branches

_MOST_WORKERS_A_CARD = 4  # enough that the card has work while some build their next network
_WORKER_BYTES = 4 * 2**30


class Device:
    """The CPU. Another kind of device overrides what differs."""

    name = "cpu"
    holds_images = False  # in memory of its own, filled all at once
    captures_steps = False  # then the optimiser must keep its state and rates on the device
    fuses_layers = False  # see `fusing`
    trains_depthwise_in_float32 = True  # bfloat16 is slower there
    copies_safely = False  # without waiting: the source may then be freed at once
    needs_checking = False  # see `selfcheck`
    start_up_steps = 0  # a training's first, whose time says nothing about the others'
    pixels_a_pass = 2**17  # in a batch that is only scored
    most_feature_values = 2**27  # of a frozen backbone, which are held in float32
    fitting_speed_up = 1  # for a linear head, against one thread of a processor
    timing_side = 512  # of the matrices by which its speed is measured

    def __init__(self, fault: str = "") -> None:
        self.fault = fault  # why it isn't a card

    def cards(self) -> int:
        return 0

    def share(self, workers: int | None) -> int:
        """Settle how many workers each card has, of these in all or by default."""
        return 0

    def has_bfloat16(self) -> bool:
        return bool(torch.cpu._is_avx512_bf16_supported())  # elsewhere it is emulated, and slower than float32

    def reads_in_int8(self) -> bool:
        """A frozen transformer is then several times as quick as in float32, but no quicker than in bfloat16."""
        return self.name == "cpu" and not self.has_bfloat16() and int8.is_available()

    def bytes_for_images(self, resized: bool) -> int:
        """At their own resolution, the images are as quick to read from the decoded file."""
        return 100 * 2**20 * resized

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """For values on their way to the device."""
        return torch.empty(shape, dtype=dtype)

    def feature_batch(self, area: int) -> int:
        return max(1, self.pixels_a_pass * torch.get_num_threads() // area)

    def synchronise(self) -> None:
        """Wait for the work that is queued."""

    def works(self) -> bool:
        """After some errors, a process can never use its device again."""
        return True

    def accelerated(self, step: Step) -> Step:
        return step

    def side_by_side(self, tasks: Sequence[Callable[[], object]]) -> None:
        """Run tasks that are independent of each other."""
        for task in tasks:
            task()


class Cuda(Device):
    name = "cuda"
    holds_images = True
    copies_safely = True
    captures_steps = True
    fuses_layers = True
    trains_depthwise_in_float32 = False
    start_up_steps = START_UP_STEPS
    pixels_a_pass = 2**21
    most_feature_values = 2**29
    fitting_speed_up = 30
    timing_side = 4096
    _workers = 1

    def cards(self) -> int:
        return torch.cuda.device_count()

    def share(self, workers: int | None) -> int:
        fitting = min(_MOST_WORKERS_A_CARD, CORES // self.cards(), torch.cuda.mem_get_info()[0] // _WORKER_BYTES)
        self._workers = -(-workers // self.cards()) if workers else max(1, fitting)
        return self._workers

    def has_bfloat16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def bytes_for_images(self, resized: bool) -> int:
        """Half of this worker's share, or of what other programs leave it."""
        free, total = torch.cuda.mem_get_info()
        return min(total // self._workers, free + torch.cuda.memory_reserved()) // 2

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)  # torch reuses one only once its copy has ended

    def feature_batch(self, area: int) -> int:
        return max(1, min(256, 2**24 // area))

    def synchronise(self) -> None:
        torch.cuda.synchronize()

    def works(self) -> bool:
        return not _kernel_error()

    def accelerated(self, step: Step) -> Step:
        return Graphed(step)

    def side_by_side(self, tasks: Sequence[Callable[[], object]]) -> None:
        on_branches(tasks)


class Mps(Device):
    """Apple's GPU, which has no float64 and no graphs. It shares the machine's memory, so it gets one worker."""

    name = "mps"
    holds_images = True
    needs_checking = True
    start_up_steps = 2  # it compiles each new shape
    pixels_a_pass = 2**19
    timing_side = 2048

    def cards(self) -> int:
        return 1

    def share(self, workers: int | None) -> int:
        return workers or 1

    def has_bfloat16(self) -> bool:
        return False

    def bytes_for_images(self, resized: bool) -> int:
        return torch.mps.recommended_max_memory() // 4

    def synchronise(self) -> None:
        torch.mps.synchronize()


def _run_kernels() -> None:
    ones = torch.ones(1, 1, 3, 3, device="cuda")
    F.conv2d(ones, ones).item()


def _kernel_error() -> str:
    """Only running one tells: torch counts cards whose driver is too old, and calls those available that it has no code
    for.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            _run_kernels()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
    return ""


def _remedy(error: str) -> str:
    if "not compiled" in error:
        return " Install a build of PyTorch for CUDA."
    if "driver" in error and ("too old" in error or "insufficient" in error):
        return " Update NVIDIA's driver, or install PyTorch's build for CUDA 12.6 (cu126), which takes driver 525."
    if any(words in error for words in ("no kernel image", "ARCH_MISMATCH", "unable to find an engine")):
        return " Install PyTorch's build for this card: CUDA 12.6 (cu126) up to the V100, and CUDA 13 (cu130) after it."
    return ""


def detect() -> Device:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return Device("CUDA_VISIBLE_DEVICES is empty.")
    if torch.backends.mps.is_available():
        return Mps()
    if error := _kernel_error():
        return Device(f"PyTorch {torch.__version__} can't run on the GPU: {error}.{_remedy(error)}")
    return Cuda()
