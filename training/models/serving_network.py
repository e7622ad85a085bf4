"""Wrappers that compute a network's function in the form that inference engines run fastest.

The exporter traces them, and the torch back end runs them. Both are checked against the network.

- ResNets run transposed: the input and every kernel have rows and columns swapped. CPU kernels
  vectorise along rows, and are about a sixth faster on 12 columns than on 4.
- CDPM's heads work channels-last, which is the engines' memory order, so no map is reordered.
- Means are matrix products, which CPU engines compute much faster than reductions.
"""

import copy
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cdpm.training.models.backbone import HalfInstanceNorm
from cdpm.training.models.branches import Branches
from cdpm.training.models.cdpm_net import Cdpm
from cdpm.training.models.checkpoint import transpose_stored_kernels
from cdpm.training.models.horizontal import SpatialChannelAttention
from cdpm.training.models.layers import get_scale_and_shift
from cdpm.training.models.mgn import Mgn
from cdpm.training.models.network import Network, l2_normalize
from cdpm.training.models.vertical import VerticalHead


def build_serving_network(network: Network, view: str | None = None) -> "ServingNetwork":
    """Wrap a copy of `network` in eval mode. Its weights are those that a checkpoint stores."""
    network = copy.deepcopy(network.select_view(view)).eval().requires_grad_(False)
    state = transpose_stored_kernels(network.config, network.state_dict())
    network.load_state_dict({name: tensor.clone() for name, tensor in state.items()})
    for name, layer in list(network.named_modules()):
        if isinstance(layer, HalfInstanceNorm):
            network.set_submodule(name, _MaskedInstanceNorm(layer))
    if isinstance(network, Mgn):
        network.trunk = _Transposed(network.trunk)
        network.tails = nn.ModuleList(map(_Transposed, network.tails))
    return (ServingCdpm if isinstance(network, Cdpm) else ServingNetwork)(network).eval()


class ServingNetwork(nn.Module):
    """`forward` is the fused graph: (N, H, W, 3) uint8 RGB images to the outputs of an engine."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"vectors": self.network(images)["vectors"]}

    def split(self) -> tuple[nn.Module, list[nn.Module]] | None:
        """Return the split layout's trunk and a module for each segment, if it has that layout."""
        return None


class ServingCdpm(ServingNetwork):
    """`Cdpm.forward`, on (N, W, H, C) maps."""

    network: Cdpm

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """With a vertical head, the outputs include the trunk's `features`."""
        network = self.network
        maps, outputs, regions = self.run_trunk(images)
        raw_vectors = [_embed_level(network, level, maps, regions) for level in network.levels]
        vectors = network.normalize_parts(torch.cat(raw_vectors, 1))
        if network.selection is not None:
            vectors = network.selection.weight_parts(vectors, outputs["scores"], torch)
        return {"vectors": l2_normalize(vectors), **outputs}

    def run_trunk(self, images: Tensor) -> tuple[list[Tensor], dict[str, Tensor], Tensor]:
        """Return the maps of layer 4 and, with `skip`, layer 3; and `select_regions`' results.

        The output `features` is the concatenated maps: (N, 1 or with `mirror` 2, W, H, C).
        """
        network = self.network
        pixels = network.preprocess(images).mT.contiguous(memory_format=torch.channels_last)
        layer3, layer4 = network.backbone.extract_last_layers(pixels)
        maps = [_to_channels_last(layer4)]
        if network.attention is not None:  # Baseline+H(G)
            cells = maps[0].flatten(1, 2)[:, None]
            maps = [_apply_attention(network.attention, cells, layer4.shape[2:]).view_as(maps[0])]
        if network.config.skip:
            maps.append(_to_channels_last(layer3))
        if network.vertical is None:
            return maps, {}, network.get_uniform_windows(layer4)
        logits, offsets = _score_windows(network, network.drop_mirrors(layer4))
        outputs, regions = network.select_regions(logits, offsets)
        features = torch.cat(maps, 3).unflatten(0, (-1, 2 if network.config.mirror else 1))
        return maps, {"features": features, **outputs}, regions

    def split(self) -> tuple[nn.Module, list[nn.Module]] | None:
        network = self.network
        if network.selection is None or network.selection.whole_body:
            return None
        parts: list[nn.Module] = [
            _Part(network, level_index, part_index)
            for level_index, level in enumerate(network.levels)
            for part_index in range(len(level.coverage))
        ]
        return _Trunk(network).eval(), parts


class _Trunk(ServingCdpm):
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        _, outputs, _ = self.run_trunk(images)
        return {name: outputs[name] for name in ("features", "scores", "offsets")}


class _Part(nn.Module):
    """One branch alone. Its layers keep their names, which are the keys of their INT8 ranges."""

    def __init__(self, network: Cdpm, level_index: int, part_index: int) -> None:
        super().__init__()
        level, config = network.levels[level_index], network.config
        is_holistic = config.holistic and level is network.levels[-1]
        with torch.device("meta"):
            branch = Branches(config, network.backbone.channels, 1, is_holistic)
        state = {
            name: tensor.chunk(len(level.coverage))[part_index] if tensor.ndim else tensor
            for name, tensor in level.state_dict().items()
        }
        branch.load_state_dict(state, assign=True)
        branch.window_height = level.window_height
        branch.coverage = level.coverage[part_index : part_index + 1]
        self.branches = nn.ModuleDict({str(level_index): branch})
        self._context = network, branch  # In a tuple, so that `network` is not a submodule.
        self.eval().requires_grad_(False)

    def forward(self, features: Tensor, windows: Tensor) -> dict[str, Tensor]:
        network, branch = self._context
        maps, regions = [features.flatten(0, 1)], network.repeat_for_mirrors(windows)
        return {"part": network.normalize_parts(_embed_level(network, branch, maps, regions))}


class _Transposed(nn.Sequential):
    """The layers of a module whose kernels are transposed, from and to upright maps."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(OrderedDict(module.named_children()))

    def forward(self, maps: Tensor) -> Tensor:
        maps = maps.mT.contiguous(memory_format=torch.channels_last)
        for layer in self:
            maps = layer(maps)
        return maps.mT


class _MaskedInstanceNorm(nn.Module):
    """`HalfInstanceNorm` for a ReLU's output, with a mask in place of a split and a concatenation.

    OpenVINO 2026 miscomputes a convolution of a concatenation that has signed INT8 quantisation.
    """

    def __init__(self, norm: HalfInstanceNorm) -> None:
        super().__init__()
        zeros, self.eps = torch.zeros_like(norm.weight), norm.eps
        self.weight = nn.Buffer(torch.cat([norm.weight, zeros]))
        self.bias = nn.Buffer(torch.cat([norm.bias, zeros]))
        self.mask = nn.Buffer(torch.cat([zeros, zeros + 1])[:, None, None])

    def forward(self, maps: Tensor) -> Tensor:
        # `abs` changes no value. Without it, OpenVINO removes the dequantisation scale from the
        # norm's input, which disables `eps` and amplifies the noise of nearly constant channels.
        maps = maps.abs()
        normalized_maps = nn.functional.instance_norm(
            maps, weight=self.weight, bias=self.bias, eps=self.eps
        )
        return torch.relu(normalized_maps + maps * self.mask)


def _to_channels_last(maps: Tensor) -> Tensor:
    """`maps.permute(0, 2, 3, 1)`, in the form for which OpenVINO copies nothing."""
    return torch.unflatten(maps.flatten(2).mT, 1, maps.shape[2:])


def _score_windows(network: Cdpm, maps: Tensor) -> tuple[Tensor, Tensor]:
    """`VerticalHead.forward`, for (N, C, W, H) maps."""
    head = network.vertical
    assert head is not None
    pooled_features = nn.functional.avg_pool2d(maps, (maps.shape[2], head.window_height), 1)
    regressor_input = pooled_features
    if head.has_attention:
        regressor_input = _apply_regressor_attention(head, pooled_features)
    offsets = head.regress_offsets(regressor_input, network.levels[0].embed.conv)
    return head.classify_windows(pooled_features), offsets


def _apply_regressor_attention(head: VerticalHead, pooled_features: Tensor) -> Tensor:
    """(N, C, 1, R) window means to (N, K * C, 1, R). The regressors share one copy of them."""
    _, channel_count, _, window_count = pooled_features.shape
    regressor_count = len(head.regressed_parts)
    logits = head.excite(head.squeeze(pooled_features).relu()).movedim(1, 3)
    attention = logits.reshape(-1, window_count, regressor_count, channel_count).sigmoid()
    attended_features: Tensor = attention * pooled_features.movedim(1, 3).reshape(
        -1, window_count, 1, channel_count
    )
    shape = (-1, 1, window_count, regressor_count * channel_count)
    return attended_features.reshape(shape).movedim(3, 1)


def _embed_level(network: Cdpm, level: Branches, maps: list[Tensor], regions: Tensor) -> Tensor:
    """`Branches.forward`. `maps` is `run_trunk`'s list, or its concatenation in a list."""
    channel_count, skip = network.backbone.channels, network.config.skip
    if level.attention is None:
        row_weights = level.compute_row_weights(regions)
        means = [row_weights @ layer.mean(1) for layer in maps]
    else:
        windows = _gather_windows(maps, level.compute_top_rows(regions), level.window_height)
        if skip and len(windows) == 1:
            windows = [windows[0][..., :channel_count], windows[0][..., channel_count:]]
        windows[0] = _apply_attention(
            level.attention, windows[0], (level.window_height, maps[0].shape[1])
        )
        means = [_average_cells(cells).squeeze(2) for cells in windows]
    pooled_features = torch.cat(means, 2)
    if skip:
        is_skipped = (
            torch.arange(pooled_features.shape[2], device=pooled_features.device) >= channel_count
        )
        pooled_features = pooled_features * torch.where(is_skipped, skip, 1.0)
    return level.embed_pooled(pooled_features)


def _gather_windows(maps: list[Tensor], top_rows: Tensor, window_height: int) -> list[Tensor]:
    """Copy each (N, W, H, C) map's windows at (N, K) `top_rows`, as (N, K, h * W, C) cells."""
    crop_count, width, height, _ = maps[0].shape
    crop_indices, row_indices, column_indices = (
        torch.arange(axis_length, device=top_rows.device)
        for axis_length in (crop_count, window_height, width)
    )
    first_cells = top_rows.long() + crop_indices[:, None] * (width * height)
    cells = (
        first_cells[..., None] + (row_indices[:, None] + column_indices * height).flatten()
    ).flatten()
    shape = (-1, top_rows.shape[1], window_height * width)
    return [layer.flatten(0, 2).index_select(0, cells).unflatten(0, shape) for layer in maps]


def _average_cells(cells: Tensor) -> Tensor:
    """(N, K, cells, C) to (N, K, 1, C)."""
    return cells.new_full((1, cells.shape[2]), 1 / cells.shape[2]) @ cells


def _apply_attention(
    sca: SpatialChannelAttention, cells: Tensor, window_size: Sequence[int]
) -> Tensor:
    """`sca.forward` for (N, K, h * w, C) cells. The norm's scale moves to the smaller factor."""
    _, part_count, cell_count, channel_count = cells.shape
    spatial_attention = sca.compute_spatial_attention(cells.mean(3).unflatten(2, window_size))
    means = _average_cells(cells).reshape(-1, part_count * channel_count, 1, 1)
    shape = (-1, part_count, 1, channel_count)
    channel_attention = sca.fuse(sca.compute_channel_attention(means)).reshape(shape)
    scale, shift = (vector.reshape(shape) for vector in get_scale_and_shift(sca.norm))
    logits = (
        spatial_attention.reshape(-1, part_count, cell_count, 1) * (channel_attention * scale)
        + shift
    )
    return cells * torch.sigmoid(logits.relu())
