"""Write `model/`, with its ONNX file checked against PyTorch."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from convsmith import __version__, runtime
from convsmith.core.architecture import Architecture
from convsmith.core.backbones import BACKBONES, Backbone, register
from convsmith.core.layers import Shape
from convsmith.core.work import Footprint, Member, Problem, TrainingData
from convsmith.export.latency import time_files, time_sessions
from convsmith.export.onnx_file import write_onnx
from convsmith.export.quantising import quantise
from convsmith.export.taps import Tapped
from convsmith.modules.network import Network, trained_network
from convsmith.modules.predictor import Predictor
from convsmith.modules.subnetwork import SubnetworkBackbone
from convsmith.runtime import standalone
from convsmith.runtime.decision import rule_of
from convsmith.runtime.heat import HEADS
from convsmith.runtime.model import TOLERANCE, open_session

_CALIBRATION_IMAGES = 64
_SLOW_MACS = 5e9  # PyTorch would take seconds to check more than one image
_FEWEST_COMPARED, _MOST_COMPARED, _COMPARING_SECONDS = 6, 200, 0.7


def write_model(data: TrainingData, members: list[Member], about: dict[str, Any], folder: Path) -> Footprint:
    """In float32. `about` has the classes and the layout."""
    problem = data.problem
    torch.set_num_threads(runtime.CORES)
    parts = [
        {"architecture": m.trial.architecture, "views": m.trial.test_time_flips, "scale": m.scale} for m in members
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(standalone.source(), "utf-8")
    about = {
        "format_version": runtime.FORMAT_VERSION,
        "convsmith": __version__,
        **about,
        "input": "images: float32, N x height x width x channels, levels as decoded. Scaling is inside the graph.",
        "scaling": {"mean": problem.mean, "std": problem.std},
        "members": parts,
        "backbones": [BACKBONES[name].stored(shareable=True) for name in dict.fromkeys(_backbone_names(members))],
    }
    predictor = Predictor(problem, [_trained(member, problem) for member in members], about).eval()
    slow = sum(member.trial.macs for member in members) > _SLOW_MACS
    sample = np.load(data.path, mmap_mode="r")[data.rows[np.arange(3) % len(data.rows)]].astype(np.float32)
    sample, tapped = sample[: 2 if slow else None], Tapped(predictor).eval()
    with torch.no_grad():
        outputs = tapped(torch.from_numpy(sample[-1:] if slow else sample))
    about["maps"], heads = tapped.maps(outputs, [member.scale for member in members])
    np.savez(folder / HEADS, **heads)
    (folder / "model.json").write_text(json.dumps(about, indent=1, ensure_ascii=False), "utf-8")
    _save_weights(predictor, folder / "weights.safetensors")
    for module in list(predictor.modules()):
        if isinstance(module, SubnetworkBackbone):
            module.fold()  # or the exporter would trace each norm, only to fold it itself
    write_onnx(tapped, sample[:1], folder / "model.onnx")
    del predictor, tapped
    session, expected = open_session(folder / "model.onnx", threads=1), outputs[0].numpy()
    gap = np.abs(session.run(None, {"images": sample})[0][-len(expected) :] - expected).max()
    if not gap <= TOLERANCE * rule_of(about).unit:
        raise RuntimeError(f"the ONNX file's outputs differ from PyTorch's by {gap:.2g}")
    return Footprint(time_sessions([session], problem)[0], (folder / "model.onnx").stat().st_size)


def quantised_copy(data: TrainingData, source: Path, target: Path, method: str) -> tuple[Footprint, np.ndarray]:
    """Also returns how far it moves the logits of the first validation images, as many as a moment allows."""
    pixels = np.load(data.path, mmap_mode="r")
    quantise(source, target, pixels[data.rows[data.folds > 0][:_CALIBRATION_IMAGES]], method)
    sessions, noise = [open_session(path, runtime.CORES) for path in (source, target)], []
    rule = rule_of(json.loads(source.with_name("model.json").read_text("utf-8")))
    end = time.monotonic() + _COMPARING_SECONDS
    for row in data.rows[data.folds == 0][:_MOST_COMPARED]:
        image = {"images": pixels[row][None].astype(np.float32)}
        before, after = (rule.logits(session.run(None, image)[0][0]) for session in sessions)
        noise.append(after - before)
        if len(noise) >= _FEWEST_COMPARED and time.monotonic() > end:
            break
    return Footprint(time_files([target], data.problem)[0], target.stat().st_size, int8=True), np.array(noise)


def _backbone_names(members: list[Member]) -> list[str]:
    layers = (Architecture.parse(member.trial.architecture).backbone for member in members)
    return [layer.name for layer in layers if layer]


def _trained(member: Member, problem: Problem) -> Network:
    weights = load_file(member.weights_path) if member.weights_path else {}
    return trained_network(Architecture.parse(member.trial.architecture), problem, weights)


def _save_weights(predictor: Predictor, path: Path) -> None:
    seen: set[int] = set()
    tensors = {}
    for name, tensor in predictor.state_dict().items():  # safetensors refuses a recurrent block's shared filters
        tensors[name] = tensor.clone() if tensor.data_ptr() in seen else tensor.contiguous()
        seen.add(tensor.data_ptr())
    save_file(tensors, path)
    shutil.copymode(path.with_name("model.json"), path)  # safetensors makes it private


def read_module(folder: Path) -> Predictor:
    about = json.loads((folder / "model.json").read_text("utf-8"))
    # One that a run in this process has registered also knows where its weights are.
    register(Backbone.restored(record) for record in about.get("backbones", ()) if record["name"] not in BACKBONES)
    layout = runtime.Layout(**about["preprocessing"])
    shape = Shape(layout.channels, layout.height, layout.width)
    problem = Problem(shape, len(about["classes"]), about["scaling"]["mean"], about["scaling"]["std"], layout.eight_bit)
    networks = [
        Network(Architecture.parse(part["architecture"]), problem, load_pretrained=False) for part in about["members"]
    ]
    predictor = Predictor(problem, networks, about)
    predictor.load_state_dict(load_file(folder / "weights.safetensors"))
    return predictor.eval()
