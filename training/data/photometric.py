"""Augmentations that change pixel values only.

Each takes and returns (N, 3, H, W) RGB floats in [0, 255].
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from cdpm.training.data.random_generator import RandomGenerator, copy_to_device

_FREQUENCIES = np.arange(8)
_DCT = np.cos((2 * _FREQUENCIES + 1) * _FREQUENCIES[:, None] * np.pi / 16) / 2
_DCT[0] /= np.sqrt(2)
_RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]])
# Linear approximations of JPEG's quantisation tables, for the Y, Cb and Cr channels.
_QUANTIZATION_STEPS = np.stack(
    [
        np.minimum(first_step + slope * (_FREQUENCIES + _FREQUENCIES[:, None]), 99)
        for first_step, slope in ((12, 6), (17, 18), (17, 18))
    ]
)


def jitter_color(images: Tensor, generator: RandomGenerator) -> Tensor:
    """Change the tone curve and the white balance. Hues identify a person, so they are kept."""
    crop_count = len(images)
    saturation, contrast, exposure = generator.draw_uniform(-0.35, 0.35, 3, crop_count, 1, 1, 1)
    white_balance = generator.draw_uniform(-0.08, 0.08, crop_count, 3, 1, 1)
    gamma = generator.draw_uniform(-0.3, 0.3, crop_count, 1, 1, 1).exp()
    images = 255 * (images.relu() / 255) ** gamma
    brightness = images.mean(1, keepdim=True)
    images = torch.lerp(brightness, images, saturation.exp())
    images = torch.lerp(brightness.mean((2, 3), keepdim=True), images, contrast.exp())
    return torch.clamp(images * (exposure + white_balance).exp(), 0, 255)


def add_color_cast(images: Tensor, generator: RandomGenerator) -> Tensor:
    """Blend with a tinted haze, and scale each channel."""
    per_crop_shape, per_channel_shape = (len(images), 1, 1, 1), (len(images), 3, 1, 1)
    haze = generator.draw_uniform(60, 200, *per_crop_shape)
    haze = haze + generator.draw_uniform(-25, 25, *per_channel_shape)
    images = torch.lerp(images, haze, generator.draw_uniform(-0.15, 0.38, *per_crop_shape))
    return (images * generator.draw_uniform(-0.16, 0.16, *per_channel_shape).exp()).clamp(0, 255)


def convert_to_gray(images: Tensor, generator: RandomGenerator) -> Tensor:
    return images.mean(1, keepdim=True).expand_as(images)


def rotate_hue(images: Tensor, generator: RandomGenerator) -> Tensor:
    """Rotate the RGB cube about its grey axis."""
    angle = generator.draw_uniform(-math.pi, math.pi, len(images), 1, 1, 1)
    cross_product = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
    scaled_images = torch.lerp(images.mean(1, keepdim=True), images, angle.cos())
    return (scaled_images + cross_product * angle.sin()).clamp(0, 255)


def apply_mixup(images: Tensor, generator: RandomGenerator) -> Tensor:
    """Mixup (Zhang et al., 2018), with a weight of at most 0.5 on the second crop."""
    weights = generator.draw_uniform(0, 0.5, len(images), 1, 1, 1)
    return torch.lerp(images, images.roll(len(images) // 2, 0), weights)


def apply_blur(images: Tensor, generator: RandomGenerator) -> Tensor:
    return _blend_with_box_filter(images, generator.draw_uniform(0, 1, len(images), 1, 1, 1))


def apply_sharpening(images: Tensor, generator: RandomGenerator) -> Tensor:
    return _blend_with_box_filter(images, generator.draw_uniform(-1.5, 0, len(images), 1, 1, 1))


def reduce_resolution(images: Tensor, generator: RandomGenerator) -> Tensor:
    height, width = images.shape[2:]
    coarse_images, fine_images = (
        _resize_images(nn.functional.interpolate(images, output_size, mode="area"), (height, width))
        for output_size in ((height // 5, width // 4), (height // 3, 2 * width // 5))
    )
    return torch.where(
        generator.draw_bernoulli(0.5, len(images), 1, 1, 1), coarse_images, fine_images
    )


def add_noise(images: Tensor, generator: RandomGenerator) -> Tensor:
    """Add noise at half of the resolution, since a crop is usually enlarged after capture."""
    crop_count, _, height, width = images.shape
    noise = generator.draw_uniform(-1, 1, crop_count, 3, height // 2, width // 2)
    amplitude = generator.draw_uniform(0, 22, crop_count, 1, 1, 1)
    return (images + amplitude * _resize_images(noise, (height, width))).clamp(0, 255)


def simulate_jpeg(images: Tensor, generator: RandomGenerator) -> Tensor:
    """Quantise 8x8 DCT blocks at about half of the resolution. A real codec needs the host."""
    crop_count, _, height, width = images.shape
    dct, to_ycbcr, to_rgb, steps = (
        copy_to_device(table.astype(np.float32), images.device)
        for table in (_DCT, _RGB_TO_YCBCR, np.linalg.inv(_RGB_TO_YCBCR), _QUANTIZATION_STEPS)
    )
    row_count, column_count = height // 16, width // 16 + 1
    reduced_images = _resize_images(images, (8 * row_count, 8 * column_count))
    blocks = torch.einsum("ij,njhw->nihw", to_ycbcr, reduced_images)
    blocks = blocks.reshape(crop_count, 3, row_count, 8, column_count, 8).transpose(3, 4)
    steps = steps[:, None, None] * generator.draw_uniform(0.3, 2, crop_count, 1, 1, 1, 1, 1)
    blocks = dct.T @ ((dct @ blocks @ dct.T / steps).round() * steps) @ dct
    reduced_images = torch.einsum(
        "ij,njhw->nihw", to_rgb, blocks.transpose(3, 4).reshape(reduced_images.shape)
    )
    return _resize_images(reduced_images, (height, width)).clamp(0, 255)


def _blend_with_box_filter(images: Tensor, weights: Tensor) -> Tensor:
    filtered_images = nn.functional.avg_pool2d(images, (5, 3), 1, (2, 1), count_include_pad=False)
    return torch.lerp(images, filtered_images, weights).clamp(0, 255)


def _resize_images(images: Tensor, output_size: tuple[int, int]) -> Tensor:
    return nn.functional.interpolate(images, output_size, mode="bilinear")
