"""Time one image on one thread of ONNX Runtime."""

import io
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convsmith.core.architecture import Architecture
from convsmith.core.work import Problem
from convsmith.export.onnx_file import OPSET
from convsmith.modules.network import Network
from convsmith.modules.predictor import Predictor
from convsmith.runtime.model import open_session

_MOST_RUNS, _MOST_SECONDS = 200, 0.2


def time_file(model: Path | bytes, problem: Problem) -> float:
    return time_session(open_session(model, threads=1), problem)


def time_session(session: Any, problem: Problem) -> float:
    """The median, in seconds."""
    image = np.random.default_rng(0).normal(problem.mean, problem.std, (1, *problem.shape[1:], problem.shape.channels))
    inputs, times = {"images": image.astype(np.float32)}, list[float]()
    while len(times) < _MOST_RUNS and sum(times) < _MOST_SECONDS:
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_architecture(text: str, problem: Problem) -> float:
    """Untrained, and traced by TorchScript, which takes a tenth as long as the real export for the same layers."""
    network = Network(Architecture.parse(text), problem, load_pretrained=False)
    predictor = Predictor(problem, [network], {"members": [{"scale": 1.0, "views": [[]]}]}).eval()
    example, file = torch.zeros(1, *problem.shape[1:], problem.shape.channels), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(predictor, (example,), file, input_names=["images"], opset_version=OPSET, dynamo=False)  # type: ignore[arg-type]
    return time_file(file.getvalue(), problem)
