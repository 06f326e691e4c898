"""From an ensemble's logits to the model's outputs: each task's calibration, as the exported model computes it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


class Link(nn.Module):
    """A probability for each class."""

    output_name = "probabilities"

    def __init__(self, about: Mapping[str, Any], classes: int) -> None:
        super().__init__()
        self.columns = classes
        self._keep(offsets=about.get("class_offsets", [0.0] * classes))

    def _keep(self, **constants: Any) -> None:
        for name, values in constants.items():
            self.register_buffer(name, torch.as_tensor(values).float(), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        return (logits + self.offsets).softmax(1)  # type: ignore[operator]


class _Sigmoid(Link):
    def __init__(self, about: Mapping[str, Any], classes: int) -> None:
        super().__init__(about, classes)
        self._keep(gains=about["class_gains"])

    def forward(self, logits: Tensor) -> Tensor:
        return (logits * self.gains + self.offsets).sigmoid()  # type: ignore[operator]


class _Curve(Link):
    """Three broken lines, each a sum of ramps."""

    output_name = "values"

    def __init__(self, about: Mapping[str, Any], classes: int) -> None:
        super().__init__(about, 3)
        curve = about["curve"]
        knots, values, reaches = (
            torch.tensor(curve[key], dtype=torch.double) for key in ("knots", "values", "reaches")
        )
        lines = torch.stack([values, values - reaches, values + reaches])
        self._bounds = curve["bounds"] or (-math.inf, math.inf)
        self._keep(offsets=lines[:, 0], starts=knots[:-1], slopes=1 / knots.diff(), rises=lines.diff())

    def forward(self, logits: Tensor) -> Tensor:
        ramps = ((logits - self.starts) * self.slopes).clamp(0, 1)  # type: ignore[operator]
        values = (ramps[:, None] * self.rises).sum(2) + self.offsets  # type: ignore[operator]
        return values.clamp(*self._bounds) if math.isfinite(self._bounds[0]) else values


def link_for(about: Mapping[str, Any], classes: int) -> Link:
    return {"regression": _Curve, "multilabel": _Sigmoid}.get(about.get("task", ""), Link)(about, classes)
