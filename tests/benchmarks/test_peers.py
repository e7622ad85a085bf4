"""The peers' files and preprocessing, and `cdpm bench --peers`, with tiny networks as the peers."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from cdpm import CdpmError
from cdpm.benchmarks.peers import find_peers
from cdpm.benchmarks.speed import arithmetic, comparison, targets, untrained
from cdpm.benchmarks.speed.timing import Timing
from cdpm.runtime.backends.openvino import ov
from tests.fakes import install_fake_gpu

INTEL_FILENAME = "person-reidentification-retail-0287.xml"


@pytest.fixture(scope="module")
def peer_directory(tmp_path_factory):
    """Peers whose embedding begins with the mean of each input channel, padded with zeros."""
    directory = tmp_path_factory.mktemp("peers")
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
    peer (float[n, 3, 256, 128] input) => (float[n, 128] output) {
        features = Conv<strides = [8, 8]>(input, weights)
        pooled = GlobalAveragePool(features)
        output = Flatten(pooled)
    }""")
    weights = np.eye(128, 3, dtype=np.float32)[..., None, None]
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, directory / "osnet_x0_25_msmt17.onnx")
    network = ov.Core().read_model(directory / "osnet_x0_25_msmt17.onnx")
    for precision in ("FP16", "FP16-INT8", "FP32"):
        ov.save_model(network, directory / precision / INTEL_FILENAME)
    return directory


def test_find_peers_reads_names_and_precisions(peer_directory, tmp_path):
    intel, osnet = find_peers([peer_directory])
    assert (intel.name, osnet.name, osnet.int8_path) == ("Intel 0287", "OSNet x0.25", None)
    assert (intel.path.parent.name, intel.int8_path.parent.name) == ("FP32", "FP16-INT8")
    assert find_peers([osnet.path]) == [osnet]
    with pytest.raises(CdpmError, match="holds no peer"):
        find_peers([tmp_path])


def test_each_peer_gets_its_own_channel_order_and_normalisation(peer_directory, tmp_path):
    Image.new("RGB", (64, 128), (255, 51, 0)).save(tmp_path / "orange.png")
    intel, osnet = find_peers([peer_directory])
    for peer, channels in ((intel, [0, 51, 255]), (osnet, [2.2489, -1.1429, -1.8044])):
        (embedding,) = peer.embed([tmp_path / "orange.png"])
        np.testing.assert_allclose(embedding[:3], channels / np.linalg.norm(channels), atol=1e-3)


def test_count_multiply_adds_matches_the_formula(peer_directory, tmp_path):
    count = arithmetic.count_multiply_adds
    assert count(peer_directory / "osnet_x0_25_msmt17.onnx") == 32 * 16 * 128 * 3
    ideal_path = arithmetic.write_ideal_network(tmp_path / "ideal.onnx")
    assert count(ideal_path) == 8 * 48 * 48 * 256 * 256 * 9


def test_bench_peers_compares_with_each_fastest_precision(
    peer_directory, bundle, cli, monkeypatch, tmp_path
):
    milliseconds_by_word = {
        "embed_boxes": 10, "host": 4, "device": 3,
        "int8": 15, "fp32": 30, "engine": 8, "cdpm index": 16,
        "PCB": 20, "CDPM": 22, "default": 10, "default, headless": 9.5,
    }  # fmt: skip

    def time_once(calls, seconds):
        for call in calls.values():
            call()
        return {
            key: Timing(min(milliseconds_by_word.get(word, 99) for word in key), 0, 1)
            for key in calls
        }

    monkeypatch.setattr(comparison, "time_interleaved", time_once)
    device = install_fake_gpu(monkeypatch)
    monkeypatch.setattr("cdpm.runtime.bundle.DEFAULT", bundle)
    for name in ("INDEX_BATCH_SIZE", "INDEX_BATCH_COUNT", "CROWD_BOX_COUNT", "STARTUP_RUN_COUNT"):
        monkeypatch.setattr(targets, name, 1)
    monkeypatch.setattr(untrained, "export_method", lambda name: bundle)
    monkeypatch.setattr(untrained, "export_untrained_bundle", lambda *_: bundle)
    models = {name: {"mean_rank1": 50} for name in ("cdpm", "Intel 0287", "OSNet x0.25")}
    (tmp_path / "accuracy.json").write_text(json.dumps({"models": models}))
    plot_options = ["--accuracy", tmp_path / "accuracy.json", "--plot", tmp_path / "plot.svg"]

    result = cli("bench", "--peers", peer_directory, *plot_options)
    assert (result["skipped"], device.faults) == ({}, [])
    measures = result["measures"]
    expected = {
        "speed against Intel 0287, 1 box": 1.5,
        "speed against Intel 0287, 13 boxes": 1.5,
        "speed against OSNet x0.25, 13 boxes": 1.5,
        "ms from a frame on the host, TensorRT, 1 box": 4,
        "speed against OSNet x0.25, TensorRT, 13 boxes": 5,
        "time outside the engine, 13 boxes": 0.2,
        "cdpm index, against the engine alone": 0.5,
        "CDPM / PCB, ResNet-50": 1.1,
        "part detection's share of the default model": 0.05,
    }
    assert {name: measures[name] for name in expected} == pytest.approx(expected)
    fractions = [
        measures[f"the engine's share of the INT8 peak, {n}"] for n in ("1 box", "13 boxes")
    ]
    assert fractions[1] == pytest.approx(13 * fractions[0])
    assert measures["peak memory of that process, MB"] > 50
    assert all(name in (tmp_path / "plot.svg").read_text() for name in models)


@pytest.mark.parametrize(
    ("contents", "reason"),
    [('{"models": {"cdpm": {"mean_rank1": 50}}}', "no model 'Intel 0287'"), ("cdpm 50", "JSON")],
)
def test_bench_peers_refuses_a_wrong_accuracy_file_before_timing(
    peer_directory, cli, tmp_path, contents, reason
):
    (tmp_path / "accuracy.json").write_text(contents)
    options = ["--accuracy", tmp_path / "accuracy.json", "--plot", tmp_path / "plot.png"]
    assert reason in cli("bench", "--peers", peer_directory, *options, fails=True)
