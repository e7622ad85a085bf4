"""What the gallery's commands share: filters by camera and time, and reading video frames."""

import argparse
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import numpy as np

from cdpm.runtime.errors import CdpmError, explain_missing_extra
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.gallery.records import Entry
from cdpm.runtime.gallery.validation import check_camera, check_time, check_time_range


def add_filter_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--camera", action="append", type=check_camera, help="only this camera; may be repeated"
    )
    for option, help_text in (("--since", "from this time"), ("--before", "before this time")):
        parser.add_argument(
            option,
            type=parse_time,
            metavar="TIME",
            help=f"only entries {help_text}: '2027-01-31 14:30' (local), ISO 8601 or Unix seconds",
        )


def select_entries(entries: Iterable[Entry], arguments: argparse.Namespace) -> list[Entry]:
    """Return the entries that pass the options of `add_filter_arguments`."""
    start, end = check_time_range(arguments.since, arguments.before)
    cameras = arguments.camera
    return [e for e in entries if start <= e.time < end and (not cameras or e.camera in cameras)]


def check_cameras_exist(gallery: Gallery, cameras: Sequence[str] | None) -> None:
    """A misspelt camera must not look like a camera that saw no one."""
    missing_cameras, known_cameras = set(cameras or ()), set[str]()
    for entry in gallery.entries() if cameras else ():
        if entry.camera is not None and entry.camera not in known_cameras:
            known_cameras.add(entry.camera)
            if missing_cameras <= known_cameras:
                return
    if missing_cameras:
        raise CdpmError(
            f"--camera {min(missing_cameras - known_cameras)!r} has no entry in the gallery. Its "
            f"cameras are: {', '.join(map(repr, sorted(known_cameras)[:20])) or 'none'}."
        )


def format_person(entry: Entry) -> str:
    return f"person {entry.person_id}" if entry.label is None else str(entry.label)


def parse_time(text: str) -> float:
    """Return Unix time. A date without an offset is local; `20270131` is a date, not seconds."""
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(text.strip()).timestamp()
    with suppress(ValueError, CdpmError):
        return check_time(float(text))
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a time such as '2027-01-31 14:30', 2027-01-31 or Unix seconds"
    )


def format_time(seconds: float) -> str:
    """Return local time, in a form that `parse_time` accepts."""
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromtimestamp(seconds).isoformat(" ", "seconds")
    return str(seconds)


def read_video_frame(path: Path, frame_number: int) -> np.ndarray:
    with explain_missing_extra("Reading a video's frame", "video"):
        from cdpm.runtime.tracking.video import read_frame
    return read_frame(path, frame_number)
