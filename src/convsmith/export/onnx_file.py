"""A predictor as one ONNX file that old and other runtimes open too: ONNX Runtime 1.17, and OpenCV 4 and 5."""

import logging
import math
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxscript.optimizer
import torch
from onnxscript import ir

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.core.work import Problem
from convsmith.export.taps import Tapped
from convsmith.modules.network import Network
from convsmith.modules.predictor import Predictor

OPSET = 18
op: Any = onnxscript.opset18
_IR_VERSION = 8  # the oldest that has the opset. torch writes its own newest, which older runtimes refuse.


def _gelu(x: Any, approximate: str = "none") -> Any:
    """In the order of operations that both ONNX Runtime and OpenCV fuse. OpenCV crashes on torch's own."""
    assert approximate == "none"
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)


def _hard_sigmoid(x: Any) -> Any:
    """OpenCV takes any product with a HardSigmoid for a HardSwish, and so breaks squeeze-and-excitation."""
    return op.Clip(op.Add(op.Mul(x, 1 / 6), 0.5), 0.0, 1.0)


_TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.gelu.default: _gelu, torch.ops.aten.hardsigmoid.default: _hard_sigmoid}


def write_onnx(predictor: Tapped, example: np.ndarray, path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    for module in predictor.modules():
        if hasattr(module, "fused_attn"):  # timm's plain attention needs no computed shapes
            module.fused_attn = False  # type: ignore[assignment]
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            predictor,
            (torch.from_numpy(example),),
            input_names=["images"],
            output_names=["probabilities", *predictor.tapped],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            custom_translation_table=_TRANSLATIONS,
            verbose=False,
        )
    assert program is not None
    model, graph = program.model, program.model.graph
    _fix_shapes(graph)
    _broadcast_tokens(graph)
    onnxscript.optimizer.remove_unused_nodes(model)
    onnxscript.optimizer.optimize(model)
    del graph.outputs[1:]
    model.ir_version = _IR_VERSION
    parts: list[Any] = [model, graph, *graph, *graph.inputs, *graph.initializers.values()]
    for part in parts + [value for node in graph for value in node.outputs]:
        part.metadata_props.clear()  # it holds this machine's paths
    ir.save(model, path)  # `program.save` would put large weights in a second file


def rehearse() -> None:
    """A process's first export spends seconds on imports, which an idle worker can pay beforehand."""
    problem = Problem(Shape(1, 4, 4), 2)
    network = Network(Architecture.parse("Unit(8,3) GlobalMax Softmax(2)"), problem)
    predictor = Predictor(problem, [network], {"members": [{"scale": 1.0, "views": [[]]}]}).eval()
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(Tapped(predictor).eval(), np.zeros((2, 4, 4, 1), np.float32), Path(folder, "model.onnx"))


def _fix_shapes(graph: ir.Graph) -> None:
    """Reshape to constants, with -1 for the batch. OpenCV can't compute shapes, or add two axes at once."""
    for node in list(graph):
        (out, *_) = node.outputs
        if node.op_type in ("Reshape", "Unsqueeze", "Squeeze") and out.shape and out.dtype == ir.DataType.FLOAT:
            sides = [side if isinstance(side, int) else -1 for side in out.shape]
            if sides.count(-1) == 1:
                shape = _constant(np.array(sides, np.int64))
                reshape = ir.node("Reshape", [node.inputs[0], shape.outputs[0]])
                ir.convenience.replace_nodes_and_values(graph, node, [node], [shape, reshape], [out], reshape.outputs)


def _broadcast_tokens(graph: ir.Graph) -> None:
    """A transformer's class token is expanded to the batch by a computed shape. Adding it to zeros needs none."""
    for node in [node for node in graph if node.op_type == "Concat"]:
        *tokens, patches = node.inputs
        for place, token in enumerate(tokens):
            if token and (expand := token.producer()) and expand.op_type == "Expand":
                constants = [_constant(np.array([value], np.int64)) for value in (0, 1, 1)] + [_constant(np.float32(0))]
                start, end, axis, zero = (constant.outputs[0] for constant in constants)
                first = ir.node("Slice", [patches, start, end, axis])
                zeros = ir.node("Mul", [first.outputs[0], zero])
                total = ir.node("Add", [zeros.outputs[0], expand.inputs[0]])
                graph.insert_before(node, [*constants, first, zeros, total])
                node.replace_input_with(place, total.outputs[0])


def _constant(value: Any) -> ir.Node:
    return ir.node("Constant", [], {"value": ir.tensor(np.asarray(value))})
