"""Reading an untrusted ONNX file, within limits and from its own directory only."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx.external_data_helper import load_external_data_for_tensor

from cdpm.export.graph import get_inputs, get_static_shape

MAX_MODEL_BYTES = 1 << 30
MAX_NODE_COUNT = 10_000
MAX_ACTIVATION_COUNT = 1 << 28
"""Of all tensors together, for one crop. ResNet-50 at 384x128 has 2^25."""
MAX_MULTIPLY_COUNT = 2 * 10**11
"""For one crop. ResNet-50 at 384x128 has 6 * 10^9."""
_UNSUPPORTED_OPERATORS = {
    "it is a detector. Give a re-identification model": ("NonMaxSuppression", "RoiAlign"),
    "it is already quantized. Give the floating-point model, and --calibrate": (
        "Quantize", "DynamicQuantize", "QLinear", "ConvInteger", "MatMulInteger",
    ),
    "its running time has no bound. Export it without loops": ("Loop", "Scan", "Sequence"),
    "its output is random. Export it in evaluation mode": ("Random", "Bernoulli", "Multinomial"),
}  # fmt: skip
"""By the reason for refusing a model, the prefixes of operators' names."""


class UnsupportedModelError(ValueError):
    """The message completes "Cannot import FILE: ", and ends with the remedy."""


def load_untrusted_model(path: Path) -> onnx.ModelProto:
    """Return the model with its external data inside, so that nothing later opens a file."""
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except Exception as error:  # protobuf has its own exceptions.
        raise UnsupportedModelError(
            f"it is damaged, or not an ONNX file ({error}). Download or export it again"
        ) from error
    if not proto.graph.node:
        raise UnsupportedModelError("it has no graph. Download or export it again")
    byte_count = node_count = 0
    for message in _walk_messages(proto):
        if isinstance(message, onnx.NodeProto):
            _check_operator(message)
            node_count += 1
        elif isinstance(message, onnx.SparseTensorProto):
            raise UnsupportedModelError("it has sparse tensors. Export it with dense weights")
        elif isinstance(message, onnx.TensorProto):
            itemsize = onnx.helper.tensor_dtype_to_np_dtype(message.data_type).itemsize
            tensor_bytes = abs(math.prod(message.dims)) * itemsize
            byte_count += tensor_bytes
            if byte_count <= MAX_MODEL_BYTES and message.data_location == message.EXTERNAL:
                _load_external_data(message, tensor_bytes, path.parent)
        if byte_count > MAX_MODEL_BYTES or node_count > MAX_NODE_COUNT:
            raise UnsupportedModelError(
                f"it exceeds the limit of {MAX_MODEL_BYTES >> 20} MiB of weights or "
                f"{MAX_NODE_COUNT:,} nodes. Give a smaller model"
            )
    del proto.functions[:], proto.training_info[:], proto.graph.value_info[:]
    return proto


def check_cost(model: ir.Model, batch_size: int) -> None:
    """Refuse a model with static shapes if running it would take too much memory or time."""
    activation_count = multiply_count = 0
    for node in model.graph:
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            raise UnsupportedModelError(
                f"it has data-dependent control flow ({node.op_type}). Export it without If nodes"
            )
        used_outputs = [x for x in node.outputs if x.uses() or x.is_graph_output()]
        element_count = sum(math.prod(map(abs, get_static_shape(value))) for value in used_outputs)
        shapes = [get_static_shape(value) for value in get_inputs(node)]
        activation_count += element_count
        if node.op_type in ("Conv", "ConvTranspose"):
            multiply_count += element_count * math.prod(shapes[1][1:])
        elif node.op_type in ("MatMul", "Gemm"):
            multiply_count += element_count * shapes[0][-1]
        else:
            multiply_count += element_count * math.prod(
                node.attributes.get_ints("kernel_shape", ())
            )
    activation_count, multiply_count = activation_count // batch_size, multiply_count // batch_size
    if activation_count > MAX_ACTIVATION_COUNT or multiply_count > MAX_MULTIPLY_COUNT:
        raise UnsupportedModelError(
            f"one crop requires {activation_count:.1e} activations and "
            f"{multiply_count:.1e} multiplications, which exceeds the limit of "
            f"{MAX_ACTIVATION_COUNT:.1e} or {MAX_MULTIPLY_COUNT:.1e}. Give a smaller model"
        )


def _walk_messages(message: Any) -> Iterator[Any]:
    """Yield every protobuf message in `message`, so that no subgraph or attribute is missed."""
    yield message
    if not isinstance(message, onnx.TensorProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in value if field.is_repeated else [value]:
                    yield from _walk_messages(child)


def _check_operator(node: onnx.NodeProto) -> None:
    for reason, prefixes in _UNSUPPORTED_OPERATORS.items():
        if node.op_type.startswith(prefixes):
            raise UnsupportedModelError(f"it has the operator {node.op_type}, so {reason}")
    if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type):
        raise UnsupportedModelError(
            f"its operator {node.domain or 'ai.onnx'}::{node.op_type} is not a standard ONNX "
            "operator. Export it with standard operators only"
        )


def _load_external_data(tensor: onnx.TensorProto, byte_count: int, directory: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    path = (directory / location).resolve()
    if not path.is_relative_to(directory.resolve()):
        raise UnsupportedModelError(
            f"it names the data file {location!r}, which is outside its directory or links out "
            "of it. Copy the model and its data into one directory"
        )
    if not path.is_file():
        raise UnsupportedModelError(
            f"its external data file {location!r} is missing. Copy that file into the model's "
            "directory"
        )
    # The declared shape bounds the read, whatever length the file claims.
    del tensor.external_data[:]
    for key, value in (("location", path.name), ("offset", entries.get("offset", "0"))):
        tensor.external_data.add(key=key, value=value)
    tensor.external_data.add(key="length", value=str(byte_count))
    load_external_data_for_tensor(tensor, str(path.parent))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
