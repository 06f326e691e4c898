"""How many altered copies are found, and how much of a real set is grouped: `python benchmarks/groups.py FOLDER`.

FOLDER holds `flowers`, `cifar10`, `mnist` and `histology`, and may hold `gtsrb`.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from harness import print_table, saved
from PIL import Image, ImageEnhance

import convsmith

STRENGTHS = {"Mirrored, and another exposure": 0, "Also 8°, 2% and 6%": 0.3, "Also 25°, 8% and 20%": 1}
SUBJECTS = {"histology": lambda name: name.split("_")[0], "gtsrb": lambda name: name[:11]}


def altered(image, strength, rng):
    """Turned, shifted and zoomed by up to the strength's share of 25°, 8% and 20%."""
    width, height = image.size
    image = image.transpose(Image.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else image
    shift = (rng.uniform(-0.08, 0.08, 2) * image.size * strength).tolist()
    image = image.rotate(rng.uniform(-25, 25) * strength, Image.BICUBIC, translate=shift)
    x, y = (rng.uniform(0, 0.1) * strength * np.array(image.size)).tolist()
    image = image.resize(image.size, Image.BICUBIC, (x, y, width - x, height - y))
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.6, 1.4))


def source_of(folder):
    return folder / "train.npz" if (folder / "train.npz").exists() else folder / "train"


def originals(folder, count=500):
    if (source := source_of(folder)).is_file():
        return list(map(Image.fromarray, np.load(source)["images"][:count]))
    paths = sorted(source.glob("*/*"))
    return [Image.open(path).convert("RGB") for path in paths[:: max(1, len(paths) // count)][:count]]


def copies_found(images, strength):
    rng, count = np.random.default_rng(0), len(images)
    data = images + [altered(image, strength, rng) for image in images], np.tile(np.arange(count) % 2, 2)
    groups = [sample["group"] for sample in convsmith.inspect(data)["samples"]]
    return float(np.mean([a is not None and a == b for a, b in zip(groups[:count], groups[count:], strict=True)]))


def as_it_is(folder):
    samples = convsmith.inspect(source_of(folder))["samples"]
    splits = defaultdict(set)
    for sample in samples if folder.name in SUBJECTS else ():
        splits[SUBJECTS[folder.name](Path(sample["id"]).name)].add(sample["split"])
    torn = f"{sum(len(own) > 1 for own in splits.values())} of {len(splits):,}" if splits else ""
    return {"grouped": float(np.mean([sample["group"] is not None for sample in samples])), "torn": torn}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root, rows = parser.parse_args().folder, []
    for name in filter(lambda name: (root / name).exists(), ("flowers", "histology", "gtsrb", "cifar10", "mnist")):
        own = saved("groups", lambda name=name: as_it_is(root / name), set=name)
        found = [
            saved(
                "groups", lambda n=name, s=strength: copies_found(originals(root / n), s), set=name, strength=strength
            )
            for strength in STRENGTHS.values()
        ]
        rows.append((f"`{name}`", f"{own['grouped']:.1%}", own["torn"], *(f"{share:.0%}" for share in found)))
    print_table(("Set", "Grouped", "Subjects in two splits", *STRENGTHS), rows)


if __name__ == "__main__":
    main()
