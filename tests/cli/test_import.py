import json
import os

import numpy as np
import onnx
import pytest

from cdpm import Embedder, Gallery
from cdpm.export.conversion import project_bundle
from cdpm.export.importing import isolation
from cdpm.runtime.bundle import open_model
from cdpm.runtime.preprocess.images import read_crop
from tests.export.helpers import run_without_torch
from tests.export.importing.models import build_model, embed_with_onnxruntime


@pytest.fixture(scope="module")
def imported_bundle(tmp_path_factory, small_market):
    """The bundle's directory, and the command's report."""
    directory = tmp_path_factory.mktemp("imported")
    onnx.save(build_model(), directory / "model.onnx")
    (directory / "onnx_ir.py").write_text("raise SystemExit('imported from the model directory')")
    options = ["--color=rgb", "--mean", "0.5,0.5,0.5", "--std", "0.5", "0.5", "0.5", "--json"]
    arguments = ["import", "model.onnx", "--calibrate", small_market, "--out", "bundle", *options]
    return directory / "bundle", json.loads(run_without_torch(*arguments, cwd=directory))


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_imported_bundle_matches_source_in_every_precision(imported_bundle, figures, backend):
    directory, report = imported_bundle
    images = np.stack([read_crop(figure, (32, 16)) for figure in figures[:4]])
    expected = embed_with_onnxruntime(build_model(), images.transpose(0, 3, 1, 2) / 127.5 - 1)
    for precision, min_cosine in (("fp32", 0.99999), ("fp16", 0.999), ("int8", 0.99)):
        actual = Embedder(directory, backend=backend, precision=precision).embed(figures[:4])
        assert (actual * expected).sum(1).min() > min_cosine
    assert 0 < report["int8"]["loss"] <= 0.01
    assert Embedder(directory, backend=backend).precision == report["precision"]


def test_imported_bundle_works_with_gallery_verify_targets_and_projection(
    imported_bundle, figures, small_market, cli, tmp_path
):
    directory, _ = imported_bundle
    embedder = Embedder(directory)
    with Gallery(tmp_path / "people.db", embedder) as gallery:
        gallery.add(embedder.embed(figures[:6:5]), ["first", "second"])
        assert gallery.search(embedder.embed(figures[5:6]), k=1)[0][0].label == "second"
    assert cli("verify", directory, "--images", small_market / "query")["ok"]
    for target in ("portable", "triton", "deepstream"):
        report = cli("export", directory, "--target", target, "--out", tmp_path / target)
        assert report["identity"] == embedder.identity
    assert "no PyTorch checkpoint" in cli("export", directory, "--mirror", "--out=x", fails=True)
    project_bundle(open_model(directory), np.eye(64, 32), np.zeros(32), tmp_path / "projected")
    assert Embedder(tmp_path / "projected").dim == 32


@pytest.mark.parametrize(
    ("filename", "content", "size", "expected"),
    [
        ("huge.onnx", b"", 1 << 33, "8,192 MiB"),
        ("lfs.onnx", b"version https://git-lfs.github.com/spec/v1", 50, "Git LFS pointer"),
        ("osnet.pth", b"PK", 2, "not an ONNX file"),
        ("noise.onnx", b"\xff" * 9, 9, "damaged"),
    ],
)
def test_unreadable_file_is_refused(cli, tmp_path, filename, content, size, expected):
    (tmp_path / filename).write_bytes(content)
    os.truncate(tmp_path / filename, size)
    arguments = ["import", tmp_path / filename, "--like=omz", "--out", tmp_path / "out"]
    assert expected in cli(*arguments, fails=True)
    assert not (tmp_path / "out").exists()


def test_child_process_timeout_and_crash_are_reported(cli, tmp_path, monkeypatch):
    onnx.save(build_model(), tmp_path / "model.onnx")
    arguments = ["import", tmp_path / "model.onnx", "--like=omz", "--out", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.setattr(isolation, "TIMEOUT_SECONDS", 0.01)
        assert "took over 0.01 seconds" in cli(*arguments, fails=True)
    monkeypatch.setattr("sys.executable", "false")
    assert "crashed" in cli(*arguments, fails=True)
