"""A drawn frame with boxes, with which a program in any language can check its preprocessing."""

import io
import json

import numpy as np
from PIL import Image

from cdpm.runtime.preprocess.images import read_crop
from cdpm.runtime.preprocess.resize import Pixels
from cdpm.runtime.synthetic import paint_person

FRAME_SIZE = (960, 720)
BOXES = [
    [20.0, 14.0, 290.0, 706.0],
    [330.4, 120.7, 520.8, 610.2],
    [580.0, 300.0, 660.0, 510.0],
    [720.3, 330.6, 756.6, 425.4],
    [830.0, 380.0, 975.0, 740.0],
]
"""x1, y1, x2, y2. They cover shrinking, enlarging, rounding and clipping."""


def draw_reference_frame() -> Image.Image:
    """Draw figures under a fine check pattern, which aliases unless the resize filters it out."""
    frame = Image.new("RGB", FRAME_SIZE, (128, 132, 124))
    for index, box in enumerate(BOXES):
        paint_person(frame, 9100 + index, box)
    rows, columns = np.ogrid[: frame.height, : frame.width]
    pattern = 0.8 + 0.4 * ((rows // 2 + columns // 2) % 2)
    return Image.fromarray((frame * pattern[..., None]).clip(0, 255).astype(np.uint8))


def crop_reference_boxes(frame: Image.Image, size: tuple[int, int]) -> Pixels:
    """Return the (N, H, W, 3) crops of `BOXES`, as `Embedder.embed_boxes` makes them."""
    corners = np.rint(BOXES).clip(0, 2 * FRAME_SIZE).astype(int).tolist()
    return np.stack([read_crop(frame.crop(tuple(box)), size) for box in corners])


def encode_record(image_filename: str, view: str | None, embeddings: np.ndarray) -> bytes:
    """Return the JSON file that names the frame, and has its boxes and their `embeddings`."""
    vectors = embeddings.astype(float).round(6).tolist()
    record = {"image": image_filename, "view": view, "boxes": BOXES, "vectors": vectors}
    return json.dumps(record).encode()


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
