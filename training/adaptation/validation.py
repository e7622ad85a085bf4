"""Scoring an adaptation without labels, on tracks that it was not fitted to.

The reference links come from the parent's embeddings with each camera's bias removed, so no
projection is judged by links that it made itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cdpm.runtime.evaluation.metrics import compute_scores
from cdpm.runtime.evaluation.samples import Sample, select_evenly_spaced_indices
from cdpm.runtime.linear_algebra import l2_normalize
from cdpm.training.adaptation.tracks import Floats, Indices, TrackSet

MAX_CROPS_PER_TRACK = 6
MAX_QUERIES = 600


@dataclass(frozen=True)
class HeldOutScores:
    """mAP in percent, or `None` where the tracks offer no such match."""

    across_cameras: float | None
    """Of finding a crop's linked tracks in the other cameras."""
    within_camera: float | None
    """Of finding the other half of a crop's track, and its linked tracks, in its own camera."""

    @property
    def mean(self) -> float | None:
        return _average([self.across_cameras, self.within_camera])

    @classmethod
    def average(cls, folds: Sequence["HeldOutScores"]) -> "HeldOutScores":
        return cls(
            _average([fold.across_cameras for fold in folds]),
            _average([fold.within_camera for fold in folds]),
        )


def _average(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def score_projection(tracks: TrackSet, people: Indices, projection: Floats) -> HeldOutScores:
    """Score the (D, D) `projection` on `tracks`, whose reference links are the (T,) `people`."""
    rows = np.concatenate(
        [
            start + select_evenly_spaced_indices(end - start, MAX_CROPS_PER_TRACK)
            for start, end in tracks.crop_ranges
        ]
    )
    embeddings = l2_normalize(tracks.embeddings[rows] @ projection)
    track_indices = tracks.track_indices[rows]
    cameras, crop_people = tracks.camera_indices[track_indices], people[track_indices]
    half_tracks = tracks.half_indices[rows]
    return HeldOutScores(
        _compute_map(embeddings, crop_people, cameras),
        _average(
            [
                _compute_map(embeddings[mask], crop_people[mask], half_tracks[mask])
                for mask in (cameras == camera for camera in np.unique(cameras))
            ]
        ),
    )


def _compute_map(embeddings: Floats, people: Indices, groups: Indices) -> float | None:
    """Return the mAP of finding each crop's person in the other `groups`."""
    groups_per_person = np.bincount(np.unique(np.stack([people, groups]), axis=1)[0])
    queries = np.flatnonzero(groups_per_person[people] > 1)
    if not len(queries) or np.count_nonzero(groups_per_person) < 2:
        return None
    queries = queries[:: 1 + len(queries) // MAX_QUERIES]
    samples = [Sample(Path(), str(p), str(group)) for p, group in zip(people, groups, strict=True)]
    query_samples = [samples[index] for index in queries]
    return compute_scores(embeddings[queries], query_samples, embeddings, samples).map


def compute_impostor_scores(
    tracks: TrackSet, people: Indices, projection: Floats
) -> tuple[Floats, Floats]:
    """Return the cosines of track means that were on screen together, and of all unlinked ones."""
    means, indices = l2_normalize(tracks.track_means @ projection), np.arange(len(tracks))
    cosines, is_pair = means @ means.T, indices[:, None] < indices
    return (
        cosines[is_pair & tracks.find_overlaps(indices, indices)],
        cosines[is_pair & (people[:, None] != people)],
    )
