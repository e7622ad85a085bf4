"""Converting a detector's boxes to pixel ranges inside a frame."""

import math
from collections.abc import Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.preprocess.images import as_array

MAX_CROP_COUNT = 1_000_000
BOX_FORMATS = {
    "xyxy": "x1, y1, x2, y2",
    "ltwh": "left, top, width, height",
    "cxcywh": "centre x, centre y, width, height",
}

type Corners = list[list[float]]
"""A frame has few boxes, and with cold caches each NumPy call costs more than a Python loop."""


def validate_crop_count(crop_count: int, parameter: str) -> None:
    if crop_count > MAX_CROP_COUNT:
        raise CdpmError(
            f"{parameter} has at least {crop_count:,} items, but the limit for one call is "
            f"{MAX_CROP_COUNT:,}. Split it into several calls."
        )


def convert_boxes(boxes: Any, box_format: str = "xyxy") -> NDArray[np.float64]:
    """Return `read_corners` as an (N, 4) array."""
    return np.array(read_corners(boxes, box_format), np.float64).reshape(-1, 4)


def clip_boxes(boxes: Any, height: int, width: int, box_format: str = "xyxy") -> NDArray[np.intp]:
    """Return `clip_corners` as an (N, 4) array."""
    clipped_corners = clip_corners(read_corners(boxes, box_format), height, width)
    return np.array(clipped_corners, np.intp).reshape(-1, 4)


def read_corners(boxes: Any, box_format: str) -> Corners:
    """Return rows of x1, y1, x2, y2. A result object's `.xyxy` overrides `box_format`."""
    if not isinstance(box_format, str) or box_format.lower() not in BOX_FORMATS:
        choices = "; ".join(f'"{name}" for {columns}' for name, columns in BOX_FORMATS.items())
        raise CdpmError(f"box_format is {box_format!r}. Give {choices}.")
    box_format = box_format.lower()
    detections = getattr(boxes, "boxes", boxes)  # Ultralytics' `Results` holds its `Boxes`.
    if hasattr(detections, "xyxy"):
        boxes, box_format = detections.xyxy, "xyxy"
    box_rows = _read_rows(boxes, f"(N, 4) rows of {BOX_FORMATS[box_format]} in pixels")
    if box_format == "ltwh":
        return [[x, y, x + w, y + h] for x, y, w, h in box_rows]
    if box_format == "cxcywh":
        return [[x - w / 2, y - h / 2, x + w / 2, y + h / 2] for x, y, w, h in box_rows]
    return box_rows


def clip_corners(corners: Corners, height: int, width: int) -> list[list[int]]:
    """Return whole-pixel corners inside the frame. An empty or inverted box stays so."""
    # A normalised position plus a normalised size is at most 2.
    if (
        min(height, width) > 2
        and all(abs(value) <= 2 for box in corners for value in box)
        and any(value % 1 for box in corners for value in box)
    ):
        raise CdpmError(
            "boxes has normalised coordinates, between 0 and 1. Give them in pixels: "
            f"multiply by ({width}, {height}, {width}, {height})."
        )
    limits = (width, height, width, height)
    return [
        [round(min(max(value, 0), limit)) for value, limit in zip(box, limits, strict=True)]
        for box in corners
    ]


def validate_box_orientation(corners: Corners, box_format: str) -> None:
    """Raise if most boxes are inverted: that is how another format looks when read as corners."""
    inverted_boxes = [box for box in corners if box[2] < box[0] or box[3] < box[1]]
    if 2 * len(inverted_boxes) > len(corners):
        raise CdpmError(
            f"{len(inverted_boxes)} of {len(corners)} boxes are inverted with "
            f"box_format={box_format!r}: "
            f"box {corners.index(inverted_boxes[0])} has the corners {inverted_boxes[0]}. Give "
            'box_format="ltwh" for left, top, width, height, "cxcywh" for a centre and a size, '
            'or "xyxy" for two corners.'
        )


def _read_rows(boxes: Any, expected_format: str) -> Corners:
    if boxes is None:
        raise CdpmError(f"boxes is None. Give {expected_format}, or [] for none.")
    if isinstance(boxes, Sized) and getattr(boxes, "ndim", 1) != 0:
        validate_crop_count(len(boxes), "boxes")
    if isinstance(boxes, list | tuple) and boxes and hasattr(boxes[0], "detach"):
        boxes = [as_array(box) for box in boxes]
    array = as_array(boxes)
    if array.size == 0:
        return []
    if array.dtype.kind not in "iuf":
        raise CdpmError(f"boxes has dtype {array.dtype}. Give {expected_format}.")
    if array.ndim > 2 or array.shape[-1:] != (4,):
        hint = " Omit scores and classes: boxes[:, :4]." if array.ndim == 2 else ""
        raise CdpmError(f"boxes has shape {array.shape}. Give {expected_format}.{hint}")
    box_rows: Corners = array.reshape(-1, 4).tolist()
    for index, row in enumerate(box_rows):
        if not all(map(math.isfinite, row)):
            raise CdpmError(f"Box {index} is {row}. Give finite {expected_format}.")
    return box_rows
