"""The score of any network after any training, interpolated from `curves.json`. It shares nothing with the forecast."""

import json
import math
import zlib
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES
from convsmith.core.layers import Conv, Resize, Shape

SETS = json.loads(Path(__file__).with_name("curves.json").read_text())["sets"]


def _design(architecture):
    return str(architecture.edited(lambda layer: replace(layer, filters=8) if isinstance(layer, Conv) else layer))


def _surface(points):
    """From (size, images, value) to a function of the first two: linear between points in logs, and flat beyond."""
    curves = defaultdict(dict)
    for size, images, value in points:
        curves[math.log(size)][math.log(images)] = value
    curves = {size: np.array(sorted(curve.items())).T for size, curve in sorted(curves.items())}

    def at(size, images):
        values = []
        for xs, ys in curves.values():
            short = max(xs[0] - math.log(images), 0)  # with less training than any record, it tends to chance
            values.append(np.interp(math.log(images), xs, ys) * math.exp(-0.7 * short))
        return float(np.interp(math.log(size), list(curves), values))

    return at


class Curves:
    """Values are logs of the error over that of guessing."""

    def __init__(self, name):
        self.facts = facts = SETS[name]
        self.shape, counts = Shape(*facts["shape"]), np.array(facts["counts"])
        guessing = 1 - (counts.max() / counts.sum() if facts["metric"] == "accuracy" else 1 / len(counts))
        self._scratch, points = defaultdict(list), defaultdict(list)
        for record in facts["records"]:
            architecture = Architecture.parse(record["architecture"])
            value = math.log(min(max(1 - record["score"], 0.5 / record["scored_on"]) / guessing, 1))
            if layer := architecture.backbone:
                key = record["family"], layer.name, layer.depth
                points[key].append((self._area(architecture), record["images"], value))
            else:
                self._scratch[_design(architecture)].append((architecture, record["images"], value))
        self._pretrained = {key: _surface(own) for key, own in points.items()}
        self._areas = {key: min(point[0] for point in own) for key, own in points.items()}
        usual = max(self._scratch.values(), key=len)
        self._usual = _surface([(self._size(network), images, value) for network, images, value in usual])
        # Each other design by how it differs from the usual one, at the same size and training.
        self._offsets = {
            design: sorted((math.log(n), value - self._usual(self._size(network), n)) for network, n, value in own)
            for design, own in self._scratch.items()
        }

    def _area(self, architecture):
        first = architecture.layers[0]
        return first.height * first.width if isinstance(first, Resize) else self.shape.area

    def _size(self, architecture):
        """Neither parameters nor arithmetic come free."""
        _, params, macs = architecture.cost(self.shape)
        return max(math.sqrt(params * macs), 1)

    def relative_error(self, family, text, images, symmetric=True):
        architecture, images = Architecture.parse(text), max(images, 1)
        if layer := architecture.backbone:
            value = self._on_backbone(family, layer.name, layer.depth, self._area(architecture), images)
        else:
            value = self._from_scratch(architecture, images)
        # The curves were recorded with the set's symmetries, which pay once the images come round often.
        missed = 0 if symmetric or family == "frozen" else min(images / self.facts["images"] / 100, 0.15)
        return math.exp(min(value + missed, 0))

    def _from_scratch(self, architecture, images):
        design = _design(architecture)
        if design not in self._offsets:  # it does as one of the three recorded designs of the nearest resolution
            area = self._area(architecture)
            near = sorted(self._scratch, key=lambda d: abs(math.log(self._area(self._scratch[d][0][0]) / area)))
            same = [d for d in near if self._area(self._scratch[d][0][0]) == area]
            near = same if len(same) > 3 else near[:3]
            design = near[zlib.crc32(design.encode()) % len(near)]
        offset = np.interp(math.log(images), *zip(*self._offsets[design], strict=True))
        return self._usual(self._size(architecture), images) + offset

    def _on_backbone(self, family, name, depth, area, images):
        recorded, whole = self._pretrained, max(BACKBONES[name].cuts)
        if (key := (family, name, depth)) in recorded:
            return recorded[key](area, images) * min(area / self._areas[key], 1) ** 0.25
        if family == "frozen":  # each share of the depth that is cut off loses as much of the gain over guessing
            return recorded[family, name, whole](area, images) * (depth / whole) ** 0.7
        # Fine-tuning halves a backbone's difference from ResNet-18.
        ahead = self._on_backbone("frozen", name, depth, area, images)
        ahead -= self._on_backbone("frozen", "resnet18", 3, area, images)
        return min(recorded[family, "resnet18", 3](area, images) + ahead / 2, 0)


curves_of = cache(Curves)
