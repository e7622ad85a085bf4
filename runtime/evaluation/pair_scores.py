"""The genuine and impostor scores of labelled crops, and of their track means."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cdpm.runtime.evaluation.metrics import iterate_similarity_blocks
from cdpm.runtime.evaluation.samples import Sample, select_evenly_spaced_indices
from cdpm.runtime.linear_algebra import l2_normalize

MAX_QUERIES_PER_KIND = 3000
NO_CAMERA = -1


@dataclass(frozen=True)
class ViewSet:
    """Crops and track means, sorted by person. Each array has one row a view."""

    embeddings: np.ndarray
    people: np.ndarray
    cameras: np.ndarray
    """`NO_CAMERA` if it is unknown, or if the view is a mean over several cameras."""
    is_mean: np.ndarray


@dataclass(frozen=True)
class PairScores:
    """Each query's best scores with each person's views. NaN marks a pair with no score."""

    view_indices: np.ndarray
    """(queries,): each query's row in the `ViewSet`."""
    people: np.ndarray
    """(queries,): each query's own person."""
    is_mean: np.ndarray
    """(queries,): whether the query is a mean of crops."""
    any_camera: np.ndarray
    """(queries, people): impostor scores."""
    cross_camera: np.ndarray
    """(queries, people): impostor scores with the views from other cameras."""
    shares_camera: np.ndarray
    """(queries, people): whether the person has a view from the query's camera."""
    genuine: np.ndarray
    """(queries,): a crop's best score with its person's other crops, or a mean's with their other
    means. Only other cameras count, if any person appears in two."""

    def compute_miss_rate(self, threshold: float, is_mean: bool) -> float | None:
        """Return the fraction of the crops' or the means' genuine scores below `threshold`."""
        scores = self.genuine[(self.is_mean == is_mean) & ~np.isnan(self.genuine)]
        return float((scores < threshold).mean()) if len(scores) else None


def build_views(embeddings: np.ndarray, samples: Sequence[Sample]) -> ViewSet:
    """Add the mean of each person's crops in each camera, which stands for a track."""
    people = np.unique([sample.person for sample in samples], return_inverse=True)[1]
    camera_names, cameras = np.unique([sample.camera for sample in samples], return_inverse=True)
    cameras = np.where(camera_names[cameras] == "", NO_CAMERA, cameras)
    views = []
    for person in range(people.max() + 1):
        crops, crop_cameras = embeddings[people == person], cameras[people == person]
        views += [
            (crop, person, camera, False) for crop, camera in zip(crops, crop_cameras, strict=True)
        ]
        tracks = [(crops[crop_cameras == camera], camera) for camera in np.unique(crop_cameras)]
        if len(tracks) == len(crops):  # With one crop a camera, their mean stands in for a track.
            tracks = [(crops, NO_CAMERA)]
        for track, camera in tracks:
            if len(track) > 1:
                views.append((l2_normalize(track.sum(axis=0)), person, camera, True))
    return ViewSet(*map(np.array, zip(*views, strict=True)))


def score_pairs(views: ViewSet) -> PairScores:
    """Query `views` with up to `MAX_QUERIES_PER_KIND` of its means, and as many of its crops."""
    queries = np.concatenate(
        [
            indices[select_evenly_spaced_indices(len(indices), MAX_QUERIES_PER_KIND)]
            for indices in (np.flatnonzero(views.is_mean), np.flatnonzero(~views.is_mean))
        ]
    )
    person_offsets = np.flatnonzero(np.diff(views.people, prepend=-1))
    any_camera, cross_camera = np.full((2, len(queries), len(person_offsets)), np.nan, np.float32)
    shares_camera = np.zeros(any_camera.shape, bool)
    genuine_scores = np.full((2, len(queries)), np.nan, np.float32)
    has_camera = views.cameras != NO_CAMERA
    blocks = iterate_similarity_blocks(views.embeddings[queries], views.embeddings)
    rows = (scores for block in blocks for scores in block)
    for row, (index, scores) in enumerate(zip(queries, rows, strict=True)):
        person, is_same_camera = views.people[index], views.cameras == views.cameras[index]
        is_other_camera = has_camera & has_camera[index] & ~is_same_camera
        any_camera[row] = np.maximum.reduceat(scores, person_offsets)
        cross_camera[row] = np.fmax.reduceat(
            np.where(is_other_camera, scores, np.nan), person_offsets
        )
        shares_camera[row] = np.logical_or.reduceat(is_same_camera, person_offsets)
        is_genuine = (views.people == person) & (views.is_mean == views.is_mean[index])
        is_genuine[index] = False
        genuine_scores[0, row] = np.fmax.reduce(scores[is_genuine], initial=np.nan)
        genuine_scores[1, row] = np.fmax.reduce(
            scores[is_genuine & is_other_camera], initial=np.nan
        )
        any_camera[row, person] = cross_camera[row, person] = np.nan
    is_cross_camera = bool(np.isfinite(genuine_scores[1]).any())
    return PairScores(
        queries,
        views.people[queries],
        views.is_mean[queries],
        any_camera,
        cross_camera,
        shares_camera,
        genuine_scores[int(is_cross_camera)],
    )
