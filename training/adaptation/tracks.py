"""The embeddings of a tracker's tracks, and what is known about them without labels."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float32]
type Indices = NDArray[np.intp]

MIN_TRACKS_FOR_CAMERA_MEAN = 4
"""With fewer tracks, a camera's mean embedding describes its people and not the camera."""


def average_by_index(rows: Floats, indices: Indices) -> Floats:
    """Return the mean row for each index from 0 to `indices.max()`. Every index must occur."""
    counts = np.bincount(indices)
    sums = np.add.reduceat(rows[np.argsort(indices, kind="stable")], counts.cumsum() - counts)
    return np.asarray(sums / counts[:, None], np.float32)


def renumber(indices: Indices) -> Indices:
    """Map `indices` onto 0, 1, 2... in the same order."""
    return np.unique(indices, return_inverse=True)[1]


@dataclass(frozen=True)
class TrackSet:
    """N crops of T tracks. The crops of a track are adjacent, and in order of time."""

    embeddings: Floats
    """(N, D) unit rows."""
    track_indices: Indices
    """(N,) ascending, from 0 to T - 1."""
    camera_indices: Indices
    """(T,)."""
    frame_spans: NDArray[np.float64]
    """(T, 2): each track's first and last frame, or NaN if unknown."""

    def __len__(self) -> int:
        return len(self.camera_indices)

    def select(self, track_mask: NDArray[np.bool_]) -> Self:
        """Return the tracks for which the (T,) `track_mask` is true."""
        crop_mask = track_mask[self.track_indices]
        return replace(
            self,
            embeddings=self.embeddings[crop_mask],
            track_indices=renumber(self.track_indices[crop_mask]),
            camera_indices=renumber(self.camera_indices[track_mask]),
            frame_spans=self.frame_spans[track_mask],
        )

    def find_overlaps(self, rows: Indices, columns: Indices) -> NDArray[np.bool_]:
        """Return which pairs of tracks were on screen together, and so show different people."""
        starts, ends = self.frame_spans.T
        overlaps: NDArray[np.bool_] = (
            (self.camera_indices[rows, None] == self.camera_indices[columns])
            & (starts[rows, None] <= ends[columns])
            & (ends[rows, None] >= starts[columns])
            & (rows[:, None] != columns)
        )
        return overlaps

    @cached_property
    def crop_ranges(self) -> list[tuple[int, int]]:
        """Each track's first crop index, and one past its last."""
        edges = np.searchsorted(self.track_indices, np.arange(len(self) + 1)).tolist()
        return list(pairwise(edges))

    @cached_property
    def track_means(self) -> Floats:
        """(T, D), not normalised."""
        return average_by_index(self.embeddings, self.track_indices)

    @cached_property
    def camera_means(self) -> Floats:
        """(C, D): each camera's bias."""
        means = average_by_index(self.track_means, self.camera_indices)
        has_few_tracks = np.bincount(self.camera_indices) < MIN_TRACKS_FOR_CAMERA_MEAN
        means[has_few_tracks] = self.track_means.mean(0)
        return means

    @cached_property
    def centered_means(self) -> Floats:
        """(T, D): `track_means` without their camera's bias."""
        return self.track_means - self.camera_means[self.camera_indices]

    @cached_property
    def half_indices(self) -> Indices:
        """(N,): twice each crop's track index, plus 1 in the second half of the track."""
        starts, ends = np.array(self.crop_ranges)[self.track_indices].T
        is_second_half = 2 * np.arange(len(starts)) >= starts + ends
        half_indices: Indices = 2 * self.track_indices + is_second_half
        return half_indices

    @cached_property
    def centered_half_means(self) -> tuple[Floats, Floats]:
        """The centred means of the first and of the second half of each track that has both."""
        halves, compact_indices = np.unique(self.half_indices, return_inverse=True)
        means = average_by_index(self.embeddings, compact_indices)
        means -= self.camera_means[self.camera_indices[halves // 2]]
        second_halves = np.flatnonzero(halves % 2)
        return means[second_halves - 1], means[second_halves]
