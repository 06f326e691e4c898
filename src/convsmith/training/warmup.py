"""A worker's first task: start its libraries while the data is being decoded, and measure its speed."""

import ast
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.core.recipe import Recipe
from convsmith.core.trial import Fidelity, Trial
from convsmith.core.work import Assignment, DeviceError, Machine, Problem, TrainingData
from convsmith.modules.network import Network
from convsmith.runtime.model import open_session
from convsmith.training.hardware import autocast, device, hardware, number_type
from convsmith.training.images import forget_images
from convsmith.training.selfcheck import check_against_cpu
from convsmith.training.trial import run_trial

_REFERENCE = "Whiten(2,1) Unit(32,3,1,2) Unit(32,3,1,1) Unit(64,3,1,2) Unit(64,3,1,1) GlobalMax Softmax(2)"
_PROBLEM = Problem(Shape(3, 32, 32), 2)
_REFERENCE_PYTHON_SECONDS = 0.0085  # on the machine that the time estimates come from


def warm_up(
    kind: str, with_timm: bool, threads: int, precision: str = "auto", workers: int | None = None, asked: bool = False
) -> Machine:
    """`kind` is "cpu", "cuda" or "mps", which the user may have `asked` for. `workers` share the cards that it sees."""
    if kind == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows them even to an actor that asked for none
    if hardware().name != kind:
        raise DeviceError(hardware().fault if kind == "cuda" and hardware().fault else "PyTorch finds no such GPU.")
    if hardware().needs_checking:
        check_against_cpu(must_be_quicker=not asked)
    workers_a_card = hardware().share(workers)
    torch.set_num_threads(threads)
    slowness = [_python_slowness()]
    torch.optim.AdamW([torch.zeros(1)])  # the first optimiser imports much of torch
    slowness.append(_python_slowness())
    if with_timm:
        import timm  # noqa: F401

    side = hardware().timing_side
    quick = torch.randn(side, side, device=device(), dtype=number_type(precision))
    images_per_second = (_trial_speed if hardware().holds_images else _gradient_speed)(precision)
    return Machine(
        device=kind,
        cards=hardware().cards(),
        training_macs=images_per_second * Architecture.parse(_REFERENCE).cost(_PROBLEM.shape).macs,
        inference_macs=side**3 / _seconds(lambda: quick @ quick),
        export_macs=_export_macs(),
        # A shared machine has quick moments, on which a deadline can't rest.
        python_slowness=max(*slowness, _python_slowness()),
        workers_a_card=workers_a_card,
        bfloat16=number_type(precision) == torch.bfloat16,
    )


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        hardware().synchronise()
        times.append(time.perf_counter() - start)
    return min(times)


def _export_macs() -> float:
    """In ONNX Runtime itself: on some processors it is three times as fast as torch's float32."""
    from onnx import parser

    text = '<ir_version: 8, opset_import: ["" : 18]> g (float[512, 512] x) => (float[512, 512] y) {y = MatMul(x, x)}'
    session = open_session(parser.parse_model(text).SerializeToString(), threads=1)
    ones = np.ones((512, 512), np.float32)
    return 512**3 / _seconds(lambda: session.run(None, {"x": ones}))


def _python_slowness() -> float:
    return min(max(_seconds(_python_work) / _REFERENCE_PYTHON_SECONDS, 0.7), 4.0)


def _python_work() -> None:
    """Building and walking a graph of small objects, as the export does."""
    ast.unparse(ast.parse("y = f(x[1], k=2) + 3\n" * 300))


def _gradient_speed(precision: str) -> float:
    network = Network(Architecture.parse(_REFERENCE), _PROBLEM).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.randn(32, 32, 32, 3).permute(0, 3, 1, 2)

    def step() -> None:
        with autocast(precision):
            network(images).sum().backward()

    return len(images) / _seconds(step)


def _trial_speed(precision: str) -> float:
    """A real trial, since a captured step's time is mostly not arithmetic. It also loads what every trial needs."""
    rows = np.arange(1280)
    recipe = Recipe.model_validate({"precision": precision, "mirror": True}).model_dump()
    trial = Trial("find", _REFERENCE, recipe, Fidelity(16), 0, 0, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "images.npy")
        np.save(path, np.random.default_rng(0).standard_normal((len(rows), 32, 32, 3), np.float32))
        try:
            data = TrainingData(_PROBLEM, str(path), rows, rows % 2, rows // 256)
            return run_trial(data, Assignment(trial, 0, "accuracy")).result.images_per_second
        finally:
            forget_images()  # Windows can't remove a mapped file
