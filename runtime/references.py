"""The drawn images for which a model's expected outputs are stored."""

import numpy as np

from cdpm.runtime.preprocess.images import read_crop
from cdpm.runtime.preprocess.resize import Pixels
from cdpm.runtime.synthetic import draw_person

REFERENCE_INPUT_COUNT = 4


def draw_reference_inputs(size: tuple[int, int], count: int = REFERENCE_INPUT_COUNT) -> Pixels:
    """Return (count, H, W, 3) figures, from tight to loose boxes, so that their windows differ."""
    figures = (draw_person(9000 + i, i, loose=i / (count - 1)).image for i in range(count))
    return np.stack([read_crop(figure, size) for figure in figures])
