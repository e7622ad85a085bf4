import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from cdpm.training.models.backbone import Backbone, HalfInstanceNorm
from cdpm.training.models.branches import Branches
from cdpm.training.models.config import CdpmConfig, DmlConfig
from cdpm.training.models.horizontal import SpatialChannelAttention
from cdpm.training.models.network import l2_normalize
from cdpm.training.models.registry import build_network

SMALL = {"backbone": "resnet10", "height": 96, "width": 32, "part_dim": 8, "head_dim": 8}


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def create_images(config, image_count=2):
    return torch.randint(256, (image_count, *config.size, 3), dtype=torch.uint8)


def test_default_config_has_the_papers_shapes():
    with torch.device("meta"):
        network = build_network(CdpmConfig()).eval()
        images = torch.zeros(2, 384, 128, 3, dtype=torch.uint8)
        outputs = network(images)
        assert network.backbone(network.preprocess(images)).shape == (2, 2048, 24, 8)
    assert outputs["scores"].shape == outputs["offsets"].shape == (2, 6, 21)
    assert outputs["vectors"].shape == (2, 6 * 512)


def test_backbone_equals_torchvision_resnet_with_last_stride_one():
    resnet = torchvision.models.resnet18().eval()
    resnet.layer4[0].conv1.stride = resnet.layer4[0].downsample[0].stride = 1
    backbone = Backbone("resnet18").eval()
    backbone.load_state_dict({k: v for k, v in resnet.state_dict().items() if "fc." not in k})
    pixels = torch.randn(1, 3, 96, 32)
    expected = nn.Sequential(*list(resnet.children())[:-2])(pixels)
    torch.testing.assert_close(backbone(pixels), expected, atol=1e-4, rtol=1e-4)


def test_half_instance_norm_normalizes_only_the_first_half():
    maps = torch.rand(2, 4, 6, 5)
    variance, mean = torch.var_mean(maps[:, :2], (2, 3), correction=0, keepdim=True)
    normalized_maps = (0.5 * (maps[:, :2] - mean) / (variance + 1e-3).sqrt() + 0.3).relu()
    expected = torch.cat([normalized_maps, maps[:, 2:]], 1)
    torch.testing.assert_close(HalfInstanceNorm(4).eval()(maps), expected)


@pytest.mark.parametrize("is_training", [False, True])
def test_sca_equals_a_convolution_at_every_position(is_training):
    sca = SpatialChannelAttention(32, 1).double().train(is_training)
    for parameter in (*sca.parameters(), sca.norm.running_mean):
        nn.init.uniform_(parameter, -0.5, 1)
    maps = torch.rand(3, 32, 4, 8, dtype=torch.float64)
    spatial_attention = sca.down(maps.mean(1, keepdim=True)).relu()
    spatial_attention = sca.scale(
        nn.functional.interpolate(spatial_attention, (4, 8), mode="bilinear")
    ).relu()
    channel_attention = sca.excite(sca.squeeze(maps.mean((2, 3), keepdim=True)).relu()).relu()
    attention = (
        sca.norm(sca.fuse(spatial_attention * channel_attention).flatten(2))
        .view_as(maps)
        .relu()
        .sigmoid()
    )
    assert attention.std() > 0.01
    torch.testing.assert_close(sca(maps[:, None])[:, 0], maps * attention, atol=1e-12, rtol=0)


def test_part_reads_only_its_window():
    branches = Branches(CdpmConfig(part_dim=4, part_relu=False), 32, 6).eval()
    maps = torch.rand(2, 32, 24, 8, requires_grad=True)
    windows = torch.tensor([[0, 4, 8, 12, 16, 20], [3, 5, 9, 11, 14, 17]])
    branches(maps, windows)[1, 8:12].sum().backward()
    assert maps.grad.abs().sum((1, 3)).nonzero().tolist() == [[1, row] for row in range(9, 13)]


@pytest.mark.parametrize(
    ("part_count", "uniform", "shifted"),
    [(2, [0, 12], [2, 11]), (3, [0, 8, 16], [3, 9, 15]), (4, [0, 6, 12, 18], [3, 7, 12, 16])],
)
def test_coarser_parts_are_centered_on_the_parts_that_they_cover(part_count, uniform, shifted):
    windows = torch.tensor([[0, 4, 8, 12, 16, 20], [3, 6, 9, 12, 15, 18], [20] * 6])
    top_rows = Branches(CdpmConfig(), 32, part_count).compute_top_rows(windows).tolist()
    assert top_rows == [uniform, shifted, [24 - 24 // part_count] * part_count]


def test_pcb_embeds_uniform_stripes():
    network = build_network(CdpmConfig(**SMALL, vertical="none", horizontal="none")).eval()
    images = create_images(network.config)
    stripes = network.backbone(network.preprocess(images)).mean(3).transpose(1, 2)
    expected = network.levels[0].embed(stripes.reshape(2, -1, 1, 1)).relu().flatten(1)
    torch.testing.assert_close(network(images)["vectors"], nn.functional.normalize(expected))


@pytest.mark.parametrize(
    ("regressors_share", "shared_layer"),
    [
        ("nothing", None),
        ("classifier", "vertical.reduce.conv"),
        ("features", "branches.0.embed.conv"),
    ],
)
def test_regressors_share_the_named_convolution(regressors_share, shared_layer):
    network = build_network(CdpmConfig(**SMALL, regressors_share=regressors_share))
    network(create_images(network.config))["offsets"].sum().backward()
    for name in ("vertical.reduce.conv", "branches.0.embed.conv"):
        assert (network.get_submodule(name).weight.grad is not None) == (name == shared_layer)


def test_l2_normalize_has_the_gradient_of_a_normalization():
    vectors, direction = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    actual, expected = (
        torch.autograd.grad(normalize(vectors), vectors, direction)
        for normalize in (l2_normalize, nn.functional.normalize)
    )
    torch.testing.assert_close(actual, expected)


def test_visible_parts_zeroes_an_undetected_part_and_passes_no_gradient_to_the_head():
    network = build_network(CdpmConfig(**SMALL, part_relu=False, visible_parts=True)).eval()
    network.vertical.classify.bias.data = torch.tensor([9.0, 9, 9, 9, 9, -30, 0])
    outputs = network(create_images(network.config))
    expected = nn.functional.normalize(outputs["raw_vectors"] * (torch.arange(48) < 40))
    torch.testing.assert_close(outputs["vectors"], expected)
    outputs["vectors"][:, 0].sum().backward()
    assert network.vertical.classify.bias.grad is None


def test_dml_has_the_papers_parts():
    network = build_network(DmlConfig(channels=2, dim=4))
    expected = np.array([[0, 48], [40, 88], [80, 128]])
    assert np.array(network.stripes) * 128 == pytest.approx(expected)
    assert network.towers[0].top_rows == [0, 20, 40]


@torch.no_grad()
def test_mirrored_dml_score_is_the_normalized_sum_of_four_cosines():
    network = build_network(DmlConfig(channels=4, dim=8)).eval()
    images = create_images(network.config)

    def sum_cosines(first_image, second_image):
        pixels = (
            torch.stack([first_image, first_image.flip(1), second_image, second_image.flip(1)])
            .movedim(3, 1)
            .float()
        )
        embeddings = nn.functional.normalize(network.towers[0](network.normalize_pixels(pixels)))
        return (embeddings[:2] @ embeddings[2:].T).sum()

    a, b = images
    expected = sum_cosines(a, b) / (sum_cosines(a, a) * sum_cosines(b, b)).sqrt()
    torch.testing.assert_close(torch.dot(*network(images)["vectors"]), expected)
