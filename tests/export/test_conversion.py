import tarfile

import numpy as np
import openvino
import pytest

from cdpm import CdpmError, Embedder
from cdpm.export.conversion import convert_bundle, project_bundle
from cdpm.runtime.bundle import open_model
from cdpm.runtime.preprocess.images import read_crop
from tests.conftest import ROOT
from tests.export.helpers import keep_graphs


def test_projection_maps_embeddings_in_every_precision(bundle, embedder, figures, tmp_path):
    generator = np.random.default_rng(0)
    matrix, bias = generator.normal(0, 1e5, (embedder.dim, 40)), generator.normal(0, 1e4, 40)
    mappings = {embedder.identity: matrix / 1e5}
    project_bundle(open_model(bundle), matrix, bias, tmp_path, mappings, terms="Adapted.")
    expected = embedder.embed(figures[:8]) @ matrix + bias
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    for precision, min_cosine in (("fp32", 0.99999), ("fp16", 0.999), ("int8", 0.98)):
        projected_embedder = Embedder(tmp_path, precision=precision)
        cosines = (projected_embedder.embed(figures[:8]) * expected).sum(1)
        assert np.quantile(cosines, 0.7) > min_cosine  # INT8 may select other windows.
    assert (projected_embedder.dim, projected_embedder.terms) == (40, "Adapted.")
    assert projected_embedder.identity != embedder.identity
    assert projected_embedder.locate_parts(figures[:1]).shape == (1, 6, 2)
    model = open_model(tmp_path)
    assert model.load_parent_mappings()[embedder.identity] == pytest.approx(matrix / 1e5, abs=0.01)
    with pytest.raises(CdpmError, match="no PyTorch checkpoint"):
        model.require_checkpoint()


@pytest.mark.parametrize(("row_count", "fill_value"), [(3, 1.0), (192, np.nan), (192, 0.0)])
def test_invalid_projection_is_refused(bundle, tmp_path, row_count, fill_value):
    with pytest.raises(CdpmError, match="matrix"):
        project_bundle(
            open_model(bundle), np.full((row_count, 4), fill_value), np.ones(4), tmp_path
        )


def test_conversion_derives_precisions_from_fp32(bundle_copy, figures, tmp_path):
    source_bundle = open_model(keep_graphs(bundle_copy, role="fused", precision="fp32"))
    with pytest.raises(CdpmError, match="--calibrate"):
        convert_bundle(source_bundle, tmp_path / "out", ["int8"])
    images = np.stack([read_crop(figure, (96, 32)) for figure in figures[::4]])
    verification_results = convert_bundle(source_bundle, tmp_path / "out", ["fp16", "int8"], images)
    assert [result.config.precision for result in verification_results] == ["fp16", "int8", "int8"]
    with pytest.raises(CdpmError, match="no fp32 graph"):
        convert_bundle(open_model(tmp_path / "out"), tmp_path / "again", ["fp32"])


def test_conversion_of_format_1_bundle_is_correct_with_dynamic_batch(tmp_path):
    with tarfile.open(ROOT / "tests/stored/version-1-bundle.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    old_bundle = open_model(keep_graphs(next(tmp_path.rglob("manifest.json")).parent, role="fused"))
    convert_bundle(old_bundle, tmp_path / "new", ["int8"])
    new_bundle, expected = open_model(tmp_path / "new"), old_bundle.load_reference_outputs(None)
    assert new_bundle.manifest.identity == old_bundle.manifest.identity
    (graph,) = new_bundle.graphs("cpu", "int8", "fused", None)
    actual = openvino.compile_model(new_bundle.path / graph.file, "CPU")(expected["images"])[
        "vectors"
    ]
    old_embeddings = Embedder(old_bundle.path, precision="int8").embed(
        expected["images"], color="rgb"
    )
    assert (actual * old_embeddings).sum(1).min() > 0.999
