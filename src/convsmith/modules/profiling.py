"""Describe a backbone by building it and counting, on the meta device where nothing is computed.

`python -m convsmith.modules.profiling` writes `core/backbones.json`, the descriptions of the default ones.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from convsmith.core import backbones
from convsmith.core.backbones import Backbone, BlockFacts, Cut, Weights, Work
from convsmith.core.errors import InputError
from convsmith.core.layers import Shape
from convsmith.modules.backbone import Trunk, timm_model, weights_path
from convsmith.modules.subnetwork import blocks_of

# timm's name, and the commit of its repository.
DEFAULT_SOURCES = {
    "dinov2_small": ("vit_small_patch14_dinov2.lvd142m", "4610ca143709d58a633b6397a74412c2c3842454"),
    "resnet18": ("resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
    "mobilenetv3": ("mobilenetv3_large_100.ra_in1k", "96f46a1c52932f27492dff66c72378eb99b443a7"),
    "mobilenetv3_small": ("mobilenetv3_small_100.lamb_in1k", "76b303ec28c466e9df37f4745dfb7aef20ab87ae"),
    "mobilenetv4_small": ("mobilenetv4_conv_small.e2400_r224_in1k", "331fb803779522b685cf942e15f914fb6741c1eb"),
    "dinov2_base": ("vit_base_patch14_dinov2.lvd142m", "4685c99dabffe5affac90bd99dbffd25801ae58d"),
    "convnext_atto": ("convnext_atto.d2_in1k", "435c0a8d02d5b872e90c8cde36887465982cb399"),
    "inception_v3": ("inception_v3.tv_in1k", "393d84cc85c467d8fbc0dc81a65c04e87a32572c"),
}
_HUB = re.compile(r"hf[-_]hub:([^@]+)(?:@(.+))?")
_FILES = ("model.safetensors", "pytorch_model.bin")  # timm reads the second with `weights_only`
_KEPT_SETTINGS = ("input_size", "fixed_input_size", "mean", "std", "num_classes", "first_conv", "classifier")
_SIDE = 224
_TOKENS_A_SIDE = 12  # attention grows faster than the area, so this is amid the sizes that are used


def describe(source: str) -> Backbone | InputError:
    """For `--backbone`. A refusal is returned, so that it reaches the coordinator as one."""
    try:
        weights = _weights_of(source)
        stem = re.sub(r"[^a-z0-9_.]+", "_", re.split(r"[/\\:]", source.rstrip("/\\"))[-1].lower())
        backbone = profile(f"{stem}-{weights.sha256[:6]}", weights)
        _check_fit(backbone)
    except Exception as error:  # timm and the hub raise all kinds
        return InputError(f"--backbone {source}: {' '.join(str(error).split())[:400]}")
    return backbone


def _weights_of(source: str, revision: str | None = None) -> Weights:
    from timm.models import get_pretrained_cfg, is_model

    if Path(source).is_dir():
        file = next((name for name in _FILES if Path(source, name).is_file()), None)
        if not file or not Path(source, "config.json").is_file():
            raise InputError(f"the folder needs timm's config.json, and {' or '.join(_FILES)}")
        weights = _configured(Weights("", source, file), json.loads(Path(source, "config.json").read_text("utf-8")))
    elif match := _HUB.fullmatch(source):
        path = _downloaded(match[1], ("config.json",), match[2])
        weights = _configured(_on_hub(match[1], path.parent.name), json.loads(path.read_text("utf-8")))
    elif is_model(source) and (config := get_pretrained_cfg(source)) and config.hf_hub_id:
        about = {"architecture": source.partition(".")[0], "pretrained_cfg": config.to_dict()}
        weights = _configured(_on_hub(config.hf_hub_id, revision), about)
    else:
        raise InputError("it is not a folder, an hf-hub: id, or the name of a timm model with weights")
    with open(weights_path(weights), "rb") as stream:
        return replace(weights, sha256=hashlib.file_digest(stream, "sha256").hexdigest())


def _downloaded(repository: str, names: tuple[str, ...], revision: str | None) -> Path:
    """The first of these files that the repository has. The name of its folder in the cache is the commit."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(repository, names[0], revision=revision))
    except EntryNotFoundError:
        if len(names) == 1:
            raise
        return _downloaded(repository, names[1:], revision)


def _on_hub(repository: str, revision: str | None) -> Weights:
    path = _downloaded(repository, _FILES, revision)
    return Weights("", repository, path.name, path.parent.name)


def _configured(weights: Weights, config: dict[str, Any]) -> Weights:
    if "architecture" not in config:
        raise InputError("its config.json names no `architecture`, so these are not weights for timm")
    settings = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)} | config.get("pretrained_cfg", config)
    settings |= {key: config[key] for key in ("num_classes",) if key in config}
    return replace(
        weights,
        architecture=config["architecture"],
        licence=settings.get("license") or "unknown",
        model_args={k: v for k, v in config.get("model_args", {}).items() if k not in ("img_size", "dynamic_img_size")},
        pretrained_cfg=json.loads(json.dumps({key: settings[key] for key in _KEPT_SETTINGS if key in settings})),
    )


def profile(name: str, weights: Weights) -> Backbone:
    with torch.device("meta"):
        whole = timm_model(weights)
        backbone = Backbone(
            name,
            weights,
            side=weights.pretrained_cfg["input_size"][-1] if weights.pretrained_cfg.get("fixed_input_size") else _SIDE,
            batch_norm=any(isinstance(module, nn.BatchNorm2d) for module in whole.modules()),
        )
        if hasattr(whole, "num_prefix_tokens") and hasattr(whole, "patch_embed") and hasattr(whole, "blocks"):
            patch, per_token = whole.patch_embed.patch_size[0], whole.embed_dim * (whole.pos_embed is not None)
            backbone = replace(backbone, side=_TOKENS_A_SIDE * patch, smallest_side=patch, patch=patch)
            backbone = replace(backbone, params_per_token=per_token, channels=(whole.embed_dim,))
            depths = [len(whole.blocks) * quarters // 4 for quarters in (2, 3, 4)]
        else:
            channels = tuple(stage["num_chs"] for stage in timm_model(weights, features_only=True).feature_info.info)
            depths, fixed_side = list(range(len(channels)))[-2:], bool(weights.pretrained_cfg.get("fixed_input_size"))
            backbone = replace(backbone, fixed_side=fixed_side, channels=channels)
            backbone = replace(backbone, smallest_side=_smallest_side(backbone, depths[-1]))
        cuts = {depth: _cut(backbone, depth) for depth in depths if depth}
        two_channels = Trunk(backbone, depths[-1], Shape(2, backbone.side, backbone.side), load=False)
        three_channels = Trunk(backbone, depths[-1], Shape(3, backbone.side, backbone.side), load=False)
        blocks = () if backbone.fixed_side or backbone.patch else tuple(_block_facts(backbone))
    per_channel = _params(three_channels) - _params(two_channels)
    return replace(backbone, cuts=cuts, params_per_channel=per_channel, blocks=blocks)


def _block_facts(backbone: Backbone) -> Iterator[BlockFacts]:
    x = torch.empty(1, 3, backbone.side, backbone.side)
    for block in blocks_of(backbone.weights):
        out, features = block.eval()(x)
        parts = block, block.narrowed(8) if block.hidden else block, block.stump()
        stride, residual = round(x.shape[2] / out.shape[2]), isinstance(block.shortcut, nn.Identity)
        yield BlockFacts(stride, block.hidden, residual, features.shape[1], *(_work(part, x)[0] for part in parts))
        x = out


def _work(module: nn.Module, x: torch.Tensor) -> tuple[Work, Any]:
    """With the module's output."""
    written: list[int] = []
    convs = [conv for conv in module.eval().modules() if isinstance(conv, nn.Conv2d)]
    depthwise = (conv for conv in convs if 1 < conv.groups == conv.in_channels)
    hooks = [conv.register_forward_hook(lambda _conv, _inputs, out: written.append(out.numel())) for conv in depthwise]
    with FlopCounterMode(display=False) as counter:
        out = module(x)
    for hook in hooks:
        hook.remove()
    return Work(_params(module), counter.get_total_flops() // 2, sum(written), len(convs)), out


def _params(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _smallest_side(backbone: Backbone, depth: int) -> int:
    trunk = Trunk(backbone, depth, Shape(3, backbone.side, backbone.side), load=False).eval()

    def runs(side: int) -> bool:
        try:
            return trunk(torch.empty(1, 3, side, side)).numel() > 0
        except (RuntimeError, AssertionError):
            return False

    low, high = backbone.smallest_side, backbone.side
    if backbone.fixed_side or runs(low):
        return high if backbone.fixed_side else low
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if runs(middle) else (middle, high)
    return high


def _cut(backbone: Backbone, depth: int) -> Cut:
    trunk = Trunk(backbone, depth, Shape(3, backbone.side, backbone.side), load=False)
    work, features = _work(trunk, torch.empty(1, 3, backbone.side, backbone.side))
    embedding = backbone.params_per_token * _TOKENS_A_SIDE**2
    return Cut(features.shape[1], work.params - embedding, work.macs, work.depthwise_values)


def _check_fit(backbone: Backbone) -> None:
    """timm passes over weights that don't fit the architecture, which would leave a part of the network random."""
    from timm.models import load_state_dict

    with torch.device("meta"):
        whole = timm_model(backbone.weights)
    head = whole.pretrained_cfg.get("classifier") or "head"
    heads = tuple(f"{name}." for name in ([head] if isinstance(head, str) else head))
    stored = {name for name in load_state_dict(weights_path(backbone.weights)) if not name.startswith(heads)}
    missing = {name for name, _ in whole.named_parameters() if not name.startswith(heads)} - stored
    unused = {name for name in stored - whole.state_dict().keys() if re.match(r"(blocks|stages|layers?)[\d.]", name)}
    if missing or unused:
        raise InputError(
            f"its weights don't fit {backbone.weights.architecture}: {min(missing or unused)} is "
            f"{'missing' if missing else 'left over'}. Put the model's arguments under `model_args` in config.json"
        )
    side = backbone.sides[0]
    Trunk(backbone, min(backbone.cuts), Shape(3, side, side), load=True)


if __name__ == "__main__":
    records = [profile(name, _weights_of(*source)).stored() for name, source in DEFAULT_SOURCES.items()]
    lines = ",\n".join(map(json.dumps, records))
    Path(backbones.__file__).with_suffix(".json").write_text(f"[\n{lines}\n]\n", "utf-8")
