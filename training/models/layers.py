"""Layers of the heads. K branches of the same shape are one convolution with K groups."""

import torch
from torch import Tensor, nn

REDUCTION = 16
"""The reduction ratio of a channel attention block."""


class GroupedConv(nn.Conv2d):
    """A convolution without bias. `in_channels` and `out_channels` are those of one group."""

    def __init__(
        self, in_channels: int, out_channels: int, groups: int, kernel: int = 1, stride: int = 1
    ) -> None:
        in_total, out_total = groups * in_channels, groups * out_channels
        super().__init__(in_total, out_total, kernel, stride, kernel // 2, 1, groups, bias=False)


class ConvBn(nn.Module):
    """A `GroupedConv` and a batch norm."""

    def __init__(
        self, in_channels: int, out_channels: int, groups: int = 1, kernel: int = 1, stride: int = 1
    ) -> None:
        super().__init__()
        self.conv = GroupedConv(in_channels, out_channels, groups, kernel, stride)
        self.norm = nn.BatchNorm2d(groups * out_channels)

    def forward(self, maps: Tensor) -> Tensor:
        normalized_maps: Tensor = self.norm(self.conv(maps))
        return normalized_maps

    def get_affine(self) -> tuple[Tensor, Tensor]:
        """Return the layer in eval mode as an (outputs, inputs of a group) matrix and a shift."""
        scale, shift = get_scale_and_shift(self.norm)
        return scale[:, None] * self.conv.weight.flatten(1), shift

    @torch.no_grad()
    def set_affine(self, kernel: Tensor, shift: Tensor, outputs: Tensor) -> None:
        """The inverse of `get_affine`. `outputs` is (N, outputs), from the new layer.

        The norm only adds `shift`. It gets the statistics of `outputs`, so that train mode
        computes the same function and fine-tuning can continue.
        """
        variance, mean = torch.var_mean(outputs, 0)
        state = {
            "conv.weight": kernel.reshape(self.conv.weight.shape),
            "norm.running_mean": mean - shift,
            "norm.running_var": variance,
            "norm.weight": (variance + self.norm.eps).sqrt(),
            "norm.bias": mean,
        }
        self.load_state_dict(self.state_dict() | state)


def get_scale_and_shift(norm: nn.BatchNorm1d | nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the per-channel affine transform that `norm` applies in eval mode."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    return scale, norm.bias - norm.running_mean * scale
