import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import openvino
import pytest

from cdpm import CdpmError, Embedder
from cdpm.export import bundling
from cdpm.export.calibration import calibrate_ranges
from cdpm.runtime.bundle import get_parent_mappings_path, open_model
from cdpm.runtime.preprocess.images import read_crop
from cdpm.training.calibration import measure_activation_ranges
from cdpm.training.models.checkpoint import load_checkpoint
from tests.export.helpers import load_fused_graph, read_files


@pytest.fixture
def skip_tracing(bundle, monkeypatch):
    monkeypatch.setattr(bundling, "trace_layouts", lambda *_: [("fused", load_fused_graph(bundle))])


def test_every_graph_is_valid_onnx_and_weights_are_stored_once(bundle):
    graphs = sorted(bundle.glob("*.onnx"))
    assert len(graphs) == 4 * 8
    for path in graphs:
        onnx.checker.check_model(path, full_check=True)
    checkpoint_size = open_model(bundle).checkpoint.stat().st_size
    assert sum(path.stat().st_size for path in bundle.iterdir()) < 1.7 * checkpoint_size


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
def test_graphs_are_correct_with_dynamic_batch_outside_our_runtime(bundle, runtime):
    model = open_model(bundle)
    expected = model.load_reference_outputs(None)

    def run_graph(spec, inputs):
        inputs = {name: inputs[name] for name in spec.inputs}
        if runtime == "onnxruntime":
            outputs = onnxruntime.InferenceSession(bundle / spec.file).run(None, inputs)
        else:
            outputs = openvino.compile_model(bundle / spec.file, "CPU")(inputs).to_tuple()
        return dict(zip(spec.outputs, outputs, strict=True))

    for spec in (graph for graph in model.manifest.graphs if graph.role == "fused"):
        cosines = (run_graph(spec, expected)["vectors"] * expected["vectors"]).sum(1)
        assert np.median(cosines) > 0.99  # INT8 may select another window on a near-tie.
    trunk, first_part, *_ = model.graphs("cpu", "int8", "split", None)
    actual = run_graph(first_part, expected | run_graph(trunk, expected))["part"]
    expected_part = expected["vectors"][:, : actual.shape[1]]
    norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected_part, axis=1)
    assert ((actual * expected_part).sum(1) / norms).min() > 0.98


def test_each_graph_and_the_manifest_describe_preprocessing_and_runtime(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert (manifest["preprocessing"]["color"], manifest["height"]) == ("rgb", 96)
    for graph in manifest["graphs"]:
        proto = onnx.load(bundle / graph["file"], load_external_data=False)
        metadata = {entry.key: entry.value for entry in proto.metadata_props}
        size = {"height": 96, "width": 32}
        assert json.loads(metadata["preprocessing"]) == manifest["preprocessing"] | size
        assert metadata["runtime"] == manifest["runtimes"][graph["file"]]
        assert metadata["runtime"].startswith("OpenVINO") == (
            graph["precision"] == "fp32" or graph["target"] == "cpu"
        )


def test_reference_frame_matches_embed_boxes(bundle):
    (filename,) = open_model(bundle).manifest.reference_frames
    record = json.loads((bundle / filename).read_text())
    embedder = Embedder(bundle, precision="fp32")
    actual = embedder.embed_boxes(bundle / record["image"], record["boxes"])
    assert (actual * record["vectors"]).sum(1).min() > 0.9999


def test_graph_calibration_matches_pytorch_calibration(bundle, figures):
    images = np.stack([read_crop(figure, (96, 32)) for figure in figures[:12]])
    actual = calibrate_ranges([load_fused_graph(bundle)], images)
    expected = measure_activation_ranges(load_checkpoint(bundle).network(), images)
    keys = [key for key in actual if key.startswith("backbone")]
    assert len(keys) > 20
    for key in keys:
        assert actual[key] == pytest.approx(expected[key], rel=0.15, abs=0.05), key


@pytest.mark.usefixtures("skip_tracing")
def test_inaccurate_export_fails_and_keeps_previous_bundle(bundle_copy):
    original_files, checkpoint = read_files(bundle_copy), load_checkpoint(bundle_copy)
    ranges = {name: (low / 20, high / 20) for name, (low, high) in checkpoint.ranges.items()}
    with pytest.raises(CdpmError, match="directory is unchanged"):
        bundling.export_bundle(replace(checkpoint, ranges=ranges), bundle_copy, ["int8"])
    assert read_files(bundle_copy) == original_files


@pytest.mark.usefixtures("skip_tracing")
def test_export_fails_if_int8_is_wrong_with_dynamic_batch(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("cdpm.export.verify.LOWEST_MIN_COSINE", 1.1)
    with pytest.raises(CdpmError, match="in a dynamic batch"):
        bundling.export_bundle(load_checkpoint(bundle), tmp_path, ["int8"])


@pytest.mark.usefixtures("skip_tracing")
def test_export_calibrates_and_copies_parent_mappings(bundle, market, cli, tmp_path):
    path, checkpoint = tmp_path / "model.safetensors", load_checkpoint(bundle)
    replace(checkpoint, ranges={}).save(path)
    mapping = np.eye(8, open_model(bundle).manifest.dim, dtype=np.float16)
    np.savez(get_parent_mappings_path(path, checkpoint.identity), parent=mapping)
    arguments = ["export", path, "--out", tmp_path / "out", "--precision", "int8"]
    assert "--calibrate" in cli(*arguments, fails=True)
    cli(*arguments, "--calibrate", market / "query")
    assert load_checkpoint(tmp_path / "out").ranges
    assert (open_model(tmp_path / "out").load_parent_mappings()["parent"] == mapping).all()
