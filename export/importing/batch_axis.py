"""Making a graph that was exported for one batch size take any."""

import math

import numpy as np
import onnx_ir as ir

from cdpm.export.graph import (
    Operand,
    add_constant,
    add_node,
    clean_up,
    get_array,
    get_inputs,
    get_static_shape,
    is_constant,
)


def free_batch_axis(static_model: ir.Model) -> ir.Model:
    """Return a copy of a model with static shapes, without the batch size in its constants.

    The shapes do not always show which axis is the batch, so the caller must check the result.
    """
    model = static_model.clone()
    graph, (images,) = model.graph, model.graph.inputs
    batch_size, *image_shape = get_static_shape(images)
    positions = {images: (0, 1)}
    for node in list(graph):
        name, shape = node.outputs[0].name, get_static_shape(node.outputs[0])
        source = next((value for value in get_inputs(node) if value in positions), None)
        position = (
            (0, 1)
            if source is None
            else _propagate_batch_position(node, source, *positions[source])
        )
        positions |= dict.fromkeys(node.outputs, position)
        if node.op_type == "Squeeze" and len(node.inputs) == 1:  # It would drop a batch of 1.
            node.op_type = "Reshape"
            node.resize_inputs(2)
        if node.op_type in ("Reshape", "Expand") and shape:
            target_shape = np.array(shape)
            target_shape[position[0]] = -1 if node.op_type == "Reshape" else 1
            node.replace_input_with(1, add_constant(graph, target_shape, f"{name}/shape"))
        elif node.op_type == "Resize" and len(node.inputs) == 4:
            scales = np.divide(shape, get_static_shape(node.inputs[0])) * (1 + 1e-7)
            scales[:2] = 1
            node.resize_inputs(3)
            node.replace_input_with(2, add_constant(graph, np.float32(scales), f"{name}/scales"))
        elif node.op_type in ("Concat", "Add", "Sub", "Mul", "Div"):
            _free_constants(graph, node, batch_size)
    images.shape = ir.Shape(["batch", *image_shape])
    return clean_up(model)


def _propagate_batch_position(
    node: ir.Node, source: ir.Value, axis: int, outer_factor: int
) -> tuple[int, int]:
    """Return the batch's position in the output of `node`, given that in its input `source`.

    A position is an axis, and the size of the factors of that axis that are outside the batch: an
    attention layer's (tokens * batch, channels) tensor has the position (0, tokens).
    """
    source_shape, shape = get_static_shape(source), get_static_shape(node.outputs[0])
    if node.op_type == "Transpose" and "perm" in node.attributes:
        return list(node.attributes["perm"].as_ints()).index(axis), outer_factor
    if node.op_type == "Gather" and node.attributes.get_int("axis", 0) in range(axis):
        return axis + len(shape) - len(source_shape), outer_factor
    if node.op_type not in ("Reshape", "Flatten", "Squeeze", "Unsqueeze") or len(shape) < 2:
        return min(axis, max(0, len(shape) - 1)), outer_factor
    outer_size = math.prod(source_shape[:axis]) * outer_factor
    sizes = [math.prod(shape[:index]) for index in range(len(shape) - 1)]  # The last is channels.
    size = max(size for size in sizes if size <= outer_size)
    return sizes.index(size), outer_size // size


def _free_constants(graph: ir.Graph, node: ir.Node, batch_size: int) -> None:
    """Keep one row of each constant that has one for each crop, such as a class token."""
    name, rank = node.outputs[0].name, len(get_static_shape(node.outputs[0]))
    for index, value in enumerate(node.inputs):
        if not is_constant(value) or (array := get_array(value)).ndim != rank or rank < 2:
            continue
        if len(array) == batch_size and (array == array[:1]).all():
            row = add_constant(graph, array[:1], f"{name}/row")
            if node.op_type == "Concat":
                batch_dim = add_node(graph, "Shape", graph.inputs, f"{name}/batch", end=1)
                inputs: list[Operand] = [batch_dim, np.ones(rank - 1, np.int64)]
                shape = add_node(graph, "Concat", inputs, f"{name}/shape", axis=0)
                row = add_node(graph, "Expand", [row, shape], f"{name}/rows")
            node.replace_input_with(index, row)
