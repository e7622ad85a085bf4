"""Layer substitutions that make a network in eval mode faster in PyTorch."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models.resnet import BasicBlock, Bottleneck

from cdpm.training.models.layers import GroupedConv


def optimize_layers(module: nn.Module, cuda_dtype: torch.dtype | None = None) -> None:
    """Replace layers in place. `cuda_dtype` is the kernels' type on a GPU, and None on a CPU."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, GroupedConv) and layer.kernel_size == (1, 1):
            module.set_submodule(name, PointwiseProduct(layer))
        elif isinstance(layer, BasicBlock | Bottleneck) and cuda_dtype is not None:
            module.set_submodule(name, FoldedBlock(layer))
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d) and cuda_dtype is not None:
            layer.to(cuda_dtype)  # Once, where autocast would cast at each call.


class PointwiseProduct(nn.Module):
    """A 1x1 convolution as a matrix product. PyTorch's convolution copies its weights per call."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, maps: Tensor) -> Tensor:
        (crop_count, _, height, width), groups = maps.shape, self.conv.groups
        cells = maps.movedim(1, 3).reshape(crop_count * height * width, groups, -1).transpose(0, 1)
        product = cells @ self.conv.weight.reshape(groups, -1, cells.shape[2]).mT
        return product.transpose(0, 1).reshape(crop_count, height, width, -1).movedim(3, 1)


class FoldedBlock(nn.Module):
    """A residual block in which each convolution, its norm, sum and ReLU are one cuDNN call.

    On a GPU, the time of a small batch depends mostly on the number of kernel launches.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        layers: dict[str, Any] = dict(block.named_children())
        conv_norm_pairs = (
            (a, b) for a, b in pairwise(layers.values()) if isinstance(b, nn.BatchNorm2d)
        )
        self.convs: Any = nn.ModuleList(
            fuse_conv_bn_eval(conv, norm) for conv, norm in conv_norm_pairs
        )
        self.shortcut = fuse_conv_bn_eval(*layers["downsample"]) if "downsample" in layers else None
        if self.shortcut is not None:  # A separate bias would take another launch.
            self.convs[-1].bias.data += self.shortcut.bias.data
            self.shortcut.bias = None

    def forward(self, maps: Tensor) -> Tensor:
        *inner_convs, last_conv = self.convs
        shortcut = maps if self.shortcut is None else self.shortcut(maps)
        for conv in inner_convs:
            maps = torch.cudnn_convolution_relu(maps, conv.weight, *_get_arguments(conv))
        return torch.cudnn_convolution_add_relu(
            maps, last_conv.weight, shortcut, 1, *_get_arguments(last_conv)
        )


def _get_arguments(conv: nn.Conv2d) -> tuple[Any, ...]:
    return conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups
