"""A timm model, cut at a depth and pooled to one vector."""

from typing import Any

import torch
from torch import Tensor, nn

from convsmith.core.backbones import BACKBONES, WEIGHTS_FILE
from convsmith.core.layers import Pretrained, Shape
from convsmith.core.work import Problem


class Backbone(nn.Module):
    gain: Tensor
    offset: Tensor

    def __init__(self, layer: Pretrained, shape: Shape, problem: Problem, load: bool) -> None:
        import timm

        super().__init__()
        about = BACKBONES[layer.name]
        options: dict[str, Any] = {"pretrained": load, "in_chans": 3 if shape.channels == 1 else shape.channels}
        if load:
            options["pretrained_cfg_overlay"] = {"file": _weights_path(about.repository)}
        self._transformer = bool(about.patch)
        self.body: Any
        if self._transformer:
            options["weight_init"] = "skip"  # it takes seconds, and stored weights replace it anyway
            self.body = timm.create_model(about.timm_name, num_classes=0, img_size=tuple(shape[1:]), **options)
            self.body.blocks = self.body.blocks[: layer.depth]
        else:
            self.body = timm.create_model(about.timm_name, features_only=True, out_indices=[layer.depth], **options)
            if hasattr(self.body, "blocks"):  # MobileNet keeps the stages past the cut
                self.body.blocks = self.body.blocks[: self.body.feature_info.get("stage")[0]]
        gain, offset = torch.ones(options["in_chans"]), torch.zeros(options["in_chans"])
        if problem.eight_bit and shape.channels in (1, 3):  # from our scaling to the one it was trained with
            mean, std = (255 * torch.tensor(self.body.pretrained_cfg[key]) for key in ("mean", "std"))
            gain, offset = torch.tensor(problem.std) / std, (torch.tensor(problem.mean) - mean) / std
        self.register_buffer("gain", gain[:, None, None], persistent=False)
        self.register_buffer("offset", offset[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        images = images * self.gain + self.offset
        if not self._transformer:
            return self.body(images)[0].mean((2, 3), keepdim=True)
        tokens = self.body.forward_features(images)
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)[..., None, None]

    def unfreeze(self, share: float) -> None:
        """Train only the last share of the weight tensors."""
        weights = list(self.parameters())
        for place, weight in enumerate(weights):
            weight.requires_grad_(place >= (1 - share) * len(weights))


def _weights_path(repository: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, WEIGHTS_FILE)
    return cached if isinstance(cached, str) else hf_hub_download(repository, WEIGHTS_FILE)
