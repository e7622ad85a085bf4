"""FP16 graphs. Inputs, outputs, sums, norms and the selection stay in FP32."""

from functools import cache

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from cdpm.export.graph import (
    add_cast,
    add_constant,
    clean_up,
    clear_inferred_types,
    get_array,
    is_constant,
    replace_output,
)
from cdpm.export.passes.layers import compute_scale_and_shift, has_constant_weights

FLOAT, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
FP16_MAX = 65504.0
FP16_SCALE_OPSET = 19
"""The first with FP16 Q/DQ scales, for TensorRT's INT8 graphs."""
# These accumulate in FP32 inside their kernels, or cannot grow past their inputs.
FP16_OPERATORS = {"Conv", "BatchNormalization", "QuantizeLinear", "DequantizeLinear"}
# These are FP16 if an input already is. Operators in neither set are FP32.
TYPE_PRESERVING_OPERATORS = {
    "Relu", "Sigmoid", "MaxPool", "AveragePool", "Add", "Mul", "Concat", "Gather",
    "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity",
    "GlobalAveragePool", "Split", "Pad", "LeakyRelu", "PRelu", "HardSigmoid", "HardSwish", "Shape",
}  # fmt: skip


def convert_to_fp16(model: ir.Model) -> ir.Model:
    """Return a copy of `model` that computes its convolutions in FP16."""
    model = model.clone()
    graph = model.graph
    ShapeInferencePass(strict_mode=False, data_prop=False)(model)

    @cache
    def convert_value(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        name = f"{value.name}/{dtype.short_name()}"
        if is_constant(value):
            return add_constant(graph, get_array(value).astype(dtype.numpy()), name)
        return add_cast(graph, value, dtype, name)

    for node in list(graph):
        if node.op_type == "BatchNormalization" and has_constant_weights(node):
            _normalize_statistics(graph, node)
        if node.op_type == "DequantizeLinear":
            model.opset_imports[""] = max(model.opset_imports[""], FP16_SCALE_OPSET)
        has_fp16_input = any(value is not None and value.dtype == FLOAT16 for value in node.inputs)
        inherits_fp16 = has_fp16_input and node.op_type in TYPE_PRESERVING_OPERATORS
        is_fp16 = node.op_type in FP16_OPERATORS or inherits_fp16
        dtype, other_dtype = (FLOAT16, FLOAT) if is_fp16 else (FLOAT, FLOAT16)
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == other_dtype:
                node.replace_input_with(index, convert_value(value, dtype))
        for value in node.outputs:
            if value.dtype == other_dtype:
                value.type = ir.TensorType(dtype)
    for value in list(graph.outputs):
        if value.dtype == FLOAT16:
            replace_output(graph, value, convert_value(value, FLOAT))
    clear_inferred_types(model)
    return clean_up(model)


def _normalize_statistics(graph: ir.Graph, norm: ir.Node) -> None:
    """Set the mean to 0 and the variance to 1: a variance may overflow where the scale does not."""
    scale, shift = compute_scale_and_shift(norm)
    weights = {"scale": scale, "shift": shift, "mean": 0 * scale, "variance": np.ones_like(scale)}
    for index, (role, array) in enumerate(weights.items(), 1):
        norm.replace_input_with(index, add_constant(graph, array, f"{norm.outputs[0].name}/{role}"))
    norm.attributes["epsilon"] = ir.AttrFloat32("epsilon", 1e-12)
