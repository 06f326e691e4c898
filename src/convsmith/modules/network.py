"""Build the module for an architecture."""

import torch
from safetensors.torch import save
from torch import Tensor, nn

from convsmith.core import layers as L
from convsmith.core.architecture import Architecture
from convsmith.core.work import Problem
from convsmith.modules import blocks
from convsmith.modules.backbone import PretrainedBackbone
from convsmith.modules.basic import Apply, Linear, Resizing, SameConv, Whitening, same_pool
from convsmith.modules.local import LocalBackbone
from convsmith.modules.pooling import Pooling
from convsmith.modules.subnetwork import SubnetworkBackbone
from convsmith.modules.volume import VolumeNetwork


class Network(nn.Module):
    """Standardised NCHW images in, logits out. The trainer resizes beforehand, so it calls `classify`."""

    def __init__(self, architecture: Architecture, problem: Problem, load_pretrained: bool = True) -> None:
        super().__init__()
        self._problem, self._load_pretrained = problem, load_pretrained
        leading = int(isinstance(architecture.layers[0], L.Resize))
        self.resize = self._chain(architecture.layers[:leading], problem.shape)
        self.shape = architecture.input_shape(problem.shape)
        self.layers = self._chain(chain := architecture.layers[leading:], self.shape)
        # How many of the layers make the first learned map, in a network from scratch.
        learned = (count for count, layer in enumerate(chain[:-2], 1) if isinstance(layer, L.Conv))
        self.early = 0 if architecture.backbone or architecture.volume else next(learned, 0)

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.resize(images))

    def classify(self, images: Tensor) -> Tensor:
        return self.layers(images).flatten(1)

    def _chain(self, chain: L.Chain, shape: L.Shape) -> nn.Sequential:
        return nn.Sequential(*map(self._module, chain, L.shapes_along(chain, shape)))

    def _module(self, layer: L.Layer, shape: L.Shape) -> nn.Module:
        out = layer.cost(shape).shape
        match layer:
            case L.Separable(filters, kernel, stride, pool):
                depthwise = SameConv(shape, shape.channels, kernel, stride, bias=False, groups=shape.channels)
                return nn.Sequential(depthwise, self._module(L.Unit(filters, 1, 1, pool), shape.strided(stride)))
            case L.Unit(filters, kernel, stride, pool):
                pooling = [same_pool(shape.strided(stride), pool, pool)] if pool > 1 else []
                conv = SameConv(shape, filters, kernel, stride, bias=False)
                return nn.Sequential(conv, *pooling, nn.BatchNorm2d(filters, momentum=0.3), nn.ReLU(inplace=True))
            case L.Conv(filters, kernel, stride):
                return nn.Sequential(SameConv(shape, filters, kernel, stride), nn.ReLU(inplace=True))
            case L.Whiten(kernel, stride):
                return Whitening(shape, out.channels, kernel, stride)
            case L.Pool(kernel, stride):
                return same_pool(shape, kernel, stride)
            case L.Resize(height, width):
                return nn.Identity() if out == shape else Resizing(shape, height, width)
            case L.GlobalMax():
                return Pooling("max")
            case L.GlobalAvg():
                return Pooling("mean")
            case L.Dropout(rate):
                return nn.Dropout(rate)
            case L.Dense(units):
                return nn.Sequential(Linear(shape.size, units), nn.ReLU())
            case L.Softmax(units):
                return Linear(shape.size, units)
            case L.Subnetwork():
                return SubnetworkBackbone(layer, shape, self._problem, self._load_pretrained)
            case L.Local():
                return LocalBackbone(layer, shape, self._problem, self._load_pretrained)
            case L.Pretrained():
                return PretrainedBackbone(layer, shape, self._problem, self._load_pretrained)
            case L.Cell():
                return blocks.Cell([self._cell_operation(name, shape) for name in layer.operations])
            case L.Residual((body,)):
                return blocks.Residual(self._chain(body, shape), shape.channels, out.channels)
            case L.Parallel(branches):
                return blocks.Parallel([self._chain(branch, shape) for branch in branches])
            case L.Densely(branches):
                inputs = [L.Densely(branches[:count]).cost(shape).shape for count in range(len(branches))]
                return blocks.Densely(map(self._chain, branches, inputs))
            case L.Volume():
                return VolumeNetwork(layer, shape)
            case L.Recurrent((body,), times):
                return blocks.Recurrent([self._chain(body, shape) for _ in range(times)])
        raise ValueError(f"{layer} can't stand inside a network")

    def _cell_operation(self, name: str, shape: L.Shape) -> nn.Module:
        if name.startswith("conv"):
            return self._module(L.Unit(shape.channels, int(name[-1])), shape)
        if name == "pool":
            return nn.AvgPool2d(3, 1, 1, count_include_pad=False)
        return nn.Identity() if name == "skip" else Apply(lambda x: x * 0)


def trained_network(architecture: Architecture, problem: Problem, weights: dict[str, Tensor]) -> Network:
    """A frozen backbone's trial keeps only its head."""
    only_head = bool(architecture.backbone) and not any(".body." in name for name in weights)
    network = Network(architecture, problem, load_pretrained=only_head)
    if weights:
        network.load_state_dict(weights, strict=not only_head)
    return network


def to_bytes(tensors: dict[str, Tensor]) -> bytes:
    # Copied, since safetensors refuses channels-last tensors, and ones that share memory.
    return save({k: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for k, t in tensors.items()})
