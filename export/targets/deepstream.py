"""A graph and a config block for DeepStream's tracker. No real pipeline has loaded them."""

import hashlib
import json
from pathlib import Path

from cdpm.export.targets.source import (
    PLANAR_FLOAT,
    format_comment,
    load_embedding_graph,
    serialize_model,
    use_planar_float_input,
)
from cdpm.export.writer import write_file
from cdpm.runtime.backends.tensorrt.builder import MAX_BATCH
from cdpm.runtime.bundle import ModelArtifact
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.trackers import estimate_gate


def export_deepstream(
    bundle: ModelArtifact, directory: Path, precision: str, view: str | None, gpu_index: int = 0
) -> None:
    """`gpu_index` is the tracker's `gpu-id`, which DeepStream puts in its engine's file name."""
    model, manifest = load_embedding_graph(bundle, precision, view), bundle.manifest
    use_planar_float_input(model)  # The tracker feeds netScaleFactor * (pixel - offsets).
    model_bytes = serialize_model(
        model, manifest, "DeepStream's tracker, on TensorRT", PLANAR_FLOAT
    )
    # DeepStream stores an engine beside the graph, and never checks that it belongs to it.
    path = directory.resolve() / f"cdpm-{hashlib.sha256(model_bytes).hexdigest()[:8]}.onnx"
    engine_path = f"{path}_b{MAX_BATCH}_gpu{gpu_index}_{precision}.engine"
    with Embedder(bundle.path, device="cpu", precision=precision) as embedder:
        min_similarity = estimate_gate(embedder, view=view)
    config_text = f"""%YAML:1.0
{format_comment(manifest)}
# Put this block in place of the ReID block of the tracker's config.
ReID:
  reidType: 2 # Re-association, for NvDCF. NvDeepSORT takes 1.
  batchSize: {MAX_BATCH}
  workspaceSize: 1000
  reidFeatureSize: {manifest.dim}
  reidHistorySize: 100
  inferDims: [3, {manifest.height}, {manifest.width}]
  inputOrder: 0 # NCHW
  colorFormat: 0 # RGB
  networkMode: {int(precision == "fp16")} # 0 is FP32, 1 is FP16
  offsets: [0.0, 0.0, 0.0] # The graph normalizes.
  netScaleFactor: 1.0
  keepAspc: 0 # The model was trained on stretched crops.
  addFeatureNormalization: 1
  onnxFile: {json.dumps(str(path), ensure_ascii=False)}
  # The first start saves the engine here if the tracker has gpu-id={gpu_index}.
  # For another gpu-id, export again with --device cuda:N.
  modelEngineFile: {json.dumps(engine_path, ensure_ascii=False)}

# Set this key in the config's own DataAssociator block: NVIDIA's value suits NVIDIA's model.
DataAssociator:
  minMatchingScore4ReidSimilarity: {min_similarity:.2f} # Estimated from drawn figures.
"""
    write_file(path, model_bytes)
    write_file(directory / "reid.yml", config_text.encode(errors="surrogateescape"))
