"""From a network to ONNX models whose initializers keep their `state_dict` names and values."""

import logging
import warnings
from collections.abc import Iterator
from typing import Literal

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from cdpm.export.graph import OPSET, clean_up, select_outputs
from cdpm.training.models.network import Network
from cdpm.training.models.serving_network import build_serving_network

TRACED_BATCH_SIZE = 3
"""torch.export would specialise a batch size of 1, and could confuse 2 with a mirrored pair."""


@torch.no_grad()
def trace_layouts(
    network: Network, view: str | None
) -> Iterator[tuple[Literal["fused", "trunk", "part"], ir.Model]]:
    """Yield each model with its role: `fused`, then for a split layout `trunk` and each `part`."""
    serving_network = build_serving_network(network, view)
    images = torch.zeros(TRACED_BATCH_SIZE, *network.config.size, 3, dtype=torch.uint8)
    # Tracing is slow, so the fused graph and the trunk are two selections of one graph's outputs.
    model = _trace_module(serving_network, {"images": images})
    yield "fused", select_outputs(model, "vectors", "scores", "offsets", "windows")
    if (split_modules := serving_network.split()) is None:
        return
    yield "trunk", select_outputs(model, "features", "scores", "offsets")
    outputs = serving_network(images)
    inputs = {name: outputs[name] for name in ("features", "windows")}
    templates: dict[tuple[str, ...], ir.Model] = {}
    for part in split_modules[1]:
        # The branches of one granularity differ only in their weights.
        weights = _get_weights(part)
        if (weight_names := tuple(weights)) not in templates:
            templates[weight_names] = _trace_module(part, inputs)
        model = templates[weight_names].clone()
        for name in weights.keys() & model.graph.initializers.keys():
            model.graph.initializers[name].const_value = weights[name]
        yield "part", model


@torch.no_grad()
def _trace_module(module: nn.Module, inputs: dict[str, Tensor]) -> ir.Model:
    """Export `module`, which takes `inputs` and returns a dict, with a dynamic batch axis."""
    outputs = module(*inputs.values())
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            opset_version=OPSET,
            dynamic_shapes=[{0: "batch"} for _ in inputs],
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model: ir.Model = program.model
    graph, weights = model.graph, _get_weights(module)

    # The optimizer would fold batch norms into the weights and rename them, unless they are inputs.
    for name in [name for name in graph.initializers if _strip_wrapper(name) in weights]:
        value = graph.initializers.pop(name)
        value.name, value.const_value = _strip_wrapper(name), None
        graph.inputs.append(value)
    onnxscript.optimizer.optimize_ir(model)
    common.ShapeInferencePass()(model)
    while len(graph.inputs) > len(inputs):
        value = graph.inputs.pop()
        value.const_value = weights[str(value.name)]
        graph.register_initializer(value)

    for node in graph:  # PyTorch's name for an intermediate tensor may be that of an output.
        for value in node.outputs:
            value.name = f"{value.name}_" if value.name in outputs else value.name
    for value, (name, tensor) in zip(graph.outputs, outputs.items(), strict=True):
        value.name, value.shape = name, ir.Shape(["batch", *tensor.shape[1:]])
    _read_shape_after_cast(graph)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.ClearMetadataAndDocStringPass()(model)
    return clean_up(model)


def _get_weights(module: nn.Module) -> dict[str, ir.TensorProtocol]:
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    return {
        _strip_wrapper(name): ir.tensor(tensor.detach().contiguous().numpy())
        for name, tensor in tensors.items()
    }


def _strip_wrapper(name: str) -> str:
    """Return the network's own name for a `ServingNetwork`'s weight."""
    return name.removeprefix("network.")


def _read_shape_after_cast(graph: ir.Graph) -> None:
    """TensorRT accepts a uint8 tensor only as the input of a Cast, so not of a Shape."""
    images = graph.inputs[0]
    if images.dtype == ir.DataType.UINT8:
        (cast,) = (node for node in images.consumers() if node.op_type == "Cast")
        for node in images.consumers():
            if node is not cast:
                node.replace_input_with(0, cast.outputs[0])
