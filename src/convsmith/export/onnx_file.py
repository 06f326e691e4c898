"""A predictor as one ONNX file that old and other runtimes open too: ONNX Runtime 1.17, and OpenCV 4 and 5."""

import io
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from onnxscript import ir
from torch import nn

from convsmith.core.architecture import Architecture
from convsmith.core.layers import Shape
from convsmith.core.work import Problem
from convsmith.export.taps import Tapped
from convsmith.modules.network import Network
from convsmith.modules.predictor import Predictor

OPSET = 18
_IR_VERSION = 8  # the oldest that has the opset. Older runtimes refuse a newer one.
_LARGEST_SHAPE = 16  # values: a longer constant is a weight


def traced(
    module: nn.Module, example: np.ndarray, outputs: Sequence[str] = ("probabilities",), any_batch: bool = True
) -> bytes:
    """By TorchScript's exporter, which takes a fifth as long as the default one."""
    for part in module.modules():
        if hasattr(part, "fused_attn"):  # timm's plain attention needs no computed shapes
            part.fused_attn = False  # type: ignore[assignment]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module,
            (torch.from_numpy(example),),
            file := io.BytesIO(),  # type: ignore[arg-type]
            input_names=["images"],
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in ("images", "probabilities") if any_batch},
            opset_version=OPSET,
            dynamo=False,
        )
    return file.getvalue()


def write_onnx(predictor: Tapped, example: np.ndarray, path: Path) -> None:
    model = ir.from_proto(onnx.load_from_string(traced(predictor, example, ["probabilities", *predictor.tapped])))
    graph = model.graph
    _forget_shapes(graph)
    _broadcast_tokens(graph)
    _clip_hard_sigmoids(graph)
    onnxscript.optimizer.remove_unused_nodes(model)
    _fix_shapes(model)
    onnxscript.optimizer.remove_unused_nodes(model)
    onnxscript.optimizer.optimize(model)
    _shorten_names(graph)
    del graph.outputs[1:]
    _forget_shapes(graph)
    link = predictor.predictor.link
    graph.outputs[0].name, graph.outputs[0].shape = link.output_name, ir.Shape(["batch", link.columns])
    model.ir_version = _IR_VERSION
    ir.save(model, path)


def rehearse() -> None:
    """A process's first export spends seconds on imports, which an idle worker can pay beforehand."""
    problem = Problem(Shape(1, 4, 4), 2)
    network = Network(Architecture.parse("Unit(8,3) GlobalMax Softmax(2)"), problem)
    predictor = Predictor(problem, [network], {"members": [{"scale": 1.0, "views": [[]]}]}).eval()
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(Tapped(predictor).eval(), np.zeros((1, 4, 4, 1), np.float32), Path(folder, "model.onnx"))


def _forget_shapes(graph: ir.Graph) -> None:
    """The exporter may call a batch of mirrored views `batch` too, and ONNX Runtime then reuses too small a buffer."""
    for node in graph:
        for value in node.outputs:
            value.shape = None


def _shorten_names(graph: ir.Graph) -> None:
    """The exporter's would be a tenth of a small file, and its notes hold this machine's paths."""
    for number, node in enumerate(graph):
        node.name, node.doc_string = f"n{number}", None
        node.metadata_props.clear()
        for place, value in enumerate(node.outputs):
            if not value.is_graph_output():
                value.name = f"v{number}.{place}"


def _shapes_for(model: ir.Model, batch: int) -> dict[str, tuple[Any, ...]]:
    """Of each float value, as far as ONNX can infer it. The weights are left out, or they would be copied."""
    graph = model.graph
    weights = {name: value.const_value for name, value in graph.initializers.items() if value.const_value}
    images = batch, *(graph.inputs[0].shape or ())[1:]
    large = {name: tensor for name, tensor in weights.items() if tensor.size > _LARGEST_SHAPE}
    inputs = [onnx.helper.make_tensor_value_info(name, own.dtype, own.shape.numpy()) for name, own in large.items()]
    inputs.append(onnx.helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, images))  # type: ignore[arg-type]
    small = [onnx.numpy_helper.from_array(own.numpy(), name) for name, own in weights.items() if name not in large]
    bare = onnx.helper.make_graph(list(map(ir.to_proto, graph)), "bare", inputs, [], small)  # type: ignore[arg-type]
    inferred = onnx.shape_inference.infer_shapes(
        onnx.helper.make_model(bare, opset_imports=[onnx.helper.make_opsetid("", OPSET)]), data_prop=True
    )
    types = {value.name: value.type.tensor_type for value in inferred.graph.value_info}
    floats = {name: kind.shape.dim for name, kind in types.items() if kind.elem_type == onnx.TensorProto.FLOAT}
    return {name: tuple(side.dim_value for side in sides) for name, sides in floats.items()}


def _fix_shapes(model: ir.Model) -> None:
    """Reshape to constants, with -1 for the side that follows the batch. OpenCV can't compute shapes."""
    graph, (one, two) = model.graph, (_shapes_for(model, batch) for batch in (1, 2))
    for node in list(graph):
        (out, *_), name = node.outputs, node.outputs[0].name
        if node.op_type in ("Reshape", "Unsqueeze", "Squeeze", "Flatten") and name in one and 0 not in one[name]:
            sides = [side if side == other else -1 for side, other in zip(one[name], two[name], strict=True)]
            if sides.count(-1) == 1:
                shape = _constant(np.array(sides, np.int64))
                reshape = ir.node("Reshape", [node.inputs[0], shape.outputs[0]])
                ir.convenience.replace_nodes_and_values(graph, node, [node], [shape, reshape], [out], reshape.outputs)


def _clip_hard_sigmoids(graph: ir.Graph) -> None:
    """OpenCV takes any product with a HardSigmoid for a HardSwish, and so breaks squeeze-and-excitation."""
    for node in [node for node in graph if node.op_type == "HardSigmoid"]:
        constants = [_constant(np.float32(value)) for value in (1 / 6, 0.5, 0, 1)]
        sixth, half, zero, one = (constant.outputs[0] for constant in constants)
        scaled = ir.node("Mul", [node.inputs[0], sixth])
        shifted = ir.node("Add", [scaled.outputs[0], half])
        clipped = ir.node("Clip", [shifted.outputs[0], zero, one])
        nodes = [*constants, scaled, shifted, clipped]
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, clipped.outputs)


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
