"""INT8 graphs, in Q/DQ form. CPUs and TensorRT get the same weights from the same ranges.

TensorRT takes only signed activations with no zero point, and fuses best when Q/DQ stands on the
inputs of each convolution and on the shortcut of each residual add. CPUs are fastest on unsigned
activations, and ONNX Runtime uses its integer kernels only where outputs are quantized too.
"""

from collections.abc import Collection
from functools import cache

import numpy as np
import onnx_ir as ir

from cdpm.export.graph import add_node, clean_up, get_array
from cdpm.export.passes.batch import remove_shape_nodes
from cdpm.export.passes.layers import Layer, find_layers, fold_batch_norm
from cdpm.runtime.errors import CdpmError

Range = tuple[float, float]
Ranges = dict[str, Range]
"""By a `Layer`'s `input_key` and `output_key`, the range of that activation."""
WEIGHT_LEVELS = 63
"""Seven bits. CPUs without VNNI add pairs of products in 16 bits, which eight would overflow."""


def quantize_graph(
    model: ir.Model, ranges: Ranges, for_tensorrt: bool, layer_keys: Collection[str] | None = None
) -> ir.Model:
    """Return an INT8 copy of `model`. `layer_keys` selects layers by their `input_key`."""
    model = model.clone() if for_tensorrt else remove_shape_nodes(model)
    layers = [fold_batch_norm(model.graph, layer) for layer in find_layers(model)]
    layers = [x for x in layers if is_quantizable(x)]
    layers = [x for x in layers if layer_keys is None or x.input_key in layer_keys]
    if missing_keys := {key for x in layers for key in (x.input_key, x.output_key)} - ranges.keys():
        raise CdpmError(
            f"The model has no INT8 range for {min(missing_keys)}. Give --calibrate IMAGES."
        )
    tensor_ranges = {layer.input: ranges[layer.input_key] for layer in layers}
    add_ranges = _add_tensorrt_ranges if for_tensorrt else _add_cpu_ranges
    add_ranges(tensor_ranges, {layer.output: ranges[layer.output_key] for layer in layers})
    _insert_quantizers(model.graph, layers, tensor_ranges, is_signed=for_tensorrt)
    return clean_up(model)


def is_quantizable(layer: Layer) -> bool:
    """The small layers that give scores, offsets and spatial attention stay in floating point."""
    kernel, group_count = layer.kernel, layer.group_count
    return bool(group_count >= 16 or (kernel[0].size >= 16 and len(kernel) // group_count >= 16))


def _add_tensorrt_ranges(ranges: dict[ir.Value, Range], outputs: dict[ir.Value, Range]) -> None:
    """Quantize the shortcut, which is the later of two convolutions that meet in an Add."""
    for output, output_range in outputs.items():
        consumer = output.consumers()[0]
        addends = [value for value in outputs if value in consumer.inputs]
        if consumer.op_type == "Add" and addends[1:] == [output]:
            ranges[output] = output_range


def _add_cpu_ranges(ranges: dict[ir.Value, Range], outputs: dict[ir.Value, Range]) -> None:
    """Quantize each convolution's output, after its ReLU if it has one."""
    for output, (low, high) in outputs.items():
        if [node.op_type for node in output.consumers()] == ["Relu"]:
            output, low = output.consumers()[0].outputs[0], 0.0
        # Max pooling passes values on unchanged, so one scale serves its input and its output.
        pooled_values = [
            node.outputs[0] for node in output.consumers() if node.op_type == "MaxPool"
        ]
        ranges.setdefault(
            output, ranges.get(pooled_values[0], (low, high)) if pooled_values else (low, high)
        )
    # OpenVINO quantizes an (N, C, 1, 1) tensor one value at a time, and its source in bulk.
    for value, value_range in list(ranges.items()):
        producer = value.producer()
        if producer is not None and producer.op_type == "Reshape" and producer.inputs[0]:
            ranges.setdefault(producer.inputs[0], value_range)


def _insert_quantizers(
    graph: ir.Graph, layers: list[Layer], ranges: dict[ir.Value, Range], is_signed: bool
) -> None:
    @cache
    def quantize_activation(value: ir.Value) -> ir.Value:
        scale, zero_point = _compute_activation_scale(ranges[value], is_signed)
        integers = add_node(graph, "QuantizeLinear", [value, scale, zero_point], f"{value.name}/q")
        _, *parameters = integers.producer().inputs  # type: ignore[union-attr]
        return add_node(graph, "DequantizeLinear", [integers, *parameters], f"{value.name}/dq")

    nodes, convs = list(graph), {layer.conv for layer in layers}
    conv_inputs = {layer.input for layer in layers}
    for layer in layers:
        input_scale, _ = _compute_activation_scale(ranges[layer.input], is_signed=False)
        _quantize_weights(graph, layer, input_scale, with_bias=not is_signed)
    # Only nodes that can work in INT8 read a convolution's quantized input. On a CPU, all nodes
    # read a quantized output, or the convolution could not be fused with its quantizer.
    for node in nodes:
        is_integer = node in convs or node.op_type in ("Add", "MaxPool")
        for index, value in enumerate(node.inputs):
            if value in ranges and (is_integer or value not in conv_inputs):
                node.replace_input_with(index, quantize_activation(value))


def _quantize_weights(
    graph: ir.Graph, layer: Layer, input_scale: np.ndarray, with_bias: bool
) -> None:
    def replace_weight(index: int, integers: np.ndarray, scale: np.ndarray) -> None:
        inputs = [integers, scale, np.zeros(len(scale), integers.dtype)]
        name = f"{layer.output.name}/{('kernel', 'bias')[index - 1]}/dq"
        weight = add_node(graph, "DequantizeLinear", inputs, name, axis=0)
        layer.conv.replace_input_with(index, weight)

    kernel, bias = layer.kernel, get_array(layer.conv.inputs[2])
    # CPU engines hold the bias as INT32, in steps of the two scales' product.
    scale = _round_up_to_fp16(
        np.maximum(np.abs(kernel).max((1, 2, 3)) / WEIGHT_LEVELS, abs(bias) / input_scale / 2**30)
    )
    replace_weight(1, round_kernel(kernel / scale[:, None, None, None]), scale)
    if with_bias:
        bias_scale = scale * input_scale
        replace_weight(2, np.rint(bias / bias_scale).astype(np.int32), bias_scale)


def round_kernel(kernel: np.ndarray) -> np.ndarray:
    """Round (O, I, h, w) weights so that each filter's errors cancel (SQuant, Guo et al., 2022).

    Neighboring activations are correlated and never negative, so plain rounding's errors would add
    up. The weights that lie nearest to a half are rounded the other way.
    """
    tap_count = kernel[0, 0].size
    groups = kernel.reshape(-1, tap_count if tap_count > 1 else kernel.shape[1])
    rounded_groups = np.rint(groups)
    total_error = np.rint((groups - rounded_groups).sum(1, keepdims=True))
    flip_cost = (rounded_groups - groups) * np.sign(total_error)
    last_index = np.maximum(abs(total_error).astype(np.intp) - 1, 0)
    max_cost = np.take_along_axis(np.sort(flip_cost, 1), last_index, 1)
    rounded_groups += np.sign(total_error) * (flip_cost <= max_cost)
    return np.asarray(
        rounded_groups.clip(-WEIGHT_LEVELS, WEIGHT_LEVELS).reshape(kernel.shape), np.int8
    )


def _compute_activation_scale(value_range: Range, is_signed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the zero point for an activation."""
    low, high = value_range
    max_magnitude = np.array(max(-low, high, 1e-3), np.float32)
    if is_signed:
        return _round_up_to_fp16(max_magnitude / 127), np.array(0, np.int8)
    if low >= 0:
        return np.asarray(max_magnitude / 255), np.array(0, np.uint8)
    return np.asarray(max_magnitude / 127), np.array(128, np.uint8)


def _round_up_to_fp16(scale: np.ndarray) -> np.ndarray:
    """Return the next FP16 value up, so that TensorRT's FP16 scales are exactly the CPU's."""
    return np.asarray(np.nextafter(scale.astype(np.float16), np.float16(np.inf)), np.float32)
