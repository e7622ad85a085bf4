"""Frames and person boxes for the examples. Replace this with your own camera and detector."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cdpm.export.detr import prepare_detr
from cdpm.runtime.tracking.detectors import FileDetector, OnnxDetector
from cdpm.runtime.tracking.video import Video


def read_detections(path: Path) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Yield each RGB frame, its (N, 5) rows of x1, y1, x2, y2 and confidence, and its Unix time.

    A MOT file beside the video (`door.txt` for `door.mp4`) takes the default detector's place.
    """
    video, mot_path = Video(path), path.with_suffix(".txt")
    detector = FileDetector(mot_path) if mot_path.exists() else OnnxDetector(prepare_detr())
    for frame in video.read_frames():
        yield frame.to_array(), detector.detect(frame), frame.timestamp
