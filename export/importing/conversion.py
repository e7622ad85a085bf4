"""From an ONNX file to an FP32 bundle graph that has been compared with that file."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from cdpm.export.graph import (
    clean_up,
    compile_graph,
    fix_batch_size,
    fold_constants,
    get_static_shape,
)
from cdpm.export.importing import presets
from cdpm.export.importing.batch_axis import free_batch_axis
from cdpm.export.importing.loading import UnsupportedModelError, check_cost, load_untrusted_model
from cdpm.export.importing.normalization import add_bundle_interface, upgrade_model
from cdpm.export.importing.outputs import MAX_DIM, select_embedding
from cdpm.export.importing.presets import InputFormat
from cdpm.export.passes.batch import remove_shape_nodes
from cdpm.export.passes.gates import convert_gates_to_gemm
from cdpm.runtime.backends.openvino import ov
from cdpm.runtime.bundle import Arrays
from cdpm.runtime.linear_algebra import l2_normalize
from cdpm.runtime.references import draw_reference_inputs

MAX_FIXED_BATCH_SIZE = 256
MIN_COSINE = 0.9999


@dataclass(frozen=True)
class ImportRequest:
    path: Path
    like: str | None
    input_format: InputFormat
    """The fields that the user gave, which take precedence over the preset `like`."""
    output_name: str | None


@dataclass(frozen=True)
class ConvertedModel:
    proto: onnx.ModelProto
    fingerprint: str
    input_format: InputFormat
    output_name: str
    reference_outputs: Arrays
    """The reference inputs, and the unchanged source model's unit embeddings of them."""


def convert_model(request: ImportRequest) -> ConvertedModel:
    source_proto = load_untrusted_model(request.path)
    model = upgrade_model(source_proto)
    declared_shape, is_channels_first = _inspect_input(model)
    input_format = _resolve_input_format(request, model, declared_shape, is_channels_first)
    assert input_format.size is not None
    image_shape = (3, *input_format.size) if is_channels_first else (*input_format.size, 3)
    model.graph.inputs[0].shape = ir.Shape(["batch", *image_shape])
    batch_size = declared_shape[0] or 1
    output_name = request.output_name
    if output_name is None:
        output_name = select_embedding(fix_batch_size(model, batch_size), batch_size)
    _keep_output(model, output_name)
    static_model = fix_batch_size(model, batch_size)
    check_cost(static_model, batch_size)
    dim = math.prod(get_static_shape(static_model.graph.outputs[0])) // batch_size
    if not 1 < dim <= MAX_DIM:
        raise UnsupportedModelError(
            f"{output_name!r} has {dim:,} values for each crop, and an embedding has 2 to "
            f"{MAX_DIM:,}. Choose another --output"
        )
    images = draw_reference_inputs(input_format.size)
    inputs = input_format.normalize(images)
    inputs = inputs.transpose(0, 3, 1, 2) if is_channels_first else inputs
    expected = _run_source(source_proto, output_name, inputs, batch_size)

    # A graph that declares a dynamic batch may still have a batch size of 1 in its constants.
    for is_dynamic in (True, False) if declared_shape[0] is None else (False,):
        candidate_model = model if is_dynamic else free_batch_axis(static_model)
        candidate_model = add_bundle_interface(
            candidate_model, input_format, is_channels_first, dim
        )
        if (converted_proto := _simplify_and_check(candidate_model, images, expected)) is not None:
            digest = hashlib.sha256(source_proto.graph.SerializeToString(deterministic=True))
            digest.update(repr((*vars(input_format).values(), output_name)).encode())
            reference_outputs = {"images": images, "vectors": expected}
            return ConvertedModel(
                converted_proto,
                digest.hexdigest()[:32],
                input_format,
                output_name,
                reference_outputs,
            )
    raise UnsupportedModelError(
        f"its embeddings change when the batch size is not {batch_size}. Export it in evaluation "
        "mode, with a dynamic batch axis"
    )


def _inspect_input(model: ir.Model) -> tuple[list[int | None], bool]:
    """Return the input's shape, with None for dynamic axes, and whether channels come first."""
    inputs = model.graph.inputs
    dims = inputs[0].shape if inputs else None
    shape = [dim if isinstance(dim, int) and dim > 0 else None for dim in dims or ()]
    if len(inputs) != 1 or len(shape) != 4 or 3 not in (shape[1] or 3, shape[3]):
        input_summary = ", ".join(f"{value.name!r} {value.shape}" for value in inputs[:4])
        raise UnsupportedModelError(
            f"its inputs are {input_summary or 'none'}. Give a model with one input: color "
            "images, as (N, 3, H, W) or (N, H, W, 3)"
        )
    if (shape[0] or 1) > MAX_FIXED_BATCH_SIZE:
        raise UnsupportedModelError(
            f"its batch size of {shape[0]:,} exceeds the limit of {MAX_FIXED_BATCH_SIZE}. Export "
            "it with a dynamic batch axis"
        )
    return shape, shape[3] != 3


def _resolve_input_format(
    request: ImportRequest, model: ir.Model, shape: list[int | None], is_channels_first: bool
) -> InputFormat:
    """Combine the user's options, the graph's own size and the preset, in that order."""
    user_format, (images,) = request.input_format, model.graph.inputs
    preset = presets.PRESETS.get(request.like or "", InputFormat())
    if request.like == "omz" and _is_omz_training_export(model):
        preset = presets.OMZ_TRAINING_EXPORT
    fixed_size = shape[2:] if is_channels_first else shape[1:3]
    default_size = user_format.size or preset.size or (None, None)
    height, width = (
        fixed_side or default_side
        for fixed_side, default_side in zip(fixed_size, default_size, strict=True)
    )
    if height is None or width is None:
        raise UnsupportedModelError("its input has no fixed size. Give --size HEIGHTxWIDTH")
    if user_format.size not in (None, (height, width)):
        raise UnsupportedModelError(
            f"--size is {default_size[0]}x{default_size[1]}, but its input is fixed at "
            f"{height}x{width}. Omit --size"
        )
    if not all(presets.MIN_SIDE <= side <= presets.MAX_SIDE for side in (height, width)):
        raise UnsupportedModelError(
            f"its input is {height}x{width}. Give a model for crops, with sides from "
            f"{presets.MIN_SIDE} to {presets.MAX_SIDE}"
        )
    resolved_format = replace(user_format, size=(height, width)).fill_from(preset)
    takes_integers = images.dtype != ir.DataType.FLOAT
    is_normalized = (resolved_format.mean, resolved_format.std) != ((0, 0, 0), (1, 1, 1))
    if is_normalized and (
        takes_integers or (user_format.std is None and _normalizes_pixels(model))
    ):
        raise UnsupportedModelError(
            "it takes pixels from 0 to 255 and normalizes them itself, so they would be "
            "normalized twice. Give --like fast-reid, or --mean 0 --std 1 and its --color"
        )
    return resolved_format


def _is_omz_training_export(model: ir.Model) -> bool:
    consumers = [node.op_type for node in model.graph.inputs[0].consumers()]
    names = [value.name for value in (*model.graph.inputs, *model.graph.outputs)]
    return (names, consumers) == (["data", "reid_embedding"], ["InstanceNormalization"])


def _normalizes_pixels(model: ir.Model) -> bool:
    """Return whether the first node subtracts a mean, or divides by a scale, of 8-bit pixels."""
    for node in model.graph.inputs[0].consumers():
        if node.op_type in ("Sub", "Add", "Div", "Mul"):
            for value in filter(None, node.inputs):
                tensor = ir.convenience.get_const_tensor(value)
                if tensor is not None and tensor.size:
                    max_magnitude = float(np.abs(tensor.numpy()).max())
                    return max_magnitude < 1 / 32 if node.op_type == "Mul" else max_magnitude > 32
    return False


def _keep_output(model: ir.Model, name: str) -> None:
    """Make the tensor `name`, which may be an inner one, the only output."""
    value = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False).get(name)
    if value is None or value.producer() is None:
        names = ", ".join(repr(output.name) for output in model.graph.outputs)
        raise UnsupportedModelError(f"it computes no tensor {name!r}. Give --output one of {names}")
    model.graph.outputs[:] = [value]
    clean_up(model)


def _run_source(
    source_proto: onnx.ModelProto, output_name: str, inputs: np.ndarray, batch_size: int
) -> np.ndarray:
    """Return the unit embeddings that the unchanged graph gives, at its own batch size."""
    proto = onnx.ModelProto()
    proto.CopyFrom(source_proto)
    del proto.graph.output[:]
    proto.graph.output.add(name=output_name)
    core, shape = ov.Core(), (batch_size, *inputs.shape[1:])
    network = core.read_model(proto.SerializeToString())
    network.reshape(list(shape))
    compiled_model = core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    batches = np.resize(np.float32(inputs), (-(-len(inputs) // batch_size), *shape))
    outputs = [compiled_model(batch)[0].reshape(batch_size, -1) for batch in batches]
    features = np.concatenate(outputs)[: len(inputs)]
    is_valid = np.isfinite(features).all() and features.any(1).all()
    if is_valid and np.ptp(embeddings := l2_normalize(features), 0).max() > 1e-6:
        return embeddings
    raise UnsupportedModelError(
        f"{output_name!r} is not finite, is zero, or is the same for different images. "
        "Check its weights, and --like"
    )


def _simplify_and_check(
    model: ir.Model, images: np.ndarray, expected: np.ndarray
) -> onnx.ModelProto | None:
    """Return the simplified `model`, or None unless it gives `expected` in a batch and alone."""
    try:
        model = convert_gates_to_gemm(remove_shape_nodes(fold_constants(model)))
        check_cost(fix_batch_size(model, 3), 3)
        compiled_model = compile_graph(model, batch_size=None)
        actual = np.concatenate([compiled_model(batch)[0] for batch in np.split(images, [1])])
        is_equal = actual.shape == expected.shape and (actual * expected).sum(1).min() > MIN_COSINE
    except (RuntimeError, ValueError):
        return None
    return ir.to_proto(model) if is_equal else None
