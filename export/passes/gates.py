"""Channel gates (squeeze-and-excitation) as matrix products.

Where a gate is 1x1 convolutions on an (N, C, 1, 1) tensor, OpenVINO fuses its sigmoid into the
product with the feature map, and evaluates it again at every pixel. A Reshape prevents that.
"""

import numpy as np
import onnx_ir as ir

from cdpm.export.graph import add_node, clean_up
from cdpm.export.passes.layers import Layer, find_layers, fold_batch_norm

_ACTIVATIONS = ("Relu", "Sigmoid", "HardSigmoid")


def convert_gates_to_gemm(model: ir.Model) -> ir.Model:
    """Return a copy in which the 1x1 convolutions after a global pooling work on (N, C) rows."""
    model = model.clone()
    graph = model.graph
    layers = {layer.conv: layer for layer in find_layers(model) if _is_pointwise(layer)}
    for pool in [node for node in graph if node.op_type == "GlobalAveragePool"]:
        value = pool.outputs[0]
        if len(value.consumers()) != 1 or value.consumers()[0] not in layers:
            continue
        consumers, channel_count = value.consumers(), 0
        gate_features = add_node(graph, "Flatten", [value], f"{value.name}/rows")
        while len(consumers) == 1:
            node, name = consumers[0], f"{consumers[0].outputs[0].name}/rows"
            if node in layers:
                layer = fold_batch_norm(graph, layers[node])
                channel_count, inputs = len(layer.kernel), [layer.kernel[..., 0, 0], node.inputs[2]]
                gate_features = add_node(graph, "Gemm", [gate_features, *inputs], name, transB=1)
            elif node.op_type in _ACTIVATIONS:
                gate_features = add_node(
                    graph, node.op_type, [gate_features], name, **node.attributes
                )
            else:
                break
            value = node.outputs[0]
            consumers = value.consumers()
        shape = np.array([-1, channel_count, 1, 1])
        value.replace_all_uses_with(
            add_node(graph, "Reshape", [gate_features, shape], f"{value.name}/map")
        )
    return clean_up(model)


def _is_pointwise(layer: Layer) -> bool:
    is_padded = any(layer.conv.attributes.get_ints("pads", ()))
    return layer.kernel.shape[2:] == (1, 1) and layer.group_count == 1 and not is_padded
