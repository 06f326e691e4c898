"""Sets of other kinds, for `versus.py OUT others`: `python benchmarks/made_sets.py FOLDER FASHION OUT`.

FOLDER holds `cifar10` and `mnist` as `train.npz` and `test.npz`. FASHION holds Fashion-MNIST's idx files.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter


def stored(folder, split):
    with np.load(folder / f"{split}.npz") as arrays:
        return arrays["images"], arrays["labels"].ravel()


def fashion(args, split, _random):
    """Many small grey images: all 60,000, and the first 2,000 test images."""
    prefix, count = ("train", 60_000) if split == "train" else ("t10k", 2000)
    images, labels = (
        np.frombuffer(gzip.decompress((args.fashion / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=skip)
        for name, skip in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28)[:count], labels[:count]


def rare(args, split, _random):
    """CIFAR-10 with classes of 1,000 down to 10 images, and 100 test images of each."""
    images, labels = stored(args.folder / "cifar10", split)
    counts = np.geomspace(1000, 10, 10).round() if split == "train" else [100] * 10
    rows = np.sort(np.concatenate([np.flatnonzero(labels == c)[: int(n)] for c, n in enumerate(counts)]))
    return images[rows], labels[rows]


def numbers(args, split, random):
    """100 classes that a mirror would spoil: two MNIST digits side by side, 30 and 15 of each number."""
    digits, values = stored(args.folder / "mnist", split)
    labels = random.permutation(np.arange(100).repeat(30 if split == "train" else 15))
    unused = [list(random.permutation(np.flatnonzero(values == value))) for value in range(10)]
    images = np.zeros((len(labels), 48, 48), np.uint8)
    for image, label in zip(images, labels, strict=True):
        for left, value in zip((0, 20), divmod(label, 10), strict=True):
            top = random.integers(6, 15)
            window = image[top : top + 28, left : left + 28]
            np.maximum(window, digits[unused[value].pop()].reshape(28, 28), out=window)
    return images, labels


def defects(_args, split, random, side=192):
    """Drawn brushed metal that is sound, or has one faint scratch, pit or stain, of a few pixels."""
    labels = random.permutation(np.arange(4).repeat(200 if split == "train" else 150))
    images = []
    for label in labels:
        grain, light = (gaussian_filter(random.normal(size=(side, side)), s) for s in ((0.7, 5), 40))
        marks = Image.new("L", (side, side))
        pen, (x, y) = ImageDraw.Draw(marks), random.uniform(20, side - 20, 2)
        if label == 1:
            angle, length = random.uniform(0.4, np.pi - 0.4), random.uniform(8, 24)
            pen.line((x, y, x + length * np.cos(angle), y + length * np.sin(angle)), 255)
        elif label:
            pen.circle((x, y), random.uniform(1, 2.5) if label == 2 else random.uniform(5, 9), 255)
        mark = gaussian_filter(np.asarray(marks) / 255, 3 if label == 3 else 0.6)
        depth = random.uniform(0.5, 1) * (0, 90, -60, -30)[label]
        metal = random.uniform(100, 150) + 10 * grain / grain.std() + 10 * light / light.std() + depth * mark
        images.append((metal + random.normal(0, 3, metal.shape)).clip(0, 255).astype(np.uint8))
    return np.array(images), labels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "fashion", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    for make in (fashion, rare, numbers, defects):
        (folder := args.out / make.__name__).mkdir(parents=True, exist_ok=True)
        for seed, split in enumerate(("train", "test")):
            images, labels = make(args, split, np.random.default_rng(seed))
            np.savez(folder / f"{split}.npz", images=images, labels=labels)
