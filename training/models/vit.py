"""A vision transformer from timm with a re-identification head: the default model's teacher."""

from typing import Any

import torch
from torch import Tensor, nn

from cdpm.runtime.errors import CdpmError
from cdpm.training.models.config import VitConfig
from cdpm.training.models.network import Network, l2_normalize


class Vit(Network):
    """Embeds a crop as a global feature and `parts` stripes between the person's boundaries."""

    config: VitConfig

    def __init__(self, config: VitConfig) -> None:
        super().__init__(config)
        self.backbone = _create_backbone(config)
        # BNNeck (Luo et al., 2019).
        self.neck = nn.BatchNorm1d((1 + config.parts) * self.backbone.embed_dim, affine=False)

    def forward(self, images: Tensor, boundaries: Tensor | None = None) -> dict[str, Tensor]:
        """`boundaries` is (N, 2). Without it, the stripes divide the whole crop."""
        boundaries = None if boundaries is None else self.repeat_for_mirrors(boundaries)
        features = self.normalize_features(self.pool_features(self.preprocess(images), boundaries))
        # All the stripes together have the weight of the global feature.
        stripes = features[:, 1:].flatten(1) / self.config.parts**0.5
        raw_vectors = torch.cat([features[:, 0], stripes], 1)
        return {"vectors": l2_normalize(self.sum_mirrors(raw_vectors)), "raw_vectors": raw_vectors}

    def pool_features(self, pixels: Tensor, boundaries: Tensor | None = None) -> Tensor:
        """(N, 3, H, W) normalised pixels to the neck's (N, (1 + parts) * C) input."""
        backbone, (row_count, column_count) = self.backbone, self.config.patch_grid
        pixels = nn.functional.interpolate(pixels, backbone.patch_embed.img_size, mode="bilinear")
        tokens = backbone.forward_features(pixels)
        patches = tokens[:, backbone.num_prefix_tokens :].unflatten(1, (row_count, column_count))
        edges = torch.linspace(0, 1, self.config.parts + 1, device=pixels.device)[None]
        if boundaries is not None:
            edges = torch.lerp(boundaries[:, :1], boundaries[:, 1:], edges)
        # A stripe outside the crop pools the two nearest rows.
        tops = (row_count * edges[:, :-1, None]).clamp(max=row_count - 2)
        bottoms = (row_count * edges[:, 1:, None]).clamp(min=2)
        row_indices = torch.arange(row_count, device=pixels.device)
        overlaps = (bottoms.minimum(row_indices + 1) - tops.maximum(row_indices)).relu()
        stripes = overlaps / overlaps.sum(2, keepdim=True) @ patches.mean(2)
        pooled_features = backbone.forward_head(tokens, pre_logits=True)
        return torch.cat([pooled_features.float(), stripes.flatten(1).float()], 1)

    def normalize_features(self, pooled_features: Tensor) -> Tensor:
        """Apply the neck, and return (N, 1 + parts, C) features of unit length."""
        features = self.neck(pooled_features).unflatten(1, (1 + self.config.parts, -1))
        return nn.functional.normalize(features, dim=2)

    @property
    def stripes(self) -> list[tuple[float, float]]:
        part_count = self.config.parts
        return [(k / part_count, (k + 1) / part_count) for k in range(part_count)]

    @property
    def segments(self) -> list[tuple[int, tuple[int, ...]]]:
        return [(self.backbone.embed_dim, ())] * (1 + self.config.parts)

    @property
    def grad_cam_layer(self) -> nn.Module:
        layer: nn.Module = self.backbone.patch_embed.proj
        return layer


def _create_backbone(config: VitConfig) -> Any:
    import timm  # The import takes seconds, and no other network needs it.

    # Only registered names: with a prefix such as "hf-hub:", timm would download a config.
    if config.backbone not in timm.list_models(module="vision_transformer"):
        raise CdpmError(
            f"model.backbone={config.backbone!r} is not one of timm's VisionTransformer models. "
            "Give a name such as vit_base_patch14_dinov2."
        )
    backbone: Any = timm.create_model(config.backbone, num_classes=0, dynamic_img_size=False)
    patch_size = backbone.patch_embed.patch_size
    backbone.set_input_size(
        tuple(n * p for n, p in zip(config.patch_grid, patch_size, strict=True))
    )
    return backbone
