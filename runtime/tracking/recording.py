"""One camera's part of a run: its tracker, and the boxes and crops that it has produced."""

from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import supervision as sv
from trackers import ByteTrackTracker

from cdpm.runtime.tracking.detectors import Detector
from cdpm.runtime.tracking.people import encode_jpeg
from cdpm.runtime.tracking.records import CameraRecord, TrackRecord
from cdpm.runtime.tracking.reidentifier import ReIdentifier
from cdpm.runtime.tracking.tables import Rows, relabel_rows
from cdpm.runtime.tracking.tracklets import Tracklet
from cdpm.runtime.tracking.video import Video, VideoFrame

CHUNK_ROW_COUNT = 8192
CONFIDENCE_GAP = 0.1
"""As in ByteTrack's paper, a box needs this much less confidence to match first than to start."""


class RecordedTrack(NamedTuple):
    record: TrackRecord
    tracker_id: int
    best_box: list[int]
    """The box of the first of `record.crop_frames`."""

    def get_interval(self, new_id: int) -> tuple[int, int, int, int]:
        """Return the interval with which `relabel_rows` gives this track's boxes `new_id`."""
        return self.tracker_id, self.record.start_frame, self.record.end_frame, new_id


class CameraRecorder:
    """Tracks one video. Boxes and crops go to `directory` as they arrive, so memory stays flat."""

    def __init__(
        self,
        name: str,
        video: Video,
        detector: Detector,
        directory: Path,
        min_confidence: float,
        frame_rate: float | None,
    ) -> None:
        self.video, self.detector, self._directory = video, detector, directory
        rate = min(frame_rate or video.frame_rate, video.frame_rate)
        self.record = CameraRecord(name, video.start_time, video.start_time, 0, video.frame_rate)
        self.record.frame_step = round(video.frame_rate / rate)
        self.max_confidence = 0.0
        self.box_count = self.outside_count = 0
        self._tracker = ByteTrackTracker(
            lost_track_buffer=max(30, round(60 / rate)),
            frame_rate=rate,
            track_activation_threshold=min_confidence,
            high_conf_det_threshold=max(min_confidence - CONFIDENCE_GAP, 0),
        )
        self._frame_numbers = array("I")
        self._pending_rows: list[Rows] = []
        self._rows_path = directory / f"{name}.rows"
        self._rows_path.touch()

    def process_frame(self, frame: VideoFrame, reidentifier: ReIdentifier) -> None:
        detection_rows = self.detector.detect(frame)
        self.max_confidence = detection_rows[:, 4].max(initial=self.max_confidence)
        self.box_count += len(detection_rows)
        self.outside_count += int(
            (detection_rows[:, :2] >= (frame.width, frame.height)).any(1).sum()
        )
        detections = sv.Detections(detection_rows[:, :4], confidence=detection_rows[:, 4])
        tracked = self._tracker.update(detections, timestamp=frame.timestamp)
        if not self._frame_numbers:
            self.record.start_time = frame.timestamp
        self._frame_numbers.append(frame.number)
        self.record.frame_count = frame.number
        self.record.end_time = frame.timestamp + 1 / self.video.frame_rate
        boxes, track_ids = tracked.xyxy, tracked.tracker_id
        if len(boxes):
            # A confidence of 0 is reserved for interpolated rows.
            columns = track_ids, sv.xyxy_to_xywh(boxes), np.maximum(tracked.confidence, 1e-3)
            self._pending_rows.append(np.column_stack([[frame.number] * len(boxes), *columns]))
            if len(self._pending_rows) >= 256:
                self._spool_rows()
        reidentifier.update(
            frame, boxes, track_ids, camera=self.record.name, timestamp=frame.timestamp
        )

    def record_tracklet(self, tracklet: Tracklet, track_id: int) -> RecordedTrack:
        """Save the crops of a finished tracklet, and describe it in the video's frame numbers."""
        first, last, samples = tracklet.first, tracklet.last, tracklet.best_samples
        record = TrackRecord(
            track_id,
            self.record.name,
            tracklet.person_id,
            self._frame_numbers[first.frame_index],
            self._frame_numbers[last.frame_index],
            first.timestamp,
            last.timestamp,
            round(tracklet.weight, 2),
            [self._frame_numbers[sample.observation.frame_index] for sample in samples],
            tracklet.entry_id,
        )
        (self._directory / record.crop_directory).mkdir(parents=True)
        for path, sample in zip(record.crop_paths, samples, strict=True):
            assert sample.crop is not None
            (self._directory / path).write_bytes(encode_jpeg(sample.crop))
        assert isinstance(tracklet.track_id, int)
        return RecordedTrack(record, tracklet.track_id, samples[0].observation.box)

    def describe_best_crop(self, track: RecordedTrack) -> dict[str, object]:
        """Return the arguments with which a gallery entry keeps a track's crop and its origin."""
        record, path = track.record, self.video.path
        details: dict[str, object] = {"crop": (self._directory / record.crop_paths[0]).read_bytes()}
        if path is not None:
            details |= {"source": path, "frame": record.crop_frames[0], "box": [track.best_box]}
        return details

    def read_rows(self) -> Iterator[Rows]:
        """Yield chunks of the detected boxes, with the tracker's ids."""
        self._spool_rows()
        with self._rows_path.open("rb") as file:
            while len(values := np.fromfile(file, count=7 * CHUNK_ROW_COUNT)):
                yield values[: len(values) // 7 * 7].reshape(-1, 7)

    def count_confident_boxes(self, tracks: Sequence[RecordedTrack]) -> dict[int, np.ndarray]:
        """Return each track's numbers of boxes below and at or above the minimum confidence."""
        intervals = [track.get_interval(index) for index, track in enumerate(tracks)]
        counts = np.zeros((len(tracks), 2), np.int64)
        for chunk in self.read_rows():
            rows = relabel_rows(chunk, intervals)
            is_confident = rows[:, 6] >= self._tracker.track_activation_threshold
            np.add.at(counts, (rows[:, 1].astype(int), is_confident.astype(int)), 1)
        return {track.record.id: row for track, row in zip(tracks, counts, strict=True)}

    def _spool_rows(self) -> None:
        with self._rows_path.open("ab") as file:
            file.writelines(rows.astype(np.float64).tobytes() for rows in self._pending_rows)
        self._pending_rows.clear()
