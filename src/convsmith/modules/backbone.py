"""A timm model, cut at a depth and pooled to one vector."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from convsmith.core.backbones import BACKBONES, Backbone, Weights
from convsmith.core.layers import Pretrained, Shape
from convsmith.core.work import Problem
from convsmith.modules.basic import per_channel
from convsmith.modules.pooling import Pooling


def weights_path(weights: Weights) -> str:
    from huggingface_hub import hf_hub_download

    if weights.revision is None:
        return os.path.join(weights.source, weights.file)
    return hf_hub_download(weights.source, weights.file, revision=weights.revision)  # if cached, with no request


def timm_model(weights: Weights, load: bool = False, **options: Any) -> Any:
    import timm

    config = {**weights.pretrained_cfg, **({"file": weights_path(weights)} if load else {})}
    return timm.create_model(weights.architecture, load, config, **{**weights.model_args, **options})


class Trunk(nn.Module):
    """Images as the backbone was trained on them in, one vector out."""

    def __init__(self, about: Backbone, depth: int, shape: Shape, load: bool) -> None:
        super().__init__()
        self.is_transformer, self.body = bool(about.patch), body_of(about, (depth,), shape, load)

    def forward(self, images: Tensor) -> Tensor:
        return _features(self.body, self.is_transformer, Pooling("mean"), images)


def body_of(about: Backbone, depths: Sequence[int], shape: Shape, load: bool) -> Any:
    channels = 3 if shape.channels == 1 else shape.channels
    if about.patch:
        body = _transformer(about.weights, load, num_classes=0, in_chans=channels, img_size=tuple(shape[1:]))
        body.blocks = body.blocks[: depths[-1]]
        return body
    body = timm_model(about.weights, load, in_chans=channels, features_only=True, out_indices=list(depths))
    if hasattr(body, "blocks") and "stage" in body.feature_info.info[0]:
        # MobileNet and its kin keep the stages past the cut.
        body.blocks = body.blocks[: body.feature_info.get("stage")[-1]]
    return body


def maps_of(body: Any, images: Tensor) -> list[Tensor]:
    """A CNN's, as NCHW."""
    channels_last = getattr(body, "output_fmt", None) == "NHWC"
    return [maps.permute(0, 3, 1, 2) if channels_last else maps for maps in body(images)]


def _features(body: Any, transformer: bool, pooling: Pooling, images: Tensor) -> Tensor:
    if not transformer:
        return pooling(maps_of(body, images)[0])  # type: ignore[no-any-return]
    tokens = body.forward_features(images)
    mean = pooling(tokens[:, body.num_prefix_tokens :])
    return torch.cat([tokens[:, 0, :, None, None], mean], 1) if body.cls_token is not None else mean


def _transformer(weights: Weights, load: bool, **options: Any) -> Any:
    """timm's own initialisation takes seconds, and stored weights replace it anyway."""
    plain = weights.architecture.startswith("vit_")
    model = timm_model(weights, load, **options, **({"weight_init": "skip"} if plain else {}))
    if plain and not load:
        for weight in model.parameters():  # some are left as the memory was, which may hold NaN
            weight.data.nan_to_num_(0, 0, 0).clamp_(-1, 1)
    return model


class Inheriting(nn.Module):
    """A module with pretrained weights, which takes images as we standardise them."""

    gain: Tensor
    offset: Tensor

    def __init__(self, about: Backbone, shape: Shape, problem: Problem) -> None:
        super().__init__()
        self.is_transformer = bool(about.patch)
        channels = 3 if shape.channels == 1 else shape.channels
        gain, offset = torch.ones(channels), torch.zeros(channels)
        if problem.eight_bit and shape.channels in (1, 3):  # from our scaling to the one it was trained with
            mean, std = (255 * torch.tensor(about.weights.pretrained_cfg[key]) for key in ("mean", "std"))
            gain, offset = torch.tensor(problem.std) / std, (torch.tensor(problem.mean) - mean) / std
        self.register_buffer("gain", gain[:, None, None], persistent=False)
        self.register_buffer("offset", offset[:, None, None], persistent=False)

    def rescaled(self, images: Tensor) -> Tensor:
        return per_channel(images, self.gain, self.offset)

    def unfreeze(self, share: float) -> None:
        """Train only the last share of the weight tensors."""
        weights = list(self.parameters())
        for place, weight in enumerate(weights):
            weight.requires_grad_(place >= (1 - share) * len(weights))


class PretrainedBackbone(Inheriting):
    def __init__(self, layer: Pretrained, shape: Shape, problem: Problem, load: bool) -> None:
        about = BACKBONES[layer.name]
        super().__init__(about, shape, problem)
        self.body, self.pooling = body_of(about, (layer.depth,), shape, load), Pooling("mean")
        if about.patch:
            column = about.cuts[layer.depth].features - self.body.embed_dim
            self.pooling = Pooling("mean", column, (shape.height // about.patch, shape.width // about.patch))

    def forward(self, images: Tensor) -> Tensor:
        return _features(self.body, self.is_transformer, self.pooling, self.rescaled(images))
