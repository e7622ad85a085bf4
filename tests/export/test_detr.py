"""The DETR graph against torch's own transformer modules, with small random weights."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models.resnet import Bottleneck, ResNet

from cdpm import CdpmError
from cdpm.export.detr import BACKBONE, prepare_detr
from cdpm.runtime.backends.openvino import ov

DIM = 32


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(DIM, DIM) for _ in "qkvo")

    def forward(self, *inputs):
        projections = zip((self.q_proj, self.k_proj, self.v_proj), inputs, strict=True)
        heads = [layer(x).unflatten(2, (8, -1)).transpose(1, 2) for layer, x in projections]
        attention_output = nn.functional.scaled_dot_product_attention(*heads)
        return self.out_proj(attention_output.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn, self.encoder_attn = Attention(), Attention()
        self.fc1, self.fc2 = nn.Linear(DIM, 48), nn.Linear(48, DIM)
        for name in ("self_attn", "encoder_attn", "final"):
            self.add_module(f"{name}_layer_norm", nn.LayerNorm(DIM))

    def forward(self, x, positions, *memory):
        x = self.self_attn_layer_norm(x + self.self_attn(x + positions, x + positions, x))
        if memory:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x + positions, *memory))
        return self.final_layer_norm(x + self.fc2(self.fc1(x).relu()))


def encode_positions(height, width):
    axes = [torch.arange(1, size + 1) * 2 * torch.pi / size for size in (height, width)]
    periods = 10000 ** (torch.arange(0, DIM // 2, 2) / (DIM // 2))
    angles = torch.cartesian_prod(*axes)[..., None] / periods
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


@torch.no_grad()
def test_the_graph_matches_torch(tmp_path):
    torch.manual_seed(0)
    modules = {
        BACKBONE: ResNet(Bottleneck, [2, 1, 1, 1], num_classes=1, width_per_group=4),
        "model.input_projection": nn.Conv2d(2048, DIM, 1),
        "model.encoder.layers.0": Layer(),
        "model.query_position_embeddings": nn.Embedding(5, DIM),
        "model.decoder.layers.0": Layer(),
        "model.decoder.layernorm": nn.LayerNorm(DIM),
        "class_labels_classifier": nn.Linear(DIM, 92),
        "bbox_predictor.layers": nn.ModuleList(nn.Linear(DIM, size) for size in (DIM, DIM, 4)),
    }
    backbone, projection, encoder, queries, decoder, norm, classifier, box_layers = modules.values()
    pixels = torch.randn(1, 3, 64, 96)
    backbone(pixels)  # Gives the batch normalizations nontrivial statistics.
    features = nn.Sequential(*list(backbone.eval().children())[:-2])(pixels)
    positions = encode_positions(2, 3)
    memory = encoder(projection(features).flatten(2).transpose(1, 2), positions)
    hidden_state = norm(decoder(torch.zeros(1, 5, DIM), queries.weight, memory + positions, memory))
    boxes = box_layers[2](box_layers[1](box_layers[0](hidden_state).relu()).relu()).sigmoid()
    tensors = {}
    for prefix, module in modules.items():
        tensors |= module.state_dict(prefix=f"{prefix}.")
    save_file(tensors, tmp_path / "model.safetensors")
    path = prepare_detr(tmp_path / "model.safetensors")
    outputs = ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(
        pixels.numpy()
    )
    np.testing.assert_allclose(outputs["logits"], classifier(hidden_state), atol=1e-4)
    np.testing.assert_allclose(outputs["pred_boxes"], boxes, atol=1e-4)


def test_other_weights_are_refused(tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(CdpmError, match="does not contain the weights"):
        prepare_detr(tmp_path / "model.safetensors")
