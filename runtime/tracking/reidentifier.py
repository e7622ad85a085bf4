"""From any tracker's boxes and track ids to lasting person ids."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.gallery.validation import check_time
from cdpm.runtime.preprocess.boxes import clip_boxes
from cdpm.runtime.preprocess.frames import Frame, open_frame
from cdpm.runtime.tracking.assignment import assign_people
from cdpm.runtime.tracking.impostors import ImpostorBaselines
from cdpm.runtime.tracking.people import PersonRegistry
from cdpm.runtime.tracking.tracklets import (
    Observation,
    Sample,
    Tracklet,
    assess_views,
    compute_iou,
)
from cdpm.runtime.tracking.validation import check_options, parse_track_ids

MIN_FRAME_INTERVAL = 1 / 30
"""A camera's clock advances at least this much per update, as when a file is read quickly."""
TRACK_TIMEOUT = 2.0
"""Seconds after which an absent track is closed."""
MAX_FRAME_INTERVAL = 60.0
"""A longer pause between updates closes all of the camera's tracks."""
MAX_CROP_SIZE = (128, 256)


@dataclass
class _Camera:
    name: str | None
    tracklets: dict[Hashable, Tracklet] = field(default_factory=dict)
    """The open tracklets, by track id."""
    frame_index: int = -1
    clock: float = 0.0
    timestamp: float | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)


class ReIdentifier:
    """Assigns person ids to the tracks of any number of cameras. Threads may share it.

    With a `gallery`, ids last across restarts and processes, and enrolled people keep their labels.
    Unlabeled people expire `visitor_ttl` (seconds or a `timedelta`) after they were last seen.
    `on_tracklet` is called with each finished `Tracklet`, which then holds its best crops.
    """

    def __init__(
        self,
        embedder: Embedder,
        gallery: Gallery | None = None,
        *,
        visitor_ttl: float | timedelta | None = None,
        on_tracklet: Callable[[Tracklet], None] | None = None,
    ) -> None:
        self._visitor_ttl = check_options(embedder, gallery, visitor_ttl)
        self._embedder, self._on_tracklet = embedder, on_tracklet
        self._keeps_crops = gallery is not None or on_tracklet is not None
        self.baselines = ImpostorBaselines(embedder, next(iter(embedder.views), None))
        self._registry = PersonRegistry(gallery, self.baselines)
        self._cameras: dict[str | None, _Camera] = {}
        self._lock = threading.RLock()
        self._expiry_timestamp = -math.inf
        self._is_closed = False

    def update(
        self,
        frame: Any,
        boxes: Any,
        track_ids: Any,
        *,
        color: str | None = None,
        camera: str | int | None = None,
        timestamp: float | datetime | None = None,
        box_format: str = "xyxy",
        view: str | None = None,
    ) -> NDArray[np.int64]:
        """Return the (N,) person ids of one frame's boxes, with -1 for undecided tracks.

        `frame`, `boxes`, `color`, `box_format` and `view` are as for `Embedder.embed_boxes`.
        `track_ids` are the camera's own; a negative one or `None` marks an untracked box.
        `timestamp` is Unix time, by default now.
        """
        opened_frame = open_frame(frame, color)
        corners = clip_boxes(boxes, opened_frame.height, opened_frame.width, box_format)
        keys = parse_track_ids(track_ids, len(corners))
        seconds = time.time() if timestamp is None else check_time(timestamp)
        name = None if camera is None else str(camera)
        with self._lock:
            state = self._cameras.get(name) or self._cameras.setdefault(name, _Camera(name))
        # The camera's lock keeps its frames in order. Other cameras run while this one embeds.
        with state.lock:
            with self._lock:
                if self._is_closed:
                    raise CdpmError("This ReIdentifier is closed. Create a new one.")
                self._advance_clock(state, seconds, keys)
                requests = self._observe(state, seconds, keys, corners, opened_frame.width)
            samples = self._take_samples(opened_frame, requests, view)
            with self._lock:
                self._add_samples(state, samples)
                self._expire_visitors(seconds)
                return self._collect_person_ids(state, keys)

    def get_label(self, person_id: int) -> str | int | None:
        """Return the label of an enrolled person, or `None`."""
        return None if person_id < 0 else self._registry.get_label(int(person_id))

    def resolve_id(self, person_id: int) -> int:
        """Return the id into which `person_id` has since been merged, or `person_id` itself."""
        with self._lock:
            return int(person_id) if person_id < 0 else self._registry.resolve_id(int(person_id))

    def flush(self) -> None:
        """Decide and store the open tracks. They continue if the next update has their ids."""
        with self._lock:
            tracklets = [t for state in self._cameras.values() for t in state.tracklets.values()]
            assign_people(self._registry, tracklets, is_final=True, is_forced=True)
            for tracklet in tracklets:
                self._registry.store(tracklet)
                tracklet.request_sample()

    def close(self) -> None:
        """Flush, and end every track. The embedder and the gallery stay open."""
        with self._lock:
            self.flush()
            self._is_closed = True
            for state in self._cameras.values():
                while state.tracklets:
                    self._close_tracklet(state.tracklets.popitem()[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _advance_clock(self, state: _Camera, timestamp: float, keys: Sequence[Hashable]) -> None:
        elapsed = 0 if state.timestamp is None else abs(timestamp - state.timestamp)
        state.clock += max(elapsed, MIN_FRAME_INTERVAL)
        state.timestamp = timestamp
        state.frame_index += 1
        expired_keys = [
            key
            for key, tracklet in state.tracklets.items()
            if elapsed > MAX_FRAME_INTERVAL
            or (
                state.clock - tracklet.last.clock > TRACK_TIMEOUT
                and (key not in keys or tracklet.last.frame_index < state.frame_index - 1)
            )
        ]
        self._finalize_tracklets([state.tracklets.pop(key) for key in expired_keys])

    def _observe(
        self,
        state: _Camera,
        timestamp: float,
        keys: Sequence[Hashable],
        corners: NDArray[np.intp],
        frame_width: int,
    ) -> list[tuple[Tracklet, float]]:
        """Extend the tracklets. Return those that need a sample, each with its view's quality."""
        requests = []
        # Untracked boxes are mostly a detector's weak duplicates, so they occlude nobody.
        corners = corners * np.array([key is not None for key in keys], bool)[:, None]
        columns = (corners, *assess_views(corners, frame_width))
        for key, box, quality, occlusion, is_near_edge in zip(
            keys, *(column.tolist() for column in columns), strict=True
        ):
            if key is None:
                continue
            observation = Observation(
                state.frame_index, state.clock, timestamp, box, is_near_edge, occlusion
            )
            tracklet = state.tracklets.get(key)
            if tracklet is not None and self._is_superseded(tracklet, state):
                self._finalize_tracklets([state.tracklets.pop(key)])
                tracklet = None
            if tracklet is None:
                tracklet = state.tracklets[key] = Tracklet.start(state.name, key, observation)
            else:
                tracklet.observe(observation)
            if tracklet.needs_sample(quality):
                requests.append((tracklet, quality))
        return requests

    def _is_superseded(self, tracklet: Tracklet, state: _Camera) -> bool:
        """Return whether another track took over the person while `tracklet` was absent."""
        return tracklet.last.frame_index < state.frame_index - 1 and any(
            isinstance(other, Tracklet)
            and other.camera == state.name
            and other.last.frame_index > tracklet.last.frame_index
            for other in self._registry.get_templates(tracklet.person_id)
        )

    def _take_samples(
        self, frame: Frame, requests: Sequence[tuple[Tracklet, float]], view: str | None
    ) -> list[tuple[Tracklet, Sample]]:
        if not requests:
            return []
        boxes = np.array([tracklet.last.box for tracklet, _ in requests])
        embeddings = self._embedder.embed_boxes(frame, boxes, view=view)
        samples = []
        for (tracklet, quality), box, embedding in zip(requests, boxes, embeddings, strict=True):
            crop = None
            if not tracklet.sample_count or (self._keeps_crops and tracklet.keeps(quality)):
                crop = _shrink_crop(frame.crop(box))
                if not tracklet.sample_count:
                    tracklet.is_gray = _is_gray(crop)
            crop = crop if self._keeps_crops else None
            samples.append((tracklet, Sample(tracklet.last, embedding, quality, crop)))
        return samples

    def _add_samples(self, state: _Camera, samples: Iterable[tuple[Tracklet, Sample]]) -> None:
        updated_tracklets = []
        for tracklet, sample in samples:
            if not tracklet.is_open:  # Another thread called close().
                continue
            tracklet.add_sample(sample, self.baselines.get_statistics(state.name, tracklet.is_gray))
            if tracklet.has_switched:
                remainder = state.tracklets[tracklet.track_id] = tracklet.cut()
                self._finalize_tracklets([tracklet])
                tracklet = remainder
            if tracklet.sample_count and not tracklet.outliers:
                updated_tracklets.append(tracklet)
            if tracklet.sample_count == 3 and not tracklet.outliers:
                self._learn_impostors(state, tracklet)
        assign_people(self._registry, updated_tracklets)

    def _learn_impostors(self, state: _Camera, tracklet: Tracklet) -> None:
        cosines = [
            other.embedding @ tracklet.embedding
            for other in state.tracklets.values()
            if other.sample_count >= 3
            and other.last.frame_index == state.frame_index
            and compute_iou(other.last.box, tracklet.last.box) < 0.1
        ]
        self.baselines.get_statistics(state.name, tracklet.is_gray).update(np.array(cosines))

    def _collect_person_ids(self, state: _Camera, keys: Sequence[Hashable]) -> NDArray[np.int64]:
        person_ids = np.full(len(keys), -1, np.int64)
        used_ids = set()
        for index, key in enumerate(keys):
            # A merge in the gallery by another process can give two visible tracks one id.
            if (tracklet := state.tracklets.get(key)) and tracklet.person_id not in used_ids:
                person_ids[index] = tracklet.person_id
                used_ids.add(tracklet.person_id)
        return person_ids

    def _finalize_tracklets(self, tracklets: Sequence[Tracklet]) -> None:
        assign_people(self._registry, tracklets, is_final=True)
        for tracklet in tracklets:
            self._registry.store(tracklet)
            self._close_tracklet(tracklet)

    def _close_tracklet(self, tracklet: Tracklet) -> None:
        tracklet.is_open = False
        if self._on_tracklet is not None:
            self._on_tracklet(tracklet)
        tracklet.best_samples, tracklet.outliers = [], []

    def _expire_visitors(self, timestamp: float) -> None:
        ttl = self._visitor_ttl
        if ttl is None or abs(timestamp - self._expiry_timestamp) < min(ttl / 10, 60):
            return
        self._expiry_timestamp = timestamp
        for state in self._cameras.values():  # A visible person must not expire.
            for tracklet in state.tracklets.values():
                self._registry.store(tracklet)
        self._registry.expire_visitors(timestamp - ttl)


def _shrink_crop(crop: NDArray[np.uint8]) -> NDArray[np.uint8]:
    image = Image.fromarray(crop)
    image.thumbnail(MAX_CROP_SIZE, Image.Resampling.BILINEAR, reducing_gap=1.0)
    return np.asarray(image)


def _is_gray(crop: NDArray[np.uint8]) -> bool:
    return bool(np.ptp(crop[::4, ::4], axis=2).max() <= 4)
