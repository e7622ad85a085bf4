"""`results.json`: the record of a run of `cdpm track`, from which its other files are derived."""

from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import write_atomically
from cdpm.runtime.messages import quote_path

RESULTS_FILE = "results.json"
MAX_VISIT_GAP = 2.0
"""A longer absence, in seconds, starts a new visit."""
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


class CameraRecord(msgspec.Struct):
    name: str
    start_time: float
    end_time: float
    frame_count: int
    frame_rate: float
    frame_step: int = 1
    """The usual number of frames from one analyzed frame to the next."""

    def __post_init__(self) -> None:
        check_camera_name(self.name)


class TrackRecord(msgspec.Struct):
    id: int
    camera: str
    person_id: int
    start_frame: int
    end_frame: int
    start_time: float
    end_time: float
    weight: float
    """The summed quality of its samples."""
    crop_frames: list[int]
    """The frame numbers of its saved crops, best first."""
    entry_id: int | None = None

    def __post_init__(self) -> None:
        check_camera_name(self.camera)

    @property
    def crop_directory(self) -> Path:
        """Relative to the output directory. `tracks.csv` lists it, so it is never a formula."""
        camera = f"_{self.camera}" if self.camera.startswith(FORMULA_PREFIXES) else self.camera
        return Path("crops", camera, str(self.id))

    @property
    def crop_paths(self) -> list[Path]:
        return [self.crop_directory / f"{number:06}.jpg" for number in self.crop_frames]


class Doubt(msgspec.Struct):
    """Two tracks whose margin was near 0, whether or not they were given the same person."""

    track_id: int
    other_track_id: int | None
    """`None` if the match was with a gallery entry."""
    margin: float


class Visit(NamedTuple):
    person_id: int
    camera: str
    start_time: float
    end_time: float


class TrackingResults(msgspec.Struct):
    cameras: list[CameraRecord]
    tracks: list[TrackRecord]
    labels: dict[int, str] = {}
    doubts: list[Doubt] = []
    warnings: list[str] = []
    gallery: bytes | None = None
    """The absolute path of the gallery that allocated the person ids, from `os.fsencode`."""
    version: Literal[1] = 1

    @classmethod
    def load(cls, output_directory: Path) -> "TrackingResults":
        path = output_directory / RESULTS_FILE
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError) as error:
            raise CdpmError(
                f"Cannot read {quote_path(path)} ({getattr(error, 'strerror', error)}). "
                "Pass the --out directory of an earlier cdpm track."
            ) from error

    def save(self, output_directory: Path) -> None:
        with write_atomically(output_directory / RESULTS_FILE, private=True) as temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(self))

    def group_tracks(self) -> dict[int, list[TrackRecord]]:
        """Return each person's tracks in order of time, by ascending person id."""
        groups = defaultdict(list)
        for track in sorted(self.tracks, key=lambda track: (track.person_id, track.start_time)):
            groups[track.person_id].append(track)
        return dict(groups)

    def list_visits(self) -> list[Visit]:
        """Return the visits in order of their start."""
        visits: list[Visit] = []
        for track in sorted(self.tracks, key=lambda t: (t.person_id, t.camera, t.start_time)):
            visit = Visit(track.person_id, track.camera, track.start_time, track.end_time)
            last = visits[-1] if visits else None
            if last and last[:2] == visit[:2] and visit.start_time - last.end_time <= MAX_VISIT_GAP:
                visits[-1] = last._replace(end_time=max(last.end_time, visit.end_time))
            else:
                visits.append(visit)
        return sorted(visits, key=lambda visit: visit.start_time)


def check_camera_name(name: str) -> None:
    """Refuse a name that cannot be a file's: outputs are written and deleted under it."""
    if not name or name.startswith(".") or Path(name).name != name or "\0" in name:
        raise CdpmError(f"Camera name {name!r} must be a file name that does not start with a dot.")
