"""A tracklet is the part of a tracker's track that shows one person."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdpm.runtime.tracking.impostors import ImpostorStatistics

Embedding = NDArray[np.float32]

MIN_SAMPLE_INTERVAL = 0.06
MAX_SAMPLE_INTERVAL = 0.5
"""Seconds between a tracklet's samples: the interval grows with the sample count."""
INTERVAL_GROWTH = 1.5
MIN_RELATIVE_QUALITY = 0.4
"""A view is skipped if its quality is below this fraction of the tracklet's mean."""
DISCONTINUITY_THRESHOLD = 0.5
OUTLIER_DROP = 4.0
MIN_OUTLIER_Z_SCORE = 1.2
MAX_OUTLIER_Z_SCORE = 3.2
"""A sample is an outlier `OUTLIER_DROP` below the tracklet's usual z-score, within these bounds."""
OUTLIERS_PER_CUT = 2
MAX_CROP_COUNT = 8
FULL_QUALITY_HEIGHT = 128


class Observation(NamedTuple):
    """One box of a track."""

    frame_index: int
    """The number of earlier updates from the same camera."""
    clock: float
    """The camera's monotonic time in seconds."""
    timestamp: float
    box: list[int]
    is_near_edge: bool
    """Whether the box is within a third of its width of the frame's left or right edge."""
    occlusion: float
    """The fraction of the box that nearer boxes cover."""


class Sample(NamedTuple):
    """An observation that was embedded."""

    observation: Observation
    embedding: Embedding
    quality: float
    crop: NDArray[np.uint8] | None


class Boundary(NamedTuple):
    """Two consecutive observations between which the tracker may have switched person."""

    discontinuity: float
    before: Observation
    after: Observation


@dataclass(eq=False, slots=True)
class Template:
    """One appearance of a person: a tracklet's mean embedding, or a gallery entry."""

    camera: str | None
    embedding: Embedding
    """A unit vector, or empty before a tracklet's first sample."""
    weight: float = 1.0
    person_id: int = -1
    entry_id: int | None = None
    is_gray: bool = False


@dataclass(eq=False, slots=True, kw_only=True)
class Tracklet(Template):
    track_id: object
    first: Observation
    last: Observation
    sample_count: int = 0
    best_samples: list[Sample] = field(default_factory=list)
    """The samples with the highest quality that have a crop, best first."""
    is_founder: bool = False
    """Whether `person_id` was allocated for this tracklet."""
    is_open: bool = True
    outliers: list[Sample] = field(default_factory=list)
    """The latest samples, if they do not match `embedding`."""
    _boundary: Boundary | None = None
    _sample_clock: float = -np.inf
    _sum_norm: float = 0.0
    _usual_score: float = 0.0
    _scored_count: int = 0

    @classmethod
    def start(cls, camera: str | None, track_id: object, first: Observation) -> "Tracklet":
        return cls(camera, np.empty(0, np.float32), 0.0, track_id=track_id, first=first, last=first)

    def observe(self, observation: Observation) -> None:
        """Extend the tracklet, and remember the most likely point of an identity switch."""
        if not self.outliers:
            missed_count = observation.frame_index - self.last.frame_index - 1
            is_delayed = observation.clock - self.last.clock > 2 * MAX_SAMPLE_INTERVAL
            discontinuity = (
                1 - compute_iou(self.last.box, observation.box) + observation.occlusion / 2
            )
            discontinuity += min(missed_count / 5, 1) + is_delayed
            if self._boundary is None or discontinuity >= self._boundary.discontinuity:
                self._boundary = Boundary(discontinuity, self.last, observation)
        self.last = observation

    def request_sample(self) -> None:
        self._sample_clock = -np.inf

    def needs_sample(self, quality: float) -> bool:
        """Return whether the latest observation, a view of `quality`, is worth embedding."""
        elapsed = self.last.clock - self._sample_clock
        if elapsed < MIN_SAMPLE_INTERVAL or not quality:
            return False
        mean_quality = self.weight / max(self.sample_count, 1)
        if quality < MIN_RELATIVE_QUALITY * mean_quality:
            return elapsed > 4 * MAX_SAMPLE_INTERVAL
        is_uncertain = self._boundary and self._boundary.discontinuity > DISCONTINUITY_THRESHOLD
        if self.outliers or (is_uncertain and elapsed > MAX_SAMPLE_INTERVAL / 2):
            return True
        exponent = min(max(self.sample_count - 2, 0), 16)
        return elapsed >= min(MIN_SAMPLE_INTERVAL * INTERVAL_GROWTH**exponent, MAX_SAMPLE_INTERVAL)

    def keeps(self, quality: float) -> bool:
        """Return whether a sample of `quality` could enter `best_samples`."""
        is_full = len(self.best_samples) == MAX_CROP_COUNT
        return bool(self.outliers) or not is_full or quality > self.best_samples[-1].quality

    def add_sample(self, sample: Sample, impostors: ImpostorStatistics) -> None:
        """Add `sample` to the mean embedding, or to `outliers` if it shows someone else."""
        self._sample_clock = sample.observation.clock
        if not sample.embedding.any():
            return
        if self.sample_count:
            score = float(sample.embedding @ self.embedding)
            if self._is_outlier(score, impostors):
                self.outliers.append(sample)
                return
            self._usual_score += (score - self._usual_score) / min(self._scored_count + 1, 4)
            self._scored_count += 1
        self.outliers, self._boundary = [], None
        self._accumulate(sample)

    @property
    def has_switched(self) -> bool:
        return len(self.outliers) >= OUTLIERS_PER_CUT

    def cut(self) -> "Tracklet":
        """End this tracklet at its most likely switch, and return one for the remainder."""
        assert self._boundary is not None
        remainder = Tracklet.start(self.camera, self.track_id, self._boundary.after)
        remainder.last, self.last = self.last, self._boundary.before
        remainder.is_gray, remainder._sample_clock = self.is_gray, self._sample_clock
        for sample in self.outliers:
            remainder._accumulate(sample)
        self.outliers, self._boundary = [], None
        return remainder

    def _is_outlier(self, score: float, impostors: ImpostorStatistics) -> bool:
        z_score, usual_z_score = impostors.standardize([score, self._usual_score]).tolist()
        if not self._scored_count:
            return bool(z_score < MIN_OUTLIER_Z_SCORE)
        threshold = np.clip(usual_z_score - OUTLIER_DROP, MIN_OUTLIER_Z_SCORE, MAX_OUTLIER_Z_SCORE)
        # Among people in uniform, even the tracklet's usual score may be below that.
        return bool(z_score < min(threshold, usual_z_score - 0.5))

    def _accumulate(self, sample: Sample) -> None:
        total = sample.quality * sample.embedding
        if self.sample_count:
            total += self._sum_norm * self.embedding
        self._sum_norm = float(np.linalg.norm(total))
        self.embedding = total / self._sum_norm
        self.weight += sample.quality
        self.sample_count += 1
        if sample.crop is not None:
            self.best_samples.append(sample)
            self.best_samples.sort(key=lambda retained: -retained.quality)
            del self.best_samples[MAX_CROP_COUNT:]


def are_simultaneous(first: Template, second: Template) -> bool:
    """Return whether two tracklets overlap in time on one camera, and so show two people."""
    return (
        isinstance(first, Tracklet)
        and isinstance(second, Tracklet)
        and first.camera == second.camera
        and first.first.frame_index <= second.last.frame_index
        and second.first.frame_index <= first.last.frame_index
    )


def compute_iou(first: list[int], second: list[int]) -> float:
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    intersection = max(width, 0) * max(height, 0)
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return intersection / max(areas - intersection, 1)


def assess_views(
    boxes: NDArray[np.intp], frame_width: int
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.bool_]]:
    """Return the quality (0 to 1), occluded fraction and edge flag of (N, 4) clipped `boxes`."""
    sizes = (boxes[:, 2:] - boxes[:, :2]).clip(0)
    overlaps = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(
        boxes[:, None, :2], boxes[:, :2]
    )
    intersections = overlaps.clip(0).prod(2)
    np.fill_diagonal(intersections, 0)
    # Lower feet are nearer. A box at a similar depth counts as half, and one behind as a tenth.
    depths = (boxes[:, 3] - boxes[:, 3:]) / np.maximum(sizes[:, 1:], 1)
    covered = (intersections * (0.5 + 10 * depths).clip(0.1, 1)).sum(1)
    occlusions = np.minimum(covered / np.maximum(sizes.prod(1), 1), 1)
    edge_distances = np.minimum(boxes[:, 0], frame_width - boxes[:, 2])
    width_fractions = np.minimum(3 * sizes[:, 0] / np.maximum(sizes[:, 1], 1), 1)
    qualities = (
        np.sqrt(np.minimum(sizes[:, 1] / FULL_QUALITY_HEIGHT, 1))
        * np.maximum(1 - occlusions, 0.2) ** 2
        * np.where(
            edge_distances <= frame_width / 200, 0.7 * width_fractions**2, width_fractions > 0
        )
    )
    return qualities, occlusions, edge_distances < sizes[:, 0] / 3
