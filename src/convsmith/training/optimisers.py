"""Adam, and Muon for convolution filters, behind one step whose rate is a tensor on the device."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from convsmith.core.recipe import Recipe
from convsmith.modules.backbone import Inheriting
from convsmith.training.hardware import device, hardware, number_type

_MOMENTUM = 0.6
_ADAM_SHARE = 1 / 24  # of Muon's rate, for the weights that Muon doesn't train


def orthogonalised(matrix: Tensor) -> Tensor:
    """Roughly the nearest matrix with all singular values 1: three Newton-Schulz steps (Jordan et al. 2024)."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class Optimiser:
    """`torch.optim.Muon` takes only 2-D weights, and computes in bfloat16 even where that is slow."""

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        muon = recipe.optimiser == "muon"
        self._filters = [weight for weight in weights if muon and weight.ndim == 4]
        self._momenta = [torch.zeros_like(weight) for weight in self._filters]
        self._quick = number_type(recipe.precision)
        pretrained = {
            weight for part in network.modules() if isinstance(part, Inheriting) for weight in part.parameters()
        }
        groups: dict[float, list[Tensor]] = {}
        for weight in weights:
            boost = recipe.head_boost if pretrained and weight not in pretrained else 1.0
            if not muon:
                groups.setdefault(boost, []).append(weight)
            elif weight.ndim < 4:  # Adam moves every input's weight alike, so a wide layer needs a lower rate
                inputs = weight.shape[1] if weight.ndim == 2 else 1
                groups.setdefault(boost * _ADAM_SHARE * min(1.0, math.sqrt(256 / inputs)), []).append(weight)
        # One tensor holds all rates, so that a captured graph sees them change.
        self._peaks = recipe.rate * torch.tensor([1.0, *groups], device=device())
        self._rates = self._peaks.clone()
        settings: list[dict[str, Any]] = [
            {"params": group, "lr": self._rates[place]} for place, group in enumerate(groups.values(), 1)
        ]
        self._adam = (torch.optim.Adam if recipe.optimiser == "adam" else torch.optim.AdamW)(
            settings,
            betas=recipe.betas,
            eps=recipe.adam_epsilon,
            weight_decay=recipe.weight_decay,
            fused=True,
            capturable=hardware().captures_steps,
        )
        self._weights = weights

    def scale_rate(self, factor: float) -> None:
        torch.mul(self._peaks, factor, out=self._rates)

    def step(self) -> None:
        muon = [partial(self._muon_step, *pair) for pair in zip(self._filters, self._momenta, strict=True)]
        hardware().side_by_side([self._adam.step, *muon])
        for weight in self._weights:
            weight.grad = None

    @torch.no_grad()
    def _muon_step(self, weight: Tensor, momentum: Tensor) -> None:
        assert weight.grad is not None
        torch.add(weight.grad, momentum, alpha=_MOMENTUM, out=momentum)
        # Channels last, as they lie in memory, so that nothing is copied.
        ahead = weight.grad.add_(momentum, alpha=_MOMENTUM).permute(0, 2, 3, 1)
        update = orthogonalised(ahead.flatten(1).to(self._quick)).reshape(ahead.shape).permute(0, 3, 1, 2)
        weight.mul_(math.sqrt(len(weight)) / weight.norm()).addcmul_(update, self._rates[0], value=-1)

    def state(self) -> dict[str, Tensor]:
        tensors = {f"muon/{place}": momentum for place, momentum in enumerate(self._momenta)}
        for place, weight in enumerate(self._weights):
            tensors |= {f"adam/{place}/{name}": value for name, value in self._adam.state.get(weight, {}).items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for key, value in tensors.items():
            kind, place, *name = key.split("/")
            if kind == "muon":
                self._momenta[int(place)].copy_(value)
            else:  # fused Adam needs its state laid out as the weight is
                weight = self._weights[int(place)]
                like = value.to(device()) if name == ["step"] else torch.empty_like(weight).copy_(value)
                self._adam.state[weight][name[0]] = like
