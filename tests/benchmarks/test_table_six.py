"""Table VI. The tests supply the times, so none of them depends on this machine's speed."""

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest

from cdpm.benchmarks.paper import table_six
from cdpm.benchmarks.speed import untrained
from cdpm.benchmarks.speed.graph_pruning import prune_to_output
from cdpm.benchmarks.speed.scenes import draw_crops
from cdpm.benchmarks.speed.timing import Timing
from cdpm.runtime.bundle import open_model

TINY_CDPM = {"backbone": "resnet10", "part_dim": 32, "head_dim": 32, "height": 96, "width": 32}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_pruned_trunk_has_the_nodes_that_onnx_extracts_and_the_same_features(
    bundle_copy, precision
):
    trunk_path = (
        bundle_copy / open_model(bundle_copy).graphs("cpu", precision, "split", None)[0].file
    )
    pruned_path = bundle_copy / "pruned.onnx"
    pruned_path.write_bytes(prune_to_output(trunk_path.read_bytes(), "features"))

    trunk, pruned = onnx.load(trunk_path), onnx.load(pruned_path)
    expected = onnx.utils.Extractor(trunk).extract_model(["images"], ["features"]).graph
    assert list(pruned.graph.node) == list(expected.node)
    assert len(pruned.graph.node) < len(trunk.graph.node)
    assert {t.name for t in pruned.graph.initializer} == {t.name for t in expected.initializer}
    inputs = {"images": draw_crops((96, 32), 2)}
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(pruned_path).run(None, inputs)[0],
        onnxruntime.InferenceSession(trunk_path).run(["features"], inputs)[0],
        atol=1e-5,
    )


def test_table_six_attributes_the_vertical_head_to_part_detection(cli, monkeypatch, fresh_cache):
    for name, config in table_six.MODELS.items():
        # MGN exists only as a ResNet-50, and has its own tests.
        config = table_six.MODELS["PCB"] if name == "MGN" else config
        monkeypatch.setitem(table_six.MODELS, name, msgspec.structs.replace(config, **TINY_CDPM))
    milliseconds = {"PCB": 8, "MGN": 16, "CDPM": 12, table_six.HEADLESS: 9}

    def time_once(calls, seconds):
        assert all(np.isfinite(call()).all() for call in calls.values())
        return {name: Timing(milliseconds[name], 20, 1) for name in calls}

    monkeypatch.setattr(table_six, "time_interleaved", time_once)
    monkeypatch.setattr(table_six, "measure_startup", lambda **_: (0.5, 100))
    rows = cli("bench", "--backend", "torch")["engines"]["torch"]["rows"]
    columns = ("train", "part_detection", "feature_extraction", "total")
    assert {name: [row[column] for column in columns] for name, row in rows.items()} == {
        "PCB": [1, None, 8, 8],
        "MGN": [2, None, 16, 16],
        "CDPM": [1.5, 3, 9, 12],
    }


def test_untrained_bundle_is_exported_once_for_each_config(monkeypatch, fresh_cache):
    config = msgspec.structs.replace(table_six.MODELS["PCB"], **TINY_CDPM)
    path = untrained.export_untrained_bundle(config, ("int8",))
    assert open_model(path).graphs("cpu", "int8", "fused", None)
    monkeypatch.setattr(untrained, "export_bundle", None)
    assert untrained.export_untrained_bundle(config, ("int8",)) == path
