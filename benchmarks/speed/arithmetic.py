"""A graph's multiply-adds, and an ideal INT8 network that shows a processor's peak rate."""

import math
from pathlib import Path

import numpy as np
import onnx

IDEAL_SAMPLE_SHAPE = (256, 48, 48)
_IDEAL_LAYER_COUNT = 8


def count_multiply_adds(path: Path) -> int:
    """Return the multiply-adds of the convolutions for one sample, including those on padding."""
    model = onnx.load(path, load_external_data=False)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.value_info, *graph.output)
    } | {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    return sum(
        math.prod(shapes[node.output[0]][1:]) * math.prod(shapes[node.input[1]][1:])
        for node in graph.node
        if node.op_type == "Conv"
    )


def write_ideal_network(path: Path) -> Path:
    """Write a stack of wide 3x3 INT8 convolutions with nothing between them."""
    channels, height, width = IDEAL_SAMPLE_SHAPE
    layers = " ".join(
        f"c{i} = Conv<pads = [1, 1, 1, 1]>(a{i}, kernel) q{i} = QuantizeLinear(c{i}, scale, u0) "
        f"a{i + 1} = DequantizeLinear(q{i}, scale, u0)"
        for i in range(_IDEAL_LAYER_COUNT)
    )
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19]>
    ideal (uint8[n, {channels}, {height}, {width}] x) => (float[n, {channels}, 1, 1] y)
    <float scale = {{0.01}}, uint8 u0 = {{0}}, int8 s0 = {{0}}> {{
        a0 = DequantizeLinear(x, scale, u0)
        kernel = DequantizeLinear(weights, scale, s0)
        {layers}
        y = GlobalMaxPool(a{_IDEAL_LAYER_COUNT})
    }}""")
    weights = np.random.default_rng(0).integers(-2, 3, (channels, channels, 3, 3), np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, path)
    return path
