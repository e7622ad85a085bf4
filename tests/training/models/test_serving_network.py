import pytest
import torch
from torch import nn

from cdpm.training.models.backbone import Backbone
from cdpm.training.models.config import CdpmConfig, DmlConfig, MgnConfig
from cdpm.training.models.folded import optimize_layers
from cdpm.training.models.network import l2_normalize
from cdpm.training.models.registry import build_network
from cdpm.training.models.serving_network import build_serving_network
from tests.training.models.test_models import SMALL, create_images

CDPM_SETTINGS = [
    {"mirror": True, "skip": 2.0, "unit_parts": True},
    {"visible_parts": True, "instance_norm": True, "threshold": 0.9},
    {"horizontal": "global", "skip": 1.5, "regressors_share": "classifier"},
    {"horizontal": "none", "skip": 1.5, "plain_regressors": True},
    {"horizontal": "none", "vertical": "global", "holistic": True, "mirror": True},
    {"vertical": "none", "horizontal": "none"},
    {"granularities": (2, 3), "holistic": True, "regressors_share": "features"},
]
CONFIGS = [
    *(CdpmConfig(**SMALL, block_widths=(8, 8, 8, 8), **settings) for settings in CDPM_SETTINGS),
    DmlConfig(channels=4, dim=8),
    MgnConfig(height=96, width=32),
]


@pytest.mark.parametrize("config", CONFIGS)
@torch.no_grad()
def test_fused_and_split_modules_equal_the_network(config):
    torch.manual_seed(0)
    network, images = build_network(config), create_images(config, 4)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.bias.uniform_(0, 0.5)
    network(images)  # Sets the norms' statistics, so that every layer affects the output.
    serving_network = build_serving_network(network)
    expected = network.eval()(images)
    del expected["raw_vectors"]
    split_modules = serving_network.split()
    optimize_layers(serving_network)

    actual = serving_network(images)
    actual.pop("features", None)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    if split_modules is not None:
        trunk, parts = split_modules
        outputs = trunk(images)
        windows = network.selection.select_windows(outputs["scores"], outputs["offsets"], torch)
        embeddings = torch.cat([part(outputs["features"], windows)["part"] for part in parts], 1)
        embeddings = network.selection.weight_parts(embeddings, outputs["scores"], torch)
        torch.testing.assert_close(l2_normalize(embeddings), expected["vectors"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["resnet10", "resnet50"])
@torch.no_grad()
def test_folded_blocks_equal_the_backbone(name, monkeypatch):
    """cuDNN's two fused operations are replaced by their definitions, so this needs no GPU."""
    conv = nn.functional.conv2d
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *args: conv(*args).relu())
    monkeypatch.setattr(
        torch,
        "cudnn_convolution_add_relu",
        lambda x, kernel, addend, alpha, *args: (conv(x, kernel, *args) + alpha * addend).relu(),
    )
    torch.manual_seed(0)
    backbone, pixels = Backbone(name), torch.randn(4, 3, 64, 32)
    backbone(pixels)  # Changes the norms' statistics from their initial values.
    expected = backbone.eval()(pixels)
    optimize_layers(backbone, torch.float32)
    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in backbone.modules()) == 1
    torch.testing.assert_close(
        backbone(pixels), expected, atol=1e-4 * expected.max().item(), rtol=0
    )
