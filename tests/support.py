"""Small made-up data sets, and ways to run the product on them."""

import json
import subprocess
import sys

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from convsmith.core.architecture import Architecture
from convsmith.core.config import DataOptions
from convsmith.core.recipe import Recipe
from convsmith.core.trial import Fidelity, Trial
from convsmith.data.arrays import Arrays
from convsmith.data.preparation import prepare

COMMAND = (sys.executable, "-m", "convsmith")
QUICK = {
    "trials": 2,
    "workers": 1,
    "pretrained": False,
    "plan": {"find_epochs": 3, "finish_epochs": 30, "tune_ratio": 0},
}


def tinted(rng, k, size=(12, 12)):
    """Noise, with one colour raised for each of up to three classes."""
    pixels = rng.integers(0, 90, (*size, 3))
    pixels[..., k] += 150
    return pixels.astype(np.uint8)


def scene(rng, size=(96, 128)):
    """Detail at several scales, as a photograph has."""
    field = sum(blur * gaussian_filter(rng.normal(size=(*size, 3)), (blur, blur, 0.7)) for blur in (1, 3, 9))
    return (128 + 45 * field / field.std()).clip(0, 255).astype(np.uint8)


def labelled(count=30, classes=2, seed=0, size=(12, 12)):
    rng, labels = np.random.default_rng(seed), np.arange(count * classes) % classes
    return np.array([tinted(rng, k, size) for k in labels]), labels


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def class_folders(root, counts=None, seed=0):
    """Returns each file's id and label."""
    rng, truth = np.random.default_rng(seed), {}
    for k, (label, count) in enumerate((counts or {"red": 20, "green": 20}).items()):
        for i in range(count):
            save(root / label / f"{label[0]}{i}.png", tinted(rng, k))
            truth[f"{label}/{label[0]}{i}.png"] = label
    return truth


def write_dicom(path, pixels, meaning="MONOCHROME2", bits=12, **tags):
    from pydicom import Dataset, uid

    data = Dataset()
    data.SOPClassUID, data.SOPInstanceUID = uid.MRImageStorage, uid.generate_uid()
    data.set_pixel_data(pixels, meaning, bits)
    data.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return path


def field(found, key):
    return {sample["id"]: sample[key] for sample in found["samples"]}


def finding(found, kind):
    return next((item for item in found["findings"] if item["kind"] == kind), None)


def training_data_of(folder, images, labels):
    return prepare(Arrays(images, labels), DataOptions(test_fraction=0), folder).training_data(0)


def trial_of(architecture, fidelity=None, **recipe):
    return Trial(
        "find",
        str(Architecture.parse(str(architecture))),
        Recipe(**recipe).model_dump(),
        fidelity or Fidelity(1),
        0,
        0,
        0,
    )


def cli(*arguments, status=0, **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)
