"""An ONNX file in int8."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# With full 8-bit weights, processors without VNNI overflow, and so give other answers.
_WEIGHTS = {"per_channel": True, "reduce_range": True}
_TOP_WEIGHT = 63
_SMALLEST_MATRIX = 128  # a side; those of the resizing are smaller


def quantise(source: Path, target: Path, images: np.ndarray, method: str) -> None:
    """ONNX Runtime's quantiser fixes a CNN's ranges from the images. A transformer's vary too much for that."""
    model = onnx.load(source)
    del model.graph.value_info[:]  # some releases of the quantiser transpose a weight, and trip over its old shape
    if method == "weights":
        _shrink_weights(model.graph)
    elif method == "tokens":
        _multiply_in_int8(model.graph)
    else:
        from onnxruntime import quantization

        logging.getLogger().setLevel(logging.ERROR)
        quantization.quantize_static(
            model,
            target,
            _Images(iter(images)),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool", "Gemm"],
            nodes_to_exclude=_outside_the_network(model.graph),
            activation_type=quantization.QuantType.QUInt8,
            # The mean of the images' extremes: one outlier would otherwise coarsen all values. It would clip logits.
            extra_options={"CalibMovingAverage": True, "OpTypesToExcludeOutputQuantization": ["Gemm"]},
            **_WEIGHTS,
        )
        model = onnx.load(target)
    del model.graph.value_info[:]
    onnx.save(model, target)


def _shrink_weights(graph: Any) -> None:
    """A scale for each filter. A runtime multiplies them out as it loads the file, so the latency stays as it was."""
    filters = {node.input[1]: 0 for node in graph.node if node.op_type == "Conv"}
    for node in (node for node in graph.node if node.op_type == "Gemm"):
        filters[node.input[1]] = int(not any(given.name == "transB" and given.i for given in node.attribute))
    kept, nodes = [], []
    for place, tensor in enumerate(graph.initializer):
        if tensor.name not in filters:
            kept.append(tensor)
            continue
        weights = numpy_helper.to_array(tensor)
        others = tuple(axis for axis in range(weights.ndim) if axis != filters[tensor.name])
        scale = np.abs(weights).max(others, keepdims=True).clip(1e-30) / np.float32(127)
        levels, steps, wide = (f"int8.{part}{place}" for part in "lsw")
        kept += map(numpy_helper.from_array, (np.rint(weights / scale).astype(np.int8), scale), (levels, steps))
        nodes.append(helper.make_node("Cast", [levels], [wide], to=onnx.TensorProto.FLOAT))
        nodes.append(helper.make_node("Mul", [wide, steps], [tensor.name]))
    nodes += graph.node
    del graph.initializer[:], graph.node[:]
    graph.initializer.extend(kept)
    graph.node.extend(nodes)


class _Images:
    def __init__(self, images: Iterator[np.ndarray]) -> None:
        self._images = images

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"images": image[None].astype(np.float32)} for image in self._images), None)


def _outside_the_network(graph: Any) -> list[str]:
    """All up to the first convolution, and the calibration after the last product.

    That convolution may whiten: it then amplifies differences between pixels that are smaller than a step of int8.
    """
    kinds = [node.op_type for node in graph.node]
    layers = [place for place, kind in enumerate(kinds) if kind in ("Conv", "Gemm")]
    return [node.name for node in (*graph.node[: layers[0] + 1], *graph.node[layers[-1] + 1 :])]


def _multiply_in_int8(graph: Any) -> None:
    """As ONNX Runtime's dynamic quantiser would, but with a scale for each token. Its one scale for the whole batch
    would make an image's answer depend on those beside it.
    """
    constants = {"last": np.array([-1]), "step": np.float32(1 / 127), "tiny": np.float32(1e-12), "one": np.float32(1)}
    graph.initializer.extend(numpy_helper.from_array(np.asarray(v), f"int8.{k}") for k, v in constants.items())
    graph.initializer.append(numpy_helper.from_array(np.array(128, np.uint8), "int8.zero"))
    large = {t.name: t for t in graph.initializer if len(t.dims) == 2 and min(t.dims) >= _SMALLEST_MATRIX}
    for node in graph.node:
        for name in node.input[:1] if node.op_type == "MatMul" else node.input:
            large.pop(name, None)
    for name, tensor in large.items():
        weights = numpy_helper.to_array(tensor)
        steps = np.abs(weights).max(0).clip(1e-30) / np.float32(_TOP_WEIGHT)
        tensor.CopyFrom(numpy_helper.from_array(np.rint(weights / steps).astype(np.int8), name))
        graph.initializer.append(numpy_helper.from_array(steps, f"{name}.steps"))
    nodes = []
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in large:
            nodes.append(node)
            continue
        (x, name), (out,) = node.input, node.output
        nodes += [
            helper.make_node("Abs", [x], [f"{out}.abs"]),
            helper.make_node("ReduceMax", [f"{out}.abs", "int8.last"], [f"{out}.top"]),
            helper.make_node("Mul", [f"{out}.top", "int8.step"], [f"{out}.step"]),
            helper.make_node("Add", [f"{out}.step", "int8.tiny"], [f"{out}.scale"]),
            helper.make_node("Div", [x, f"{out}.scale"], [f"{out}.scaled"]),
            helper.make_node("QuantizeLinear", [f"{out}.scaled", "int8.one", "int8.zero"], [f"{out}.levels"]),
            helper.make_node("MatMulInteger", [f"{out}.levels", name, "int8.zero"], [f"{out}.sums"]),
            helper.make_node("Cast", [f"{out}.sums"], [f"{out}.wide"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [f"{out}.wide", f"{name}.steps"], [f"{out}.unscaled"]),
            helper.make_node("Mul", [f"{out}.unscaled", f"{out}.scale"], [out]),
        ]
    del graph.node[:]
    graph.node.extend(nodes)
