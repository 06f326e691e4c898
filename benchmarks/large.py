"""Large images: `python benchmarks/large.py FOLDER PART...`. FOLDER holds the sets, as for versus.py."""

import shutil

import numpy as np
from evidence import images, searched
from harness import CONVSMITH, run_parts, timed
from PIL import Image
from versus import SECONDS, kept_run, ours

import convsmith

CARCINOMA = ("insitu", "invasive")


def two_class_accuracy(probabilities, labels, classes):
    ill = np.isin(classes, CARCINOMA)
    return float(np.mean((probabilities[:, ill].sum(1) > 0.5) == ill[labels]))


def other_patients(folder):
    four, files = ours(folder / "bach", 600)["score"], images(folder / "bach", "test")
    run = convsmith.load(kept_run("bach 600"))
    labels = np.array([run.classes.index(file.parent.name) for file in files])
    return {"four classes": four, "two": two_class_accuracy(run.predict_proba(files), labels, run.classes)}


def a_fifth(folder, seed):
    """Copied, since their folders' names would give the splits."""
    files = images(folder / "bach", "*")
    (copies := kept_run("bach images")).mkdir(parents=True, exist_ok=True)
    names = [shutil.copy(file, copies) for file in files]
    run, _ = searched("bach fifth", names, [file.parent.name for file in files], "--budget", 600, "--seed", seed)
    with np.load(run.folder / "predictions.npz") as saved_arrays:
        two = two_class_accuracy(saved_arrays["probabilities"], saved_arrays["labels"], run.classes)
    return {"four classes": run.best["test"]["accuracy"], "two": two}


def memory(folder):
    """1,000 JPEGs of 12 megapixels, enlarged from `grocery`."""
    files, data = images(folder / "grocery")[:1000], kept_run("12 megapixels")
    for number, file in enumerate(files):
        if not (target := data / str(number * 4 // len(files)) / f"{file.stem}.jpg").exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            Image.open(file).resize((4000, 3000), Image.Resampling.NEAREST).save(target)
    shutil.rmtree(run := kept_run("memory"), ignore_errors=True)
    return timed(*CONVSMITH, "search", data, "--out", run, "--budget", SECONDS, memory=True)[1]


def main():
    parts = {"other_patients": other_patients, "memory": memory}
    parts |= {f"fifth{seed}": lambda folder, seed=seed: a_fifth(folder, seed) for seed in range(3)}
    run_parts("large", __doc__, parts)


if __name__ == "__main__":
    main()
