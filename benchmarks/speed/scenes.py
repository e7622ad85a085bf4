"""Drawn crops, and frames with people in them, for timings, examples and tests."""

import numpy as np
from PIL import Image

from cdpm.runtime.preprocess.images import read_crop
from cdpm.runtime.synthetic import draw_person, paint_person


def draw_crops(size: tuple[int, int], crop_count: int) -> np.ndarray:
    """Return (crop_count, H, W, 3) RGB crops of different people, at (height, width) `size`."""
    figures = (draw_person(person, 0, loose=0.5) for person in range(crop_count))
    return np.stack([read_crop(figure.image, size) for figure in figures])


def draw_frame(size: tuple[int, int], boxes_by_person: dict[int, list[float]]) -> np.ndarray:
    """Return an (H, W, 3) BGR frame of (height, width) `size`, with each person in their box."""
    background = np.random.default_rng(0).normal(125, 12, (9, 16, 1)).repeat(3, 2).astype(np.uint8)
    canvas = Image.fromarray(background).resize(size[::-1], Image.Resampling.BICUBIC)
    for person, box in boxes_by_person.items():
        paint_person(canvas, person, box)
    return np.ascontiguousarray(np.asarray(canvas)[..., ::-1])


def draw_street_scene(size: tuple[int, int], box_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a frame and (box_count, 4) boxes, from a sixth to a half of the frame's height."""
    generator = np.random.default_rng(box_count)
    heights = size[0] * (np.arange(box_count) + 0.5) / box_count / 3 + size[0] / 6
    extents = np.stack([heights * 0.38, heights], 1)
    corners = generator.random((box_count, 2)) * (np.array(size[::-1]) - extents)
    boxes = np.hstack([corners, corners + extents]).astype(np.float32)
    return draw_frame(size, dict(enumerate(boxes.tolist()))), boxes
