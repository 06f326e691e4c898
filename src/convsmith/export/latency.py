"""Time one image on one thread of ONNX Runtime."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convsmith.core.architecture import Architecture
from convsmith.core.work import Footprint, Problem
from convsmith.export.onnx_file import OPSET
from convsmith.export.quantising import quantise
from convsmith.modules.network import Network
from convsmith.modules.predictor import Predictor
from convsmith.runtime.model import latency_of, open_session


def _noise_images(problem: Problem) -> np.ndarray:
    size = (1, *problem.shape[1:], problem.shape.channels)
    return np.random.default_rng(0).normal(problem.mean, problem.std, size).astype(np.float32)


def time_file(model: Path, problem: Problem) -> float:
    return time_session(open_session(model, threads=1), problem)


def time_session(session: Any, problem: Problem) -> float:
    return latency_of(session, _noise_images(problem))


def _least_time(model: Path, problem: Problem) -> float:
    """Another worker's export may slow any one of the timings."""
    session = open_session(model, threads=1)
    return min(latency_of(session, _noise_images(problem), 0.04) for _ in range(5))


def time_architecture(text: str, problem: Problem, int8_too: bool) -> list[Footprint]:
    """Untrained, and traced by TorchScript, which takes a tenth as long as the real export for the same layers.

    The sizes are left at 0, since the two exporters' graphs differ in that.
    """
    architecture, images = Architecture.parse(text), _noise_images(problem)
    network = Network(architecture, problem, load_pretrained=False)
    predictor = Predictor(problem, [network], {"members": [{"scale": 1.0, "views": [[]]}]}).eval()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"), torch.no_grad():
        for weight in network.parameters():  # or equal ones would be merged, and run from the processor's cache
            weight.add_(torch.rand_like(weight), alpha=1e-3)
        exact, small = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        example = (torch.from_numpy(images),)
        torch.onnx.export(predictor, example, exact, input_names=["images"], opset_version=OPSET, dynamo=False)
        forms = [Footprint(_least_time(exact, problem), 0)]
        if int8_too:
            quantise(exact, small, images, architecture.is_transformer)
            forms.append(Footprint(_least_time(small, problem), 0, int8=True))
    return forms
