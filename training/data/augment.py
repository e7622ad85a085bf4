"""Augmentation of whole batches on the training device, with the boundaries transformed to match.

A box is changed by (N, 4) margins: what it adds above, below, left and right of the crop, as
fractions of the crop's size. A negative margin cuts the crop.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cdpm.training.data import photometric
from cdpm.training.data.loosen import draw_clutter, paste_into_scene
from cdpm.training.data.random_generator import RandomGenerator
from cdpm.training.recipe import Augmentation


class AugmentedCrops(NamedTuple):
    images: Tensor
    """(N, 3, H, W) floats in [0, 255]."""
    boundaries: Tensor
    """(N, 2). Outside [0, 1] if the person extends beyond the box."""
    is_reframed: Tensor
    """(N,) bool: `loosen` or `truncate` changed the box."""


def augment_crops(
    crops: Tensor,
    boundaries: Tensor,
    silhouettes: Tensor | None,
    settings: Augmentation,
    generator: RandomGenerator,
) -> AugmentedCrops:
    """Augment (N, H, W, 3) `crops`. `silhouettes` is (N, 1, h, w), zero where there is no mask."""
    crop_count = len(crops)

    def apply_randomly(
        images: Tensor, probability: float, transform: Callable[[Tensor, RandomGenerator], Tensor]
    ) -> Tensor:
        if not len(indices := generator.draw_indices(probability, crop_count)):
            return images
        return images.index_put((indices,), transform(images[indices], generator))

    source_images = crops.permute(0, 3, 1, 2).float()
    source_images = apply_randomly(source_images, settings.dye, photometric.rotate_hue)
    source_images = apply_randomly(source_images, settings.blend, photometric.apply_mixup)

    loosened_indices = generator.draw_indices(settings.loosen, crop_count)
    margins = _draw_jitter_margins(crop_count, settings, generator)
    margins[loosened_indices] = _draw_loose_margins(len(loosened_indices), generator)
    grid = _build_grid(margins, source_images, generator.draw_bernoulli(settings.flip, crop_count))
    images, boundaries = _sample_grid(source_images, grid), _move_boundaries(boundaries, margins)
    if len(loosened_indices):
        masks = None if silhouettes is None else silhouettes[loosened_indices]
        scenes = paste_into_scene(
            images[loosened_indices], grid[loosened_indices], masks, source_images, generator
        )
        images[loosened_indices] = scenes
    if len(truncated_indices := generator.draw_indices(settings.truncate, crop_count)):
        margins = _draw_truncation_margins(len(truncated_indices), generator)
        images[truncated_indices] = _sample_grid(
            images[truncated_indices], _build_grid(margins, source_images)
        )
        boundaries[truncated_indices] = _move_boundaries(boundaries[truncated_indices], margins)

    clutter_source = source_images if settings.erase_with == "clutter" else None
    for probability, transform in (
        (settings.widen, partial(_change_width, scales=(1.05, 1.4), padding="reflection")),
        (settings.pad, partial(_change_width, scales=(1.05, 1.4), padding="zeros")),
        (settings.narrow, partial(_change_width, scales=(0.72, 0.92), padding="border")),
        (settings.erase, partial(_erase_rectangle, clutter_source=clutter_source)),
        (settings.colour, photometric.jitter_color),
        (settings.blur, photometric.apply_blur),
        (settings.sharpen, photometric.apply_sharpening),
        (settings.downscale, photometric.reduce_resolution),
        (settings.colour_cast, photometric.add_color_cast),
        (settings.noise, photometric.add_noise),
        (settings.compress, photometric.simulate_jpeg),
        (settings.grey, photometric.convert_to_gray),
    ):
        images = apply_randomly(images, probability, transform)
    is_reframed = source_images.new_zeros(crop_count, dtype=torch.bool)
    is_reframed.index_fill_(0, torch.cat([loosened_indices, truncated_indices]), True)
    images = images.contiguous(memory_format=torch.channels_last)
    return AugmentedCrops(images, boundaries, is_reframed)


def _draw_jitter_margins(
    crop_count: int, settings: Augmentation, generator: RandomGenerator
) -> Tensor:
    shift_y, shift_x = generator.draw_uniform(-settings.shift, settings.shift, 2, crop_count)
    zoom_margins = generator.draw_uniform(-settings.zoom, settings.zoom, crop_count, 4) / 2
    return torch.stack([shift_y, -shift_y, shift_x, -shift_x], 1) + zoom_margins


def _draw_loose_margins(crop_count: int, generator: RandomGenerator) -> Tensor:
    # Some boxes stay tight, so that paste artefacts do not predict a loose box.
    vertical_margins = torch.where(
        generator.draw_bernoulli(0.2, crop_count, 1),
        generator.draw_uniform(-0.06, 0.06, crop_count, 2),
        generator.draw_uniform(-0.06, 0.46, crop_count, 2),
    )
    return torch.cat([vertical_margins, generator.draw_uniform(-0.18, 0.1, crop_count, 2)], 1)


def _draw_truncation_margins(crop_count: int, generator: RandomGenerator) -> Tensor:
    is_top_cut = generator.draw_bernoulli(0.15, crop_count)
    top_margin = generator.draw_uniform(-0.35, -0.1, crop_count) * is_top_cut
    bottom_margin = generator.draw_uniform(-0.62, -0.15, crop_count) * ~is_top_cut
    side_margin = generator.draw_uniform(-0.075, 0.025, crop_count)
    return torch.stack([top_margin, bottom_margin, side_margin, side_margin], 1)


def _change_width(
    images: Tensor, generator: RandomGenerator, scales: tuple[float, float], padding: str
) -> Tensor:
    added_width = generator.draw_uniform(*scales, len(images)) - 1
    left = added_width * generator.draw_uniform(0.1, 0.9, len(images))
    margins = nn.functional.pad(torch.stack([left, added_width - left], 1), (2, 0))
    return _sample_grid(images, _build_grid(margins, images), padding)


def _move_boundaries(boundaries: Tensor, margins: Tensor) -> Tensor:
    top_margin, bottom_margin = margins[:, :1], margins[:, 1:2]
    return (boundaries + top_margin) / (1 + top_margin + bottom_margin)


def _build_grid(margins: Tensor, images: Tensor, is_flipped: Tensor | None = None) -> Tensor:
    """Return the (N, H, W, 2) sampling grid of the new boxes, at the size of `images`."""
    top_margin, bottom_margin, left, right = margins.T
    theta = margins.new_zeros(len(margins), 2, 3)
    theta[:, 0, 0] = (1 + left + right) * (1 if is_flipped is None else 1 - 2 * is_flipped.float())
    theta[:, 0, 2] = right - left
    theta[:, 1, 1] = 1 + top_margin + bottom_margin
    theta[:, 1, 2] = bottom_margin - top_margin
    return nn.functional.affine_grid(theta, [len(margins), *images.shape[1:]], align_corners=False)


def _sample_grid(images: Tensor, grid: Tensor, padding: str = "border") -> Tensor:
    return nn.functional.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def _erase_rectangle(
    images: Tensor, generator: RandomGenerator, clutter_source: Tensor | None
) -> Tensor:
    """Random erasing (Zhong et al., 2020), with noise if `clutter_source` is None."""
    crop_count, _, height, width = images.shape
    area = generator.draw_uniform(0.02, 0.33, crop_count) * height * width
    aspect_ratio = generator.draw_uniform(math.log(0.3), -math.log(0.3), crop_count).exp()

    def draw_interval_mask(length: Tensor, axis_size: int) -> Tensor:
        length = length.clamp(max=0.9 * axis_size)
        start = generator.draw_uniform(0, 1, crop_count) * (axis_size - length)
        position = torch.arange(axis_size, device=images.device) - start[:, None]
        return (position >= 0) & (position < length[:, None])

    row_mask = draw_interval_mask((area * aspect_ratio).sqrt(), height)
    column_mask = draw_interval_mask((area / aspect_ratio).sqrt(), width)
    if clutter_source is None:
        fill = generator.draw_uniform(0, 255, *images.shape)
    else:
        fill = draw_clutter(clutter_source, crop_count, generator)
    return torch.where(row_mask[:, None, :, None] & column_mask[:, None, None, :], fill, images)
