"""Loose-box augmentation: a tight crop pasted into a larger scene has known boundaries.

After a rectangular paste, the vertical head learns to detect the paste edge, and then classifies
every real box as tight. So the edge follows the person's outline at a random distance, and the
scene contains edges of its own.
"""

import torch
from torch import Tensor, nn

from cdpm.training.data.annotation import SILHOUETTE_SIZE
from cdpm.training.data.random_generator import RandomGenerator


def paste_into_scene(
    images: Tensor,
    grid: Tensor,
    silhouettes: Tensor | None,
    source_images: Tensor,
    generator: RandomGenerator,
) -> Tensor:
    """Replace the background of each person in `images` with clutter from `source_images`.

    `images` is (N, 3, H, W), and `grid` is the (N, H, W, 2) grid that sampled it from its crop.
    """
    crop_count, image_size = len(images), (images.shape[2], images.shape[3])
    scene = draw_clutter(source_images, crop_count, generator)
    for grid_size in ((7, 2), (9, 4)):
        patch_mask = generator.draw_smooth_noise(crop_count, grid_size, image_size) - 0.15
        patch_mask = patch_mask * generator.draw_uniform(3, 20, crop_count, 1, 1, 1)
        patches = draw_clutter(source_images, crop_count, generator)
        scene = torch.lerp(scene, patches, patch_mask.clamp(0, 1))
    # Real backgrounds are often uniform and lit like the person, so blend in the border's colour.
    border = torch.cat([images[..., :2], images[..., -2:]], 3).mean(3, keepdim=True)
    border = nn.functional.avg_pool2d(border, (9, 1), 1, (4, 0), count_include_pad=False)
    scene = torch.lerp(scene, border, generator.draw_uniform(-0.5, 0.8, crop_count, 1, 1, 1).relu())
    opacity = _draw_opacity_mask(crop_count, silhouettes, generator)
    return torch.lerp(scene, images, nn.functional.grid_sample(opacity, grid, align_corners=False))


def draw_clutter(source_images: Tensor, image_count: int, generator: RandomGenerator) -> Tensor:
    """Return textures from the (N, 3, H, W) `source_images`, with no upright, full-size person.

    Most tile the background strip at one side of a crop; the others tile a whole crop at a
    smaller scale. Half of them are transposed.
    """
    source_count, _, height, width = source_images.shape
    shape = (image_count, 1, 1)
    source_indices = generator.draw_uniform(0, source_count, image_count).long()
    textures = source_images[source_indices.clamp(max=source_count - 1)]
    y = torch.linspace(-1, 1, height, device=source_images.device).view(1, -1, 1)
    x = torch.linspace(-1, 1, width, device=source_images.device).view(1, 1, -1)
    is_transposed, is_strip, is_left = (
        generator.draw_bernoulli(probability, *shape) for probability in (0.5, 0.75, 0.5)
    )
    scale = torch.where(
        is_strip, generator.draw_uniform(0.5, 1.5, *shape), generator.draw_uniform(1.8, 3, *shape)
    )
    shear = generator.draw_uniform(-0.3, 0.3, *shape)
    offset_x, offset_y = generator.draw_uniform(-2, 2, 2, *shape)
    source_x = scale * (torch.where(is_transposed, 2 * y, x) + shear * y) + offset_x
    source_y = scale * torch.where(is_transposed, x / 2, y) + offset_y
    strip_width = 0.36
    strip_x = (source_x.remainder(2 * strip_width) - strip_width).abs()
    source_x = torch.where(is_strip, torch.where(is_left, strip_x - 1, 1 - strip_x), source_x)
    grid = torch.stack([source_x, source_y], 3)
    return nn.functional.grid_sample(textures, grid, padding_mode="reflection", align_corners=False)


def _draw_opacity_mask(
    crop_count: int, silhouettes: Tensor | None, generator: RandomGenerator
) -> Tensor:
    """Return (N, 1, *SILHOUETTE_SIZE) opacities: a dilated silhouette, or else an oval."""

    def draw_edge_noise() -> Tensor:
        return generator.draw_smooth_noise(crop_count, (10, 5), SILHOUETTE_SIZE)

    shape = (crop_count, 1, 1, 1)
    y, x = (torch.linspace(-1, 1, side, device=generator.device) for side in SILHOUETTE_SIZE)
    opacity = (1.5 * (1.25 - y[:, None] ** 4 - (x / 0.8).abs() ** 2.5)).clamp(-1, 1)
    opacity = opacity + 0.3 * draw_edge_noise()
    if silhouettes is not None:
        # Parsing masks omit bags, so the silhouette is dilated.
        dilated_silhouettes = nn.functional.avg_pool2d(silhouettes, 7, 1, 3)
        dilated_silhouettes = dilated_silhouettes - generator.draw_uniform(0, 0.35, *shape)
        dilated_silhouettes = torch.maximum(
            2.5 * dilated_silhouettes * (1 + 0.6 * draw_edge_noise()), silhouettes
        )
        has_mask = silhouettes.mean((1, 2, 3), keepdim=True) > 0.15
        opacity = torch.where(
            generator.draw_bernoulli(0.75, *shape) & has_mask, dilated_silhouettes, opacity
        )
    return (opacity * generator.draw_uniform(1.2, 4, *shape)).clamp(0, 1)
