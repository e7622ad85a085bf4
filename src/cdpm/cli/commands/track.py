"""Count and follow the people in video files or streams.

Writes report.html, visits.csv, crops/ and a MOT file for each camera. With --merge or --split in
place of videos, corrects an earlier result.
"""

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cdpm.cli.command import Report, add_engine_arguments, create_embedder, parse_positive
from cdpm.cli.gallery_options import parse_time
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.mot_files import read_mot_file
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.messages import quote_path
from cdpm.runtime.tracking.records import TrackingResults, check_camera_name

if TYPE_CHECKING:
    from cdpm.runtime.tracking.video import Video

EXTRA = "video"
DEFAULT_DETECTOR_FRAME_RATE = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    positive = parse_positive(float)
    parser.add_argument("videos", nargs="*", metavar="VIDEO", help="a file or URL for each camera")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument("--gallery", type=Path, metavar="FILE", help="keep ids from run to run")
    parser.add_argument("--annotate", action="store_true", help="also write annotated videos")
    per_video: dict[str, Any] = {"nargs": "+", "action": "extend"}
    group = parser.add_argument_group("detection")
    sources = group.add_mutually_exclusive_group()
    sources.add_argument(
        "--detections", type=Path, metavar="FILE", help="a MOT file for each video", **per_video
    )
    sources.add_argument(
        "--detector",
        type=Path,
        metavar="MODEL",
        help="a YOLO-style or DETR-style ONNX file (default: download facebook/detr-resnet-50)",
    )
    group.add_argument("--person-class", type=int, metavar="N", help="the detector's class index")
    group.add_argument(
        "--min-confidence",
        type=positive,
        default=0.7,
        metavar="P",
        help="the confidence that starts a track (default: %(default)s)",
    )
    group.add_argument(
        "--fps",
        type=positive,
        help="frames to analyze per second (default: all, or 5 with the default detector)",
    )
    group = parser.add_argument_group("videos")
    group.add_argument("--camera", metavar="NAME", help="default: each file's stem", **per_video)
    group.add_argument(
        "--start-time",
        type=parse_time,
        metavar="TIME",
        help="each file's start, as 2026-03-01T09:30 (default: from its metadata)",
        **per_video,
    )
    group.add_argument("--duration", type=positive, metavar="SECONDS", help="stop after this long")
    group.add_argument(
        "--reconnect-timeout",
        type=positive,
        default=60.0,
        metavar="SECONDS",
        help="how long to retry a dropped stream (default: %(default)s)",
    )
    corrections = parser.add_argument_group("corrections").add_mutually_exclusive_group()
    corrections.add_argument("--merge", type=int, nargs="+", metavar="PERSON", help="join people")
    corrections.add_argument("--split", type=int, metavar="TRACK", help="make it a new person")
    add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> Report:
    from cdpm.runtime.tracking.results import merge_people, split_track
    from cdpm.runtime.tracking.video import Video

    arguments.out = arguments.out.expanduser()
    _check_arguments(arguments)
    if arguments.merge:
        return summarize_results(merge_people(arguments.out, arguments.merge), arguments.out)
    if arguments.split is not None:
        results = split_track(arguments.out, arguments.split, arguments.model)
        return summarize_results(results, arguments.out)
    start_times = arguments.start_time or [None] * len(arguments.videos)
    with ExitStack() as stack:
        videos = [
            stack.enter_context(closing(Video(source, start_time)))
            for source, start_time in zip(arguments.videos, start_times, strict=True)
        ]
        return _track_videos(videos, arguments, stack)


def summarize_results(results: TrackingResults, output_directory: Path) -> Report:
    visits, report_path = results.list_visits(), output_directory / "report.html"
    data = {
        "person_count": len(results.group_tracks()),
        "visit_count": len(visits),
        "track_count": len(results.tracks),
        "doubt_count": len(results.doubts),
        "cameras": [
            {
                "name": camera.name,
                "frame_count": camera.frame_count,
                "person_count": len({v.person_id for v in visits if v.camera == camera.name}),
            }
            for camera in results.cameras
        ],
        "labels": results.labels,
        "warnings": results.warnings,
        "report": report_path,
    }
    counts = f"People: {data['person_count']}. Visits: {len(visits)}."
    return Report(
        data, f"{counts} Doubtful decisions: {len(results.doubts)}.\nOpen {quote_path(report_path)}"
    )


def _track_videos(videos: "list[Video]", arguments: argparse.Namespace, stack: ExitStack) -> Report:
    from cdpm.runtime.tracking.detectors import Detector, FileDetector, OnnxDetector
    from cdpm.runtime.tracking.pipeline import CameraInput, TrackingOptions, track_videos
    from cdpm.runtime.tracking.reading import ReadOptions
    from cdpm.runtime.tracking.results import check_output_directory, get_annotated_path
    from cdpm.runtime.tracking.video import name_cameras

    is_live = any(video.is_live for video in videos)
    if arguments.annotate and is_live:
        raise CdpmError("--annotate reads each video twice, so it needs files. Leave it out.")
    names = arguments.camera or name_cameras(videos)
    check_output_directory(arguments.out, names, arguments.detections or [])
    embedder = stack.enter_context(create_embedder(arguments))
    gallery = None
    if arguments.gallery is not None:
        gallery = stack.enter_context(Gallery(arguments.gallery, embedder))
    frame_rate = arguments.fps
    detectors: list[Detector] = [FileDetector(path) for path in arguments.detections or []]
    if not detectors:
        model_path = arguments.detector
        if model_path is None or model_path.suffix == ".safetensors":
            from cdpm.export.detr import prepare_detr

            model_path = prepare_detr(model_path)
            frame_rate = frame_rate or DEFAULT_DETECTOR_FRAME_RATE
        detectors = [OnnxDetector(model_path, arguments.person_class)] * len(videos)
    reading = ReadOptions(
        frame_rate, arguments.duration, arguments.reconnect_timeout, not arguments.detections
    )
    cameras = list(map(CameraInput, names, videos, detectors))
    options = TrackingOptions(reading, arguments.min_confidence)
    with _stop_on_signals() as stop_event:
        results = track_videos(cameras, arguments.out, embedder, gallery, options, stop_event)
    report = summarize_results(results, arguments.out)
    if stop_event.is_set() and not is_live:
        return Report(report.data, report.text, "Interrupted. The results are partial.", 130)
    if arguments.annotate:
        from cdpm.runtime.tracking.annotation import write_annotated_video

        for video, camera in zip(videos, results.cameras, strict=True):
            rows = read_mot_file(arguments.out / f"{camera.name}.txt")
            path = get_annotated_path(arguments.out, camera.name)
            write_annotated_video(video, rows, results.labels, path, camera.frame_count)
    return report


def _check_arguments(arguments: argparse.Namespace) -> None:
    if bool(arguments.videos) == (arguments.merge is not None or arguments.split is not None):
        raise CdpmError(
            "Pass either videos, before the options, or one of --merge and --split: "
            "cdpm track door.mp4 --out results"
        )
    for option in ("detections", "camera", "start_time"):
        if (values := getattr(arguments, option)) and len(values) != len(arguments.videos):
            raise CdpmError(
                f"--{option.replace('_', '-')} has {len(values)} values for "
                f"{len(arguments.videos)} videos. Pass one for each video, in the same order."
            )
    names = arguments.camera or []
    for name in names:
        check_camera_name(name)
    if len({name.casefold() for name in names}) < len(names):
        raise CdpmError(f"--camera {' '.join(names)} repeats a name. Give each video its own.")
    if arguments.detector is not None and not arguments.detector.is_file():
        raise CdpmError(
            f"--detector {quote_path(arguments.detector)} is not a file. Check the path."
        )
    if arguments.min_confidence > 1:
        raise CdpmError(f"--min-confidence {arguments.min_confidence:g} must be at most 1.")
    if arguments.person_class is not None and arguments.detections:
        raise CdpmError("--person-class applies to --detector, not to --detections. Leave it out.")


@contextmanager
def _stop_on_signals() -> Iterator[threading.Event]:
    """Let the first Ctrl-C or SIGTERM end the run between two frames, and a second one abort."""
    stop_event = threading.Event()

    def handle_signal(*_: object) -> None:
        if stop_event.is_set():
            raise KeyboardInterrupt
        stop_event.set()

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield stop_event
