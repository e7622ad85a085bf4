"""Removing the `Shape` nodes through which a graph reads its batch size at run time.

Given a dynamic batch, OpenVINO 2026 moves such a node to the output of the first convolution. If
that one is INT8, it is then scaled wrongly, and so is everything after it.
"""

import math

import numpy as np
import onnx_ir as ir

from cdpm.export.graph import (
    add_cast,
    add_constant,
    add_node,
    clean_up,
    fix_batch_size,
    get_array,
    get_inputs,
    is_constant,
)

_BATCH_SIZES = (2, 3)
_Shapes = dict[str | None, np.ndarray]
"""By a tensor's name, its shape at each of `_BATCH_SIZES`, as a (2, rank) array."""


def remove_shape_nodes(model: ir.Model) -> ir.Model:
    """Return a copy of `model` whose Reshape, Resize and Range nodes need no `Shape` node."""
    model = model.clone()
    graph = model.graph
    if not any(node.op_type == "Shape" for node in graph):
        return model
    # As an output, a Range keeps its name when it is folded into a constant.
    annotated_model = model.clone()
    annotated_model.graph.outputs.extend(
        n.outputs[0] for n in annotated_model.graph if n.op_type == "Range"
    )
    static_models = [fix_batch_size(annotated_model, size) for size in _BATCH_SIZES]
    first_values, second_values = (
        ir.convenience.create_value_mapping(static_model.graph) for static_model in static_models
    )
    shapes: _Shapes = {
        name: np.array([first_shape.numpy(), second_shape.numpy()], np.int64)
        for name in first_values.keys() & second_values.keys()
        if (first_shape := first_values[name].shape) and (second_shape := second_values[name].shape)
        if first_shape.is_static() and second_shape.is_static()
    }
    batched_values: list[ir.Value] = []
    for node in list(graph):
        inputs, output = get_inputs(node), node.outputs[0]
        if (shape := shapes.get(output.name)) is None:
            continue
        is_batched = tuple(shape[:, 0]) == _BATCH_SIZES
        if node.op_type == "Reshape" and not is_constant(inputs[1]):
            if (target_shape := np.where(shape[0] == shape[1], shape[0], -1)).tolist().count(
                -1
            ) <= 1:
                node.replace_input_with(
                    1, add_constant(graph, target_shape, f"{output.name}/shape")
                )
        elif node.op_type == "Resize" and inputs[0].name in shapes and not is_constant(inputs[-1]):
            scales = np.float32(shape[0] / shapes[inputs[0].name][0])
            if (np.float64(scales) * shapes[inputs[0].name] == shape).all():
                node.resize_inputs(3)
                node.replace_input_with(2, add_constant(graph, scales, f"{output.name}/scales"))
        elif (
            node.op_type == "Range" and is_batched and batched_values and _is_row_index_range(node)
        ):
            source = min(reversed(batched_values), key=lambda x: math.prod(shapes[x.name][0]))
            output.replace_all_uses_with(_add_row_indices(graph, source, shapes, output))
        elif (
            is_batched
            and output.name in first_values
            and first_values[output.name].dtype == ir.DataType.FLOAT
        ):
            batched_values.append(output)
    return clean_up(model)


def _is_row_index_range(node: ir.Node) -> bool:
    """Return whether the Range `node` starts at 0 and has a step of 1."""
    return [get_array(x).item() for x in node.inputs[::2] if is_constant(x)] == [0, 1]


def _add_row_indices(
    graph: ir.Graph, source: ir.Value, shapes: _Shapes, range_output: ir.Value
) -> ir.Value:
    """Compute 0, 1, ... N - 1 from any (N, ...) float tensor, as a cumulative sum of ones."""
    name, one = range_output.name, np.float32(1)
    if (rank := shapes[source.name].shape[1]) > 1:
        source = add_node(graph, "ReduceMax", [source, np.arange(1, rank)], f"{name}/n", keepdims=0)
    ones = add_node(graph, "Clip", [source, one, one], f"{name}/ones")
    indices = add_node(graph, "CumSum", [ones, np.int64(0)], f"{name}/sum", exclusive=1)
    return add_cast(graph, indices, range_output.dtype or ir.DataType.INT64, f"{name}/indices")
