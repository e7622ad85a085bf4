"""Deep Metric Learning (Yi, Lei and Li, 2014): a small siamese network, trained on pairs."""

import copy

import torch
from torch import Tensor, nn

from cdpm.training.models.config import DmlConfig
from cdpm.training.models.network import Network, l2_normalize

PART_COUNT = 3


class Tower(nn.Module):
    """One side of the siamese pair."""

    def __init__(self, config: DmlConfig) -> None:
        super().__init__()
        channels, total_channels = config.channels, PART_COUNT * config.channels
        self.part_size = config.width // (2 * config.stride)
        last_top_row = config.height // (2 * config.stride) - self.part_size
        self.top_rows = [part * last_top_row // (PART_COUNT - 1) for part in range(PART_COUNT)]
        """Each part's first row, after the first pooling."""
        self.shared = nn.Sequential(
            nn.Conv2d(3, channels, 7, config.stride, padding=3, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
        )
        self.parts = nn.Sequential(
            nn.Conv2d(total_channels, total_channels, 5, padding=2, groups=PART_COUNT, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(total_channels),
            nn.ReLU(inplace=True),
        )
        # One fully connected layer over all three parts equals the sum of a layer for each.
        self.fuse = nn.Conv2d(total_channels * (self.part_size // 2) ** 2, config.dim, 1)

    def forward(self, pixels: Tensor, dropout: float = 0.0) -> Tensor:
        """(N, 3, H, W) to (N, dim). The shared layer runs once, since the parts overlap."""
        maps = _normalize_across_channels(self.shared(pixels), 1)
        parts = [maps[:, :, top : top + self.part_size] for top in self.top_rows]
        maps = self.parts(torch.cat(parts, 1))
        # `fuse` orders its inputs by row, column, part and channel.
        maps = maps.movedim(1, 3).unflatten(3, (PART_COUNT, -1))
        features = _normalize_across_channels(maps, 4).flatten(1)
        if self.training:  # The same product as the convolution, with a much faster backward pass.
            features = nn.functional.dropout(features, dropout)
            return nn.functional.linear(features, self.fuse.weight.flatten(1), self.fuse.bias)
        embeddings: Tensor = self.fuse(features[..., None, None]).flatten(1)
        return embeddings


def _normalize_across_channels(maps: Tensor, axis: int) -> Tensor:
    """Divide each position by the root mean square of its channels, to remove local contrast."""
    return maps * ((maps * maps).mean(axis, keepdim=True) + 0.05).rsqrt()


class Dml(Network):
    config: DmlConfig

    def __init__(self, config: DmlConfig) -> None:
        super().__init__(config)
        self.views = config.views
        # Every camera's tower starts from the same weights, so their embeddings start comparable.
        tower = Tower(config)
        self.towers = nn.ModuleList([tower, *(copy.deepcopy(tower) for _ in config.views[1:])])
        self._view_index = 0

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        raw_vectors = self.towers[self._view_index](self.preprocess(images))
        # With `mirror`, the dot product of two such sums is the paper's sum of four cosines.
        sums = self.sum_mirrors(l2_normalize(raw_vectors))
        return {"vectors": l2_normalize(sums), "raw_vectors": raw_vectors}

    def select_view(self, view: str | None) -> Network:
        network = copy.copy(self)
        network._view_index = 0 if view is None else self.views.index(view)
        return network

    @property
    def stripes(self) -> list[tuple[float, float]]:
        height = self.config.width / self.config.height
        return [((1 - height) * k / 2, (1 - height) * k / 2 + height) for k in range(PART_COUNT)]

    @property
    def segments(self) -> list[tuple[int, tuple[int, ...]]]:
        return [(self.config.dim, ())]

    @property
    def grad_cam_layer(self) -> nn.Module:
        return self.towers[self._view_index].get_submodule("shared")
