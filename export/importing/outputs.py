"""Finding the embedding among a model's outputs."""

import math
import re

import onnx_ir as ir

from cdpm.export.graph import VIEW_OPERATORS, get_inputs, get_static_shape, is_constant
from cdpm.export.importing.loading import UnsupportedModelError

MIN_DIM, MAX_DIM = 16, 1 << 15
_CLASSIFIER_NAME = re.compile(r"logit|prob|class|cls_(?!token)|score", re.IGNORECASE)


def select_embedding(model: ir.Model, batch_size: int) -> str:
    """Return the name of the one output of the static `model` that is an embedding."""
    rejection_reasons = {
        str(value.name): _explain_rejection(value, batch_size) for value in model.graph.outputs
    }
    names = [name for name, reason in rejection_reasons.items() if reason is None]
    if len(names) > 1:
        raise UnsupportedModelError(
            f"its outputs {', '.join(map(repr, names))} could each be the embedding. "
            "Choose one with --output NAME"
        )
    if not names:
        details = "; ".join(
            f"output {name!r} {reason}" for name, reason in rejection_reasons.items()
        )
        raise UnsupportedModelError(
            f"{details}. Give a re-identification model that was exported in evaluation mode, or "
            "name its embedding with --output NAME"
        )
    return names[0]


def _explain_rejection(value: ir.Value, batch_size: int) -> str | None:
    shape = get_static_shape(value)
    dim = math.prod(shape) // batch_size
    if dim not in shape:
        return f"has the shape {shape}, as a detector's boxes or a feature map do"
    if dim < MIN_DIM or value.dtype != ir.DataType.FLOAT:
        return f"has {dim} {value.dtype} values, as a classifier's or a detector's does"
    node = _skip_views(value).producer()
    if node is not None and node.op_type in ("Softmax", "LogSoftmax", "Sigmoid"):
        return f"is a classifier's probabilities ({node.op_type})"
    if (features := _find_linear_input(node)) is None:
        return None
    names = [value.name, *(x.name for x in get_inputs(node) if is_constant(x))]  # type: ignore[arg-type]
    assert value.graph is not None
    if any(_skip_views(output) is _skip_views(features) for output in value.graph.outputs):
        evidence = "another output as its input"
    elif any(_CLASSIFIER_NAME.search(str(name)) for name in names):
        evidence = "a classifier's name"
    elif dim % 16:
        evidence = f"{dim} classes"
    else:
        return None
    return (
        f"looks like a classifier's logits (a last linear layer, with {evidence}), "
        f"whose features are the tensor {features.name!r}"
    )


def _skip_views(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and node.op_type in VIEW_OPERATORS:
        value = get_inputs(node)[0]
    return value


def _find_linear_input(node: ir.Node | None) -> ir.Value | None:
    """Return the input of `node` if it is a linear layer, or that layer's bias addition."""
    if node is None:
        return None
    variables = [value for value in get_inputs(node) if not is_constant(value)]
    if node.op_type == "Add" and len(variables) == 1:
        return _find_linear_input(variables[0].producer())
    return variables[0] if node.op_type in ("Gemm", "MatMul", "Conv") and variables else None
