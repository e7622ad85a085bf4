"""From a checkpoint to a bundle whose every graph has been compared with PyTorch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

from cdpm.export.calibration import calibrate_ranges
from cdpm.export.contents import BundleContents, Graph, derive_precisions, write_bundle
from cdpm.export.tracing import trace_layouts
from cdpm.export.verify import VerificationResult
from cdpm.runtime.bundle import Arrays
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.manifest import PRECISIONS
from cdpm.runtime.preprocess.resize import Pixels
from cdpm.runtime.references import draw_reference_inputs
from cdpm.training.models.checkpoint import Checkpoint
from cdpm.training.models.reference import build_manifest, compute_reference_outputs


def export_bundle(
    checkpoint: Checkpoint,
    directory: Path,
    precisions: Sequence[str] = PRECISIONS,
    images: Pixels | None = None,
    parent_mappings: Arrays | None = None,
) -> list[VerificationResult]:
    """Write and verify a bundle. `images` calibrate INT8, and every graph is checked on them."""
    if "int8" in precisions and images is None and not checkpoint.ranges:
        raise CdpmError(
            "--precision int8 requires activation ranges, and the checkpoint has none. Give "
            "--calibrate IMAGES."
        )
    network = checkpoint.network()
    views = network.views or (None,)
    traced_graphs = [
        Graph(model, role, view)
        for view in views
        for role, model in tqdm(trace_layouts(network, view), "tracing", leave=False)
    ]
    if "int8" in precisions and images is not None:
        fused_models = (graph.model for graph in traced_graphs if graph.role == "fused")
        checkpoint = replace(checkpoint, ranges=calibrate_ranges(fused_models, images))
    compute_outputs = partial(compute_reference_outputs, network)
    reference_inputs = draw_reference_inputs(network.config.size)
    contents = BundleContents(
        build_manifest(checkpoint, network),
        (
            x
            for graph in traced_graphs
            for x in derive_precisions(graph, precisions, checkpoint.ranges)
        ),
        {view: compute_outputs(reference_inputs, view) for view in views},
        compute_outputs,
        checkpoint.to_bytes(),
        parent_mappings or {},
    )
    return write_bundle(contents, directory, images)
