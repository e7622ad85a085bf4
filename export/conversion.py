"""From a bundle to another bundle, without torch: other precisions, or a projected embedding."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cdpm.export.calibration import calibrate_ranges
from cdpm.export.contents import (
    BundleContents,
    Graph,
    compute_graph_outputs,
    derive_precisions,
    write_bundle,
)
from cdpm.export.graph import load_graph
from cdpm.export.mixed_precision import add_int8_graphs, fit_self_check
from cdpm.export.passes.batch import remove_shape_nodes
from cdpm.export.passes.projection import append_projection
from cdpm.export.verify import VerificationResult
from cdpm.runtime.bundle import Arrays, ModelArtifact
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.manifest import GraphSpec, Segment
from cdpm.runtime.messages import quote_path
from cdpm.runtime.preprocess.resize import Pixels
from cdpm.runtime.references import REFERENCE_INPUT_COUNT, draw_reference_inputs
from cdpm.runtime.selection import Selection


def convert_bundle(
    bundle: ModelArtifact,
    directory: Path,
    precisions: Sequence[str] | None = None,
    images: Pixels | None = None,
) -> list[VerificationResult]:
    """Write `bundle` again with `precisions` (default: its own). `images` recalibrate INT8."""
    graphs = [_load_graph(bundle, spec) for spec in bundle.manifest.graphs]
    available_precisions = {graph.precision for graph in graphs}
    requested_precisions = set(
        precisions or available_precisions | ({"int8"} if images is not None else set())
    )
    derived_precisions = requested_precisions - available_precisions | (
        requested_precisions & {"int8"} if images is not None else set()
    )
    if derived_precisions and "fp32" not in available_precisions:
        raise CdpmError(
            f"Bundle {quote_path(bundle.path)} has no fp32 graph to derive "
            f"{min(derived_precisions)} from. Export or import the model again."
        )
    if "int8" in derived_precisions and images is None:
        raise CdpmError(
            f"Bundle {quote_path(bundle.path)} has no INT8 graph. Give --calibrate IMAGES."
        )
    for graph in [graph for graph in graphs if graph.precision == "fp32"]:
        graphs += derive_precisions(graph, list(derived_precisions - {"int8"}), {})
    contents = BundleContents(
        bundle.manifest,
        graphs,
        {view: bundle.load_reference_outputs(view) for view in bundle.manifest.views or (None,)},
        partial(compute_graph_outputs, graphs),
        bundle.checkpoint.read_bytes() if bundle.checkpoint else None,
        bundle.load_parent_mappings(),
    )
    if "int8" in derived_precisions and images is not None:
        contents = _recalibrate(contents, images)
    selected_graphs = [
        graph for graph in contents.graphs if graph.precision in requested_precisions
    ]
    manifest = contents.manifest
    if not selected_graphs:
        raise CdpmError(
            f"INT8 exceeds the accuracy loss limit for {quote_path(bundle.path)}. Give "
            "--precision fp32."
        )
    if any(requested_precisions.isdisjoint(order) for order in manifest.precision_order.values()):
        manifest = msgspec.structs.replace(manifest, precision_order={})
    return write_bundle(
        replace(contents, manifest=manifest, graphs=selected_graphs), directory, images
    )


def project_bundle(
    bundle: ModelArtifact,
    matrix: np.ndarray,
    bias: np.ndarray,
    directory: Path,
    parent_mappings: Arrays | None = None,
    **manifest_fields: Any,
) -> list[VerificationResult]:
    """Write a new model whose embedding is `l2_normalize(embedding @ matrix + bias)`.

    `matrix` is (D, D') and `bias` (D',). The bundle has the fused graph of each precision, a new
    fingerprint and no checkpoint. `manifest_fields` replace those that it inherits.
    """
    parent_manifest = bundle.manifest
    if not parent_manifest.graphs:
        raise CdpmError(
            f"{quote_path(bundle.path)} is a checkpoint, not a bundle. Convert it with cdpm export."
        )
    if matrix.shape != (parent_manifest.dim, *bias.shape) or bias.ndim != 1 or not matrix.any():
        raise CdpmError(
            f"matrix has shape {matrix.shape} and bias has shape {bias.shape}. Give a non-zero "
            f"({parent_manifest.dim}, D) matrix and a (D,) bias."
        )
    if not (np.isfinite(matrix).all() and np.isfinite(bias).all()):
        raise CdpmError("matrix or bias has NaN or infinite values. Give finite ones.")
    # The norm cancels a common scale. A matrix that is exact in FP16 is stored and read in half.
    max_magnitude = np.abs(matrix).max()
    matrix = (matrix / max_magnitude).astype(np.float16).astype(np.float32)
    bias = (bias / max_magnitude).astype(np.float32)
    graphs = [_load_graph(bundle, spec) for spec in parent_manifest.graphs if spec.role == "fused"]
    graphs = [replace(x, model=append_projection(x.model, matrix, bias)) for x in graphs]
    digest = hashlib.sha256(parent_manifest.identity.encode() + matrix.tobytes() + bias.tobytes())
    windows = tuple(
        sorted({index for segment in parent_manifest.segments for index in segment.windows})
    )
    manifest = msgspec.structs.replace(
        parent_manifest,
        identity=digest.hexdigest()[:32],
        segments=(Segment(len(bias), windows),),
        **manifest_fields,
    )
    # Every dimension now depends on every window, so the self-check can use only those reference
    # inputs for which an engine selects all of the expected windows.
    candidate_count = REFERENCE_INPUT_COUNT * (8 if parent_manifest.selection else 1)
    candidate_images = draw_reference_inputs(
        (parent_manifest.height, parent_manifest.width), candidate_count
    )
    compute_outputs = partial(compute_graph_outputs, graphs)
    reference_outputs = {
        view: _select_stable_inputs(
            compute_outputs(candidate_images, view), parent_manifest.selection
        )
        for view in parent_manifest.views or (None,)
    }
    contents = BundleContents(
        manifest, graphs, reference_outputs, compute_outputs, None, parent_mappings or {}
    )
    return write_bundle(fit_self_check(contents), directory)


def _recalibrate(contents: BundleContents, images: Pixels) -> BundleContents:
    if contents.checkpoint is None and contents.manifest.selection is None:
        return add_int8_graphs(contents, images)[0]
    # Our own networks are designed for INT8 in every layer.
    graphs = [graph for graph in contents.graphs if graph.precision != "int8"]
    fp32_graphs = [graph for graph in graphs if graph.precision == "fp32"]
    ranges = calibrate_ranges(
        (graph.model for graph in fp32_graphs if graph.role == "fused"), images
    )
    graphs += [x for graph in fp32_graphs for x in derive_precisions(graph, ["int8"], ranges)]
    return replace(contents, graphs=graphs)


def _load_graph(bundle: ModelArtifact, spec: GraphSpec) -> Graph:
    model = load_graph(bundle, spec)
    if spec.target == "cpu":  # Bundles up to cdpm 0.5 have Shape nodes in these graphs.
        model = remove_shape_nodes(model)
    return Graph(model, spec.role, spec.view, spec.precision, spec.target)


def _select_stable_inputs(outputs: Arrays, selection: Selection | None) -> Arrays:
    """Keep the images whose windows change least often under noise of the size of INT8's."""
    if selection is None:
        return outputs
    noise = np.random.default_rng(0).normal(0, 0.03, (2, 64, *outputs["scores"].shape))
    windows = selection.select_windows(outputs["scores"] + noise[0], outputs["offsets"] + noise[1])
    change_rates = (windows != outputs["windows"]).any(2).mean(0)
    indices = np.argsort(change_rates, kind="stable")[:REFERENCE_INPUT_COUNT]
    return {name: array[indices] for name, array in outputs.items()}
