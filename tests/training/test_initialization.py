"""Starting from `--pretrained` weights or an `--init` checkpoint."""

import pytest
import torch
import torchvision
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from cdpm import CdpmError
from cdpm.training.initialization import load_pretrained_backbone, load_weights
from cdpm.training.models.checkpoint import load_checkpoint
from cdpm.training.models.config import CdpmConfig, VitConfig
from cdpm.training.models.registry import build_network
from cdpm.training.recipe import load_recipe
from tests.training.helpers import SMALL_CDPM, SMALL_VIT, write_checkpoint


def test_pretrained_backbone_computes_torchvisions_features(train, tmp_path):
    resnet = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]).eval()
    weights = {name: value.half() for name, value in resnet.state_dict().items()}
    resnet.load_state_dict(weights)
    save_file(weights, path := tmp_path / "resnet.safetensors")
    model = {key: value for key, value in SMALL_CDPM.items() if key != "block_widths"}
    stages = [{"epochs": 0.1, "lr": 0.01, "frozen": ["backbone"]}]
    result = train("--pretrained", path, base="edge", model=model, stages=stages)
    pixels = torch.randn(2, 3, 64, 32)
    actual = load_checkpoint(result["checkpoint"]).network().backbone.extract_last_layers(pixels)[0]
    torch.testing.assert_close(actual, torch.nn.Sequential(*list(resnet.children())[:7])(pixels))


def test_pretrained_vit_is_downloaded_by_backbone_name_and_resampled(tmp_path, monkeypatch):
    import timm

    requests, path = [], tmp_path / "vit.safetensors"
    save_file(timm.create_model("test_vit").state_dict(), path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *a: requests.append(a) or path)
    network = build_network(VitConfig(**SMALL_VIT))
    load_pretrained_backbone(network, "timm/{backbone}.tag")
    assert requests == [("timm/test_vit.tag", "model.safetensors")]
    qkv_weight = load_file(path)["blocks.5.attn.qkv.weight"]
    assert torch.equal(network.backbone.blocks[5].attn.qkv.weight, qkv_weight)
    assert network.backbone.pos_embed.shape[1] == 1 + 4 * 2


def test_unknown_vit_is_refused():
    with pytest.raises(CdpmError, match=r"model\.backbone='resnet18'"):
        build_network(VitConfig(backbone="resnet18"))


def test_wrong_initial_weights_are_refused(train, tmp_path):
    init = write_checkpoint(tmp_path / "init.safetensors")
    torch.save({}, tmp_path / "weights.pth")
    assert "nowhere.safetensors" in train("--pretrained", "nowhere.safetensors", fails=True)
    assert "Pickles" in train("--pretrained", tmp_path / "weights.pth", fails=True)
    assert "does not match" in train("--init", init, fails=True)
    assert "Omit one of them" in train("--init", init, "--pretrained", init, fails=True)


def test_finetune_keeps_the_backbone_of_init_and_other_recipes_refuse_it(train, tmp_path):
    init = write_checkpoint(tmp_path / "init.safetensors", backbone="resnet34")
    options = ["--init", init, "--max-steps", 1]
    result = train(*options, base="finetune", model={"threshold": 0.2})
    expected = replace(load_checkpoint(init).config, threshold=0.2)
    assert load_checkpoint(result["checkpoint"]).config == expected
    model = SMALL_CDPM | {"backbone": "resnet18"}
    assert "model.backbone" in train(*options, base="edge", model=model, out="edge", fails=True)


def test_recipe_inherits_the_optional_model_keys_that_it_does_not_set():
    optional_keys = {
        "block_widths": (4, 4, 4, 4),
        "skip": 2.0,
        "visible_parts": True,
        "unit_parts": True,
    }
    init_config = CdpmConfig(backbone="resnet18", **optional_keys)
    assert load_recipe("edge", init_config).model == replace(
        load_recipe("edge").model, **optional_keys
    )
    assert load_recipe("edge-student", init_config).model.unit_parts is False
    assert load_recipe("cdpm-mgf", init_config).model.visible_parts is None


@torch.no_grad()
def test_pruning_drops_the_channels_without_effect():
    config = CdpmConfig(**SMALL_CDPM)
    wide_network = build_network(replace(config, block_widths=(12, 12, 12, 12))).eval()
    narrow_network = build_network(config).eval()
    for layer_number in range(1, 5):
        block = wide_network.backbone.get_submodule(f"layer{layer_number}.0")
        block.bn1.running_mean.normal_(0, 0.1)
        unused_channels = torch.randperm(12)[4:]
        block.bn1.weight[unused_channels[::2]], block.conv2.weight[:, unused_channels[1::2]] = 0, 0
    assert load_weights(narrow_network, wide_network.state_dict(), "The wide network")
    pixels = torch.randn(2, 3, 32, 16)
    torch.testing.assert_close(
        narrow_network.backbone(pixels), wide_network.backbone(pixels), atol=1e-4, rtol=1e-4
    )


def test_new_layers_are_reported_as_untrained():
    config = CdpmConfig(**SMALL_CDPM)
    extended_network = build_network(replace(config, instance_norm=True))
    assert not load_weights(
        extended_network, build_network(config).state_dict(), "The plain network"
    )
