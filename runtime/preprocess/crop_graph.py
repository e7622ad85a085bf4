"""The inputs of `crop.onnx`, which crops and resizes on a GPU. `export/crop_graph.py` writes it.

For each box the graph gathers a fixed grid of pixels, and applies Pillow's bilinear filter to them.
A box that is no larger than the grid is read whole. A larger one is sampled evenly.
"""

from functools import cache
from pathlib import Path

import numpy as np

from cdpm.runtime.bundle import Arrays
from cdpm.runtime.preprocess.device_frames import DeviceFrame
from cdpm.runtime.preprocess.frames import YUV_OFFSET, YUV_TO_RGB
from cdpm.runtime.preprocess.images import YUV_COLORS

PATH = Path(__file__).with_name("crop.onnx")
SAMPLES_PER_ROW = 3
SAMPLES_PER_COLUMN = 4
_RGB_TRANSFORM = np.eye(4, 3, dtype=np.float32)
_YUV_TRANSFORM = np.vstack([YUV_TO_RGB, -YUV_OFFSET @ YUV_TO_RGB])


@cache
def create_grid_inputs(height: int, width: int) -> Arrays:
    """Return the inputs that depend only on the model's input size."""
    grid_lengths = {
        "output_rows": height,
        "output_columns": width,
        "sample_rows": SAMPLES_PER_ROW * height,
        "sample_columns": SAMPLES_PER_COLUMN * width,
    }
    return {
        name: np.arange(0.5, grid_length, dtype=np.float32)
        for name, grid_length in grid_lengths.items()
    }


def create_frame_inputs(frame: DeviceFrame, boxes: list[list[int]]) -> Arrays:
    """Return the inputs that describe `frame` and `boxes`. The input `frame` is its bytes."""
    return {
        "boxes": np.array(boxes, np.float32),
        "planes": np.array(frame.planes, np.int32),
        "color_transform": _YUV_TRANSFORM if frame.color in YUV_COLORS else _RGB_TRANSFORM,
    }
