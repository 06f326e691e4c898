"""Whether a device that fails in silence, as Apple's can, computes what the CPU does, and is quicker."""

import copy
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.core.work import DeviceError, Problem
from convsmith.modules.network import Network
from convsmith.runtime import CORES
from convsmith.training.hardware import device

_NETWORK = "Resize(48,48) Unit(32,3,1,2) Residual(Separable(32,5)) Unit(64,3,2) Unit(128,3,1,2) GlobalMax Softmax(4)"
_TOLERANCE = 0.05  # of a gradient's size: rounding can move a maximum to another pixel


def _gradients(network: nn.Module, images: Tensor, grid: Tensor) -> tuple[list[Tensor], float]:
    """And the least time that they took."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        warped = F.grid_sample(images, grid, "bilinear", "reflection", align_corners=False)
        logits = network(warped.contiguous(memory_format=torch.channels_last))
        loss = F.cross_entropy(logits, torch.arange(len(images), device=images.device) % 4)
        gradients = [gradient.cpu() for gradient in torch.autograd.grad(loss, list(network.parameters()))]
        times.append(time.perf_counter() - began)
    return gradients, min(times)


def check_against_cpu(must_be_quicker: bool) -> None:
    torch.manual_seed(0)
    network = Network(Architecture.parse(_NETWORK), Problem(Shape(3, 64, 64), 4))
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    given = torch.randn(64, 3, 64, 64), 1.2 * F.affine_grid(torch.eye(2, 3).expand(64, 2, 3), [64, 3, 64, 64], False)
    threads = torch.get_num_threads()
    torch.set_num_threads(CORES)
    expected, on_cpu = _gradients(network, *given)
    torch.set_num_threads(threads)
    found, on_device = _gradients(copy.deepcopy(network).to(device()), *(tensor.to(device()) for tensor in given))
    if not all((a - b).norm() <= _TOLERANCE * b.norm() + 1e-5 for a, b in zip(found, expected, strict=True)):
        raise DeviceError(f"The GPU's gradients differ from the CPU's in PyTorch {torch.__version__}.")
    if must_be_quicker and on_device >= on_cpu:
        raise DeviceError(f"The GPU is no quicker: a step takes {on_device / on_cpu:.1f} times as long on it.")
