"""A drawn BGR frame with three people. The boxes have odd and even corners."""

import numpy as np
from PIL import Image

from cdpm.runtime.synthetic import paint_person

BOXES = np.array([[4, 7, 45, 112], [61, 30, 90, 101], [110, 11, 155, 118]])
_canvas = Image.new("RGB", (160, 120), (110, 125, 140))
for _person, _box in enumerate(BOXES.tolist()):
    paint_person(_canvas, _person, _box)
FRAME = np.asarray(_canvas)[..., ::-1].copy()
