"""Writing and correcting an output directory of `cdpm track`."""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError, explain_missing_extra
from cdpm.runtime.evaluation.mot_files import read_mot_file
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.messages import quote_path
from cdpm.runtime.tracking.records import RESULTS_FILE, TrackingResults, TrackRecord
from cdpm.runtime.tracking.tables import relabel_rows, write_csv_files, write_mot_file

with explain_missing_extra("Writing report.html", "video"):
    from cdpm.runtime.tracking.report import REPORT_FILE, write_report

MAX_DUPLICATE_SECONDS = 1.0
"""Tracks that overlap for longer are two people, and not two boxes on one person."""


def get_annotated_path(output_directory: Path, camera: str) -> Path:
    return output_directory / f"{camera}.annotated.mp4"


def list_output_paths(output_directory: Path, cameras: Iterable[str]) -> list[Path]:
    paths = [output_directory / name for name in ("crops", "visits.csv", REPORT_FILE)]
    for camera in cameras:
        paths += [output_directory / f"{camera}.txt", get_annotated_path(output_directory, camera)]
    return paths


def check_output_directory(
    output_directory: Path, cameras: Sequence[str], input_paths: Sequence[Path]
) -> list[Path]:
    """Return an earlier run's outputs. Refuse to overwrite an input, or any other file."""
    previous_paths = []
    if (output_directory / RESULTS_FILE).exists():
        previous_cameras = TrackingResults.load(output_directory).cameras
        previous_paths = list_output_paths(output_directory, (c.name for c in previous_cameras))
    for path in [*list_output_paths(output_directory, cameras), *previous_paths]:
        is_input = any(given.resolve().is_relative_to(path.resolve()) for given in input_paths)
        if is_input or (path.exists() and path not in previous_paths):
            raise CdpmError(
                f"--out {quote_path(output_directory)} would overwrite {quote_path(path)}, which "
                f"{'is an input' if is_input else 'cdpm track did not write'}. "
                "Choose another directory."
            )
    return previous_paths


def write_summaries(output_directory: Path, results: TrackingResults) -> None:
    results.save(output_directory)
    write_csv_files(output_directory, results)
    write_report(output_directory, results)


def erase_person(output_directory: Path, person_id: int) -> int:
    """Remove a person from the crops, MOT files, tables and report, and return their track count.

    The annotated videos that show them are deleted.
    """
    results = TrackingResults.load(output_directory)
    tracks = results.group_tracks().get(person_id, [])
    for track in tracks:
        with suppress(FileNotFoundError):
            shutil.rmtree(output_directory / track.crop_directory)
    if tracks:
        _reassign_tracks(output_directory, results, dict.fromkeys(track.id for track in tracks))
    return len(tracks)


def merge_people(output_directory: Path, person_ids: Collection[int]) -> TrackingResults:
    """Give `person_ids` one id, also in the run's gallery: a labeled person's, or the lowest."""
    results = TrackingResults.load(output_directory)
    groups = results.group_tracks()
    if len(set(person_ids)) < 2 or not groups.keys() >= set(person_ids):
        raise CdpmError(
            f"--merge {' '.join(map(str, person_ids))} must name two or more of the people in "
            f"{quote_path(output_directory / REPORT_FILE)}."
        )
    target_id, *source_ids = sorted(set(person_ids), key=lambda i: (i not in results.labels, i))
    tracks = [track for person_id in (target_id, *source_ids) for track in groups[person_id]]
    _check_not_simultaneous(tracks)
    if results.gallery is not None:
        with Gallery(os.fsdecode(results.gallery)) as gallery:
            for source_id in source_ids:
                target_id = gallery.merge_people(source_id, target_id)
    return _reassign_tracks(output_directory, results, {track.id: target_id for track in tracks})


def split_track(output_directory: Path, track_id: int, model: str | None = None) -> TrackingResults:
    """Make a track a new person. In the run's gallery, `model` embeds their crops."""
    results = TrackingResults.load(output_directory)
    track = next((track for track in results.tracks if track.id == track_id), None)
    if track is None:
        raise CdpmError(
            f"--split {track_id} is not a track in {quote_path(output_directory / REPORT_FILE)}."
        )
    groups = results.group_tracks()
    if results.gallery is None:
        if len(groups[track.person_id]) == 1:
            raise CdpmError(f"--split {track_id} is already person {track.person_id}'s only track.")
        return _reassign_tracks(output_directory, results, {track_id: max(groups) + 1})
    paths = [output_directory / path for path in track.crop_paths]
    with Embedder(model) as embedder, Gallery(os.fsdecode(results.gallery), embedder) as gallery:
        person_id = gallery.add_person(
            embedder.embed(paths).mean(0),
            camera=track.camera,
            time=track.end_time,
            crop=paths[0].read_bytes(),
        )
        if track.entry_id is not None:
            gallery.remove_ids(track.entry_id)
        (track.entry_id,) = gallery.get_person_vectors(person_id)[0]
    return _reassign_tracks(output_directory, results, {track_id: person_id})


def _check_not_simultaneous(tracks: Sequence[TrackRecord]) -> None:
    latest: dict[str, TrackRecord] = {}
    for track in sorted(tracks, key=lambda track: track.start_time):
        other = latest.setdefault(track.camera, track)
        overlap = min(track.end_time, other.end_time) - track.start_time
        if other.person_id != track.person_id and overlap > MAX_DUPLICATE_SECONDS:
            raise CdpmError(
                f"--merge: people {other.person_id} and {track.person_id} are on camera "
                f"{track.camera} together for {overlap:.0f} s. Check the ids, or first --split "
                f"track {other.id} or {track.id}."
            )
        latest[track.camera] = max(track, other, key=lambda track: track.end_time)


def _reassign_tracks(
    output_directory: Path, results: TrackingResults, new_ids: Mapping[int, int | None]
) -> TrackingResults:
    """Give each track in `new_ids` its new person id, or drop it for `None`."""
    for camera in results.cameras:
        tracks = [track for track in results.tracks if track.camera == camera.name]
        if new_ids.keys().isdisjoint(track.id for track in tracks):
            continue
        get_annotated_path(output_directory, camera.name).unlink(missing_ok=True)
        intervals = [
            (track.person_id, track.start_frame, track.end_frame, new_id)
            for track in tracks
            if (new_id := new_ids.get(track.id, track.person_id)) is not None
        ]
        if (path := output_directory / f"{camera.name}.txt").exists():
            rows = read_mot_file(path)
            write_mot_file(
                output_directory, camera, [relabel_rows(rows[rows[:, 6] > 0], intervals)]
            )
    results.tracks = [track for track in results.tracks if new_ids.get(track.id, 0) is not None]
    for track in results.tracks:
        track.person_id = new_ids.get(track.id) or track.person_id
    groups = results.group_tracks()
    results.labels = {key: label for key, label in results.labels.items() if key in groups}
    results.doubts = [
        doubt
        for doubt in results.doubts
        if doubt.track_id not in new_ids and doubt.other_track_id not in new_ids
    ]
    write_summaries(output_directory, results)
    return results
