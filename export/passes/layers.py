"""Convolutions with their batch norms: the unit of folding, calibration and quantization."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from cdpm.export.graph import add_constant, get_array, get_inputs, is_constant


@dataclass(frozen=True)
class Layer:
    conv: ir.Node
    norm: ir.Node | None
    """The BatchNormalization that is the only consumer of `conv`, if there is one."""
    input_key: str
    output_key: str
    """The keys of its activation ranges. They come from weights' names, as in a checkpoint."""

    @property
    def input(self) -> ir.Value:
        return get_inputs(self.conv)[0]

    @property
    def output(self) -> ir.Value:
        return (self.conv if self.norm is None else self.norm).outputs[0]

    @property
    def kernel(self) -> np.ndarray:
        return get_array(self.conv.inputs[1])

    @property
    def group_count(self) -> int:
        return self.conv.attributes.get_int("group", 1)


def has_constant_weights(node: ir.Node) -> bool:
    return all(map(is_constant, get_inputs(node)[1:]))


def find_layers(model: ir.Model) -> list[Layer]:
    """Return the 2-D convolutions of `model` that have constant weights, in order."""

    def get_name(node: ir.Node) -> str:
        return str(get_inputs(node)[1].name).removesuffix(".weight")

    layers = []
    for conv in model.graph:
        if conv.op_type != "Conv" or not has_constant_weights(conv):
            continue
        consumers = conv.outputs[0].consumers()
        has_norm = [node.op_type for node in consumers] == ["BatchNormalization"]
        last_node = consumers[0] if has_norm and has_constant_weights(consumers[0]) else conv
        norm = None if last_node is conv else last_node
        layers.append(Layer(conv, norm, f"{get_name(conv)}:in", f"{get_name(last_node)}:out"))
    return [layer for layer in layers if layer.kernel.ndim == 4]


def compute_scale_and_shift(norm: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """Return a BatchNormalization node's scale and shift for each channel."""
    gain, bias, mean, variance = map(get_array, norm.inputs[1:])
    scale = gain / np.sqrt(variance + np.float32(norm.attributes.get_float("epsilon", 1e-5)))
    return scale, bias - mean * scale


def fold_batch_norm(graph: ir.Graph, layer: Layer) -> Layer:
    """Fold the layer's batch norm into its convolution, in place, and give that a bias."""
    conv, kernel, name = layer.conv, layer.kernel, layer.output.name
    has_bias = len(get_inputs(conv)) == 3
    bias = get_array(conv.inputs[2]) if has_bias else np.zeros(len(kernel), np.float32)
    if layer.norm is not None:
        scale, shift = compute_scale_and_shift(layer.norm)
        kernel, bias = kernel * scale[:, None, None, None], bias * scale + shift
        layer.output.replace_all_uses_with(conv.outputs[0])
        graph.remove(layer.norm, safe=True)
    conv.resize_inputs(3)
    conv.replace_input_with(1, add_constant(graph, kernel, f"{name}/kernel"))
    conv.replace_input_with(2, add_constant(graph, bias, f"{name}/bias"))
    return Layer(conv, None, layer.input_key, layer.output_key)
