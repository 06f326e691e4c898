"""A pretrained CNN as a row of blocks, each of which can be narrowed or skipped."""

import copy
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from convsmith.core.backbones import BACKBONES, Weights
from convsmith.core.layers import Shape, Subnetwork
from convsmith.core.work import Problem
from convsmith.modules.backbone import Inheriting, timm_model
from convsmith.modules.folding import FixedNormRow
from convsmith.modules.pooling import Pooling

# timm's blocks that run their parts in the order in which they list them.
_MOBILE_BLOCKS = ("ConvBnAct", "DepthwiseSeparableConv", "InvertedResidual", "UniversalInvertedResidual")
_RESNET_BLOCKS = ("BasicBlock", "Bottleneck")
_FEWEST_IMAGES, _PLACES = 12, 4096  # on which a narrowed block is fitted; a larger map needs fewer images
_RIDGE = 1e-3  # of a channel's mean variance


class Block(nn.Module):
    """`expand` makes the hidden channels, `mix` keeps their number, and `project` makes the output."""

    def __init__(self, parts: Sequence[nn.Module], shortcut: nn.Module | None = None, after: nn.Module | None = None):
        super().__init__()
        layers = list(chain.from_iterable(map(_plain_layers, parts)))
        convs = [place for place, layer in enumerate(layers) if isinstance(layer, nn.Conv2d)]
        dense = [place for place in convs if layers[place].groups == 1]
        first = last = len(layers)
        if len(dense) > 1 and dense[-1] == convs[-1]:
            last = dense[-1]
            first = next(p for p in range(dense[-2] + 1, last + 1) if p in convs or _is_gate(layers[p]))
        self.expand, self.mix, self.project = (
            FixedNormRow(*part) for part in (layers[:first], layers[first:last], layers[last:])
        )
        self.shortcut, self.after = shortcut, after

    @property
    def hidden(self) -> int:
        """0 if it can't be narrowed."""
        return self.project[0].in_channels if self.project else 0  # type: ignore[return-value]

    @property
    def shows_its_input(self) -> bool:
        """A ResNet's features lie between its blocks, and a MobileNet's in their wide middles."""
        return self.after is not None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Its output, and its features."""
        hidden = self.expand(x)
        out = self.project(self.mix(hidden))
        out = out if self.shortcut is None else out + self.shortcut(x)
        return (out, hidden) if self.after is None else (self.after(out), x)

    def stump(self) -> "Block":
        """Only what its features need."""
        return Block([] if self.shows_its_input else list(self.expand))

    def unstrided(self) -> "Block":
        block = copy.deepcopy(self)
        first = next(m for m in block.modules() if isinstance(m, nn.Conv2d) and m.stride != (1, 1))
        for conv in (first, *(block.shortcut.modules() if block.shortcut is not None else ())):
            if isinstance(conv, nn.Conv2d):
                conv.stride = (1, 1)
        return block

    def folded(self) -> "Block":
        """A copy for inference, with each batch norm inside its convolution."""
        block = copy.deepcopy(self).eval()
        for row in (module for module in block.modules() if isinstance(module, nn.Sequential)):
            for place in reversed(range(1, len(row))):
                conv, norm = row[place - 1], row[place]
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    row[place - 1] = fuse_conv_bn_eval(conv, norm)
                    del row[place]
        return block

    @torch.no_grad()
    def narrowed(self, hidden: int, inputs: Tensor | None = None) -> "Block":
        """Given sample inputs, it keeps the channels that matter most on them, and what read the others now reads
        their least-squares estimates (after He et al. 2017). Otherwise only its shapes mean anything.
        """
        block, whole = copy.deepcopy(self).eval(), None
        keep = torch.arange(hidden)
        if inputs is not None:
            inputs = inputs[: max(_FEWEST_IMAGES, _PLACES // inputs[0, 0].numel())]
            whole = block._hidden_maps(inputs)
            keep = _most_useful(whole[-1], block.project[0], block.project[1], hidden)
        start = max(place for place, layer in enumerate(block.expand) if isinstance(layer, nn.Conv2d))
        for layer in (*block.expand[start:], *block.mix):
            _keep_outputs(layer.conv_expand if _is_gate(layer) else layer, keep)
        readers: list[Any] = [layer.conv_reduce for layer in block.mix if _is_gate(layer)] + [block.project[0]]
        weights = [reader.weight.data for reader in readers]
        for reader, weight in zip(readers, weights, strict=True):
            reader.weight, reader.in_channels = nn.Parameter(weight[:, keep].clone()), hidden
        for place, (reader, weight) in enumerate(zip(readers, weights, strict=True)):
            if inputs is not None and whole is not None:
                mixing, offset = _least_squares(block._hidden_maps(inputs)[place], whole[place])
                reader.weight.copy_(torch.einsum("ohyx,kh->okyx", weight, mixing))
                shift = weight.sum((2, 3)) @ offset
                if reader.bias is not None:
                    reader.bias += shift
                else:
                    block.project[1].running_mean -= shift  # type: ignore[operator]
        return block

    def _hidden_maps(self, x: Tensor) -> list[Tensor]:
        """What each gate reads, and last what the projection does."""
        maps, x = [], self.expand(x)
        for layer in self.mix:
            maps += [x] * _is_gate(layer)
            x = layer(x)
        return [*maps, x]


def _is_gate(layer: nn.Module) -> bool:
    """Squeeze-and-excitation."""
    return hasattr(layer, "conv_reduce")


def _plain_layers(module: Any) -> Iterator[nn.Module]:
    """timm's norms hold their activations."""
    if isinstance(module, nn.BatchNorm2d):
        norm = nn.BatchNorm2d(module.num_features, module.eps)
        norm.load_state_dict(module.state_dict(), assign=True)
        yield norm
    elif _is_gate(module) or not (list(module.children()) or isinstance(module, nn.Identity)):
        yield module
        return
    for child in module.children():
        yield from _plain_layers(child)


def _rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


def _most_useful(maps: Tensor, conv: Any, norm: Any, count: int) -> Tensor:
    """Pivoted Cholesky: each next channel is the one that those before it explain least of, by its effect."""
    effect = (conv.weight * (norm.weight / (norm.running_var + norm.eps).sqrt())[:, None, None, None]).square()
    covariance = torch.cov((_rows(maps) * effect.sum((0, 2, 3)).sqrt()).T).double()
    factor, left, chosen = covariance.new_zeros(count, len(covariance)), covariance.diag().clone(), []
    for step in range(count):
        chosen.append(best := int(left.argmax()))
        factor[step] = (covariance[best] - factor[:step, best] @ factor[:step]) / left[best].clamp(min=1e-12).sqrt()
        left -= factor[step].square()
        left[best] = -torch.inf
    return torch.tensor(sorted(chosen))


def _least_squares(given: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix and the offset that best make one map's channels from another's."""
    x, y = _rows(given), _rows(wanted)
    centred = x - x.mean(0)
    gram = (centred.T @ centred).double()
    ridge = (_RIDGE * gram.diag().mean() + 1e-9) * torch.eye(len(gram), device=gram.device)
    mixing = torch.linalg.solve(gram + ridge, (centred.T @ y).double()).float()
    return mixing, y.mean(0) - x.mean(0) @ mixing


def _keep_outputs(layer: Any, keep: Tensor) -> None:
    for name, tensor in [*layer.named_parameters(), *layer.named_buffers()]:
        if tensor.ndim:
            kept = tensor.data[keep].clone()
            setattr(layer, name, nn.Parameter(kept) if isinstance(tensor, nn.Parameter) else kept)
    if isinstance(layer, nn.BatchNorm2d):
        layer.num_features = len(keep)
    elif isinstance(layer, nn.Conv2d):
        layer.out_channels = len(keep)
        if layer.groups > 1:
            layer.in_channels = layer.groups = len(keep)


def blocks_of(weights: Weights, channels: int = 3, load: bool = False) -> list[Block]:
    """The stem comes first. None, for a kind of network that isn't known."""
    model = timm_model(weights, load, in_chans=3 if channels == 1 else channels, num_classes=0)
    if hasattr(model, "conv_stem") and hasattr(model, "bn1"):
        parts = list(chain.from_iterable(model.blocks))
        if all(type(part).__name__ in _MOBILE_BLOCKS for part in parts):
            blocks = [Block(list(part.children()), nn.Identity() if part.has_skip else None) for part in parts]
            return [Block([nn.Sequential(model.conv_stem, model.bn1)]), *blocks]
    elif hasattr(model, "layer4") and isinstance(getattr(model, "conv1", None), nn.Conv2d):
        parts = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
        if all(type(part).__name__ in _RESNET_BLOCKS and part.se is None for part in parts):
            stem = Block([model.conv1, model.bn1, model.act1, model.maxpool])
            return [stem, *map(_resnet_block, parts), Block([], after=nn.Identity())]
    return []


def _resnet_block(block: Any) -> Block:
    *parts, after = (part for name, part in block.named_children() if name != "downsample")
    return Block(parts, block.downsample or nn.Identity(), after)


class SubnetworkBackbone(Inheriting):
    """`norm` standardises its features for healing, and is otherwise left as the identity."""

    def __init__(self, layer: Subnetwork, shape: Shape, problem: Problem, load: bool) -> None:
        super().__init__(BACKBONES[layer.name], shape, problem)
        self._layer = layer
        self._whole = blocks_of(BACKBONES[layer.name].weights, shape.channels, load)[: layer.depth + 1]
        self.body = nn.ModuleList(edited(self._whole[step.block], step) for step in layer.steps)
        self.norm = nn.BatchNorm2d(layer.cost(shape).shape.channels, eps=1e-12, affine=False)
        columns = accumulate(layer.tap_channels[:-1], initial=0)
        self.poolings = nn.ModuleList(Pooling(layer.pooling, column) for column in columns)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        x, taps = self.rescaled(images), list[Tensor]()
        for block, step in zip(self.body, self._layer.steps, strict=True):
            x, features = block(x)
            taps += [self.poolings[len(taps)](features)] if step.tapped else []
        return self.norm(torch.cat(taps, 1) if len(taps) > 1 else taps[0])

    def unfreeze(self, share: float) -> None:
        """In whole blocks."""
        self.body[: round((1 - share) * len(self.body))].requires_grad_(False)
        for row in self.modules():
            if isinstance(row, FixedNormRow):
                row.freeze_wide_depthwise()

    def train(self, mode: bool = True) -> Self:
        """Its statistics stay as they were inherited. A batch's would undo the fit of the blocks and the head."""
        super().train(False)
        for row in self.modules():
            row.training = mode and isinstance(row, FixedNormRow)
        return self

    def fold(self) -> None:
        """It then runs faster, but can't be trained or stored."""
        self.body = nn.ModuleList(block.folded() for block in self.body)  # type: ignore[operator]

    def inherit(self, images: Tensor) -> None:
        """Fit the narrowed blocks to these images. They must come before the module is moved to a device."""
        if any(step.hidden for step in self._layer.steps):
            inputs = block_inputs(self._whole, self.rescaled(images))
            blocks = (edited(self._whole[step.block], step, inputs[step.block]) for step in self._layer.steps)
            self.body = nn.ModuleList(blocks).eval()


def edited(block: Block, step: Subnetwork.Step, inputs: Tensor | None = None) -> Block:
    if step.last:
        return block.stump()
    block = block.narrowed(step.hidden, inputs) if step.hidden else block
    return block.unstrided() if step.unstrided else block


@torch.no_grad()
def block_inputs(blocks: Sequence[Block], images: Tensor) -> list[Tensor]:
    inputs = [images]
    for block in blocks[:-1]:
        inputs.append(block.folded()(inputs[-1])[0])
    return inputs
