"""The Q paper's preset beside plain PyTorch loops, on one list of random networks: `python benchmarks/trainer.py NPZ`.

NPZ holds CIFAR-10's `images` and `labels`. Everyone uses the GPU if there is one. The defaults are the paper's size.
"""

import argparse
import os
import tempfile
import time
from statistics import mean

import numpy as np
import torch
from harness import keep_freed_memory, print_table, saved
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import convsmith
from convsmith.core.layers import Conv, Shape

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 128


def ours(images, labels, val, networks, epochs, precision):
    """From the start of the first trial to the end of the last."""
    options = {"preset": "qpaper", "strategy": "random", "test_fraction": 0, "val_fraction": val / len(labels)}
    plan, recipe = {"find_epochs": epochs, "finish_epochs": 0.01}, {"precision": precision}
    with tempfile.TemporaryDirectory() as folder:
        run = convsmith.search(
            (images, labels), folder, trials=networks, plan=plan, recipe=recipe, progress=False, **options
        )
        found = [trial for trial in run.show()["trials"] if trial["stage"] == "find"]
    seconds = max(trial["ended"] for trial in found) - min(trial["ended"] - trial["seconds"] for trial in found)
    return {"seconds": seconds, "scores": {trial["architecture"]: trial["score"] for trial in found}}


def plain_network(text):
    model, shape = nn.Sequential(), Shape(3, 32, 32)
    for layer in convsmith.Architecture.parse(text).layers[:-1]:
        if isinstance(layer, Conv):
            model.extend([nn.Conv2d(shape.channels, layer.filters, layer.kernel, padding="same"), nn.ReLU()])
        else:
            model.append(nn.MaxPool2d(layer.kernel, layer.stride, (layer.kernel - 1) // 2))
        shape = layer.cost(shape).shape
    model.extend([nn.Flatten(), nn.Linear(shape.size, 10)])
    for module in model:
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            nn.init.zeros_(module.bias)
    return model.to(DEVICE)


def plain(text, batches, val, epochs):
    start, model = time.monotonic(), plain_network(text)
    adam = torch.optim.Adam(model.parameters(), 1e-4)
    for _ in range(epochs):
        for x, y in batches():
            adam.zero_grad()
            nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
            adam.step()
    with torch.no_grad():
        said = torch.cat([model(x).argmax(1) for x in val[0].split(BATCH)])
    return {"score": (said == val[1]).float().mean().item(), "seconds": time.monotonic() - start}


def plain_loops(images, labels, val):
    """Each way of feeding the batches, and the validation images."""
    x, y = torch.tensor(images).float().permute(0, 3, 1, 2).contiguous(), torch.tensor(labels).long()
    x = (x - x.mean((0, 2, 3), keepdim=True)) / x.std((0, 2, 3), keepdim=True)
    held_x, held_y = x.to(DEVICE), y.to(DEVICE)
    workers = min(4, os.cpu_count()) * (DEVICE == "cuda")
    loader = DataLoader(
        TensorDataset(x[val:], y[val:]), BATCH, True, num_workers=workers, persistent_workers=workers > 0
    )

    def on_the_device():
        order = val + torch.randperm(len(x) - val, device=DEVICE)
        return ((held_x[rows], held_y[rows]) for rows in order.split(BATCH))

    return {"eager, data on the device": on_the_device, "DataLoader": loader.__iter__}, (held_x[:val], held_y[:val])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    for name, default in {"networks": 50, "train": 10_000, "val": 1000, "epochs": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    size = vars(parser.parse_args())
    with np.load(size.pop("data")) as arrays:
        images, labels = (arrays[name][: size["train"] + size["val"]] for name in ("images", "labels"))
    keep_freed_memory()
    key, epochs = size | {"device": DEVICE}, size["epochs"]

    results = {}
    for precision in ("auto", "float32"):
        work = (images, labels, size["val"], size["networks"], epochs, precision)
        result = saved("trainer", lambda work=work: ours(*work), loop=precision, **key)
        results[f"convsmith, precision {precision}"] = result["seconds"], list(result["scores"].values())
    loops, val = plain_loops(images, labels, size["val"])
    plain("Conv(32,3,1) Softmax(10)", loops["DataLoader"], val, 1)  # so that no loop pays for starting up
    for name, batches in loops.items():
        runs = [
            saved("trainer", lambda t=text, b=batches: plain(t, b, val, epochs), loop=name, network=text, **key)
            for text in result["scores"]
        ]
        results[name] = sum(run["seconds"] for run in runs), [run["score"] for run in runs]
    eager = results["eager, data on the device"][0]
    print_table(
        ("Loop", "Trials an hour", "Times the eager loop", "Mean accuracy"),
        [
            (name, round(3600 * len(scores) / seconds), f"{eager / seconds:.2f}", f"{100 * mean(scores):.1f}")
            for name, (seconds, scores) in results.items()
        ],
    )


if __name__ == "__main__":
    main()
