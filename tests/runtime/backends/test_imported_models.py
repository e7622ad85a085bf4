"""A third party's model, with one fused graph and no checkpoint, on every back end."""

import numpy as np
import onnx
import pytest

from cdpm import Embedder
from cdpm.export.importing.bundling import import_model
from cdpm.export.importing.presets import InputFormat
from cdpm.runtime.backends.tensorrt.builder import EngineBuilder, create_plan_spec
from cdpm.runtime.bundle import open_model
from cdpm.runtime.errors import UnavailableError
from cdpm.runtime.manifest import PRECISIONS
from cdpm.runtime.preprocess.images import read_crop
from tests import fakes
from tests.export.importing.models import HEIGHT, WIDTH, build_model, embed_with_onnxruntime


@pytest.fixture(scope="module")
def crops(figures):
    return np.stack([read_crop(figure, (HEIGHT, WIDTH)) for figure in figures])


@pytest.fixture(scope="module")
def imported_bundle(build_once, crops):
    def write_bundle(directory):
        directory.mkdir()
        onnx.save(build_model(), directory / "model.onnx")
        import_model(
            directory / "model.onnx",
            directory / "bundle",
            input_format=InputFormat(None, "rgb", (127.5,), (127.5,)),
            read_calibration_crops=lambda size: crops,
        )

    return build_once("imported-for-backends", write_bundle) / "bundle"


@pytest.mark.parametrize(
    ("backend", "is_fake"),
    [
        ("openvino", False),
        ("onnxruntime", False),
        ("tensorrt", True),
        pytest.param("tensorrt", False, marks=pytest.mark.gpu),
        pytest.param("onnxruntime-gpu", False, marks=pytest.mark.gpu),
    ],
)
def test_imported_model_agrees_with_its_source(
    imported_bundle, crops, figures, monkeypatch, backend, is_fake
):
    if is_fake:
        fakes.install_fake_gpu(monkeypatch)
    expected = embed_with_onnxruntime(build_model(), crops.transpose(0, 3, 1, 2) / 127.5 - 1)
    for precision, min_cosine in (("fp32", 0.9999), ("auto", 0.97)):
        try:
            embedder = Embedder(imported_bundle, backend=backend, precision=precision)
        except UnavailableError as error:
            pytest.skip(str(error))
        with embedder:
            assert (embedder.embed(figures) * expected).sum(1).min() > min_cosine
            assert embedder.locate_parts(figures[:2]).tolist() == [[[0, 1]]] * 2


def test_tensorrt_rtx_builds_an_imported_models_graphs(imported_bundle):
    builder = EngineBuilder(pytest.importorskip("tensorrt_rtx"), (8, 9), None)
    model = open_model(imported_bundle)
    for precision in PRECISIONS:
        (graph,) = model.graphs("tensorrt", precision, "fused", None)
        spec = create_plan_spec(model, graph)
        assert len(builder.build_plan(spec.onnx_path, spec.profile)) > 10_000
