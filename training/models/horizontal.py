"""The horizontal refinement module (section III-D)."""

import torch
from torch import Tensor, nn

from cdpm.training.models.layers import REDUCTION, ConvBn, GroupedConv


class SpatialChannelAttention(nn.Module):
    """SCA (Fig. 6, from HA-CNN), with separate weights for each of K windows."""

    def __init__(self, channel_count: int, part_count: int) -> None:
        super().__init__()
        self.channel_count = channel_count
        self.down = ConvBn(1, 1, part_count, kernel=3, stride=2)
        self.scale = ConvBn(1, 1, part_count)
        self.squeeze = ConvBn(channel_count, channel_count // REDUCTION, part_count)
        self.excite = ConvBn(channel_count // REDUCTION, channel_count, part_count)
        self.fuse = GroupedConv(channel_count, channel_count, part_count)
        self.norm = nn.BatchNorm1d(part_count * channel_count)

    def forward(self, windows: Tensor) -> Tensor:
        """Weight (N, K, C, h, w) windows by their attention. `skip` channels pass unchanged."""
        windows, skip_channels = windows.tensor_split([self.channel_count], 2)
        spatial_attention = self.compute_spatial_attention(windows.mean(2))
        channel_attention = self.compute_channel_attention(
            windows.flatten(1, 2).mean((2, 3), keepdim=True)
        )
        # The paper convolves spatial * channel. `fuse` is linear and `spatial` is one scalar for
        # each position, so fuse(s c) = s fuse(c): it runs once per window, not once per position.
        fused_attention = spatial_attention[:, :, None] * self.fuse(channel_attention).unflatten(
            1, (-1, self.channel_count)
        )
        attention = (
            self.norm(fused_attention.flatten(3).flatten(1, 2))
            .relu()
            .sigmoid()
            .view_as(fused_attention)
        )
        return torch.cat([windows * attention, skip_channels], 2)

    def compute_spatial_attention(self, channel_means: Tensor) -> Tensor:
        """The spatial branch, from and to (N, K, h, w)."""
        reduced_maps = self.down(channel_means).relu()
        resized_maps = nn.functional.interpolate(
            reduced_maps, channel_means.shape[2:], mode="bilinear"
        )
        return torch.relu(self.scale(resized_maps))

    def compute_channel_attention(self, spatial_means: Tensor) -> Tensor:
        """The channel branch, from and to (N, K * C, 1, 1)."""
        return torch.relu(self.excite(self.squeeze(spatial_means).relu()))
