"""The ResNet backbone (section III-A)."""

from collections.abc import Sequence

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck, conv3x3

_RESNETS = {
    "resnet10": (BasicBlock, [1, 1, 1, 1]),
    "resnet18": (BasicBlock, [2, 2, 2, 2]),
    "resnet34": (BasicBlock, [3, 4, 6, 3]),
    "resnet50": (Bottleneck, [3, 4, 6, 3]),
}


def build_resnet(name: str, block_widths: Sequence[int] | None = None) -> torchvision.models.ResNet:
    """Build torchvision's ResNet with last stride 1 and `block_widths` channels inside blocks."""
    resnet = torchvision.models.ResNet(*_RESNETS[name], num_classes=1)
    for layer_number, width in enumerate(block_widths or (), 1):
        for block in resnet.get_submodule(f"layer{layer_number}"):
            block.conv1 = conv3x3(block.conv1.in_channels, width, block.stride)
            block.bn1 = nn.BatchNorm2d(width)
            block.conv2 = conv3x3(width, block.conv2.out_channels)
    for layer in resnet.layer4[0].modules():
        if isinstance(layer, nn.Conv2d):
            layer.stride = (1, 1)
    return resnet


class HalfInstanceNorm(nn.InstanceNorm2d):
    """Instance normalisation of the first half of the channels (IBN-Net; Pan et al., 2018)."""

    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count // 2, eps=1e-3, affine=True)
        # Near the statistics of a trained ResNet's activations, so that it can be added to one.
        nn.init.constant_(self.weight, 0.5)
        nn.init.constant_(self.bias, 0.3)

    def forward(self, maps: Tensor) -> Tensor:
        normalized_count = self.num_features
        return torch.cat(
            [super().forward(maps[:, :normalized_count]).relu(), maps[:, normalized_count:]], 1
        )


class Backbone(nn.Module):
    """A ResNet without its classifier, under torchvision's module names."""

    def __init__(
        self,
        name: str,
        block_widths: Sequence[int] | None = None,
        skip: float | None = None,
        instance_norm: bool = False,
    ) -> None:
        super().__init__()
        resnet = build_resnet(name, block_widths)
        self.conv1, self.bn1, self.maxpool = resnet.conv1, resnet.bn1, resnet.maxpool
        self.layer1, self.layer2 = resnet.layer1, resnet.layer2
        self.layer3, self.layer4 = resnet.layer3, resnet.layer4
        self.skip = skip
        self.channels: int = resnet.fc.in_features
        """C, the channel count of layer 4."""
        widths = {"maxpool": 64, "layer1": self.channels // 8, "layer2": self.channels // 4}
        norm = HalfInstanceNorm if instance_norm else nn.Identity
        self.instance_norms = nn.ModuleDict({key: norm(width) for key, width in widths.items()})

    def forward(self, pixels: Tensor) -> Tensor:
        """(N, 3, H, W) to (N, C, H / 16, W / 16). With `skip`, layer 3's C / 2 channels follow."""
        layer3, layer4 = self.extract_last_layers(pixels)
        return torch.cat([layer4, self.skip * layer3], 1) if self.skip else layer4

    def extract_last_layers(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs of layers 3 and 4, which have the same height and width."""
        norms = self.instance_norms
        maps = norms["maxpool"](self.maxpool(self.bn1(self.conv1(pixels)).relu_()))
        maps = norms["layer1"](self.layer1(maps))
        maps = norms["layer2"](self.layer2(maps))
        layer3 = self.layer3(maps)
        return layer3, self.layer4(layer3)
