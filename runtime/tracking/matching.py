"""The evidence that templates show the same person, on a scale common to models and cameras."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdpm.runtime.linear_algebra import l2_normalize
from cdpm.runtime.tracking.impostors import ImpostorBaselines, fisher_transform
from cdpm.runtime.tracking.saved_thresholds import SavedThresholds
from cdpm.runtime.tracking.tracklets import Template, Tracklet

Scores = NDArray[np.float32]

SAME_CAMERA_Z_SCORE = 4.4
CROSS_CAMERA_Z_SCORE = 2.8
"""The standardized scores that a match needs among `REFERENCE_PERSON_COUNT` people."""
REFERENCE_PERSON_COUNT = 30
MIN_PERSON_COUNT = 5
SAME_CAMERA_SLOPE = 0.5
CROSS_CAMERA_SLOPE = 0.2
"""Their increase for each factor of e in the number of people."""
HINDSIGHT_DISCOUNT = 0.5
"""Same-camera matches need this much less once every track is complete and can compete."""
BEST_PAIR_WEIGHT = 0.2
"""The weight of the best pair of two groups. The remainder goes to the mean of all pairs."""
MOTION_BONUS = 3.0
MIN_Z_SCORE = 1.8
"""No motion bonus lowers the required score below this."""
MOTION_TIME_CONSTANT = 3.0
MOTION_RADIUS = 0.5
MOTION_SPEED = 0.3
"""In body heights, and body heights per second."""
MAX_COHORT_SIZE = 128
CENTERING_PRIOR_COUNT = 4.0
COHORT_PRIOR_COUNT = 6.0
DEVIATION_PRIOR_COUNT = 4.0
"""The cohort sizes at which its center, scores and deviation get half of their full weight."""


class _Cohort(NamedTuple):
    """One template for each of a camera's people."""

    person_ids: NDArray[np.int64]
    center: Scores
    centered: Scores
    mean_score: float


class Matcher:
    """Scores templates against each other. A margin above 0 means the same person.

    Embeddings are centered on their camera's mean, which removes its background and lighting.
    A score is then standardized by both templates' scores with the other people of `cohort`
    (S-norm; Kenny, Odyssey 2010), so that common clothes count for less. While a cohort is
    small, the camera's baseline from simultaneous tracks takes its place.
    """

    def __init__(
        self,
        cohort: Iterable[Template],
        baselines: ImpostorBaselines,
        person_count: int,
        saved_thresholds: SavedThresholds | None = None,
        has_hindsight: bool = False,
    ) -> None:
        self._baselines = baselines
        self._saved_thresholds = saved_thresholds
        crowding = math.log(max(person_count, MIN_PERSON_COUNT) / REFERENCE_PERSON_COUNT)
        discount = (
            HINDSIGHT_DISCOUNT * has_hindsight * min(person_count / REFERENCE_PERSON_COUNT, 1)
        )
        self._thresholds = (
            SAME_CAMERA_Z_SCORE + SAME_CAMERA_SLOPE * crowding - discount,
            CROSS_CAMERA_Z_SCORE + CROSS_CAMERA_SLOPE * max(crowding, 0),
        )
        members: dict[str | None, dict[int, Template]] = defaultdict(dict)
        for template in sorted(cohort, key=lambda template: template.weight):
            members[template.camera][template.person_id] = template
        self._cohorts = {
            camera: _build_cohort(list(people.values())[-MAX_COHORT_SIZE:])
            for camera, people in members.items()
        }

    def score_groups(
        self, queries: Sequence[Template], groups: Sequence[Sequence[Template]]
    ) -> list[float]:
        """Return the margin between one person's `queries` and each group's person."""
        templates = [template for group in groups for template in group]
        if not templates:
            return []
        starts = np.cumsum([0, *map(len, groups[:-1])])
        appearance, motion = self.score_pairs(queries, templates)
        weights = np.sqrt(np.outer([t.weight for t in queries], [t.weight for t in templates]))
        means = np.add.reduceat((appearance * weights).sum(0), starts)
        means /= np.add.reduceat(weights.sum(0), starts)
        maxima, bonuses = (np.maximum.reduceat(s.max(0), starts) for s in (appearance, motion))
        fraction = BEST_PAIR_WEIGHT if self._saved_thresholds is None else 1
        margins: list[float] = (fraction * maxima + (1 - fraction) * means + bonuses).tolist()
        return margins

    def score_pairs(
        self, queries: Sequence[Template], templates: Sequence[Template]
    ) -> tuple[Scores, Scores]:
        """Return the (Q, T) margins from appearance, and the bonuses for continuous motion."""
        left, right = _Side(queries, self._cohorts), _Side(templates, self._cohorts)
        cosines = left.embeddings @ right.embeddings.T
        scores = fisher_transform(left.centered @ right.centered.T)
        left_scores = self._standardize(scores, cosines, left, right)
        right_scores = self._standardize(scores.T, cosines.T, right, left)
        is_same = np.equal.outer(left.cameras, right.cameras)
        margins = (left_scores + right_scores.T) / 2 - np.where(is_same, *self._thresholds)
        motion = np.minimum(_score_motion(left, right) * is_same, self._thresholds[0] - MIN_Z_SCORE)
        if self._saved_thresholds is None:
            return margins, motion
        # The saved threshold decides, except across a short occlusion.
        saved_margins = 10 * (
            cosines - self._saved_thresholds.compute_thresholds(queries, templates)
        )
        margins += motion
        overrides = np.where(motion > 1, np.maximum(saved_margins, margins), saved_margins)
        return np.where(np.isnan(saved_margins), margins, overrides), np.zeros_like(motion)

    def _standardize(
        self, scores: Scores, cosines: Scores, rows: "_Side", columns: "_Side"
    ) -> Scores:
        """Standardize each row by its scores with the cohort of each column's camera."""
        result = np.empty_like(scores)
        for (camera, is_gray), indices in columns.indices_by_domain.items():
            baseline = self._baselines.get_statistics(camera, is_gray)
            result[:, indices] = baseline.standardize(cosines[:, indices])
            cohort = self._cohorts.get(camera)
            # A cohort this uniform may be one person under several ids.
            if cohort is None or baseline.standardize(cohort.mean_score) > 1:
                continue
            row_mask = rows.person_ids[:, None] != cohort.person_ids
            column_mask = (cohort.person_ids[:, None] != columns.person_ids[indices]).astype("f4")
            impostors = fisher_transform(rows.centered @ cohort.centered.T) * row_mask
            counts = row_mask @ column_mask
            means = impostors @ column_mask / np.maximum(counts, 1)
            squares = impostors**2 @ column_mask - counts * means**2
            variances = (squares + DEVIATION_PRIOR_COUNT * baseline.deviation**2) / (
                np.maximum(counts - 1, 0) + DEVIATION_PRIOR_COUNT
            )
            weight = counts**2 / (counts**2 + COHORT_PRIOR_COUNT**2)
            standardized = (scores[:, indices] - means) / np.sqrt(variances)
            result[:, indices] += weight * (standardized - result[:, indices])
        return result


class _Side:
    """The templates on one side of a score matrix, as arrays."""

    def __init__(self, templates: Sequence[Template], cohorts: dict[str | None, _Cohort]) -> None:
        self.embeddings = np.array([template.embedding for template in templates])
        self.person_ids = np.array([template.person_id for template in templates])
        self.cameras = np.array([template.camera for template in templates], object)
        self.indices_by_domain: dict[tuple[str | None, bool], list[int]] = defaultdict(list)
        for index, template in enumerate(templates):
            self.indices_by_domain[template.camera, template.is_gray].append(index)
        centered = self.embeddings.copy()
        for (camera, _), indices in self.indices_by_domain.items():
            if camera in cohorts:
                centered[indices] -= cohorts[camera].center
        self.centered = l2_normalize(centered)
        # Shape (N, 2, 7): the clock, frame index, edge flag and box of the two ends.
        self.endpoints = np.array(
            [
                [[e.clock, e.frame_index, e.is_near_edge, *e.box] for e in (t.first, t.last)]
                if isinstance(t, Tracklet)
                else [[np.nan] * 7] * 2
                for t in templates
            ]
        )


def _build_cohort(members: Sequence[Template]) -> _Cohort:
    embeddings = np.array([member.embedding for member in members])
    total, count = embeddings.sum(0), len(members)
    center = (total / (count + CENTERING_PRIOR_COUNT)).astype(np.float32)
    mean_score = (total @ total - count) / max(count * (count - 1), 1)
    person_ids = np.array([member.person_id for member in members])
    return _Cohort(person_ids, center, l2_normalize(embeddings - center), float(mean_score))


def _score_motion(left: _Side, right: _Side) -> Scores:
    """Return a bonus where one tracklet starts shortly after the other ended, and near it."""
    bonuses = np.zeros((len(left.endpoints), len(right.endpoints)), np.float32)
    for earlier, later, output in ((left, right, bonuses), (right, left, bonuses.T)):
        gaps = later.endpoints[:, 0, 0] - earlier.endpoints[:, 1, :1]
        # Without a missed frame, it was the tracker or a cut that separated the two.
        has_gap = later.endpoints[:, 0, 1] - earlier.endpoints[:, 1, 1:2] > 1
        has_exited = earlier.endpoints[:, 1, 2:3] > 0
        rows, columns = np.nonzero(has_gap & ~has_exited & (gaps < 4 * MOTION_TIME_CONSTANT))
        ends, starts = earlier.endpoints[rows, 1, 3:], later.endpoints[columns, 0, 3:]
        end_heights, start_heights = (np.maximum(b[:, 3] - b[:, 1], 1) for b in (ends, starts))
        offsets = (starts[:, :2] + starts[:, 2:] - ends[:, :2] - ends[:, 2:]) / 2
        gaps = np.abs(gaps[rows, columns])
        radii = (MOTION_RADIUS + MOTION_SPEED * gaps) * np.maximum(end_heights, start_heights)
        scales = np.log(start_heights / end_heights) / (0.4 + 0.1 * gaps)
        exponents = (offsets**2).sum(1) / radii**2 + scales**2 + gaps / MOTION_TIME_CONSTANT
        # An identical box is the same view, in which appearance suffices. It may also be a
        # turnstile, where one person follows another.
        output[rows, columns] = MOTION_BONUS * np.exp(-exponents) * (starts != ends).any(1)
    return bonuses
