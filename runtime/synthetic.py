"""Drawn figures, for reference inputs, tests and the demo. The project has no real photograph."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SIZE = (64, 128)
_SKIN_COLORS = ((224, 180, 150), (190, 140, 105), (130, 90, 65))


@dataclass(frozen=True)
class Figure:
    image: Image.Image
    boundaries: tuple[float, float]
    """The figure's top and bottom, from 0 to 1."""


def draw_person(person: int, shot: int, loose: float = 0.0) -> Figure:
    """Draw one `shot` of a `person`, with up to `loose` * 40% of their height as each margin."""
    generator = np.random.default_rng([person, shot])
    background = (
        generator.uniform(90, 160)
        + generator.normal(0, 12, (6, 3, 1))
        + generator.normal(0, 4, (6, 3, 3))
    )
    canvas = Image.fromarray(background.clip(0, 255).astype(np.uint8))
    canvas = canvas.resize((3 * SIZE[0], 3 * SIZE[1]), Image.Resampling.BICUBIC)
    top_margin, bottom_margin = 0.02 + 0.4 * loose * generator.random(2)
    top, bottom = np.array([top_margin, 1 + top_margin]) / (1 + top_margin + bottom_margin)
    left, right = generator.uniform(-0.06, 0.06, 2) + np.array([0, 1])
    box = np.array([left, top, right, bottom]) * np.tile(canvas.size, 2)
    paint_person(canvas, person, box.tolist(), stride=generator.uniform(0, 1))
    blurred_image = canvas.filter(ImageFilter.GaussianBlur(2)).resize(
        SIZE, Image.Resampling.BILINEAR
    )
    pixels = np.asarray(blurred_image) * generator.uniform(0.85, 1.1) + generator.normal(
        0, 2, (*SIZE[::-1], 3)
    )
    return Figure(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), (top, bottom))


def paint_person(canvas: Image.Image, person: int, box: list[float], stride: float = 0.5) -> None:
    """Paint a figure, whose clothes depend only on `person`, into an x1, y1, x2, y2 box."""
    generator = np.random.default_rng(person)
    shirt, band, trousers, shoes = (tuple(c) for c in generator.integers(25, 225, (4, 3)).tolist())
    skin = _SKIN_COLORS[generator.integers(len(_SKIN_COLORS))]
    hair = tuple(generator.integers(15, 70, 3).tolist())
    hem_y, band_y = float(generator.choice([0.7, 0.94])), generator.uniform(0.24, 0.42)
    draw = ImageDraw.Draw(canvas)

    def to_pixels(*points: tuple[float, float]) -> list[tuple[float, float]]:
        return [(box[0] + x * (box[2] - box[0]), box[1] + y * (box[3] - box[1])) for x, y in points]

    def draw_limb(
        x0: float, y0: float, x1: float, y1: float, half_width: float, fill: tuple[int, ...]
    ) -> None:
        end_points = (x1 + 0.8 * half_width, y1), (x1 - 0.8 * half_width, y1)
        draw.polygon(to_pixels((x0 - half_width, y0), (x0 + half_width, y0), *end_points), fill)

    for side in (-1, 1):
        hip, foot = 0.5 + 0.1 * side, 0.5 + (0.09 + 0.1 * stride) * side
        draw_limb(hip, 0.5, foot, 0.96, 0.07, skin)
        draw_limb(hip, 0.5, hip + (foot - hip) * (hem_y - 0.5) / 0.46, hem_y, 0.1, trousers)
        draw.ellipse(to_pixels((foot - 0.09, 0.94), (foot + 0.09, 1)), shoes)
        draw_limb(0.5 + 0.25 * side, 0.2, 0.5 + 0.29 * side, 0.55, 0.045, skin)
        draw_limb(0.5 + 0.23 * side, 0.18, 0.5 + 0.28 * side, 0.33, 0.065, shirt)
    draw_limb(0.5, 0.16, 0.5, 0.53, 0.24, shirt)
    draw_limb(0.5, band_y, 0.5, band_y + 0.05, 0.21, band)
    draw.ellipse(to_pixels((0.38, 0), (0.62, 0.13)), hair)
    draw.ellipse(to_pixels((0.4, 0.045), (0.6, 0.165)), skin)


def draw_extreme_crops(input_size: tuple[int, int]) -> np.ndarray:
    """Return (5, H, W, 3) crops: black, white, noise, salt and pepper, and stripes."""
    noise = np.random.default_rng(0).integers(0, 256, (*input_size, 3), np.uint8)
    stripes = np.broadcast_to((np.arange(input_size[0]) // 2 % 2 * 255)[:, None, None], noise.shape)
    return np.stack([0 * noise, 0 * noise + 255, noise, 255 * (noise > 127), stripes]).astype(
        np.uint8
    )
