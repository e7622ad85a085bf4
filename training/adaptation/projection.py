"""The adapted last layer: a matrix that suppresses what differs between one person's crops.

This is within-class covariance normalisation (Hatch et al., 2006), with links in place of labels.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cdpm.training.adaptation.linking import link_tracks
from cdpm.training.adaptation.tracks import Floats, Indices, TrackSet, average_by_index

LINK_WEIGHT = 2.0
"""Of the variation between a person's tracks, relative to the variation within a track."""
CAMERA_WEIGHT = 30.0
"""Of the cameras' mean embeddings: high enough to all but remove their few directions."""
LINKING_SHRINKAGE = 2.0
LINKING_ROUNDS = 3


@dataclass(frozen=True)
class NuisanceSpectrum:
    """The eigendecomposition of the covariance that says nothing about who a person is."""

    variances: NDArray[np.float32]
    """(D,), in units of the embeddings' mean variance."""
    axes: Floats
    """(D, D), an eigenvector in each column."""

    @classmethod
    def estimate(cls, tracks: TrackSet, person_indices: Indices) -> Self:
        within_track = tracks.embeddings - tracks.track_means[tracks.track_indices]
        means = tracks.centered_means
        between_tracks = means - average_by_index(means, person_indices)[person_indices]
        person_count = int(person_indices.max()) + 1
        covariance = (
            _compute_covariance(within_track, len(within_track) - len(tracks))
            + LINK_WEIGHT * _compute_covariance(between_tracks, len(means) - person_count)
            + CAMERA_WEIGHT * _compute_covariance(tracks.camera_means, len(tracks.camera_means))
        )
        variances, axes = np.linalg.eigh(covariance)
        mean_variance = np.square(within_track).mean() + np.square(means).mean()
        return cls(variances.clip(0) / max(mean_variance, 1e-12), axes)

    def create_projection(self, shrinkage: float) -> Floats:
        """Return the (D, D) matrix. The larger `shrinkage` is, the nearer it is to the identity."""
        gains = np.sqrt(shrinkage / (self.variances + shrinkage))
        projection: Floats = (self.axes * gains) @ self.axes.T
        return projection


def _compute_covariance(residuals: Floats, degrees_of_freedom: int) -> Floats:
    return residuals.T @ residuals / np.float32(max(1, degrees_of_freedom))


def fit_nuisance_spectrum(tracks: TrackSet) -> tuple[NuisanceSpectrum, Indices]:
    """Alternate between linking tracks and fitting. Return the last fit and its person indices."""
    spectrum = NuisanceSpectrum.estimate(tracks, np.arange(len(tracks)))
    for _ in range(LINKING_ROUNDS):
        person_indices = link_tracks(tracks, spectrum.create_projection(LINKING_SHRINKAGE))
        spectrum = NuisanceSpectrum.estimate(tracks, person_indices)
    return spectrum, person_indices
