"""Accuracy and speed of `ReIdentifier` and of `cdpm track` on a MOTChallenge sequence."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import av
import numpy as np
import supervision as sv
from trackers import ByteTrackTracker

from cdpm.benchmarks.accuracy.sequences import read_sequence_frames, score_tracks
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.evaluation.mot_files import read_mot_file
from cdpm.runtime.tracking.detectors import FileDetector
from cdpm.runtime.tracking.pipeline import CameraInput, TrackingOptions, track_videos
from cdpm.runtime.tracking.reidentifier import ReIdentifier
from cdpm.runtime.tracking.video import Video

FRAME_RATE = 30

type Timings = dict[str, list[float]]


def measure_tracking(
    embedder: Embedder, sequence: Path, detections: Path, video_path: Path | None = None
) -> dict[str, Any]:
    """Return `scores` and `seconds`. Without `video_path`, the sequence's frames are encoded."""
    with TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        video_path = video_path or encode_sequence(sequence, directory / "video.mp4")
        rows, seconds = measure_live(embedder, video_path, detections)
        rows["cdpm track"], file_seconds = measure_file(embedder, video_path, detections, directory)
    scores = {name: score_tracks(sequence, tracks) for name, tracks in rows.items()}
    return {"scores": scores, "seconds": seconds | file_seconds}


def encode_sequence(sequence: Path, path: Path) -> Path:
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", FRAME_RATE, {"preset": "veryfast", "crf": "18"})
        for index, pixels in enumerate(read_sequence_frames(sequence)):
            if index == 0:
                stream.cctx.height, stream.cctx.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def measure_live(
    embedder: Embedder, video_path: Path, detections: Path
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Feed a default ByteTrack's tracks to `update`, and to `embed_boxes`, frame by frame."""
    video, detector = Video(video_path), FileDetector(detections)
    tracker, reidentifier = ByteTrackTracker(frame_rate=video.frame_rate), ReIdentifier(embedder)
    timings: Timings = defaultdict(list)
    blocks = defaultdict(list)
    for frame in video.read_frames():
        found, pixels = detector.detect(frame), frame.to_array()
        tracked = tracker.update(sv.Detections(found[:, :4], confidence=found[:, 4]))
        tracked = tracked[tracked.tracker_id >= 0]
        with _time_block(timings["update"]):
            person_ids = reidentifier.update(
                pixels, tracked, tracked.tracker_id, color="rgb", timestamp=frame.timestamp
            )
        with _time_block(timings["embed_boxes"]):
            embedder.embed_boxes(pixels, tracked, color="rgb")
        for name, ids in (("ByteTrack", tracked.tracker_id), ("ReIdentifier", person_ids)):
            columns = [frame.number] * len(ids), ids, sv.xyxy_to_xywh(tracked.xyxy)
            blocks[name].append(np.column_stack(columns)[ids >= 0])
    rows = {name: np.vstack(values) for name, values in blocks.items()}
    return rows, {name: sum(values) for name, values in timings.items()}


def measure_file(
    embedder: Embedder, video_path: Path, detections: Path, directory: Path, round_count: int = 3
) -> tuple[np.ndarray, dict[str, float]]:
    """Time the pipeline against decoding alone, interleaved, and return the median seconds."""
    timings: Timings = defaultdict(list)
    for _ in range(round_count):
        with _time_block(timings["decode to RGB"]):
            for frame in Video(video_path).read_frames():
                frame.to_array()
        with _time_block(timings["decode"]):
            sum(1 for _ in Video(video_path).read_frames())
        with _time_block(timings["track"]):
            camera = CameraInput("camera", Video(video_path), FileDetector(detections))
            options = TrackingOptions(show_progress=False)
            track_videos([camera], directory / "results", embedder, options=options)
    rows = read_mot_file(directory / "results" / "camera.txt")
    return rows, {name: median(values) for name, values in timings.items()}


@contextmanager
def _time_block(seconds: list[float]) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - start_time)
