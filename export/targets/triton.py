"""A model repository for Triton's ONNX Runtime back end. No real server has loaded it."""

from pathlib import Path

from cdpm.export.targets.source import format_comment, load_embedding_graph, serialize_model
from cdpm.export.writer import write_file
from cdpm.runtime.backends.tensorrt.builder import MAX_BATCH
from cdpm.runtime.bundle import ModelArtifact

MODEL_NAME = "cdpm"


def export_triton(bundle: ModelArtifact, directory: Path, precision: str, view: str | None) -> None:
    model, manifest = load_embedding_graph(bundle, precision, view), bundle.manifest
    # With max_batch_size above 0, dims omit the batch axis.
    config_text = f"""{format_comment(manifest)}
name: "{MODEL_NAME}"
platform: "onnxruntime_onnx"
max_batch_size: {MAX_BATCH}
input [{{ name: "images" data_type: TYPE_UINT8 dims: [{manifest.height}, {manifest.width}, 3] }}]
output [{{ name: "vectors" data_type: TYPE_FP32 dims: [{manifest.dim}] }}]
dynamic_batching {{}}
# TF32 is less precise than FP32. An exhaustive search stalls the first call of each batch size.
optimization {{ execution_accelerators {{ gpu_execution_accelerator [{{
  name: "cuda"
  parameters {{ key: "use_tf32" value: "0" }}
  parameters {{ key: "cudnn_conv_algo_search" value: "HEURISTIC" }}
}}] }} }}
# 1 is HEURISTIC. Without this older setting, the back end resets the one above.
parameters {{ key: "cudnn_conv_algo_search" value {{ string_value: "1" }} }}
"""
    model_bytes = serialize_model(
        model, manifest, "Triton, on ONNX Runtime", manifest.preprocessing
    )
    write_file(directory / MODEL_NAME / "1" / "model.onnx", model_bytes)
    write_file(directory / MODEL_NAME / "config.pbtxt", config_text.encode())
