"""Time one image on one thread of ONNX Runtime."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.core.work import Problem
from convsmith.export.onnx_file import traced
from convsmith.export.quantising import quantise
from convsmith.modules.network import Network
from convsmith.modules.predictor import Predictor
from convsmith.runtime.model import latency_of, open_session

_ROUNDS, _ROUND_SECONDS, _SECONDS = 4, 0.008, 0.15
_QUIET_SHARE = 0.03  # of the timings. The very lowest of many is partly an error in its network's ratio.


def _noise_images(problem: Problem) -> np.ndarray:
    size = (1, *problem.shape[1:], problem.shape.channels)
    return np.random.default_rng(0).normal(problem.mean, problem.std, size).astype(np.float32)


def time_files(files: Sequence[Path], problem: Problem, hoped: float = math.inf, patience: float = 0) -> list[float]:
    return time_sessions([open_session(file, threads=1) for file in files], problem, hoped, patience)


def time_sessions(sessions: list[Any], problem: Problem, hoped: float = math.inf, patience: float = 0) -> list[float]:
    """In short rounds, in which they take turns. While the first is slower than `hoped`, for up to `patience` s."""
    sizes = (session.get_inputs()[0].shape[1:3] for session in sessions)
    images = [_noise_images(replace(problem, shape=Shape(problem.shape.channels, *size))) for size in sizes]
    rounds, began = list[list[float]](), time.monotonic()
    while True:
        rounds.append([latency_of(one, image, _ROUND_SECONDS) for one, image in zip(sessions, images, strict=True)])
        spent = time.monotonic() - began
        if spent >= _SECONDS * len(sessions) * (1 if len(rounds) >= _ROUNDS else _ROUNDS):
            latencies = quietest(np.array(rounds))
            if latencies[0] <= hoped or spent > patience:
                return latencies


def quietest(times: np.ndarray) -> list[float]:
    """From rounds x networks: their usual ratios, at the quietest moments that any of them had.

    A busy machine only adds time, but each one's own lowest would favour whichever was lucky.
    """
    logs = np.log(times)
    own = np.median(logs - logs.mean(1, keepdims=True), 0)
    return np.exp(own + np.quantile(logs - own, _QUIET_SHARE, method="lower")).tolist()  # type: ignore[no-any-return]


def write_untrained(text: str, problem: Problem, exact: Path, small: Path | None) -> None:
    """In float32 and perhaps int8, to be timed."""
    architecture = Architecture.parse(text)
    problem = problem.for_input(architecture.input_shape(problem.shape))
    images = _noise_images(problem)
    network = Network(architecture, problem, load_pretrained=False)
    predictor = Predictor(problem, [network], {"members": [{"scale": 1.0, "views": [[]]}]}).eval()
    with torch.no_grad():
        for weight in network.parameters():  # as after training, no two are equal, so none are merged
            weight.add_(torch.rand_like(weight), alpha=1e-3)
    exact.write_bytes(traced(predictor, images, any_batch=False))
    if small:
        quantise(exact, small, images, architecture.int8_method)


def write_some(networks: Sequence[tuple[str, bool]], problem: Problem, folder: Path, seconds: float) -> list[Path]:
    """The first of these architectures, each in int8 or not, that can be begun within the seconds."""
    files, end = list[Path](), time.monotonic() + seconds
    for place, (text, int8) in enumerate(networks):
        if files and time.monotonic() > end:
            break
        exact, small = folder / f"{place}.onnx", folder / f"{place}-int8.onnx" if int8 else None
        write_untrained(text, problem, exact, small)
        files.append(small or exact)
    return files
