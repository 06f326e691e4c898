"""How fast data is read, and in how much memory: `python benchmarks/reading.py SCRATCH_FOLDER PHOTO_FOLDER`.

The inputs are made in SCRATCH_FOLDER (about 5 GB, and 9 GB more while it runs) from the photographs in PHOTO_FOLDER.
"""

import argparse
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from harness import CONVSMITH, print_table, saved, timed
from PIL import Image

# Each times its own work, after its imports. ImageFolder gets a worker process for each core.
OURS = """
import sys, time, convsmith
inspect, start = convsmith.inspect, time.monotonic()
inspect(sys.argv[1])
print(time.monotonic() - start)
"""
TORCHVISION = """
import os, sys, time, torch
from torchvision import datasets, transforms
start = time.monotonic()
resize = transforms.Compose([transforms.Resize((194, 259)), transforms.PILToTensor()])
loader = torch.utils.data.DataLoader(datasets.ImageFolder(sys.argv[1], resize), 4, num_workers=os.cpu_count())
torch.cat([images for images, _ in loader])
print(time.monotonic() - start)
"""


def made(path, make):
    if not path.exists():
        make(partial := path.with_name("partial"))
        partial.rename(path)
    return path


def large_photos(folder, photos, count=120):
    """Mosaics of nine photographs, enlarged and with sensor noise, saved as a phone does: about 3 MB each."""
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 3, (3000, 4000, 1)).astype(np.int8)
    for i in range(count):
        tiles = [np.asarray(photos[k].resize((320, 240))) for k in rng.choice(len(photos), 9)]
        mosaic = Image.fromarray(np.vstack([np.hstack(tiles[row::3]) for row in range(3)])).resize((4000, 3000))
        (folder / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        noisy = (np.asarray(mosaic, np.int16) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(folder / "ab"[i % 2] / f"{i}.jpg", quality=92)


def photographs(folder):
    return [Image.open(path).convert("RGB") for path in sorted(folder.rglob("*.jpg"))]


def small_files(scratch, photos, count):
    return made(scratch / str(count), lambda folder: write_crops(folder, photos, count))


def write_crops(folder, photos, count):
    rng = np.random.default_rng(0)
    for k in range(10):
        (folder / str(k)).mkdir(parents=True, exist_ok=True)
    for i in range(count):
        photo = photos[rng.integers(len(photos))]
        left, top = rng.integers(np.array(photo.size) - 32).tolist()
        photo.crop((left, top, left + 32, top + 32)).save(folder / str(i % 10) / f"{i}.png", compress_level=1)


def large_archive(path, count=27_000, side=224):
    """Noise with a tint for the class. It is written in parts, as it needn't fit in memory."""
    rng, labels = np.random.default_rng(0), np.arange(count) % 3
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("labels.npy", "w") as member:
            np.save(member, labels)
        with archive.open("images.npy", "w", force_zip64=True) as member:
            header = {"descr": "|u1", "fortran_order": False, "shape": (count, side, side, 3)}
            np.lib.format.write_array_header_1_0(member, header)
            for label in labels:
                image = rng.integers(128, size=(side, side, 3), dtype=np.uint8)
                image[..., label] += 60
                member.write(image.tobytes())


def seconds(name, script, folder):
    """The best of a few, with the files in the page cache."""

    def measure():
        return min(float(timed(sys.executable, "-c", script, folder)[0]) for _ in range(3 if "photos" in name else 2))

    return saved("reading", measure, what=name)


def trained_on(archive):
    with tempfile.TemporaryDirectory(dir=archive.parent) as run:
        _, cost = timed(*CONVSMITH, "search", archive, "--out", run, "--budget", "60s", "--no-pretrained", memory=True)
        accuracy = json.loads(timed(*CONVSMITH, "show", run, "--json")[0])["best"]["test"]["accuracy"]
        return cost | {"accuracy": accuracy, "decoded_gb": Path(run, "data/images.npy").stat().st_size / 1e9}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("photos", type=Path)
    args = parser.parse_args()
    args.scratch.mkdir(parents=True, exist_ok=True)
    photos = photographs(args.photos)

    large = made(args.scratch / "photos", lambda path: large_photos(path, photos))
    ours, theirs = seconds("photos", OURS, large), seconds("photos by torchvision", TORCHVISION, large)
    few, many = (seconds(f"{n} files", OURS, small_files(args.scratch, photos, n)) for n in (10_000, 100_000))
    big = saved("reading", lambda: trained_on(made(args.scratch / "large.npz", large_archive)), what="4 GB")
    rows = [
        (
            "120 JPEGs of 12 megapixels",
            f"{ours:.2f} s, against {theirs:.2f} s for ImageFolder: {theirs / ours:.1f} times",
        ),
        ("10,000 and 100,000 small files", f"{few:.2f} s and {many:.1f} s: {many / few:.1f} times"),
        (
            f"A search on {big['decoded_gb']:.1f} GB",
            f"{big['anonymous_gb']} GB of anonymous memory, {big['seconds']} s",
        ),
    ]
    print_table(("Input", "Result"), rows)


if __name__ == "__main__":
    main()
