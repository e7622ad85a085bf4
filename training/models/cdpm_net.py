"""CDPM (Wang et al., 2020). The paper's baselines and variants are settings of it.

N is the batch size, K the part count and R the number of sliding windows. Eq. 4's partition and the
selection rule are in `runtime/selection.py`, and the losses in `training/losses.py`.
"""

import torch
from torch import Tensor, nn

from cdpm.training.models.backbone import Backbone
from cdpm.training.models.branches import Branches
from cdpm.training.models.config import CdpmConfig
from cdpm.training.models.horizontal import SpatialChannelAttention
from cdpm.training.models.network import Network, l2_normalize
from cdpm.training.models.vertical import VerticalHead


class Cdpm(Network):
    config: CdpmConfig

    def __init__(self, config: CdpmConfig) -> None:
        super().__init__(config)
        self.backbone = Backbone(
            config.backbone, config.block_widths, config.skip, bool(config.instance_norm)
        )
        channel_count = self.backbone.channels
        self.vertical = None if config.vertical == "none" else VerticalHead(config, channel_count)
        self.selection = None if self.vertical is None else config.geometry
        is_global = config.horizontal == "global"
        self.attention = SpatialChannelAttention(channel_count, 1) if is_global else None
        self.levels = [
            Branches(config, channel_count, k) for k in (config.parts, *config.granularities)
        ]
        """The modules of `branches`, one for each granularity, in a typed list."""
        if config.holistic:
            self.levels.append(Branches(config, channel_count, 1, holistic=True))
        self.branches = nn.ModuleList(self.levels)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Inference, as in Fig. 3 and section III-E."""
        # Section III-A: the backbone gives (N, 2048, 24, 8) maps in the paper's model.
        feature_maps = self.backbone(self.preprocess(images))

        # Section III-C: score every sliding window, and select one for each part.
        outputs: dict[str, Tensor] = {}
        if self.vertical is None:
            regions = self.get_uniform_windows(feature_maps)
        else:
            logits, offsets = self.score_windows(self.drop_mirrors(feature_maps))
            outputs, regions = self.select_regions(logits, offsets)

        # Sections III-D and III-B: refine each window horizontally, pool it and embed it.
        raw_vectors = self.embed_parts(feature_maps, regions)

        # Eq. 9: the parts are concatenated, and compared by cosine.
        vectors = self.normalize_parts(raw_vectors)
        if self.selection is not None:
            vectors = self.selection.weight_parts(vectors, outputs["scores"].detach(), torch)
        return {"vectors": l2_normalize(vectors), "raw_vectors": raw_vectors, **outputs}

    def score_windows(self, feature_maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the vertical head's (N, K + 1, R) logits and (N, K, R) offsets."""
        assert self.vertical is not None
        logits, offsets = self.vertical(feature_maps, self.levels[0].embed.conv)
        return logits, offsets

    def select_regions(self, logits: Tensor, offsets: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return the outputs `scores`, `offsets` and `windows`, and `embed_parts`' regions."""
        selection = self.config.geometry
        # The last class is the background. Baseline+V(G) locates only the first and last part.
        whole_body = selection.whole_body
        logits = torch.stack([logits[:, 0], logits[:, -2]], 1) if whole_body else logits[:, :-1]
        scores = logits.sigmoid()
        regions = windows = selection.select_windows(scores, offsets, torch)
        if whole_body:
            regions = selection.compute_bounds(windows, offsets, torch) * selection.rows
        outputs = {"scores": scores, "offsets": offsets, "windows": windows}
        return outputs, self.repeat_for_mirrors(regions)

    def get_uniform_windows(self, feature_maps: Tensor) -> Tensor:
        """Return PCB's stripes, as (1, K) window indices for every crop."""
        indices = torch.arange(self.config.parts, device=feature_maps.device)
        return indices[None] * self.config.geometry.window

    def embed_parts(
        self, feature_maps: Tensor, regions: Tensor, use_attention: bool = True
    ) -> Tensor:
        """Eq. 9: (N, D) concatenated part embeddings. `Branches.forward` defines `regions`."""
        if self.attention is not None and use_attention:  # Baseline+H(G)
            feature_maps = self.attention(feature_maps[:, None])[:, 0]
        return torch.cat([level(feature_maps, regions, use_attention) for level in self.levels], 1)

    def normalize_parts(self, raw_vectors: Tensor) -> Tensor:
        """Sum the mirror images' rows, and with `unit_parts` L2-normalise each part."""
        vectors = self.sum_mirrors(raw_vectors)
        if not self.config.unit_parts:
            return vectors
        return l2_normalize(vectors.reshape(-1, self.config.part_dim)).reshape(-1, vectors.shape[1])

    @property
    def stripes(self) -> list[tuple[float, float]]:
        part_count = self.config.parts
        return [(k / part_count, (k + 1) / part_count) for k in range(part_count)]

    @property
    def segments(self) -> list[tuple[int, tuple[int, ...]]]:
        def get_window_indices(coverage: Tensor) -> tuple[int, ...]:
            if self.selection is None:
                return ()
            return (0, 1) if self.selection.whole_body else tuple(coverage.nonzero()[:, 0].tolist())

        coverage_rows = (row for level in self.levels for row in level.coverage)
        return [(self.config.part_dim, get_window_indices(row)) for row in coverage_rows]

    @property
    def grad_cam_layer(self) -> nn.Module:
        return self.backbone
