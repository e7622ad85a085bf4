"""A graph of plain operators for OpenCV's DNN module, NCNN, LiteRT and RKNN, with test data."""

import io
from pathlib import Path

import numpy as np

from cdpm.export import reference_frame
from cdpm.export.graph import run_graph
from cdpm.export.passes.portable import lower_to_plain_operators
from cdpm.export.targets.source import (
    PLANAR_FLOAT,
    load_embedding_graph,
    serialize_model,
    use_planar_float_input,
)
from cdpm.export.writer import write_file
from cdpm.runtime.bundle import ModelArtifact
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.messages import quote_path
from cdpm.runtime.references import draw_reference_inputs

RUNTIME = "OpenCV's DNN module; NCNN, LiteRT and RKNN through their converters"
DRAWN_INPUT_COUNT = 11
MIN_COSINE = 0.9999


def export_portable(bundle: ModelArtifact, directory: Path, view: str | None) -> None:
    """Write `model.onnx`, reference inputs and outputs, and the reference frame."""
    if (path := directory / "model.onnx").is_file():
        with path.open("rb") as file:
            if b"cdpm" not in file.read(16):  # The producer's name is the file's second field.
                raise CdpmError(
                    f"{quote_path(path)} already exists, and was not written by cdpm. Delete it, "
                    "or choose another --out."
                )
    source_model, manifest = load_embedding_graph(bundle, "fp32", view), bundle.manifest
    size, frame = (manifest.height, manifest.width), reference_frame.draw_reference_frame()
    frame_crops = reference_frame.crop_reference_boxes(frame, size)
    images = np.concatenate([frame_crops, draw_reference_inputs(size, DRAWN_INPUT_COUNT)])
    expected = run_graph(source_model, images)["vectors"]
    inputs = np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)
    use_planar_float_input(source_model)
    try:
        model = lower_to_plain_operators(source_model)
        cosine = (run_graph(model, inputs)["vectors"] * expected).sum(1).mean()
        if not cosine >= MIN_COSINE:
            raise ValueError(
                f"its mean cosine to the bundle is {cosine:.5f}, below the minimum of {MIN_COSINE}"
            )
    except (ValueError, RuntimeError) as error:
        raise CdpmError(
            f"Cannot export {quote_path(bundle.path)} with --target portable: {error}. Serve its "
            "fp32 graph with ONNX Runtime."
        ) from error
    record = reference_frame.encode_record(
        "reference-frame.png", view, expected[: len(frame_crops)]
    )
    file_contents = {
        "reference-inputs.npy": _encode_array(inputs),
        "reference-outputs.npy": _encode_array(expected),
        "reference-frame.png": reference_frame.encode_png(frame),
        "reference-frame.json": record,
        "model.onnx": serialize_model(model, manifest, RUNTIME, PLANAR_FLOAT),
    }
    for filename, content in file_contents.items():
        write_file(directory / filename, content)


def _encode_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
