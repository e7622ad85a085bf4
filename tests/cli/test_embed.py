import shutil

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def crop_directory(figures, tmp_path):
    for index, figure in enumerate(figures[:15]):
        directory = tmp_path / "crops" / ("anna", "bo/door", "<script>alert(1) & $x")[index // 5]
        directory.mkdir(parents=True, exist_ok=True)
        figure.save(directory / f"{index}.PNG")
    shutil.copytree(tmp_path / "crops/anna", tmp_path / "crops/$RECYCLE.BIN")
    (tmp_path / "crops/anna/Thumbs.db").write_text("not an image")
    return tmp_path / "crops"


def test_embed_writes_a_row_for_each_path(bundle, embedder, crop_directory, cli, tmp_path):
    Image.new("RGB", (64, 128)).save(black_path := crop_directory / "black.png")
    options = "--model", bundle, "--precision", "FP32", "--out", tmp_path / "v.npz"
    assert cli("embed", crop_directory, *options)["empty"] == [str(black_path)]
    with np.load(tmp_path / "v.npz") as archive:
        assert archive["vectors"] == pytest.approx(embedder.embed(archive["paths"]), abs=1e-5)
        assert (len(archive["paths"]), archive["identity"]) == (16, embedder.identity)


def test_embed_writes_nothing_if_a_file_is_damaged(bundle, crop_directory, cli, tmp_path):
    (crop_directory / "broken.jpg").write_text("not an image")
    options = "--model", bundle, "--out", tmp_path / "v.npy"
    assert "broken.jpg" in cli("embed", crop_directory, *options, fails=True)
    assert not list(tmp_path.glob("*v.npy"))
