import os
import shlex
import subprocess
import sys

import pytest

from cdpm.__main__ import main
from cdpm.runtime.bundle import DEFAULT
from cdpm.runtime.manifest import read_manifest
from tests.conftest import ROOT
from tests.export.helpers import run_without_torch


def test_export_without_arguments_writes_default_model_and_prints_next_steps(bundle, cli, tmp_path):
    lines = run_without_torch("export", "--precision=fp32", cwd=tmp_path).splitlines()
    assert read_manifest(tmp_path / "bundle").identity == read_manifest(DEFAULT).identity
    (trtexec,) = (shlex.split(line) for line in lines if line.startswith("trtexec"))
    assert "--maxAuxStreams=0" in trtexec
    assert os.path.isfile(trtexec[1].removeprefix("--onnx="))
    assert lines[-1] == "python benchmarks/latency.py bundle"


def test_default_output_directory_never_replaces_another_model(bundle, cli, monkeypatch):
    monkeypatch.chdir(bundle.parent)
    assert "contains another model" in cli("export", fails=True)


def test_script_runs_from_any_directory(tmp_path):
    command = [sys.executable, ROOT / "export/to_onnx.py", "nowhere", "--out", "x"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "nowhere" in result.stderr


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--view a", "--view a needs a --target"),
        ("--device cuda:1", "needs --target deepstream"),
        ("--target triton --view a", "This model has no views"),
        ("--target triton --precision int8", "fp16 or fp32"),
        ("--target triton --precision fp16 --precision fp32", "takes one --precision"),
        ("--target portable --precision fp16", "takes one --precision: fp32"),
        ("--target deepstream --device cpu", "needs a GPU"),
    ],
)
def test_inapplicable_option_is_refused(cli, tmp_path, options, expected):
    assert expected in cli("export", "--out", tmp_path / "out", *options.split(), fails=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("failing_graph", "expected_status"), [("none", 0), ("fused-fp16", 3)])
def test_trtexec_script_exits_with_status_of_failed_build(capsys, failing_graph, expected_status):
    assert main(["build", "--print-trtexec"]) == 0
    fake_trtexec = f'trtexec() {{ case "$1" in */{failing_graph}-*) return 3;; esac; }}\n'
    result = subprocess.run(["sh"], input=fake_trtexec + capsys.readouterr().out, text=True)
    assert result.returncode == expected_status
