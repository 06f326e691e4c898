"""Run an exported model's PyTorch twin on a worker's card, for more images than the CPU has time for."""

from pathlib import Path

import numpy as np
import torch

from convsmith.export.folder import read_module
from convsmith.training.hardware import device, hardware
from convsmith.training.images import forget_images

_MOST_IMAGES = 128  # small ones may be enlarged for a backbone


@torch.no_grad()
def probabilities_of(folder: Path, path: Path, rows: np.ndarray) -> np.ndarray:
    """For rows of an NHWC .npy file, in float32 as the ONNX file computes."""
    forget_images()
    predictor, pixels = read_module(folder).to(device()), np.load(path, mmap_mode="r")
    size = min(_MOST_IMAGES, max(1, hardware().pixels_a_pass // (pixels.shape[1] * pixels.shape[2])))
    batches = (torch.from_numpy(pixels[rows[start : start + size]]) for start in range(0, len(rows), size))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return torch.cat([predictor(batch.to(device()).float()) for batch in batches]).cpu().numpy()
