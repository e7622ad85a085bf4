"""Gives each recorded track of a run its final person id."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.tracking.hindsight import find_doubts, identify_tracklets
from cdpm.runtime.tracking.people import (
    MAX_CACHED_TEMPLATES,
    MAX_TEMPLATES_PER_PERSON,
    PersonRegistry,
)
from cdpm.runtime.tracking.recording import CameraRecorder, RecordedTrack
from cdpm.runtime.tracking.records import Doubt
from cdpm.runtime.tracking.reidentifier import ReIdentifier
from cdpm.runtime.tracking.tracklets import Template, Tracklet

MIN_CONFIDENT_FRACTION = 1 / 3
"""With fewer confident boxes, a cluster is more likely a mannequin, a poster or a reflection."""


class TrackIdentifier:
    """With a live stream, ids are decided as it plays, and the gallery is written at once.

    Files are clustered again at the end, and only that result reaches the gallery.
    """

    def __init__(
        self,
        recorders: Mapping[str, CameraRecorder],
        embedder: Embedder,
        gallery: Gallery | None,
        is_live: bool,
    ) -> None:
        self._recorders, self._gallery, self._is_live = recorders, gallery, is_live
        self.reidentifier = ReIdentifier(
            embedder, gallery if is_live else None, on_tracklet=self._record_tracklet
        )
        self.tracks: list[RecordedTrack] = []
        self.unconfident_count = 0
        """The number of clusters that were dropped for their detections' confidence."""
        self._tracks_by_tracklet: dict[Template, RecordedTrack] = {}

    def assign_final_ids(self) -> list[Doubt]:
        """Set each track's `person_id`, to -1 if it is not counted, and return the doubts."""
        self.reidentifier.close()
        registry = PersonRegistry(self._gallery, self.reidentifier.baselines)
        clusters = self._resolve_live_ids() if self._is_live else self._cluster_tracks(registry)
        ids = {tracklet: track.record.id for tracklet, track in self._tracks_by_tracklet.items()}
        return [
            Doubt(ids[tracklet], ids.get(other), round(margin, 2))
            for tracklet, other, margin in find_doubts(registry, clusters)
        ]

    def _record_tracklet(self, tracklet: Tracklet) -> None:
        if not tracklet.best_samples:
            return
        recorder = self._recorders[str(tracklet.camera)]
        self.tracks.append(recorder.record_tracklet(tracklet, len(self.tracks) + 1))
        self._tracks_by_tracklet[tracklet] = self.tracks[-1]
        if self._is_live and len(self._tracks_by_tracklet) > MAX_CACHED_TEMPLATES:
            del self._tracks_by_tracklet[next(iter(self._tracks_by_tracklet))]

    def _resolve_live_ids(self) -> list[list[Template]]:
        for record, *_ in self.tracks:
            record.person_id = self.reidentifier.resolve_id(record.person_id)
            if self._gallery is not None and not self._gallery.has_person(record.person_id):
                record.person_id = -1  # Erased during the run.
        clusters: dict[int, list[Template]] = defaultdict(list)
        for tracklet, (record, *_) in self._tracks_by_tracklet.items():
            if record.person_id >= 0:
                tracklet.person_id = record.person_id
                clusters[record.person_id].append(tracklet)
        return list(clusters.values())

    def _cluster_tracks(self, registry: PersonRegistry) -> list[list[Template]]:
        box_counts: dict[int, np.ndarray] = {}
        for name, recorder in self._recorders.items():
            tracks = [track for track in self.tracks if track.record.camera == name]
            box_counts |= recorder.count_confident_boxes(tracks)
        for track in self.tracks:
            track.record.person_id = -1
        clusters = []
        for cluster in identify_tracklets(registry, _select_tracklets(self._tracks_by_tracklet)):
            members = sorted(_select_tracklets(cluster), key=lambda member: -member.weight)
            track_ids = [self._tracks_by_tracklet[member].record.id for member in members]
            counts = np.sum([box_counts[track_id] for track_id in track_ids], axis=0)
            if counts[1] < MIN_CONFIDENT_FRACTION * counts.sum():
                self.unconfident_count += 1
                continue
            known_id = None if isinstance(cluster[0], Tracklet) else cluster[0].person_id
            self._register_person(registry, members, known_id)
            clusters.append(cluster)
        return clusters

    def _register_person(
        self, registry: PersonRegistry, members: Iterable[Tracklet], person_id: int | None
    ) -> None:
        """Give `members`, best first, the id `person_id` or a new one, and store the best."""
        for rank, tracklet in enumerate(members):
            track = self._tracks_by_tracklet[tracklet]
            details = {}
            if self._gallery is not None:
                details = self._recorders[track.record.camera].describe_best_crop(track)
            if person_id is None:
                registry.create_person(tracklet, **details)
                person_id = tracklet.person_id
            else:
                tracklet.person_id = person_id
                if rank < MAX_TEMPLATES_PER_PERSON:
                    registry.store(tracklet, **details)
            track.record.person_id, track.record.entry_id = person_id, tracklet.entry_id


def _select_tracklets(templates: Iterable[Template]) -> list[Tracklet]:
    return [template for template in templates if isinstance(template, Tracklet)]
