"""The values inside model.onnx from which heat maps and familiarity are worked out.

They keep their names in the file, but aren't among its outputs: OpenCV would answer with the wrong one.
"""

from typing import Any

from torch import Tensor, nn

from convsmith.modules.network import Network
from convsmith.modules.pooling import Pooling
from convsmith.modules.predictor import Predictor
from convsmith.modules.subnetwork import SubnetworkBackbone
from convsmith.runtime.familiar import features_name


def _poolings(network: Network) -> list[Pooling]:
    """None, unless they feed the last layer directly."""
    before = [layer for layer in network.layers[:-1] if not isinstance(layer, nn.Dropout)][-1:]
    return [module for layer in before for module in layer.modules() if isinstance(module, Pooling)]


class Tapped(nn.Module):
    """Returns the probabilities, and then the input of each module in `tapped`."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor, self.tapped = predictor, dict[str, Any]()
        for place, network in enumerate(predictor.networks):
            assert isinstance(network, Network)
            if len(network.layers) > 1:  # or its features would be the image
                self.tapped[features_name(place)] = network.layers[-1]
            if network.early:
                self.tapped[features_name(place, early=True)] = network.layers[network.early]
            self.tapped |= {f"map{place}.{count}": pooling for count, pooling in enumerate(_poolings(network))}

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        seen: dict[nn.Module, Tensor] = {}
        hooks = [
            module.register_forward_pre_hook(lambda module, inputs: seen.update({module: inputs[0]}))
            for module in self.tapped.values()
        ]
        try:
            return self.predictor(images), *(seen[module] for module in self.tapped.values())
        finally:
            for hook in hooks:
                hook.remove()

    def maps(self, outputs: tuple[Tensor, ...], scales: list[float]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """For model.json, and for each map the weights with which its pooled channels reach the logits.

        Nothing, unless every member has maps: a part of the evidence would mislead.
        """
        values, entries, heads = dict(zip(self.tapped, outputs[1:], strict=True)), [], {}
        for place, (network, scale) in enumerate(zip(self.predictor.networks, scales, strict=True)):
            assert isinstance(network, Network)
            if not (poolings := _poolings(network)):
                return [], {}
            weight = scale * network.layers[-1].weight.detach()  # type: ignore[operator]
            if isinstance(backbone := network.layers[0], SubnetworkBackbone):
                weight = weight / backbone.norm.running_var.sqrt()  # type: ignore[union-attr]
            for count, pooling in enumerate(poolings):
                shape = values[name := f"map{place}.{count}"].shape
                tokens = len(shape) == 3
                grid = list(pooling.grid if tokens else shape[2:])
                about = {"name": name, "tokens": tokens, "pooling": pooling.kind}
                entries.append(about | {"tiles": list(pooling.tiles), "grid": grid})
                columns = shape[2 if tokens else 1] * (1 + (pooling.kind == "moments"))
                heads[name] = weight[:, pooling.column :][:, :columns].numpy()
        return entries, heads
