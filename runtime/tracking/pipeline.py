"""From videos to an output directory: detect, track, re-identify, and write the results."""

import logging
import os
import shutil
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.messages import quote_path
from cdpm.runtime.tracking.detectors import Detector, FileDetector
from cdpm.runtime.tracking.identification import TrackIdentifier
from cdpm.runtime.tracking.reading import ReadOptions, read_videos
from cdpm.runtime.tracking.recording import CameraRecorder
from cdpm.runtime.tracking.records import TrackingResults
from cdpm.runtime.tracking.results import check_output_directory, write_summaries
from cdpm.runtime.tracking.tables import relabel_rows, write_mot_file
from cdpm.runtime.tracking.video import Video

DEFAULT_MIN_CONFIDENCE = 0.7

logger = logging.getLogger("cdpm")


@dataclass(frozen=True)
class CameraInput:
    name: str
    video: Video
    detector: Detector


@dataclass(frozen=True)
class TrackingOptions:
    reading: ReadOptions = field(default_factory=ReadOptions)
    min_confidence: float = DEFAULT_MIN_CONFIDENCE
    show_progress: bool = True


def track_videos(
    cameras: Sequence[CameraInput],
    output_directory: Path,
    embedder: Embedder,
    gallery: Gallery | None = None,
    options: TrackingOptions | None = None,
    stop_event: threading.Event | None = None,
) -> TrackingResults:
    """Track `cameras` until they end or `stop_event` is set, and write `output_directory`.

    An earlier run's outputs are replaced only at the end. If an error or an interrupt stops the
    run after its first frame, the results until then are written before it propagates.
    """
    names = [camera.name for camera in cameras]
    inputs = [camera.video.path for camera in cameras]
    inputs += [c.detector.path for c in cameras if isinstance(c.detector, FileDetector)]
    input_paths = [path for path in [*inputs, gallery and gallery.path] if isinstance(path, Path)]
    previous_paths = check_output_directory(output_directory, names, input_paths)
    with _create_staging_directory(output_directory) as staging_directory:
        run = _Run(cameras, staging_directory, embedder, gallery, options or TrackingOptions())
        try:
            run.process_frames(stop_event or threading.Event())
        except BaseException as error:
            if any(recorder.record.frame_count for recorder in run.recorders.values()):
                run.warnings.append("The run stopped early, so the results are partial.")
                run.finish(output_directory, previous_paths)
                if isinstance(error, CdpmError):
                    location = quote_path(output_directory)
                    raise CdpmError(f"{error} The results so far are in {location}.") from error
            raise
        return run.finish(output_directory, previous_paths)


@contextmanager
def _create_staging_directory(output_directory: Path) -> Iterator[Path]:
    directory = output_directory / ".staging"
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(output_directory / ".lock").acquire(blocking=False)
    except OSError as error:
        reason = "another cdpm track is using it" if isinstance(error, Timeout) else error.strerror
        raise CdpmError(
            f"Cannot write to --out {quote_path(output_directory)}: {reason}. "
            "Choose another directory."
        ) from error
    with lock:
        shutil.rmtree(directory, ignore_errors=True)  # Left by a run that was killed.
        directory.mkdir(0o700)
        (directory / "crops").mkdir(0o700)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


class _Run:
    """The state of one call of `track_videos`."""

    def __init__(
        self,
        cameras: Sequence[CameraInput],
        directory: Path,
        embedder: Embedder,
        gallery: Gallery | None,
        options: TrackingOptions,
    ) -> None:
        self._directory, self._gallery, self._options = directory, gallery, options
        self._is_live = any(camera.video.is_live for camera in cameras)
        settings = directory, options.min_confidence, options.reading.frame_rate
        self.recorders = {
            camera.name: CameraRecorder(camera.name, camera.video, camera.detector, *settings)
            for camera in cameras
        }
        self.warnings: list[str] = []
        self._identifier = TrackIdentifier(self.recorders, embedder, gallery, self._is_live)

    def process_frames(self, stop_event: threading.Event) -> None:
        recorders = list(self.recorders.values())
        videos = [recorder.video for recorder in recorders]
        counts = [video.frame_count or 0 for video in videos]
        progress = tqdm(
            desc="Tracking",
            total=sum(counts) if all(counts) and not self._options.reading.duration else None,
            unit="frame",
            disable=not self._options.show_progress,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )
        with progress, closing(read_videos(videos, self._options.reading, stop_event)) as frames:
            for index, frame in frames:
                frame_step = frame.number - recorders[index].record.frame_count
                recorders[index].process_frame(frame, self._identifier.reidentifier)
                progress.update(frame_step)
        if stop_event.is_set() and not self._is_live:
            self.warnings.append("The run was interrupted, so the results are partial.")
        for recorder in recorders:
            self._check_detections(recorder, is_complete=not stop_event.is_set())

    def finish(self, output_directory: Path, previous_paths: Sequence[Path]) -> TrackingResults:
        doubts, tracks = self._identifier.assign_final_ids(), self._identifier.tracks
        if count := self._identifier.unconfident_count:
            self.warnings.append(
                f"{count} possible {'person was' if count == 1 else 'people were'} not counted: "
                f"most boxes were below --min-confidence {self._options.min_confidence:g}."
            )
            logger.warning("%s", self.warnings[-1])
        results = TrackingResults(
            [recorder.record for recorder in self.recorders.values()],
            [track.record for track in tracks if track.record.person_id >= 0],
            doubts=doubts,
            warnings=[w for r in self.recorders.values() for w in r.video.warnings] + self.warnings,
        )
        if (gallery := self._gallery) is not None:
            results.gallery = os.fsencode(gallery.path.absolute())
            labels = {key: gallery.get_label(key) for key in results.group_tracks()}
            results.labels = {key: str(label) for key, label in labels.items() if label is not None}
            gallery.register_output_directory(output_directory)
        intervals = defaultdict(list)
        for track in tracks:
            if (record := track.record).person_id < 0:
                shutil.rmtree(self._directory / record.crop_directory)
            else:
                intervals[record.camera].append(track.get_interval(record.person_id))
        for name, recorder in self.recorders.items():
            chunks = (relabel_rows(rows, intervals[name]) for rows in recorder.read_rows())
            write_mot_file(self._directory, recorder.record, chunks)
        for path in previous_paths:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        results.save(output_directory)  # It marks the files that follow as replaceable.
        for name in ["crops", *(f"{camera}.txt" for camera in self.recorders)]:
            (self._directory / name).replace(output_directory / name)
        write_summaries(output_directory, results)
        return results

    def _check_detections(self, recorder: CameraRecorder, is_complete: bool) -> None:
        """Warn where the detections explain an empty or wrong result."""
        problems, detector, video = [], recorder.detector, recorder.video
        if 0 < recorder.max_confidence < self._options.min_confidence:
            problems.append(
                f"no detection reached --min-confidence {self._options.min_confidence:g} "
                f"(the highest is {recorder.max_confidence:.2f}). Lower it if people are missing"
            )
        if recorder.outside_count > 0.05 * recorder.box_count:
            problems.append(
                f"{recorder.outside_count} of {recorder.box_count} boxes are outside the frame. "
                "Check that --detections are for this video, at its upright resolution"
            )
        is_complete &= self._options.reading.duration is None
        last_number = detector.last_frame_number if isinstance(detector, FileDetector) else 0
        if is_complete and last_number > video.decoded_count:
            problems.append(
                f"the detections go on to frame {last_number}, but the video ends at frame "
                f"{video.decoded_count}. Check that it is complete, and the order of --detections"
            )
        for problem in problems:
            self.warnings.append(f"Camera {recorder.record.name}: {problem}.")
            logger.warning("%s", self.warnings[-1])
