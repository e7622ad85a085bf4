"""The feature learning module (sections III-B and III-F)."""

import torch
from torch import Tensor, nn

from cdpm.training.models.config import CdpmConfig
from cdpm.training.models.horizontal import SpatialChannelAttention
from cdpm.training.models.layers import ConvBn


def compute_coverage(
    part_count: int, fine_count: int, device: torch.device | None = None
) -> Tensor:
    """Return (part_count, fine_count): the fraction of each part that each fine part makes up."""
    fine_one_hot = torch.eye(fine_count, device=device).repeat_interleave(part_count, 0)
    return fine_one_hot.reshape(part_count, fine_count, fine_count).mean(1)


class Branches(nn.Module):
    """The feature branches of one granularity: for each part, SCA, pooling and a 1x1 conv."""

    coverage: Tensor

    def __init__(
        self, config: CdpmConfig, channel_count: int, part_count: int, holistic: bool = False
    ) -> None:
        super().__init__()
        self.geometry = config.geometry
        self.window_height = self.geometry.rows // part_count
        self.has_relu = config.part_relu and not holistic
        has_attention = config.horizontal == "parts" and not holistic
        self.attention = (
            SpatialChannelAttention(channel_count, part_count) if has_attention else None
        )
        skip_count = channel_count // 2 if config.skip else 0
        self.embed = ConvBn(channel_count + skip_count, config.part_dim, part_count)
        coverage = compute_coverage(part_count, config.parts)
        self.register_buffer("coverage", coverage, persistent=False)

    def forward(self, feature_maps: Tensor, regions: Tensor, use_attention: bool = True) -> Tensor:
        """(N, C, H, W) maps to each part's z of Eq. 9, as (N, part_count * part_dim).

        `regions` is (N, K) window indices, or (N, K, 2) top and bottom rows, which may be
        fractional and exclude SCA.
        """
        if self.attention is not None and use_attention:
            row_offsets = torch.arange(self.window_height, device=regions.device)
            row_indices = self.compute_top_rows(regions).long()[..., None] + row_offsets
            crop_indices = torch.arange(len(feature_maps), device=row_indices.device)[:, None, None]
            windows = feature_maps[crop_indices, :, row_indices].transpose(2, 3)  # (N, K, C, h, W)
            pooled_features = self.attention(windows).mean((3, 4))
        else:
            pooled_features = self.compute_row_weights(regions) @ feature_maps.mean(3).mT
        return self.embed_pooled(pooled_features)

    def compute_top_rows(self, windows: Tensor) -> Tensor:
        """Fig. 8: each branch's first row, (N, part_count), from the (N, K) selected windows."""
        if self.coverage.shape[0] == self.coverage.shape[1]:
            return windows
        centers = (windows.float()[:, None] * self.coverage).sum(2) + self.geometry.window / 2
        # 0.501 instead of 0.5, so that every engine rounds an exact half the same way.
        top_rows = (centers - self.window_height / 2 + 0.501).floor()
        return top_rows.clamp(0, self.geometry.rows - self.window_height)

    def compute_row_weights(self, regions: Tensor) -> Tensor:
        """Return the (N, part_count, H) weights that average the rows in each branch's region."""
        if self.window_height == self.geometry.rows and regions.ndim == 3:  # The holistic branch.
            regions = regions[..., 0]
        if regions.ndim == 2:
            top_rows = self.compute_top_rows(regions).float()
            regions = torch.stack([top_rows, top_rows + self.window_height], 2)
        row_indices = torch.arange(self.geometry.rows, device=regions.device, dtype=torch.float32)
        overlaps = (
            regions[..., 1:].minimum(row_indices + 1) - regions[..., :1].maximum(row_indices)
        ).relu()
        return overlaps / overlaps.sum(2, keepdim=True).clamp(min=1e-3)

    def embed_pooled(self, pooled_features: Tensor) -> Tensor:
        """Apply each branch's 1x1 convolution to its (N, part_count, C) pooled features."""
        inputs = pooled_features.reshape(
            -1, pooled_features.shape[1] * pooled_features.shape[2], 1, 1
        )
        embeddings: Tensor = self.embed(inputs).flatten(1)
        return embeddings.relu() if self.has_relu else embeddings
