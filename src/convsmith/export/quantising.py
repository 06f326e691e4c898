"""An ONNX file in int8, by ONNX Runtime's quantiser."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# With full 8-bit weights, processors without VNNI overflow, and so give other answers.
_WEIGHTS = {"per_channel": True, "reduce_range": True}
_SMALLEST_MATRIX = 128  # a side; those of the resizing are smaller


def quantise(source: Path, target: Path, images: np.ndarray, method: str) -> None:
    """A CNN's ranges are fixed from the images. A transformer's vary too much, so they follow each token."""
    from onnxruntime import quantization

    logging.getLogger().setLevel(logging.ERROR)
    model = onnx.load(source)
    del model.graph.value_info[:]  # some releases of the quantiser transpose a weight, and trip over its old shape
    if method == "weights":
        _shrink_weights(model.graph)
    elif method == "tokens":
        large = {t.name for t in model.graph.initializer if len(t.dims) == 2 and min(t.dims) >= _SMALLEST_MATRIX}
        nodes = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in large]
        quantization.quantize_dynamic(model, target, ["MatMul"], nodes_to_quantize=nodes, **_WEIGHTS)
        model = onnx.load(target)
        _scale_each_token(model.graph)
    else:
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


def _scale_each_token(graph: Any) -> None:
    """The quantiser takes one range for the whole batch, so an image's answer would depend on those beside it."""
    constants = {"last": np.array([-1]), "step": np.float32(1 / 127), "tiny": np.float32(1e-12), "one": np.float32(1)}
    graph.initializer.extend(numpy_helper.from_array(np.asarray(v), f"int8.{k}") for k, v in constants.items())
    graph.initializer.append(numpy_helper.from_array(np.array(128, np.uint8), "int8.zero"))
    nodes, scales = [], {}  # for each value, the scales of the tokens that it came from
    for node in graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            (x,), (levels, scale, zero) = node.input, node.output
            scales[levels] = f"{x}.scale"
            nodes += [
                helper.make_node("Abs", [x], [f"{x}.abs"]),
                helper.make_node("ReduceMax", [f"{x}.abs", "int8.last"], [f"{x}.top"]),
                helper.make_node("Mul", [f"{x}.top", "int8.step"], [f"{x}.step"]),
                helper.make_node("Add", [f"{x}.step", "int8.tiny"], [scales[levels]]),
                helper.make_node("Div", [x, scales[levels]], [f"{x}.scaled"]),
                helper.make_node("QuantizeLinear", [f"{x}.scaled", "int8.one", "int8.zero"], [levels]),
                helper.make_node("Identity", ["int8.one"], [scale]),
                helper.make_node("Identity", ["int8.zero"], [zero]),
            ]
            continue
        nodes.append(node)
        if node.input and (scale := scales.get(node.input[0])):
            (out,) = node.output
            if node.op_type == "Mul":  # the last step of the integer product, which ONNX Runtime fuses with the others
                node.output[0] = f"{out}.unscaled"
                nodes.append(helper.make_node("Mul", [node.output[0], scale], [out]))
            else:
                scales[out] = scale
    del graph.node[:]
    graph.node.extend(nodes)
