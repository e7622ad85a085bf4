"""A bundle's contents in memory, and writing them as a verified bundle. Needs no torch."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from cdpm.export import reference_frame
from cdpm.export.graph import IR_VERSION, get_tensor_specs, run_graph
from cdpm.export.passes.fp16 import convert_to_fp16
from cdpm.export.passes.int8 import Ranges, quantize_graph
from cdpm.export.verify import VerificationResult, require_parity, verify_graphs
from cdpm.export.writer import BundleWriter, stage_bundle
from cdpm.runtime.bundle import Arrays, get_reference_key, open_bundle
from cdpm.runtime.manifest import GraphSpec, Manifest, Precision, Target
from cdpm.runtime.messages import quote_path
from cdpm.runtime.preprocess.resize import Pixels

MAX_CHECKED_IMAGES = 32
RUNTIMES = {
    ("fp32", "any"): "OpenVINO, ONNX Runtime, TensorRT",
    ("fp16", "any"): "TensorRT, ONNX Runtime on CUDA; a CPU runs it no faster than fp32",
    ("int8", "cpu"): "OpenVINO, ONNX Runtime on a CPU; TensorRT refuses it",
    ("int8", "tensorrt"): "TensorRT; a CPU runs it slowly",
}


@dataclass(frozen=True)
class Graph:
    model: ir.Model
    role: Literal["fused", "trunk", "part"] = "fused"
    view: str | None = None
    precision: Precision = "fp32"
    target: Target = "any"


@dataclass(frozen=True)
class BundleContents:
    manifest: Manifest
    """`write_bundle` fills in the fields that name files."""
    graphs: Iterable[Graph]
    reference_outputs: Mapping[str | None, Arrays]
    """For each view, reference inputs as `images`, and the source model's outputs for them."""
    compute_outputs: Callable[[Pixels, str | None], Arrays]
    """Computes the same for other images and a view."""
    checkpoint: bytes | None = None
    parent_mappings: Arrays = field(default_factory=dict)


def derive_precisions(
    graph: Graph,
    precisions: Sequence[str],
    ranges: Ranges,
    layer_keys: Collection[str] | None = None,
) -> Iterator[Graph]:
    """Yield the variants of the FP32 `graph` for `precisions`. INT8 has two."""
    if "fp32" in precisions:
        yield graph
    if "fp16" in precisions:
        yield replace(graph, model=convert_to_fp16(graph.model), precision="fp16")
    if "int8" in precisions:
        model = quantize_graph(graph.model, ranges, False, layer_keys)
        yield replace(graph, model=model, precision="int8", target="cpu")
        model = convert_to_fp16(quantize_graph(graph.model, ranges, True, layer_keys))
        yield replace(graph, model=model, precision="int8", target="tensorrt")


def compute_graph_outputs(graphs: Sequence[Graph], images: Pixels, view: str | None) -> Arrays:
    """Return `images`, and the outputs of the most precise fused graph of `view` for them."""
    candidates = (graph for graph in graphs if (graph.role, graph.view) == ("fused", view))
    graph = min(candidates, key=lambda graph: list(RUNTIMES).index((graph.precision, graph.target)))
    return {"images": images} | run_graph(graph.model, images)


def add_metadata(model: ir.Model, manifest: Manifest, runtime: str) -> ir.Model:
    """Return a copy of `model` that says what it is, how to feed it, and where to run it."""
    model = model.clone()
    ClearMetadataAndDocStringPass()(model)
    preprocessing = msgspec.to_builtins(manifest.preprocessing)
    preprocessing |= {"height": manifest.height, "width": manifest.width}
    model.metadata_props.clear()
    model.metadata_props.update(
        fingerprint=manifest.identity,
        terms=manifest.terms,
        preprocessing=json.dumps(preprocessing),
        runtime=runtime,
    )
    model.producer_name, model.producer_version, model.graph.name = "cdpm", None, "cdpm"
    opsets = [onnx.helper.make_opsetid("", model.opset_imports[""])]
    model.ir_version = max(IR_VERSION, onnx.helper.find_min_ir_version_for(opsets))
    model.doc_string = manifest.terms
    return model


def write_bundle(
    contents: BundleContents, directory: Path, images: Pixels | None = None
) -> list[VerificationResult]:
    """Write a bundle, and keep it only if every graph passes its check, on `images` too."""
    views = contents.manifest.views or (None,)
    with stage_bundle(directory) as staging:
        writer = BundleWriter(staging, contents.checkpoint)
        specs = _write_graphs(writer, contents)
        reference_arrays = {
            get_reference_key(view, name): array
            for view in views
            for name, array in contents.reference_outputs[view].items()
        }
        mappings = {key: x.astype(np.float16) for key, x in contents.parent_mappings.items()}
        manifest = msgspec.structs.replace(
            contents.manifest,
            checkpoint=writer.checkpoint_filename,
            probes=writer.add_arrays("probes", reference_arrays),
            reference_frames=tuple(_write_reference_frame(writer, contents, v) for v in views),
            parent_mappings=writer.add_arrays("parent-mappings", mappings) if mappings else None,
            graphs=specs,
            runtimes={spec.file: RUNTIMES[spec.precision, spec.target] for spec in specs},
        )
        writer.write_manifest(manifest)
        expected_outputs = None
        if images is not None:
            sample_images = images[:: -(-len(images) // MAX_CHECKED_IMAGES)]
            expected_outputs = {
                view: contents.compute_outputs(sample_images, view) for view in views
            }
        verification_results = verify_graphs(open_bundle(staging), expected_outputs)
        require_parity(
            verification_results,
            f"The export to {quote_path(directory)} failed, and the directory is unchanged",
        )
    return verification_results


def _write_graphs(writer: BundleWriter, contents: BundleContents) -> tuple[GraphSpec, ...]:
    manifest, specs = contents.manifest, []
    part_counts: Counter[tuple[object, ...]] = Counter()

    def iterate_named_graphs() -> Iterator[tuple[str, ir.Model]]:
        for graph in contents.graphs:
            graph_key = graph.role, graph.precision, graph.target
            tensor_specs = map(
                get_tensor_specs, (graph.model.graph.inputs, graph.model.graph.outputs)
            )
            specs.append(
                GraphSpec("none", *graph_key, next(tensor_specs), next(tensor_specs), graph.view)
            )
            part_counts[graph_key, graph.view] += 1
            stem_parts = (
                f"part{part_counts[graph_key, graph.view]}" if graph.role == "part" else graph.role,
                graph.view and f"view{manifest.views.index(graph.view)}",
                graph.precision,
                None if graph.target == "any" else graph.target,
            )
            runtime = RUNTIMES[graph.precision, graph.target]
            yield "-".join(filter(None, stem_parts)), add_metadata(graph.model, manifest, runtime)

    filenames = writer.add_graphs(iterate_named_graphs())
    pairs = zip(specs, filenames, strict=True)
    return tuple(msgspec.structs.replace(spec, file=filename) for spec, filename in pairs)


def _write_reference_frame(writer: BundleWriter, contents: BundleContents, view: str | None) -> str:
    frame, manifest = reference_frame.draw_reference_frame(), contents.manifest
    crops = reference_frame.crop_reference_boxes(frame, (manifest.height, manifest.width))
    image_filename = writer.add_file("frame", ".png", reference_frame.encode_png(frame))
    embeddings = contents.compute_outputs(crops, view)["vectors"]
    record = reference_frame.encode_record(image_filename, view, embeddings)
    return writer.add_file("frame", ".json", record)
