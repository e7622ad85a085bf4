"""Applies the calibration that `cdpm threshold` saved in a gallery to pairs of templates."""

import warnings
from collections.abc import Sequence
from functools import cache

import numpy as np

from cdpm.runtime.evaluation.decision_rule import ThresholdCalibration
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.messages import quote_path
from cdpm.runtime.tracking.tracklets import Template


class SavedThresholds:
    """Labeled people get the thresholds of `Gallery.identify`, however many visitors there are.

    Visitors get those for the whole gallery's size, until that outgrows the calibration.
    """

    def __init__(self, gallery: Gallery, calibration: ThresholdCalibration) -> None:
        self._gallery, self._calibration = gallery, calibration
        self._get_label = cache(gallery.get_label)
        self._size = gallery.person_count if calibration.counts_people else len(gallery)
        self._is_outgrown = calibration.is_outgrown(self._size)
        if self._is_outgrown:
            warnings.warn(
                f"Gallery {quote_path(gallery.path)} has outgrown its saved threshold, so visitors "
                "are matched without it. Set visitor_ttl, or run cdpm threshold with more people.",
                stacklevel=1,
            )

    def compute_thresholds(
        self, queries: Sequence[Template], templates: Sequence[Template]
    ) -> np.ndarray:
        """Return (Q, T) cosine thresholds, with NaN where the calibration does not apply."""
        embeddings = np.array([query.embedding for query in queries])
        thresholds = np.full((len(queries), len(templates)), np.nan)
        if not self._is_outgrown:
            rows = np.array([query.camera or "" for query in queries])[:, None]
            columns = np.array([template.camera or "" for template in templates])
            cross_camera_thresholds, other_thresholds = (
                self._calibration.compute_thresholds(embeddings, self._size, flag)[:, None]
                for flag in (True, False)
            )
            is_cross_camera = (rows != columns) & (rows != "") & (columns != "")
            thresholds = np.where(is_cross_camera, cross_camera_thresholds, other_thresholds)
        is_labeled = [self._get_label(template.person_id) is not None for template in templates]
        if any(is_labeled):
            thresholds[:, is_labeled] = self._gallery.compute_thresholds(embeddings)[:, None]
        return thresholds
