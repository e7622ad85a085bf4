import numpy as np
import pytest
from PIL import Image

from cdpm.runtime.preprocess.images import read_crop
from cdpm.training.figures import compute_grad_cam
from cdpm.training.models.checkpoint import load_checkpoint
from cdpm.training.models.config import DmlConfig
from cdpm.training.models.reference import compute_reference_outputs
from cdpm.training.models.registry import build_network


@pytest.mark.parametrize("figure", ["parts", "tsne", "gradcam", "matches"])
def test_show_draws_figure(figure, market, cli, tmp_path):
    cli("show", figure, market, "--count", 3, "--out", tmp_path / "figure.png")
    assert np.asarray(Image.open(tmp_path / "figure.png").convert("L")).std() > 10


def test_show_rejects_view_for_model_without_views(market, cli, tmp_path):
    arguments = ("show", "gradcam", market, "--view", "a", "--out", tmp_path / "figure.png")
    assert "--view=a" in cli(*arguments, fails=True)


def test_grad_cam_peaks_inside_each_parts_window(figures):
    network = load_checkpoint(None).network()
    crop = read_crop(figures[0], network.config.size)
    windows = compute_reference_outputs(network, crop[None])["windows"][0]
    row_offsets = compute_grad_cam(network, crop).sum(2).argmax(1) - windows
    assert set(row_offsets) <= set(range(network.selection.window))


def test_grad_cam_gives_one_normalized_heat_map_for_dml(figures):
    network = build_network(DmlConfig(channels=4, dim=8)).eval()
    heat_maps = compute_grad_cam(network, read_crop(figures[0], network.config.size))
    assert heat_maps.shape == (1, 64, 24)
    assert heat_maps.max() == 1
