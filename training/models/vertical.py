"""The vertical alignment module (section III-C)."""

import torch
from torch import Tensor, nn

from cdpm.training.models.config import CdpmConfig
from cdpm.training.models.layers import REDUCTION, ConvBn, GroupedConv


class VerticalHead(nn.Module):
    """Classifies each of the R sliding windows, and regresses its offset from each part.

    Its loss is Eq. 7, the sum of Eq. 3 and Eq. 6, which `CdpmObjective` weights as in Eq. 8.
    """

    def __init__(self, config: CdpmConfig, channel_count: int) -> None:
        super().__init__()
        self.window_height, self.channel_count = config.geometry.window, channel_count
        self.regressors_share = config.regressors_share
        step = config.parts - 1 if config.vertical == "global" else 1
        self.regressed_parts = range(0, config.parts, step)
        """The indices of the parts that have a regressor."""
        regressor_count, width = len(self.regressed_parts), config.head_dim
        self.reduce = ConvBn(channel_count, width)
        self.classify = nn.Conv2d(width, config.parts + 1, 1)
        self.has_attention = not config.plain_regressors
        if self.has_attention:
            self.squeeze = ConvBn(channel_count, regressor_count * (channel_count // REDUCTION))
            self.excite = ConvBn(channel_count // REDUCTION, channel_count, regressor_count)
        if not self.has_attention:  # All regressors read the same input.
            self.project = GroupedConv(channel_count, regressor_count * width, 1)
        elif self.regressors_share == "nothing":
            self.project = GroupedConv(channel_count, width, regressor_count)
        self.norm = nn.BatchNorm2d(regressor_count * width)
        self.regress = nn.Conv2d(
            regressor_count * width, regressor_count, 1, groups=regressor_count
        )

    def forward(self, feature_maps: Tensor, part_conv: nn.Module) -> tuple[Tensor, Tensor]:
        """(N, C, H, W) maps to (N, K + 1, R) logits for Eq. 3 and (N, K, R) offsets for Eq. 6.

        Offsets are in window heights. `part_conv` is the feature branches' convolution.
        """
        # Fig. 4(b): the mean of each sliding window, (N, C, R, 1).
        window_size = (self.window_height, feature_maps.shape[3])
        window_means = nn.functional.avg_pool2d(
            feature_maps[:, : self.channel_count], window_size, 1
        )
        attended_means = window_means
        if self.has_attention:  # Fig. 5: each regressor has its own channel attention.
            attention = self.excite(self.squeeze(window_means).relu()).sigmoid()
            attended_means = attention * window_means.repeat(1, len(self.regressed_parts), 1, 1)
        return self.classify_windows(window_means), self.regress_offsets(attended_means, part_conv)

    def classify_windows(self, window_means: Tensor) -> Tensor:
        """Section III-C1: coarse classification into K parts and the background."""
        logits: Tensor = self.classify(self.reduce(window_means).relu())
        return logits.flatten(2).float()

    def regress_offsets(self, attended_means: Tensor, part_conv: nn.Module) -> Tensor:
        """Section III-C2: refined regression, from (N, K * C, R, 1) attended window means.

        Without attention, the input is the (N, C, R, 1) window means.
        """
        if self.regressors_share == "classifier":  # Variant 1 of Table V.
            map_size = attended_means.shape[2:]
            projected_features = self.reduce.conv(
                attended_means.reshape(-1, self.channel_count, *map_size)
            )
            projected_features = projected_features.reshape(-1, self.norm.num_features, *map_size)
        elif self.regressors_share == "features":  # Variant 2.
            projected_features = part_conv(attended_means)
        else:
            projected_features = self.project(attended_means)
        return torch.tanh(self.regress(self.norm(projected_features).relu()).flatten(2).float())
