"""Reading `<camera>/<track>/*.jpg` and `tracks.csv` into a `TrackSet`, with a resumable cache."""

import logging
import math
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cdpm.runtime.bundle import ModelArtifact
from cdpm.runtime.cache import compute_cache_key
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.labels import normalize_label
from cdpm.runtime.evaluation.samples import select_evenly_spaced_indices
from cdpm.runtime.evaluation.tables import read_table
from cdpm.runtime.file_embedding import CHUNK_SIZE
from cdpm.runtime.files import write_atomically
from cdpm.runtime.image_discovery import find_images
from cdpm.runtime.messages import quote_path
from cdpm.training.adaptation.tracks import Floats, TrackSet, renumber

log = logging.getLogger("cdpm")
MIN_TRACK_COUNT = 12
MAX_TRACK_COUNT = 5_000
MAX_CAMERA_COUNT = 64
MAX_CROP_COUNT = 40_000
MAX_CROPS_PER_TRACK = 32
_LAYOUT = "DIR/<camera>/<track>/*.jpg"

type TrackKey = tuple[str, str]
"""A camera's name and a track's, as `_create_track_key` normalises them."""


@dataclass(frozen=True)
class TrackFiles:
    camera_directory: Path
    paths: list[Path]
    """In order of time."""
    frame_span: tuple[float, float]


def list_tracks(directory: Path) -> list[TrackFiles]:
    """Return the tracks below `directory`, thinned to `MAX_TRACK_COUNT` and `MAX_CROP_COUNT`."""
    paths_by_track = defaultdict(list)
    for path in find_images(directory):
        paths_by_track[path.parent].append(path)
    # Images at another depth, such as a plot beside the cameras, belong to no track.
    depth_counts = Counter(len(track.parts) for track in paths_by_track)
    track_depth = max(depth_counts, key=depth_counts.__getitem__, default=0)
    tracks = [track for track in paths_by_track if len(track.parts) == track_depth]
    if len(tracks) < MIN_TRACK_COUNT:
        raise CdpmError(
            f"--data {quote_path(directory)} has {len(tracks)} track directories, and adaptation "
            f"needs at least {MIN_TRACK_COUNT}. Record for longer, and save crops as {_LAYOUT}."
        )
    if (camera_count := len({track.parent for track in tracks})) > MAX_CAMERA_COUNT:
        raise CdpmError(
            f"--data {quote_path(directory)} has {camera_count} camera directories, and the limit "
            f"is {MAX_CAMERA_COUNT}. The layout must be {_LAYOUT}."
        )
    frame_spans = _read_frame_spans(directory, tracks)
    tracks = sorted(tracks, key=lambda track: -len(paths_by_track[track]))[:MAX_TRACK_COUNT]
    crop_count = min(MAX_CROPS_PER_TRACK, MAX_CROP_COUNT // len(tracks))
    track_files = []
    for track in sorted(tracks):
        paths = sorted(paths_by_track[track], key=_split_numbers)
        paths = [paths[index] for index in select_evenly_spaced_indices(len(paths), crop_count)]
        key = _create_track_key(track.parent.name, track.name)
        track_files.append(TrackFiles(track.parent, paths, frame_spans.get(key, (math.nan,) * 2)))
    return track_files


def _split_numbers(path: Path) -> list[str]:
    """A sort key that puts 9.jpg before 10.jpg."""
    return [piece.zfill(20) for piece in re.split(r"(\d+)", path.name)]


def _create_track_key(camera: str, track: str) -> TrackKey:
    """A spreadsheet drops leading zeros, and people type another letter case."""
    camera, track = (normalize_label(name).casefold().lstrip("0") for name in (camera, track))
    return camera, track


def _read_frame_spans(directory: Path, tracks: list[Path]) -> dict[TrackKey, tuple[float, float]]:
    directories = [directory, *(p for p in tracks[0].parents[:2] if p.is_relative_to(directory))]
    tables = [p for d in directories for p in d.iterdir() if p.name.lower() == "tracks.csv"]
    if not tables:
        return {}
    spans = {}
    for line, row in read_table(tables[0], ("camera", "track", "start_frame", "end_frame")):
        try:
            start, end = float(row["start_frame"]), float(row["end_frame"])
        except ValueError:
            start = end = math.nan
        if not start <= end:
            raise CdpmError(
                f"{quote_path(tables[0])}, line {line}: start_frame={row['start_frame']!r} and "
                f"end_frame={row['end_frame']!r} must be frame numbers in ascending order."
            )
        spans[_create_track_key(row["camera"], row["track"])] = start, end
    if spans.keys().isdisjoint(_create_track_key(t.parent.name, t.name) for t in tracks):
        raise CdpmError(
            f"No row of {quote_path(tables[0])} names a directory such as {quote_path(tracks[0])}. "
            "Its camera and track columns must hold the directories' names."
        )
    return spans


@contextmanager
def open_embedding_cache(directory: Path) -> Iterator[Path]:
    """Yield `directory`. It holds biometric data, so only an interrupted run leaves it behind."""
    try:
        yield directory
    except Exception:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    shutil.rmtree(directory, ignore_errors=True)


def embed_tracks(
    track_files: list[TrackFiles], model: ModelArtifact, cache_directory: Path
) -> TrackSet:
    """Embed the tracks' crops, reusing the chunks that an earlier run left in `cache_directory`.

    Crops that are unreadable or have no content are left out.
    """
    paths = [path for track in track_files for path in track.paths]
    chunks = []
    with (
        Embedder(model.path) as embedder,
        tqdm(None, "embedding", len(paths), leave=False, unit=" crops", delay=1) as progress,
    ):
        for chunk in batched(paths, CHUNK_SIZE):
            chunks.append(_embed_chunk(chunk, embedder, cache_directory))
            progress.update(len(chunk))
    embeddings = np.concatenate(chunks)
    is_valid = embeddings.any(axis=1)
    track_indices = np.repeat(range(len(track_files)), [len(t.paths) for t in track_files])[
        is_valid
    ]
    retained = [track_files[index] for index in np.unique(track_indices)]
    if len(retained) < MIN_TRACK_COUNT:
        raise CdpmError(
            f"Only {len(retained)} of {len(track_files)} tracks have a readable crop with content, "
            f"and adaptation needs at least {MIN_TRACK_COUNT}."
        )
    return TrackSet(
        embeddings[is_valid],
        renumber(track_indices),
        np.unique([str(track.camera_directory) for track in retained], return_inverse=True)[1],
        np.array([track.frame_span for track in retained]),
    )


def _embed_chunk(paths: tuple[Path, ...], embedder: Embedder, cache_directory: Path) -> Floats:
    file_states = [(p.absolute(), (s := p.lstat()).st_size, s.st_mtime_ns) for p in paths]
    key = compute_cache_key(embedder.identity, embedder.precision, file_states)
    cache_path = cache_directory / f"{key}.npy"
    if cache_path.exists():
        cached: Floats = np.load(cache_path)
        return cached
    embeddings = embedder.embed(paths, on_error=lambda _, error: log.warning("Skipped: %s", error))
    with write_atomically(cache_path, private=True) as temporary_path:
        np.save(temporary_path, embeddings)
    return embeddings
