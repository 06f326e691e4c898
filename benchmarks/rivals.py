"""What a user would run instead: `python benchmarks/rivals.py NAME SET SECONDS [SEED]`.

SET holds `train` and `test`, as class folders or `.npz` files. Imports and reading count against
the time. Scoring the test images doesn't. Prints one JSON object.
"""

import time

STARTED = time.monotonic()

import ctypes
import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn


class Task:
    def __init__(self, folder, seconds):
        self.folder, self.seconds = folder, seconds

    def left(self):
        return self.seconds - (time.monotonic() - STARTED)

    def read(self, split, largest_side):
        """Bytes as NCHW, and class numbers. Files are made square, and never enlarged."""
        archive = self.folder / f"{split}.npz"
        if archive.exists():
            with np.load(archive) as arrays:
                pixels, labels = arrays["images"], arrays["labels"]
        else:
            known = sorted(self.folder.glob("train/*/*"))
            names = sorted({file.parent.name for file in known})
            size = (min(largest_side, max(Image.open(known[0]).size)),) * 2
            files = sorted(self.folder.glob(f"{split}/*/*"))
            pixels = np.array([Image.open(f).convert("RGB").resize(size, Image.BILINEAR) for f in files])
            labels = [names.index(file.parent.name) for file in files]
        pixels = torch.as_tensor(pixels if pixels.ndim == 4 else pixels[..., None])
        return pixels.permute(0, 3, 1, 2), torch.as_tensor(labels).long()

    def batches(self, count, size):
        """Shuffled full batches, each with the share of the training time that is left."""
        span = self.left()
        while True:
            for rows in torch.randperm(count)[: count // size * size].view(-1, size):
                if self.left() <= 0:
                    return
                yield rows, self.left() / span


def standardiser(images):
    spread, centre = torch.std_mean(images.float())
    return lambda batch: ((batch - centre) / spread).contiguous(memory_format=torch.channels_last)


def imagenet_input(model, side, **resize):
    centre, spread = (torch.tensor(model.pretrained_cfg[k])[:, None, None] for k in ("mean", "std"))
    return lambda batch: (F.interpolate(batch / 255, side, **resize) - centre) / spread


def mirror_half(batch):
    return torch.where(torch.rand(len(batch), 1, 1, 1) < 0.5, batch.flip(3), batch)


@torch.no_grad()
def logits_of(model, prepare, images, mirrored=True):
    model.eval()
    parts = map(prepare, images.split(128))
    return torch.cat([model(x) + model(x.flip(3)) if mirrored else model(x) for x in parts])


def fixed_net(task):
    """One expert network of 0.3 M parameters, trained as in Keller Jordan's CIFAR-10 speed runs."""
    images, labels = task.read("train", 64)
    prepare, side = standardiser(images), images.shape[-1]
    widths = [images.shape[1], 24, 32, 32, 64, 64, 128, 128]
    model = nn.Sequential()
    for depth in range(7):
        stride = 2 if depth == 0 and side > 40 else 1
        model.append(nn.Conv2d(widths[depth], widths[depth + 1], 3, stride, 1, bias=False))
        if depth % 2:
            model.append(nn.MaxPool2d(2))
        model.extend([nn.BatchNorm2d(widths[depth + 1], momentum=0.3), nn.ReLU(True)])
    model.extend([nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(128, int(labels.max()) + 1)])
    model.to(memory_format=torch.channels_last)
    kernels = [p for p in model.parameters() if p.ndim == 4]
    velocities = [torch.zeros_like(kernel) for kernel in kernels]
    rest = torch.optim.AdamW((p for p in model.parameters() if p.ndim != 4), weight_decay=0.05, fused=True)
    framed = F.pad(prepare(images), (2, 2, 2, 2), mode="reflect")
    for rows, share in task.batches(len(images), 128):
        down, across = np.random.randint(5, size=2)
        batch = mirror_half(framed[rows, :, down : down + side, across : across + side])
        output = model(batch.contiguous(memory_format=torch.channels_last))
        F.cross_entropy(output, labels[rows], label_smoothing=0.2).backward()
        rest.param_groups[0]["lr"] = 0.005 * share
        rest.step()
        for kernel, velocity in zip(kernels, velocities, strict=True):
            torch.add(kernel.grad, velocity, alpha=0.6, out=velocity)
            step = (kernel.grad + 0.6 * velocity).flatten(1)
            step = step / (step.norm() + 1e-7)
            for _ in range(3):
                square = step @ step.T
                step = 3.4445 * step + (2.0315 * square @ square - 4.775 * square) @ step
            kernel.data *= len(kernel) ** 0.5 / kernel.data.norm()
            kernel.data -= 0.12 * share * step.view(kernel.shape)
        model.zero_grad()
    images, labels = task.read("test", 64)
    return logits_of(model, prepare, images), labels


def fine_tuned(task):
    """ImageNet ResNet-18, all of it trained for the whole time."""
    import timm

    images, labels = task.read("train", 160)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=int(labels.max()) + 1)
    model.to(memory_format=torch.channels_last)
    resize = imagenet_input(model, max(64, images.shape[-1]), mode="bilinear")

    def prepare(batch):
        return resize(batch).contiguous(memory_format=torch.channels_last)

    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    for rows, share in task.batches(len(images), 32):
        output = model(mirror_half(prepare(images[rows])))
        F.cross_entropy(output, labels[rows], label_smoothing=0.1).backward()
        optimiser.param_groups[0]["lr"] = 0.0015 * np.interp(share, (0, 0.85, 1), (0, 1, 0))
        optimiser.step()
        model.zero_grad()
    images, labels = task.read("test", 160)
    return logits_of(model, prepare, images), labels


@torch.no_grad()
def linear_probe(task):
    """Logistic regression on frozen DINOv2-small, at the largest resolution that the time allows."""
    import timm
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    images, labels = task.read("train", 224)
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, dynamic_img_size=True)
    model.eval()

    def describe(images, patches):
        prepare = imagenet_input(model, 14 * patches, mode="bicubic", antialias=True)
        tokens = (model.forward_features(prepare(part)) for part in images.split(32))
        return torch.cat([torch.hstack([t[:, 0], t[:, 1:].mean(1)]) for t in tokens]).numpy()

    for _ in range(2):  # the first pass warms up
        before = task.left()
        describe(images[:32], 8)
    tokens_a_second = 32 * 65 / (before - task.left())
    patches = int(np.clip(np.sqrt(0.8 * task.left() * tokens_a_second / len(images) - 1), 2, 16))
    scaler = StandardScaler()
    head = LogisticRegression(C=0.01, max_iter=300)
    head.fit(scaler.fit_transform(describe(images, patches)), labels)
    images, labels = task.read("test", 224)
    return torch.as_tensor(head.predict_proba(scaler.transform(describe(images, patches)))), labels


def optuna_loop(task):
    """Optuna's TPE with median pruning over a plain CNN, ten epochs a trial."""
    import copy

    import optuna

    images, labels = task.read("train", 64)
    prepare = standardiser(images)
    held_out = min(len(images) // 5, 1000)
    val, train = torch.randperm(len(images)).split([held_out, len(images) - held_out])
    champion = [-1.0, None]

    def objective(trial):
        model, channels = nn.Sequential(), images.shape[1]
        base = trial.suggest_int("width", 16, 48, step=8)
        for stage in range(trial.suggest_int("stages", 2, 4)):
            for width in [base * 2**stage] * trial.suggest_int(f"depth{stage}", 1, 2):
                model.extend([nn.Conv2d(channels, width, 3, 1, 1), nn.BatchNorm2d(width), nn.ReLU()])
                channels = width
            model.append(nn.MaxPool2d(2))
        model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(trial.suggest_float("drop", 0, 0.5))])
        model.append(nn.Linear(channels, int(labels.max()) + 1))
        optimiser = torch.optim.AdamW(model.parameters())
        peak = trial.suggest_float("rate", 0.001, 0.01, log=True)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimiser, peak, 10 * len(train.split(64)))
        augment = mirror_half if trial.suggest_categorical("mirror", (False, True)) else nn.Identity()
        for epoch in range(10):
            model.train()
            for rows in train[torch.randperm(len(train))].split(64):
                if task.left() > 0:
                    F.cross_entropy(model(augment(prepare(images[rows]))), labels[rows]).backward()
                    optimiser.step()
                    cycle.step()
                    model.zero_grad()
            said = logits_of(model, prepare, images[val], mirrored=False).argmax(1)
            accuracy = float((said == labels[val]).float().mean())
            if accuracy > champion[0]:
                champion[:] = accuracy, copy.deepcopy(model)
            trial.report(accuracy, epoch)
            if task.left() <= 0 or trial.should_prune():
                raise optuna.TrialPruned
        return accuracy

    optuna.logging.disable_default_handler()
    sampler = optuna.samplers.TPESampler(seed=torch.initial_seed())
    optuna.create_study(sampler=sampler, direction="maximize").optimize(objective, timeout=task.left())
    images, labels = task.read("test", 64)
    return logits_of(champion[1], prepare, images, mirrored=False), labels


if __name__ == "__main__":
    name, folder, seconds, seed = [*sys.argv[1:], "0"][:4]
    for threshold in (-1, -3):  # glibc's trim and mmap thresholds: keep freed memory
        ctypes.CDLL(None).mallopt(threshold, 2**31 - 1)
    torch.manual_seed(int(seed))
    np.random.seed(int(seed))
    rival = {f.__name__: f for f in (fixed_net, fine_tuned, linear_probe, optuna_loop)}[name]
    scores, truth = rival(Task(Path(folder), float(seconds)))
    print(json.dumps({"accuracy": float((scores.argmax(1) == truth).double().mean())}))
