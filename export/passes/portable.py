"""Lowering a graph to plain float operators with static shapes, for small runtimes.

Booleans and indices become floats: a comparison is a steep clipped ramp, `Where` a weighted sum,
and `Gather` a product with a one-hot matrix. So CDPM's window selection keeps its result.
"""

import math
from functools import reduce

import numpy as np
import onnx
import onnx_ir as ir

from cdpm.export.graph import (
    IR_VERSION,
    VIEW_OPERATORS,
    Operand,
    clean_up,
    fix_batch_size,
    get_array,
    get_static_shape,
    is_constant,
)
from cdpm.export.passes.fp16 import FP16_MAX
from cdpm.export.passes.layers import find_layers, fold_batch_norm
from cdpm.export.passes.plain_builder import PlainBuilder, Shape, Tensor

PORTABLE_OPSET = 17
"""The last in which reductions take their axes as an attribute."""
RAMP_SLOPE = 4096.0
"""Applied twice, it resolves a difference of 6e-8, and no product overflows FP16."""
_UNARY_OPERATORS = {
    "Relu", "Sigmoid", "Tanh", "Sqrt", "Exp", "Log", "Erf", "Floor", "LeakyRelu", "Elu",
    "HardSigmoid", "HardSwish", "Softplus",
}  # fmt: skip
_IMAGE_OPERATORS = {
    "Conv", "BatchNormalization", "InstanceNormalization", "MaxPool", "AveragePool",
    "GlobalAveragePool", "GlobalMaxPool",
}  # fmt: skip


def lower_to_plain_operators(model: ir.Model) -> ir.Model:
    """Return the FP32 `model`, which has one float input and one output, for one crop at a time."""
    model = fix_batch_size(model, 1)
    for layer in find_layers(model):
        fold_batch_norm(model.graph, layer)
    (source_input,), (source_output,) = model.graph.inputs, model.graph.outputs
    images = ir.val(source_input.name, ir.DataType.FLOAT, source_input.shape)
    builder = PlainBuilder(ir.Graph([images], [], nodes=[], opset_imports={"": PORTABLE_OPSET}))
    tensors = {source_input: Tensor(images, get_static_shape(images))}

    def get_tensor(value: ir.Value) -> Tensor:
        return Tensor.from_array(get_array(value)) if is_constant(value) else tensors[value]

    for node in model.graph:
        inputs = [None if value is None else get_tensor(value) for value in node.inputs]
        shapes = [get_static_shape(value) for value in node.outputs]
        for index, (value, shape) in enumerate(zip(node.outputs, shapes, strict=True)):
            if node.op_type == "Split":
                axis = node.attributes.get_int("axis", 0) % len(shape)
                start = sum(earlier_shape[axis] for earlier_shape in shapes[:index])
                source = get_tensor(node.inputs[0])  # type: ignore[arg-type]
                tensors[value] = builder.take_indices(
                    source, range(start, start + shape[axis]), axis
                )
            else:
                tensors[value] = Tensor(_lower_node(builder, node, inputs, shape).data, shape)
    output = builder.get_view(tensors[source_output], get_static_shape(source_output))
    assert isinstance(output, ir.Value)
    output.name = source_output.name
    builder.graph.outputs.append(output)
    return clean_up(ir.Model(builder.graph, ir_version=IR_VERSION))


def _lower_node(
    builder: PlainBuilder, node: ir.Node, inputs: list[Tensor | None], shape: Shape
) -> Tensor:
    """Return a tensor with the elements of the node's output, whose shape is `shape`."""
    operands = [tensor for tensor in inputs if tensor is not None]
    x, op_type, add_binary = operands[0], node.op_type, builder.add_binary
    constants = [x.data if x and isinstance(x.data, np.ndarray) else None for x in inputs]
    constants += [None] * 4  # Omitted trailing inputs.
    axis = node.attributes.get_int("axis", 0) % max(1, len(x.shape))
    match op_type:
        case _ if op_type in VIEW_OPERATORS:
            return x
        case _ if op_type in _UNARY_OPERATORS:
            return builder.add_unary(op_type, x, **_get_attributes(node))
        case "Add" | "Sub" | "Mul" | "Div" | "Pow" | "Min" | "Max":
            return reduce(lambda left, right: add_binary(op_type, left, right), operands)
        case "Neg":
            return add_binary("Mul", x, -1.0)
        case "Abs":
            return _add_absolute(builder, x)
        case "Reciprocal":
            return add_binary("Pow", x, -1.0)
        case "Clip" if all(isinstance(bound.data, np.ndarray) for bound in operands[1:]):
            low, high = (None if bound is None else float(bound) for bound in constants[1:3])
            bounds = -FP16_MAX if low is None else low, FP16_MAX if high is None else high
            return builder.add_unary("Clip", x, *bounds)
        case "Greater" | "Less" | "GreaterOrEqual" | "LessOrEqual":
            left, right = operands if op_type in ("Greater", "LessOrEqual") else operands[::-1]
            mask = _add_step(builder, add_binary("Sub", left, right))
            return add_binary("Sub", 1.0, mask) if op_type.endswith("Equal") else mask
        case "Equal":
            distance = _add_absolute(builder, add_binary("Sub", *operands))
            return add_binary("Sub", 1.0, _add_step(builder, distance))
        case "Not":
            return add_binary("Sub", 1.0, x)
        case "And" | "Or":
            return add_binary("Mul" if op_type == "And" else "Max", *operands)
        case "Where":
            false_branch = add_binary("Mul", add_binary("Sub", 1.0, x), operands[2])
            return add_binary("Add", add_binary("Mul", x, operands[1]), false_branch)
        case "ReduceMean" | "ReduceMax" | "ReduceMin" | "ReduceSum" | "ReduceL2":
            axes = range(len(x.shape)) if constants[1] is None else constants[1] % len(x.shape)
            return _add_reduction(builder, op_type, x, list(map(int, axes)))
        case "Concat":
            return builder.add_concat(operands, axis)
        case "Slice":
            starts, ends, axes, steps = constants[1:5]
            assert starts is not None and ends is not None
            for index, start in enumerate(starts):
                axis = index if axes is None else int(axes[index]) % len(x.shape)
                span = slice(start, ends[index], 1 if steps is None else steps[index])
                x = builder.take_indices(x, range(x.shape[axis])[span], axis)
            return x
        case "Gather" if (indices := constants[1]) is not None:
            return builder.take_indices(x, (indices.ravel() % x.shape[axis]).tolist(), axis)
        case "Gather":
            column = Tensor(operands[1].data, (math.prod(operands[1].shape), 1))
            offsets = add_binary("Sub", column, Tensor.from_array(np.arange(x.shape[axis])))
            one_hot = builder.add_unary(
                "Relu", add_binary("Sub", 1.0, _add_absolute(builder, offsets))
            )
            return builder.select_one_hot(x, one_hot, axis)
        case "MatMul" if min(len(x.shape), len(operands[1].shape)) > 1:
            return builder.add_matmul(*operands)
        case "Expand":
            return builder.expand_tensor(x, shape)
        case "Transpose":
            return builder.transpose_tensor(
                x, node.attributes.get_ints("perm", range(len(shape))[::-1])
            )
        case "Resize" if len(shape) == 4 and shape[:2] == x.shape[:2]:
            rows = [Tensor(x.data, (1, shape[0] * shape[1], *x.shape[2:])), None, None]
            target_shape = (1, shape[0] * shape[1], *shape[2:])
            return _copy_node(builder, node, [*rows, Tensor.from_array(target_shape)], target_shape)
        case "Conv" if shape[2:] == x.shape[2:] == operands[1].shape[2:] == (1, 1):
            if node.attributes.get_int("group", 1) > 1 or shape[0] > 1:
                return _add_grouped_product(builder, *operands)
        case _ if op_type in _IMAGE_OPERATORS and shape[0] > 1:  # A crop and its mirror image.
            images = [builder.take_indices(x, [index], 0) for index in range(shape[0])]
            outputs = [_copy_node(builder, node, [i, *inputs[1:]], (1, *shape[1:])) for i in images]
            return builder.add_concat(outputs, 0)
    return _copy_node(builder, node, inputs, shape)


def _copy_node(
    builder: PlainBuilder, node: ir.Node, inputs: list[Tensor | None], shape: Shape
) -> Tensor:
    """Keep `node` as it is, with its inputs in their own shapes."""
    if len(node.outputs) > 1 or not onnx.defs.has(node.op_type, PORTABLE_OPSET):
        raise ValueError(f"its operator {node.op_type} cannot be lowered to opset {PORTABLE_OPSET}")
    operands: list[Operand] = [None if x is None else x.data for x in inputs]
    for index, x in enumerate(inputs):
        if x is not None and isinstance(x.data, ir.Value):
            operands[index] = builder.get_view(x, x.shape)
    return Tensor(builder.add_node(node.op_type, operands, shape, **_get_attributes(node)), shape)


def _get_attributes(node: ir.Node) -> dict[str, ir.Attr]:
    """Return the attributes that the operator has in `PORTABLE_OPSET`."""
    schema_attributes = onnx.defs.get_schema(node.op_type, PORTABLE_OPSET).attributes
    return {
        name: attribute for name, attribute in node.attributes.items() if name in schema_attributes
    }


def _add_grouped_product(builder: PlainBuilder, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Compute a convolution of one pixel by MatMul: RKNN would ignore its groups."""
    assert isinstance(kernel.data, np.ndarray)
    group_count = x.shape[1] // kernel.shape[1]
    matrices = kernel.data.reshape(group_count, -1, kernel.shape[1]).swapaxes(1, 2)
    rows = Tensor(x.data, (x.shape[0], group_count, 1, kernel.shape[1]))
    product = builder.add_matmul(rows, Tensor.from_array(matrices))
    return builder.add_binary("Add", product, Tensor(bias.data, product.shape[1:]))


def _add_absolute(builder: PlainBuilder, x: Tensor) -> Tensor:
    negated_input = builder.add_binary("Mul", x, -1.0)
    return builder.add_binary(
        "Add", builder.add_unary("Relu", x), builder.add_unary("Relu", negated_input)
    )


def _add_step(builder: PlainBuilder, x: Tensor) -> Tensor:
    """Return 1 where `x` is positive, and 0 elsewhere."""
    for _ in range(2):
        x = builder.add_binary("Mul", builder.add_unary("Clip", x, 0, 1), RAMP_SLOPE)
    return builder.add_unary("Clip", x, 0, 1)


def _add_reduction(builder: PlainBuilder, op_type: str, x: Tensor, axes: list[int]) -> Tensor:
    """Express each reduction by ReduceMean or ReduceMax, which every runtime has."""
    element_count, add_binary = math.prod(x.shape[axis] for axis in axes), builder.add_binary
    match op_type:
        case "ReduceMin":
            return add_binary(
                "Mul", builder.reduce_axes("ReduceMax", add_binary("Mul", x, -1.0), axes), -1.0
            )
        case "ReduceSum":
            return add_binary(
                "Mul", builder.reduce_axes("ReduceMean", x, axes), float(element_count)
            )
        case "ReduceL2":
            mean_square = builder.reduce_axes("ReduceMean", add_binary("Mul", x, x), axes)
            return add_binary(
                "Mul", builder.add_unary("Sqrt", mean_square), math.sqrt(element_count)
            )
    return builder.reduce_axes(op_type, x, axes)
