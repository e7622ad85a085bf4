"""Synthetic clips of walking figures, with their boxes, for the demo and the tests."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageDraw

from cdpm.runtime.synthetic import paint_person

FRAME_RATE = 10
FRAME_SIZE = (640, 360)


class Walk(NamedTuple):
    """One figure crossing the frame, between two times in seconds."""

    person: int
    start: float
    end: float
    depth: float = 0.5
    """From 0 (far) to 1 (near)."""
    is_leftward: bool = False


DEMO_WALKS = {
    "door": [
        Walk(101, 0, 4, 0.9),
        Walk(102, 1.5, 6, 0.3),
        Walk(103, 3.5, 8, 0.6),
        Walk(104, 6, 10, 0.1),
        Walk(105, 8.5, 12.5, 0.8),
        Walk(101, 12, 16, 0.4, is_leftward=True),
        Walk(106, 14.5, 19, 0.9),
    ],
    "hall": [
        Walk(107, 0, 5, 0.2, is_leftward=True),
        Walk(101, 4.5, 9, 0.8),
        Walk(102, 7, 11.5, 0.4),
        Walk(112, 9, 14, 0.1, is_leftward=True),
        Walk(104, 11.5, 16, 0.9),
        Walk(105, 14, 19, 0.5),
    ],
}
"""Eight people. Four go from the door to the hall, and one of those returns."""


def draw_frames(
    walks: Sequence[Walk], scene: int = 0, size: tuple[int, int] = FRAME_SIZE
) -> Iterator[tuple[np.ndarray, dict[int, list[float]]]]:
    """Yield each RGB frame of (width, height) `size`, and each person's x1, y1, x2, y2 box."""
    width, height = size
    wall, floor = np.random.default_rng(scene).normal([[165], [115]], 7, (2, 3)).astype(int)
    background = Image.new("RGB", size, tuple(wall.tolist()))
    ImageDraw.Draw(background).rectangle((0, 0.6 * height, *size), tuple(floor.tolist()))
    for index in range(round(max((walk.end for walk in walks), default=1) * FRAME_RATE)):
        image, boxes = background.copy(), {}
        for walk in sorted(walks, key=lambda walk: walk.depth):
            progress = (index / FRAME_RATE - walk.start) / (walk.end - walk.start)
            if 0 <= progress < 1:
                box_height = (0.42 + 0.2 * walk.depth) * height
                box_width, bottom = 0.4 * box_height, (0.7 + 0.27 * walk.depth) * height
                left = (1 - progress if walk.is_leftward else progress) * (width - box_width)
                boxes[walk.person] = [left, bottom - box_height, left + box_width, bottom]
                stride = abs(np.sin(index / 2 + walk.person))
                paint_person(image, walk.person, boxes[walk.person], stride)
        yield np.asarray(image), boxes


def write_clip(
    path: Path, walks: Sequence[Walk], scene: int = 0, size: tuple[int, int] = FRAME_SIZE
) -> Path:
    """Write an H.264 clip, and its boxes as a MOT file with the suffix .txt. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = []
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", FRAME_RATE, {"preset": "ultrafast", "g": "10"})
        stream.cctx.width, stream.cctx.height = size
        for number, (pixels, boxes) in enumerate(draw_frames(walks, scene, size), 1):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            lines += [
                f"{number},-1,{x1:.1f},{y1:.1f},{x2 - x1:.1f},{y2 - y1:.1f},0.9\n"
                for x1, y1, x2, y2 in boxes.values()
            ]
        container.mux(stream.encode())
    path.with_suffix(".txt").write_text("".join(lines))
    return path
