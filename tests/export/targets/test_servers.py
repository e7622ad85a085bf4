import importlib.util
import runpy

import numpy as np
import onnxruntime
import pytest
import yaml
from google.protobuf import text_format

from cdpm.runtime.preprocess.images import read_crop
from cdpm.runtime.trackers import estimate_gate
from tests.export.helpers import keep_graphs


def test_triton_config_parses_and_matches_graph(bundle_copy, embedder, figures, cli, tmp_path):
    # Importing the package around the schema would need gRPC.
    package_directory = importlib.util.find_spec("tritonclient").submodule_search_locations[0]
    schema = runpy.run_path(f"{package_directory}/grpc/model_config_pb2.py")
    cli("export", bundle_copy, "--target", "triton", "--out", tmp_path)
    config_text = (tmp_path / "cdpm/config.pbtxt").read_text()
    config = text_format.Parse(config_text, schema["ModelConfig"]())
    session = onnxruntime.InferenceSession(tmp_path / config.name / "1/model.onnx")
    assert config.max_batch_size > 0
    tensors = session.get_inputs() + session.get_outputs()
    for declared_tensor, actual in zip([*config.input, *config.output], tensors, strict=True):
        assert (declared_tensor.name, list(declared_tensor.dims)) == (actual.name, actual.shape[1:])
    assert config.input[0].data_type == schema["TYPE_UINT8"]
    assert config.output[0].data_type == schema["TYPE_FP32"]
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert dict(cuda.parameters) == {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    assert config.parameters["cudnn_conv_algo_search"].string_value == "1"
    images = np.stack([read_crop(figure, (96, 32)) for figure in figures[:3]])
    (actual,) = session.run(None, {"images": images})
    assert (actual * embedder.embed(figures[:3])).sum(1).min() > 0.999


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 5e-3)])
def test_deepstream_graph_is_correct_when_fed_as_configured(
    bundle_copy, embedder, figures, cli, tmp_path, precision, tolerance, monkeypatch
):
    monkeypatch.setattr("cdpm.cli.commands.export.find_spec", lambda _: None)  # No torch.
    keep_graphs(bundle_copy, role="fused", precision="fp32")
    options = ["--precision", precision, "--device", "cuda:2", "--out", tmp_path / "a: b"]
    cli("export", bundle_copy, "--target", "deepstream", *options)
    config_text = (tmp_path / "a: b/reid.yml").read_text()
    config = yaml.safe_load(config_text.removeprefix("%YAML:1.0"))
    gate, reid_block = config["DataAssociator"]["minMatchingScore4ReidSimilarity"], config["ReID"]
    assert gate == pytest.approx(estimate_gate(embedder), abs=0.01)
    assert (reid_block["keepAspc"], reid_block["colorFormat"], reid_block["inputOrder"]) == (
        0,
        0,
        0,
    )
    assert reid_block["modelEngineFile"] == f"{reid_block['onnxFile']}_b32_gpu2_{precision}.engine"
    pixels = np.stack([read_crop(figure, reid_block["inferDims"][1:]) for figure in figures[:3]])
    images = np.float32(reid_block["netScaleFactor"] * (pixels - np.array(reid_block["offsets"])))
    session = onnxruntime.InferenceSession(reid_block["onnxFile"])
    (actual,) = session.run(None, {"images": images.transpose(0, 3, 1, 2)})
    assert actual.shape[1] == reid_block["reidFeatureSize"]
    assert actual == pytest.approx(embedder.embed(figures[:3]), abs=tolerance)
