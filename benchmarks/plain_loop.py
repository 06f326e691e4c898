"""The Q paper's published CIFAR-10 networks in plain PyTorch: `python benchmarks/plain_loop.py TRAIN.npz TEST.npz`.

It imports nothing of convsmith, so it shows whether a gap to the paper's figures lies in our trainer or in the recipe.
"""

import argparse
import time
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from harness import keep_freed_memory, print_table, saved
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGES, BATCH = 10_000, 128
# Filters and kernel of each convolution, or "pool". The paper's test accuracies are 73, 77 and 70%.
NETWORKS = {
    "first": ((48, 5), (32, 3), (36, 3)),
    "second": ((32, 3), (36, 3), (48, 5), "pool"),
    "third": ((32, 3), (36, 3), (32, 5), (48, 5)),
}
STATED = {"rate": 1e-4, "epochs": 10, "scale": "standard", "augment": False, "decay": False, "norm": False}
RECIPES = {
    "As stated": {},
    "Pixels from 0 to 1": {"scale": "unit"},
    "Pixels from 0 to 255": {"scale": "raw"},
    "A rate of 1e-3": {"rate": 1e-3},
    "100 epochs": {"epochs": 100},
    "100 epochs at 1e-3, mirrored and shifted": {"rate": 1e-3, "epochs": 100, "augment": True},
    "25 epochs from 2e-3 to zero, mirrored and shifted": {"rate": 2e-3, "epochs": 25, "augment": True, "decay": True},
    "The same with batch norm": {"rate": 2e-3, "epochs": 25, "augment": True, "decay": True, "norm": True},
}


def build(layers, norm):
    model, channels, side = nn.Sequential(), 3, 32
    for layer in layers:
        if layer == "pool":
            model.append(nn.MaxPool2d(2))
            side //= 2
            continue
        model.append(nn.Conv2d(channels, layer[0], layer[1], padding=layer[1] // 2))
        model.extend([nn.BatchNorm2d(layer[0])] * norm + [nn.ReLU()])
        channels = layer[0]
    model.extend([nn.Flatten(), nn.Linear(channels * side**2, 10)])
    for module in model:
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            nn.init.zeros_(module.bias)
    return model.to(DEVICE, memory_format=torch.channels_last)


def read(path, count=None):
    with np.load(path) as arrays:
        images, labels = (torch.as_tensor(arrays[name][:count], device=DEVICE) for name in ("images", "labels"))
    return images.permute(0, 3, 1, 2).float(), labels.long()


def train(layers, splits, rate, epochs, scale, augment, decay, norm):
    torch.manual_seed(0)
    began, (images, labels) = time.monotonic(), splits["train"]
    spread, centre = {"standard": torch.std_mean(images), "unit": (255, 0), "raw": (1, 0)}[scale]
    model = build(layers, norm)
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
    for epoch in range(epochs):
        optimiser.param_groups[0]["lr"] = rate * (1 - decay * epoch / epochs)
        seen = (images - centre) / spread
        if augment:
            seen = torch.where(torch.rand(len(seen), 1, 1, 1, device=DEVICE) < 0.5, seen.flip(3), seen)
            seen = F.pad(seen, (4, 4, 4, 4), "reflect")
        for rows in torch.randperm(len(seen), device=DEVICE).split(BATCH):
            top, left = torch.randint(seen.shape[2] - 31, (2,)).tolist()
            F.cross_entropy(model(seen[rows, :, top : top + 32, left : left + 32]), labels[rows]).backward()
            optimiser.step()
            optimiser.zero_grad()
    model.eval()

    @torch.no_grad()
    def accuracy(images, labels):
        said = torch.cat([model((part - centre) / spread).argmax(1) for part in images.split(500)])
        return (said == labels).double().mean().item()

    return {name: accuracy(*split) for name, split in splits.items()} | {"seconds": time.monotonic() - began}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--recipes", nargs="+", default=RECIPES, choices=RECIPES)
    parser.add_argument("--networks", nargs="+", default=NETWORKS, choices=NETWORKS)
    args = parser.parse_args()
    keep_freed_memory()
    splits, cells = {"train": read(args.train, IMAGES), "test": read(args.test)}, {}
    for recipe, name in product(args.recipes, args.networks):
        values = STATED | RECIPES[recipe]
        result = saved("plain_loop", lambda n=name, v=values: train(NETWORKS[n], splits, **v), network=name, **values)
        cells.setdefault(recipe, []).append(f"{100 * result['test']:.1f} ({100 * result['train']:.1f})")
    print_table(("Test (and training) accuracy", *args.networks), [(recipe, *row) for recipe, row in cells.items()])


if __name__ == "__main__":
    main()
