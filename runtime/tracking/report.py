"""`report.html`: one self-contained page, with no scripts."""

import base64
import heapq
import io
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from cdpm.runtime.files import write_atomically
from cdpm.runtime.messages import escape_control_characters, format_command
from cdpm.runtime.tracking.records import CameraRecord, TrackingResults, TrackRecord, Visit

REPORT_FILE = "report.html"
THUMBNAIL_SIZE = (64, 128)
THUMBNAILS_PER_PERSON = 4
MAX_DOUBTS = 30
MAX_LISTED_VISITS = 5
MIN_BAR_FRACTION = 0.004
"""The least width of a visit on a timeline."""


def write_report(output_directory: Path, results: TrackingResults) -> None:
    @cache
    def encode_thumbnail(path: Path) -> str:
        try:
            with Image.open(output_directory / path, formats=["JPEG"]) as image:
                thumbnail = image.resize(THUMBNAIL_SIZE, Image.Resampling.BILINEAR)
        except OSError:  # The user has deleted or damaged this crop.
            thumbnail = Image.new("RGB", THUMBNAIL_SIZE, "gray")
        thumbnail.save(buffer := io.BytesIO(), "JPEG", quality=75, optimize=True)
        return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "thumbnail": encode_thumbnail,
        "time": _format_time,
        "duration": _format_duration,
        "printable": escape_control_characters,
    }
    visits = results.list_visits()
    visits_by_person = defaultdict(list)
    for visit in visits:
        visits_by_person[visit.person_id].append(visit)
    people = [
        {
            "id": person_id,
            "tracks": tracks,
            "crops": _select_crops(tracks),
            "visits": visits_by_person[person_id],
        }
        for person_id, tracks in results.group_tracks().items()
    ]
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    page = environment.from_string(source).stream(
        results=results,
        people=people,
        visit_count=len(visits),
        returning_count=sum(len(group) > 1 for group in visits_by_person.values()),
        timelines=[_lay_out_timeline(camera, visits) for camera in results.cameras],
        doubts=_describe_doubts(results),
        max_doubts=MAX_DOUBTS,
        max_listed_visits=MAX_LISTED_VISITS,
        command=format_command("cdpm", "track", "--out", output_directory.absolute()),
    )
    with write_atomically(output_directory / REPORT_FILE, private=True) as temporary_path:
        page.dump(str(temporary_path), "utf-8", "backslashreplace")


def _select_crops(tracks: Sequence[TrackRecord]) -> list[tuple[TrackRecord, Path]]:
    """Return the best crop of each of the best tracks, then their second best, and so on."""
    best_tracks = heapq.nlargest(THUMBNAILS_PER_PERSON, tracks, key=lambda track: track.weight)
    crops = [(rank, t, path) for t in best_tracks for rank, path in enumerate(t.crop_paths)]
    crops.sort(key=lambda crop: crop[0])
    return [crop[1:] for crop in crops[:THUMBNAILS_PER_PERSON]]


def _lay_out_timeline(camera: CameraRecord, visits: Sequence[Visit]) -> dict[str, Any]:
    """Put each of the camera's visits in the first row that is free at its start."""
    duration = max(camera.end_time - camera.start_time, 1e-3)
    row_ends: list[float] = []
    bars = []
    for visit in visits:
        if visit.camera != camera.name:
            continue
        left = min((visit.start_time - camera.start_time) / duration, 1 - MIN_BAR_FRACTION)
        width = max((visit.end_time - visit.start_time) / duration, MIN_BAR_FRACTION)
        row = next((row for row, end in enumerate(row_ends) if end <= left), len(row_ends))
        row_ends[row : row + 1] = [left + width]
        bars.append({"visit": visit, "left": 100 * left, "width": 100 * width, "row": row})
    person_count = len({visit.person_id for visit in visits if visit.camera == camera.name})
    return {"camera": camera, "bars": bars, "rows": len(row_ends), "person_count": person_count}


def _describe_doubts(results: TrackingResults) -> list[dict[str, Any]]:
    tracks = {track.id: track for track in results.tracks}
    return [
        {"track": tracks[doubt.track_id], "other": tracks.get(doubt.other_track_id or 0)}
        for doubt in sorted(results.doubts, key=lambda doubt: abs(doubt.margin))
    ]


def _format_time(timestamp: float, pattern: str = "%H:%M:%S") -> str:
    return datetime.fromtimestamp(timestamp).astimezone().strftime(pattern)


def _format_duration(seconds: float) -> str:
    minutes, remainder = divmod(max(round(seconds), 1), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {remainder} s" if minutes else f"{remainder} s"
