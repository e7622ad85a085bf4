"""Rewriting a third party's graph to a bundle's form: FP32, any batch, pixels in, unit rows out."""

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir

from cdpm.export.graph import (
    OPSET,
    Operand,
    add_cast,
    add_node,
    clean_up,
    clear_inferred_types,
)
from cdpm.export.importing.presets import InputFormat
from cdpm.export.passes.projection import add_l2_normalization

FLOAT = ir.DataType.FLOAT
_OTHER_FLOAT_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


def upgrade_model(proto: onnx.ModelProto) -> ir.Model:
    """Return the model in `OPSET` or later, in FP32, and with its weights as constants."""
    version = max(x.version for x in proto.opset_import if x.domain in ("", "ai.onnx"))
    model = ir.from_proto(proto)
    model.opset_imports.clear()
    model.opset_imports[""] = version
    model.ir_version = max(model.ir_version, 4)  # Before it, weights had to be inputs too.
    ir.passes.common.RemoveInitializersFromInputsPass()(model)
    model.graph.sort()
    if version < OPSET:
        model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), OPSET))
    graph = model.graph
    clear_inferred_types(model)
    for value in (*graph.inputs, *graph.initializers.values(), *graph.outputs):
        if value.dtype in _OTHER_FLOAT_TYPES:
            value.type = ir.TensorType(FLOAT)
            if value.const_value is not None:
                value.const_value = _widen_tensor(value.const_value)
    for node in graph.all_nodes():
        node.domain = ""
        if node.attributes.get_int("to") in _OTHER_FLOAT_TYPES:
            node.attributes["to"] = ir.AttrInt64("to", FLOAT)
        tensor = node.attributes.get_tensor("value") if "Constant" in node.op_type else None
        if tensor is not None and tensor.dtype in _OTHER_FLOAT_TYPES:
            node.attributes["value"] = ir.AttrTensor("value", _widen_tensor(tensor))
    for node in [node for node in graph if node.op_type == "MeanVarianceNormalization"]:
        _expand_variance_normalization(graph, node)
    return clean_up(model)


def _expand_variance_normalization(graph: ir.Graph, node: ir.Node) -> None:
    """Write out MeanVarianceNormalization, for which onnx infers no shape. OMZ's models use it."""
    (x,), (output,) = node.inputs, node.outputs
    axes = np.array(node.attributes.get_ints("axes", (0, 2, 3)))

    def add_operator(op_type: str, *inputs: Operand) -> ir.Value:
        return add_node(graph, op_type, inputs, f"{output.name}/{len(graph)}")

    centered_input = add_operator("Sub", x, add_operator("ReduceMean", x, axes))
    deviation = add_operator(
        "Sqrt", add_operator("ReduceMean", add_operator("Pow", centered_input, np.float32(2)), axes)
    )
    output.replace_all_uses_with(
        add_operator("Div", centered_input, add_operator("Add", deviation, np.float32(1e-9)))
    )


def _widen_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def add_bundle_interface(
    model: ir.Model, input_format: InputFormat, is_channels_first: bool, dim: int
) -> ir.Model:
    """Return a copy that takes (N, H, W, 3) uint8 RGB `images`, and outputs unit `vectors`."""
    model = model.clone()
    graph, (source_input,), (source_output,) = model.graph, model.graph.inputs, model.graph.outputs
    assert input_format.size and input_format.mean and input_format.std
    images = ir.val("images", ir.DataType.UINT8, ir.Shape(["batch", *input_format.size, 3]))
    pixels = add_cast(graph, images, FLOAT, "pixels")
    # A whole row of each: ONNX Runtime is 15 times as slow when it repeats three values.
    channel_step, repeats = -1 if input_format.color == "bgr" else 1, (input_format.size[1], 1)
    mean, std = (np.tile(x[::channel_step], repeats) for x in (input_format.mean, input_format.std))
    if mean.any():
        pixels = add_node(graph, "Sub", [pixels, np.float32(mean)], "pixels/centered")
    if (std != 1).any():
        pixels = add_node(graph, "Mul", [pixels, np.float32(1 / std)], "pixels/scaled")
    if is_channels_first:
        pixels = add_node(graph, "Transpose", [pixels], "pixels/planar", perm=[0, 3, 1, 2])
    if input_format.color == "bgr":
        axis = 1 if is_channels_first else 3
        pixels = add_node(graph, "Gather", [pixels, np.array([2, 1, 0])], "pixels/bgr", axis=axis)
    if source_input.dtype != FLOAT and any(x.op_type != "Cast" for x in source_input.consumers()):
        pixels = add_cast(graph, pixels, source_input.dtype or FLOAT, "pixels/integers")
    source_input.replace_all_uses_with(pixels)
    embeddings = add_node(graph, "Reshape", [source_output, np.array([-1, dim])], "embedding")
    vectors = add_l2_normalization(graph, embeddings, "vectors")
    vectors.shape = ir.Shape(["batch", dim])
    graph.inputs[:], graph.outputs[:] = [images], [vectors]
    clear_inferred_types(model)
    return clean_up(model)
