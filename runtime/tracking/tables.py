"""The tables that `cdpm track` writes: MOT files, `visits.csv` and `crops/tracks.csv`."""

import csv
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cdpm.runtime.files import write_atomically
from cdpm.runtime.tracking.records import FORMULA_PREFIXES, CameraRecord, TrackingResults

Rows = NDArray[np.float64]
"""(N, 7): frame number, id, left, top, width, height and confidence."""

MAX_INTERPOLATED_SECONDS = 1.5
MAX_SPEED = 1.5
"""In body heights per second. A gap that needs more is not interpolated."""
_MOT_FORMAT = "%d,%d,%.2f,%.2f,%.2f,%.2f,%.3f,-1,-1,-1"


def relabel_rows(rows: Rows, intervals: Sequence[tuple[int, int, int, int]]) -> Rows:
    """Map ids through `intervals` of (id, start frame, end frame, new id). Drop the other rows."""
    if not intervals:
        return rows[:0]
    ids, starts, ends, new_ids = np.array(sorted(intervals), np.int64).T
    keys = (rows[:, 1].astype(np.int64) << 32) + rows[:, 0].astype(np.int64)
    indices = np.searchsorted((ids << 32) + starts, keys, side="right") - 1
    is_covered = (indices >= 0) & (ids[indices] == rows[:, 1]) & (rows[:, 0] <= ends[indices])
    rows = rows.compress(is_covered, axis=0)
    rows[:, 1] = new_ids[indices[is_covered]]
    return rows


def interpolate_gaps(rows: Rows, camera: CameraRecord) -> Rows:
    """Return `rows` by frame, one for each id, with short gaps filled in at confidence 0."""
    rows = rows[np.lexsort((-rows[:, 6], rows[:, 0], rows[:, 1]))]
    rows = rows[np.diff(rows[:, :2], axis=0, prepend=-1).any(1)]
    steps = np.diff(rows, axis=0)
    distances = np.hypot(*(steps[:, 2:4] + steps[:, 4:6] / 2).T) / np.maximum(rows[1:, 5], 1)
    is_gap = (steps[:, 1] == 0) & (steps[:, 0] > 1) & (steps[:, 0] <= _get_max_gap(camera))
    is_gap &= distances <= 0.5 + MAX_SPEED * steps[:, 0] / camera.frame_rate
    blocks = [rows]
    for index in np.flatnonzero(is_gap):
        block = np.linspace(rows[index], rows[index + 1], int(steps[index, 0]) + 1)[1:-1]
        block[:, :2], block[:, 6] = block[:, :2].round(), 0
        blocks.append(block)
    rows = np.vstack(blocks)
    return rows.take(np.lexsort((rows[:, 1], rows[:, 0])), axis=0)


def write_mot_file(output_directory: Path, camera: CameraRecord, chunks: Iterable[Rows]) -> None:
    """Write consecutive `chunks` of detected boxes with person ids, in constant memory."""
    path = output_directory / f"{camera.name}.txt"
    pending, written_frame, max_gap = np.empty((0, 7)), 0.0, _get_max_gap(camera)
    with write_atomically(path) as temporary_path, temporary_path.open("w") as file:
        for chunk in chunks:
            pending = np.vstack([pending, chunk])
            # Later chunks can still add to the frames after this one.
            final_frame = max(pending[:, 0].max(initial=0) - max_gap - 1, written_frame)
            rows = interpolate_gaps(pending, camera)
            is_final = (rows[:, 0] > written_frame) & (rows[:, 0] <= final_frame)
            np.savetxt(file, rows[is_final], _MOT_FORMAT)
            pending, written_frame = pending[pending[:, 0] > final_frame - max_gap], final_frame
        rows = interpolate_gaps(pending, camera)
        np.savetxt(file, rows[rows[:, 0] > written_frame], _MOT_FORMAT)


def write_csv_files(output_directory: Path, results: TrackingResults) -> None:
    visits = [
        [visit.person_id, visit.camera, *map(_format_time, visit[2:])]
        + ([results.labels.get(visit.person_id, "")] if results.labels else [])
        for visit in results.list_visits()
    ]
    header = ["person", "camera", "from", "to", *(["label"] if results.labels else [])]
    _write_csv(output_directory / "visits.csv", [header, *visits])
    tracks = [
        [track.crop_directory.parent.name, track.id, track.start_frame, track.end_frame]
        for track in results.tracks
    ]
    header = ["camera", "track", "start_frame", "end_frame"]
    _write_csv(output_directory / "crops" / "tracks.csv", [header, *tracks])


def _get_max_gap(camera: CameraRecord) -> float:
    return max(MAX_INTERPOLATED_SECONDS * camera.frame_rate, camera.frame_step + 1)


def _format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="milliseconds")


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with (
        write_atomically(path, private=True) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        # The apostrophe keeps a spreadsheet from evaluating a label or a camera's name.
        csv.writer(file).writerows(
            [f"'{cell}" if str(cell).startswith(FORMULA_PREFIXES) else cell for cell in row]
            for row in rows
        )
