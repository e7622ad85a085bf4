"""Calibrating the thresholds that give a false match rate, for each number of enrolled people.

Every person is enrolled with all of their crops and track means, and the crops and the means each
query the other people. So the rate is an upper bound for whichever of those a user compares.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.conditions import CONDITIONS, embed_degraded
from cdpm.runtime.evaluation.decision_rule import (
    CameraThresholds,
    ConditionRule,
    ThresholdCalibration,
)
from cdpm.runtime.evaluation.leakage import exclude_people, find_copies, find_trained_people
from cdpm.runtime.evaluation.pair_scores import PairScores, build_views, score_pairs
from cdpm.runtime.evaluation.samples import Dataset, Sample, select_evenly_spaced_indices
from cdpm.runtime.evaluation.scoring import EmbeddingCache, drop_empty_crops
from cdpm.runtime.evaluation.tail_estimation import estimate_upper_quantiles

MIN_PERSON_COUNT = 10
MAX_PERSON_COUNT = 1000
MAX_CROPS_PER_TRACK = 64
MAX_DEGRADED_CROPS = 4000
MAX_USEFUL_MISS_RATE = 0.9
GALLERY_SIZES = 1 << np.arange(25)
CROSS_CAMERA_RATE_FRACTION = 0.5
"""The lower cross-camera threshold adds false matches, so it gets only this part of the rate."""
PROBE_SHRINKAGE = 3.0
PROBE_RAMP = (0.3, 0.7)
"""Where a probe's output rises from 0 to 1, between the means of its two classes."""


@dataclass(frozen=True)
class CalibrationResult:
    calibration: ThresholdCalibration
    scores: PairScores
    """Of the crops in color."""
    crop_count: int
    person_count: int


def select_calibration_samples(
    embedder: Embedder, dataset: Dataset, max_person_count: int = MAX_PERSON_COUNT
) -> list[Sample]:
    """Return distinct crops of identified people whom the model did not train on, up to limits."""
    samples = exclude_people(dataset.all_samples, find_trained_people(embedder, dataset))
    people = list(dict.fromkeys(sample.person for sample in samples if not sample.is_distractor))
    selected_people = {
        people[i] for i in select_evenly_spaced_indices(len(people), max_person_count)
    }
    tracks = defaultdict(list)
    for sample in samples:
        if sample.person in selected_people:
            tracks[sample.person, sample.camera].append(sample)
    samples = [
        track[index]
        for track in tracks.values()
        for index in select_evenly_spaced_indices(len(track), MAX_CROPS_PER_TRACK)
    ]
    copy_paths = find_copies(samples)
    return [sample for sample in samples if sample.path not in copy_paths]


def calibrate_model(
    embedder: Embedder, samples: Sequence[Sample], false_match_rate: float
) -> CalibrationResult:
    """Embed `samples` in color and in each of `CONDITIONS`, and calibrate on them."""
    _check_sample_counts(samples)
    samples, embeddings = drop_empty_crops(samples, EmbeddingCache(embedder)(samples))
    # Whole people are subsampled, so that their track means keep every crop.
    people = list(dict.fromkeys(sample.person for sample in samples))
    person_count = max(5 * MIN_PERSON_COUNT, len(people) * MAX_DEGRADED_CROPS // len(samples))
    selected_people = {
        people[index] for index in select_evenly_spaced_indices(len(people), person_count)
    }
    mask = np.array([sample.person in selected_people for sample in samples])
    degraded_embeddings = {name: np.zeros_like(embeddings) for name in CONDITIONS}
    for name, degrade in CONDITIONS.items():
        degraded_embeddings[name][mask] = embed_degraded(
            embedder, list(compress(samples, mask)), degrade
        )
    return calibrate_thresholds(embeddings, samples, false_match_rate, degraded_embeddings)


def calibrate_thresholds(
    embeddings: np.ndarray,
    samples: Sequence[Sample],
    false_match_rate: float,
    degraded_embeddings: Mapping[str, np.ndarray] | None = None,
) -> CalibrationResult:
    """Calibrate on (N, D) unit `embeddings` of `samples`.

    `degraded_embeddings` has the same rows for each condition, mildest first. Zero rows are unused.
    """
    _check_sample_counts(samples)
    scores = score_pairs(build_views(embeddings, samples))
    thresholds = _estimate_thresholds(scores, false_match_rate)
    conditions, milder_embeddings = {}, embeddings
    for name, condition_embeddings in (degraded_embeddings or {}).items():
        mask = condition_embeddings.any(axis=1)
        degraded_samples = list(compress(samples, mask))
        if len({sample.person for sample in degraded_samples}) >= MIN_PERSON_COUNT:
            degraded_scores = score_pairs(build_views(condition_embeddings[mask], degraded_samples))
            conditions[name] = ConditionRule(
                _estimate_thresholds(degraded_scores, false_match_rate),
                *_fit_probe(milder_embeddings, condition_embeddings[mask]),
            )
            milder_embeddings = np.concatenate([milder_embeddings, condition_embeddings[mask]])
    max_useful_size = _find_max_useful_size(scores, thresholds)
    calibration = ThresholdCalibration(thresholds, conditions, max_useful_size)
    return CalibrationResult(calibration, scores, len(samples), scores.any_camera.shape[1])


def _check_sample_counts(samples: Sequence[Sample]) -> None:
    crop_counts = Counter(sample.person for sample in samples)
    repeated_count = sum(crop_count > 1 for crop_count in crop_counts.values())
    if len(crop_counts) < MIN_PERSON_COUNT or repeated_count < MIN_PERSON_COUNT // 2:
        raise CdpmError(
            f"The data has {len(crop_counts)} people, {repeated_count} of them with several "
            f"different crops. Calibration requires at least {MIN_PERSON_COUNT} people, "
            f"{MIN_PERSON_COUNT // 2} with several crops; 100 are recommended."
        )


def _estimate_thresholds(scores: PairScores, false_match_rate: float) -> CameraThresholds:
    # An impostor has one chance for each enrolled person.
    pair_rates = -np.expm1(np.log1p(-false_match_rate) / GALLERY_SIZES)

    def estimate_camera_thresholds(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        people, impostor_scores = scores.people[mask], scores.any_camera[mask]
        # The highest risk is a gallery in which everyone was enrolled by the query's own camera.
        same_camera_scores = np.where(scores.shares_camera[mask], impostor_scores, np.nan)
        any_camera = estimate_upper_quantiles(same_camera_scores, people, pair_rates)
        if any_camera is None:
            any_camera = estimate_upper_quantiles(impostor_scores, people, pair_rates)
        if any_camera is None:  # Too few people have a mean; the other kind of query decides.
            any_camera = np.full(len(pair_rates), -1.0)
        cross_rates = CROSS_CAMERA_RATE_FRACTION * pair_rates
        cross_camera = estimate_upper_quantiles(scores.cross_camera[mask], people, cross_rates)
        return any_camera, any_camera if cross_camera is None else cross_camera

    any_camera, cross_camera = np.maximum(
        estimate_camera_thresholds(scores.is_mean), estimate_camera_thresholds(~scores.is_mean)
    )
    any_table, cross_table = (
        tuple(zip(GALLERY_SIZES.tolist(), thresholds.tolist(), strict=True))
        for thresholds in (any_camera, np.minimum(cross_camera, any_camera))
    )
    return CameraThresholds(any_table, cross_table)


def _find_max_useful_size(scores: PairScores, thresholds: CameraThresholds) -> int:
    """Return the largest gallery in which the miss rate is at most `MAX_USEFUL_MISS_RATE`."""
    genuine_groups = [
        scores.genuine[mask & ~np.isnan(scores.genuine)]
        for mask in (scores.is_mean, ~scores.is_mean)
    ]
    genuine_quantile = max(np.quantile(g, MAX_USEFUL_MISS_RATE) for g in genuine_groups if len(g))
    sizes, values = zip(*thresholds.any_camera, strict=True)
    return int(2 ** np.interp(genuine_quantile, values, np.log2(sizes), left=-1))


def _fit_probe(negatives: np.ndarray, positives: np.ndarray) -> tuple[tuple[float, ...], float]:
    """Return the weights and bias of a function that is <= 0 on `negatives`, >= 1 on `positives`.

    It is Fisher's linear discriminant, with strong shrinkage so that it holds for new people.
    """
    covariance = np.cov(negatives, rowvar=False) + np.cov(positives, rowvar=False)
    shrinkage = PROBE_SHRINKAGE * np.trace(covariance) / len(covariance) + 1e-9
    negative_mean, positive_mean = negatives.mean(axis=0), positives.mean(axis=0)
    direction = np.linalg.solve(
        covariance + shrinkage * np.eye(len(covariance)), positive_mean - negative_mean
    )
    separation = float((positive_mean - negative_mean) @ direction)
    if separation**2 <= direction @ covariance @ direction:
        # The classes overlap, so treat every query as positive.
        return (0.0,) * len(direction), 1.0
    start, stop = (float(negative_mean @ direction) + f * separation for f in PROBE_RAMP)
    return tuple((direction / (stop - start)).round(5).tolist()), -start / (stop - start)
