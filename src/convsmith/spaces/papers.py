"""The spaces of the two papers, and of MetaQNN."""

from convsmith.core.layers import Conv, Dense, Dropout, GlobalAvg, Layer, Pool
from convsmith.spaces.base import Choose
from convsmith.spaces.networks import Candidate, NetworkSpace

_STOP = "Softmax"


class _ChainSpace(NetworkSpace):
    @property
    def convs(self) -> list[Layer]:
        return [Conv(filters, kernel) for filters in self.settings.filters for kernel in self.settings.kernels]

    @property
    def pools(self) -> list[Pool]:
        return [Pool(*pool) for pool in self.settings.pools]

    def next_layer(self, choose: Choose, layers: list[Layer], options: list[Layer], *state: object) -> Layer | None:
        """The Q paper's state is the last layer and its depth."""
        by_name = {str(layer): layer for layer in options}
        last = str(layers[-1]) if layers else "input"
        return by_name.get(choose(f"layer{len(layers) + 1}", (_STOP, *by_name), (len(layers), last, *state)))


class QPaperSpace(_ChainSpace):
    """Up to four of 12 convolutions and 3 pools, in any order."""

    def design(self, choose: Choose) -> Candidate:
        layers: list[Layer] = []
        options = self.convs + self.pools
        while len(layers) < self.settings.depth and (layer := self.next_layer(choose, layers, options)):
            layers.append(layer)
        return self.ending(layers)


class MetaQnnSpace(_ChainSpace):
    """Baker et al.'s rules: pools never first or twice running, and dense layers only on small maps."""

    def design(self, choose: Choose) -> Candidate:
        layers: list[Layer] = []
        side = min(self.problem.shape[1:])
        while len(layers) < self.settings.depth:
            size_bin = (side < 8) + (side < 4)
            layer = self.next_layer(choose, layers, self._options(layers, side), size_bin)
            if layer is None:
                break
            layers.append(layer)
            side = -(-side // layer.stride) if isinstance(layer, Pool) else side
            if isinstance(layer, GlobalAvg):
                break
        return self.ending(self._with_dropout(layers))

    def _options(self, layers: list[Layer], side: int) -> list[Layer]:
        dense = [layer for layer in layers if isinstance(layer, Dense)]
        options: list[Layer] = []
        if side < 8 and len(dense) < self.settings.dense_layers:
            options += [Dense(units) for units in self.settings.dense if not dense or units <= dense[-1].units]
        if dense:
            return options
        if layers and not isinstance(layers[-1], Pool):
            options += self.pools
        return self.convs + options + [GlobalAvg()] * bool(layers)

    def _with_dropout(self, layers: list[Layer]) -> list[Layer]:
        count, out = len(layers) // 2, []
        for place, layer in enumerate(layers, 1):
            out.append(layer)
            if place % 2 == 0 and self.settings.dropout:
                out.append(Dropout(round(self.settings.dropout * (place // 2) / count, 3)))
        return out


class BayesPaperSpace(NetworkSpace):
    """Our reading of the paper's lost figure: blocks of m, n and o convolutions, p dense layers, kernel k."""

    def design(self, choose: Choose) -> Candidate:
        settings = self.settings
        kernel = choose("k", settings.kernels)
        layers: list[Layer] = []
        for block, name in enumerate("mno"):
            filters = settings.filters[min(block, len(settings.filters) - 1)]
            layers += [Conv(filters, kernel)] * choose(name, range(1, settings.depth + 1))
            layers.append(Pool(*settings.pools[0]))
        layers += [Dense(settings.dense[0]), Dropout(settings.dropout)] * choose("p", range(settings.dense_layers + 1))
        return self.ending(layers)
