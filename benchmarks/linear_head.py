"""The rival of tasks.py, a linear head on frozen DINOv2-base: `python benchmarks/linear_head.py SET TASK SECONDS`.

It reads as many training images as the seconds allow, in convsmith's arithmetic. Cross-validation sets its penalty.
"""

import time

START = time.monotonic()

import csv
import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler

from convsmith.core.backbones import DEFAULTS
from convsmith.modules.backbone import timm_model
from convsmith.training import int8
from convsmith.training.hardware import autocast, device, hardware

SIDE, FITTING_SHARE = 154, 0.05


@torch.no_grad()
def read(model, table, deadline=np.inf):
    with table.open(newline="", encoding="utf-8") as file:
        rows = np.random.default_rng(0).permutation(list(csv.DictReader(file)))
    mean, std = (np.float32(model.pretrained_cfg[key]) for key in ("mean", "std"))
    parts = []
    for batch in np.array_split(rows, len(rows) // 16):
        images = [Image.open(table.parent / row["path"]).convert("RGB").resize((SIDE, SIDE)) for row in batch]
        pixels = torch.from_numpy((np.float32(images) / 255 - mean) / std).permute(0, 3, 1, 2)
        with autocast("auto"):
            tokens = model.forward_features(pixels.to(device())).float().cpu()
        parts.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
        if time.monotonic() > deadline:
            break
    features = torch.cat(parts).numpy()
    return features, [row["label"] for row in rows[: len(features)]]


def main(root, task, seconds):
    model = timm_model(DEFAULTS["dinov2_base"].weights, True, img_size=SIDE).eval().to(device())
    if hardware().reads_in_int8():
        int8.quantise(model)
    x, labels = read(model, root / "train.csv", START + (1 - FITTING_SHARE) * seconds)
    x = (scaler := StandardScaler()).fit_transform(x)
    if task == "regression":
        head = RidgeCV(np.logspace(1, 5, 9)).fit(x, values := np.array(labels, float))
    else:
        flags = (binariser := MultiLabelBinarizer()).fit_transform(label.split(";") for label in labels)
        heads = [LogisticRegressionCV(Cs=[0.003, 0.03, 0.3], cv=3, scoring="neg_log_loss").fit(x, y) for y in flags.T]
    result = {"images": len(x), "seconds": round(time.monotonic() - START)}
    x, labels = read(model, root / "test.csv")
    x = scaler.transform(x)
    if task == "regression":
        error = np.abs(head.predict(x).clip(values.min(), values.max()) - np.array(labels, float)).mean()
    else:
        truth = binariser.transform(label.split(";") for label in labels)
        error = 1 - average_precision_score(truth, np.transpose([head.decision_function(x) for head in heads]))
    print(json.dumps(result | {"error": float(error)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
