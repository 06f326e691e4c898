"""The score of any network after any training, interpolated from `curves.json`.

A Gaussian process for each family fills the gaps in a set's records, partly from the other sets'. It uses none of the
forecast's terms. `python benchmarks/recorded.py` prints its likeliest scales.
"""

import json
import math
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import expit, logit

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Conv, Pretrained, Resize, Shape

SETS = json.loads(Path(__file__).with_name("curves.json").read_text())["sets"]
# Three lengths, then the standard deviation of each part of the kernel, and of the noise.
SCALES = {
    "scratch": [3.68, 5.65, 4.64, 1.09, 0.76, 0.16, 0.96, 0.54, 1.1, 0.03, 0.12],
    "fine-tuned": [1.73, 6.73, 3.87, 0.7, 0.74, 0.24, 0.83, 0.66, 0.61, 0.23, 0.16],
    "frozen": [6.61, 2.44, 4.31, 1.16, 0.75, 0.32, 0.55, 0.37, 1.08, 0.31, 0.14],
}


def _point(name, architecture, images):
    """Its set, its design or backbone, and three numbers."""
    shape, first = Shape(*SETS[name]["shape"]), architecture.layers[0]
    area = math.log((first.height * first.width if isinstance(first, Resize) else shape.area) / 96**2)
    if layer := architecture.backbone:
        return name, layer.name, math.log(images / 2000), 4 * (layer.share - 1), area
    design = architecture.edited(lambda layer: replace(layer, filters=8) if isinstance(layer, Conv) else layer)
    _, params, macs = architecture.cost(shape)
    size = math.log(max(params * macs, 1) / 1e12) / 2  # neither parameters nor arithmetic come free
    return name, str(design), math.log(images / 20_000), size, area


def _kernel(first, second, scales):
    (x, y), parts = (np.array([point[2:] for point in points]) / scales[:3] for points in (first, second)), scales[3:]
    same_set, same_kind = (np.array([p[i] for p in first])[:, None] == np.array([p[i] for p in second]) for i in (0, 1))
    linear, near, weights = x @ y.T, np.exp(-np.square(x[:, None] - y).sum(2) / 2), np.square(parts)
    own = weights[3] + weights[4] * linear + weights[5] * near + weights[6] * same_kind
    return 4 + weights[0] * linear + (weights[1] + weights[2] * same_kind) * near + same_set * own


def _guessing(facts):
    counts = np.array(facts["counts"])
    return 1 - (counts.max() / counts.sum() if facts["metric"] == "accuracy" else 1 / len(counts))


@cache
def _records(family):
    """Points, the log odds of their errors over that of guessing, and the variance of those."""
    rows = []
    for name, facts in SETS.items():
        for record in (record for record in facts["records"] if record["family"] == family):
            count = record["scored_on"] * _guessing(facts)
            share = np.clip((1 - record["score"]) / _guessing(facts), 0.5 / count, 0.95)
            point = _point(name, Architecture.parse(record["architecture"]), record["images"])
            rows.append((point, logit(share), min(0.3 / (count * share * (1 - share) ** 2), 0.5)))
    points, values, variances = zip(*rows, strict=True)
    return points, np.array(values), np.array(variances)


def _solved(family, scales):
    points, values, variances = _records(family)
    factor = cho_factor(_kernel(points, points, scales) + np.diag(variances + scales[-1] ** 2))
    weights = cho_solve(factor, values)
    return weights, values @ weights / 2 + np.log(np.diag(factor[0])).sum()


@cache
def _weights(family):
    return _solved(family, SCALES[family])[0]


def _log_odds(family, name, architecture, images):
    """Training beyond any record gains nothing, and nor does size."""
    points, facts = _records(family)[0], SETS[name]
    epochs = {"scratch": 200, "fine-tuned": 50}.get(family, 1)
    point = _point(name, architecture, min(images, epochs * (facts["images"] - facts["val_images"])))
    point = *point[:2], *np.minimum(point[2:], np.max([other[2:] for other in points], 0))
    value = float(_kernel([point], points, SCALES[family])[0] @ _weights(family))
    if not any(other[:2] == point[:2] for other in points):  # an unrecorded design differs as recorded ones do
        value += SCALES[family][-2] * np.random.default_rng(zlib.crc32(repr(point[:2]).encode())).normal()
    return value


def relative_error(name, family, text, images, symmetric=True):
    """As a share of the error of guessing."""
    architecture, images = Architecture.parse(text), max(images, 1)
    layer = architecture.backbone
    if family == "fine-tuned" and not any(point[1] == layer.name for point in _records(family)[0]):
        # Fine-tuning is taken to halve a backbone's difference from ResNet-18.
        usual = architecture.edited(lambda x: Pretrained("resnet18", 4) if x == layer else x)
        ahead = _log_odds("frozen", name, architecture, images) - _log_odds("frozen", name, usual, images)
        value = _log_odds(family, name, usual, images) + ahead / 2
    else:
        value = _log_odds(family, name, architecture, images)
    # The curves were recorded with the set's symmetries, which pay once the images come round often.
    missed = 0 if symmetric or family == "frozen" else min(images / SETS[name]["images"] / 100, 0.15)
    return float(expit(value + missed))


if __name__ == "__main__":
    from scipy.optimize import minimize

    for family, start in SCALES.items():
        best = minimize(
            lambda x, f=family: _solved(f, np.exp(x))[1], np.log(start), method="L-BFGS-B", options={"maxiter": 15}
        )
        print(f'"{family}": {np.exp(best.x).round(2).tolist()},')
