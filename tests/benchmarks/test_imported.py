import numpy as np
import onnx

from cdpm.export.importing.bundling import import_model
from tests.export.importing.models import build_model


def test_imported_model_is_scored_and_timed_without_installing_packages(
    small_market, cli, tmp_path, monkeypatch
):
    source, bundle = tmp_path / "osnet_x0_25_msmt17.onnx", tmp_path / "bundle"
    onnx.save(build_model(shape="N, 3, 256, 128"), source)
    import_model(source, bundle, "torchreid")
    scores = cli("measure", "imported", source, bundle, "--data", small_market)
    assert scores["cosine"] > 0.9999
    assert abs(scores["source_map"] - scores["imported_map"]) < 0.5
    for name in ("PIP_NO_INDEX", "UV_OFFLINE", "UV_NO_CACHE"):  # An install would now fail.
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr("cdpm.benchmarks.speed.imported.BOX_COUNTS", (1,))
    milliseconds = cli("measure", "imported", source, bundle, "--seconds", "0.001")
    assert len(milliseconds) == 4
    assert all(np.isfinite(row["1"]) and row["1"] > 0 for row in milliseconds.values())
