"""MGN (Wang et al., 2018), for Table VI: a ResNet-50 whose last two layers run three times."""

import copy

import torch
from torch import Tensor, nn

from cdpm.training.models.backbone import build_resnet
from cdpm.training.models.config import MgnConfig
from cdpm.training.models.layers import ConvBn
from cdpm.training.models.network import Network, l2_normalize

STRIPE_COUNTS = (1, 2, 3)
SEGMENT_DIM = 256
SEGMENT_COUNT = 8
"""A global embedding for each of the three branches, and one for each of the five stripes."""


class Mgn(Network):
    def __init__(self, config: MgnConfig) -> None:
        super().__init__(config)
        resnet = build_resnet("resnet50")
        stem = (resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool)
        self.trunk = nn.Sequential(*stem, resnet.layer1, resnet.layer2, resnet.layer3[0])
        tail = nn.Sequential(*resnet.layer3[1:], resnet.layer4)
        tails = [copy.deepcopy(tail) for _ in STRIPE_COUNTS]
        for name in ("conv2", "downsample.0"):  # The global branch keeps ResNet's last stride.
            tails[0][-1].get_submodule(f"0.{name}").stride = (2, 2)  # type: ignore[assignment]
        self.tails = nn.ModuleList(tails)
        self.embed = ConvBn(resnet.fc.in_features, SEGMENT_DIM, SEGMENT_COUNT)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        raw_vectors = self.embed_pixels(self.preprocess(images))
        return {"vectors": l2_normalize(self.sum_mirrors(raw_vectors)), "raw_vectors": raw_vectors}

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Normalised (N, 3, H, W) pixels to (N, SEGMENT_COUNT * SEGMENT_DIM)."""
        shared_maps = self.trunk(pixels)
        pooled_features: list[Tensor] = []
        for tail, stripe_count in zip(self.tails, STRIPE_COUNTS, strict=True):
            maps = tail(shared_maps)
            stripes = nn.functional.max_pool2d(maps, (maps.shape[2] // stripe_count, maps.shape[3]))
            pooled_features.append(stripes.amax(2, keepdim=True))
            pooled_features += [
                stripes[:, :, k : k + 1] for k in range(stripe_count) if stripe_count > 1
            ]
        return torch.relu(self.embed(torch.cat(pooled_features, 1))).flatten(1)

    @property
    def stripes(self) -> list[tuple[float, float]]:
        return [(k / 3, (k + 1) / 3) for k in range(3)]

    @property
    def segments(self) -> list[tuple[int, tuple[int, ...]]]:
        return [(SEGMENT_DIM, ())] * SEGMENT_COUNT

    @property
    def grad_cam_layer(self) -> nn.Module:
        return self.trunk
