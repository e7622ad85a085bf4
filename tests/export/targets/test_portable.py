import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from cdpm.__main__ import main
from tests.export.helpers import require_installed

RUNTIMES_DIRECTORY = Path(os.environ.get("CDPM_PORTABLE_RUNTIMES", Path(sys.prefix, "portable")))


@pytest.fixture(scope="module")
def export_portable(tmp_path_factory):
    directories = {}

    def export_model(model):
        if model not in directories:
            directories[model] = output_directory = tmp_path_factory.mktemp("portable")
            assert (
                main(["export", str(model), "--target=portable", f"--out={output_directory}"]) == 0
            )
        return directories[model]

    return export_model


def test_graph_is_static_float_and_matches_embedder(export_portable, bundle, embedder):
    directory = export_portable(bundle)
    proto = onnx.load(directory / "model.onnx")
    onnx.checker.check_model(proto, full_check=True)
    graph = proto.graph
    assert [onnx.helper.printable_value_info(value) for value in (*graph.input, *graph.output)] == [
        "%images[FLOAT, 1x3x96x32]",
        f"%vectors[FLOAT, 1x{embedder.dim}]",
    ]
    assert {node.op_type for node in graph.node}.isdisjoint({"Cast", "Shape", "Gather", "Where"})
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    assert json.loads(metadata["preprocessing"])["layout"] == "NCHW"
    crops = np.load(directory / "reference-inputs.npy").transpose(0, 2, 3, 1).astype(np.uint8)
    expected = embedder.embed(crops, color="rgb")
    assert np.load(directory / "reference-outputs.npy") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("runtime", ["opencv", "ncnn"])
@pytest.mark.parametrize("model", ["default", "dml_bundle"])
def test_runtime_reproduces_reference_outputs(export_portable, request, model, runtime):
    require_installed(RUNTIMES_DIRECTORY)
    directory = export_portable(model if model == "default" else request.getfixturevalue(model))
    command = [sys.executable, Path(__file__).with_name("run_portable.py"), runtime, directory]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": RUNTIMES_DIRECTORY})
    assert float(output.split()[-1]) > 0.999


def test_only_our_own_model_file_is_replaced(bundle, cli, tmp_path):
    arguments = ["export", bundle, "--target=portable", "--out", tmp_path]
    (tmp_path / "model.onnx").write_bytes(b"\x08\x06\x12\x07pytorch")
    assert "not written by cdpm" in cli(*arguments, fails=True)
    shutil.copy(next(bundle.glob("fused-fp32-*")), tmp_path / "model.onnx")
    cli(*arguments)
    assert (tmp_path / "reference-outputs.npy").exists()
