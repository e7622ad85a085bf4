"""From a third party's ONNX model to a bundle whose every graph has been compared with it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from cdpm.export.calibration import measure_extremes
from cdpm.export.contents import (
    BundleContents,
    Graph,
    compute_graph_outputs,
    derive_precisions,
    write_bundle,
)
from cdpm.export.importing.conversion import ImportRequest
from cdpm.export.importing.isolation import convert_in_child_process
from cdpm.export.importing.presets import InputFormat, check_input_format
from cdpm.export.mixed_precision import Int8Report, add_int8_graphs
from cdpm.export.passes.fp16 import FP16_MAX
from cdpm.export.verify import VerificationResult
from cdpm.runtime.manifest import Manifest, Segment
from cdpm.runtime.messages import escape_control_characters
from cdpm.runtime.preprocess.resize import Pixels
from cdpm.runtime.synthetic import draw_extreme_crops

log = logging.getLogger("cdpm")


@dataclass(frozen=True)
class ImportResult:
    input_format: InputFormat
    output_name: str
    int8: Int8Report | None
    checks: list[VerificationResult]


def import_model(
    path: Path,
    directory: Path,
    like: str | None = None,
    *,
    input_format: InputFormat | None = None,
    output_name: str | None = None,
    read_calibration_crops: Callable[[tuple[int, int]], Pixels | None] = lambda size: None,
    terms: str | None = None,
) -> ImportResult:
    """Write the ONNX model at `path` as a verified bundle in `directory`.

    `input_format` overrides fields of the preset `like`. `read_calibration_crops` gets the model's
    (height, width), and returns (N, H, W, 3) RGB crops for INT8, or None for no INT8.
    """
    user_format = check_input_format(input_format or InputFormat(), like)
    converted_model = convert_in_child_process(ImportRequest(path, like, user_format, output_name))
    size, reference_outputs = converted_model.input_format.size, converted_model.reference_outputs
    assert size is not None
    graph = Graph(ir.from_proto(converted_model.proto))
    filename = escape_control_characters(path.name)
    manifest = Manifest(
        identity=converted_model.fingerprint,
        terms=terms or f"Imported from {filename}. That model's own terms apply.",
        height=size[0],
        width=size[1],
        segments=(Segment(reference_outputs["vectors"].shape[1], ()),),
        stripes=((0.0, 1.0),),
        selection=None,
        views=(),
    )
    fits_fp16 = _fits_fp16(graph.model, [reference_outputs["images"], draw_extreme_crops(size)])
    graphs = list(derive_precisions(graph, ["fp32", "fp16"] if fits_fp16 else ["fp32"], {}))
    compute_outputs = partial(compute_graph_outputs, graphs)
    contents = BundleContents(manifest, graphs, {None: reference_outputs}, compute_outputs)
    int8_report = None
    if (images := read_calibration_crops(size)) is not None:
        contents, int8_report = add_int8_graphs(contents, images)
    verification_results = write_bundle(contents, directory, images)
    return ImportResult(
        converted_model.input_format, converted_model.output_name, int8_report, verification_results
    )


def _fits_fp16(model: ir.Model, batches: list[Pixels]) -> bool:
    """Most CPUs compute an FP16 graph in FP32, so verifying it would not reveal an overflow."""
    activation_ranges = measure_extremes([model], np.concatenate(batches))
    max_activation = max(
        (float(np.abs(values).max()) for values in activation_ranges.values()), default=0.0
    )
    if max_activation > FP16_MAX / 2:
        log.warning(
            "Omitting FP16: activations reach %.0f, more than half of its maximum of 65,504.",
            max_activation,
        )
    return max_activation <= FP16_MAX / 2
