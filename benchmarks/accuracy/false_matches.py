"""Calibrate thresholds on half of a data set's people, and count false matches in the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress

import numpy as np

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.evaluation.conditions import (
    CONDITIONS,
    Degradation,
    embed_degraded,
    simulate_night,
)
from cdpm.runtime.evaluation.decision_rule import ThresholdCalibration
from cdpm.runtime.evaluation.pair_scores import build_views, score_pairs
from cdpm.runtime.evaluation.samples import Sample
from cdpm.runtime.evaluation.scoring import EmbeddingCache, drop_empty_crops
from cdpm.runtime.evaluation.thresholds import calibrate_thresholds

FALSE_MATCH_RATE = 0.01
GALLERY_COUNT = 20
TEST_CONDITIONS: dict[str, Degradation] = {
    "grayscale": CONDITIONS["grayscale"],
    "dusk": partial(simulate_night, gain=0.7, noise_std=3.0, blur_radius=0.4),
}
"""Dusk lies between the conditions that are calibrated, so it tests the interpolation."""


def embed_conditions(
    embedder: Embedder, samples: Sequence[Sample]
) -> tuple[list[Sample], dict[str, np.ndarray]]:
    """Return the samples with content, and their embeddings in color and in each condition."""
    samples, color_embeddings = drop_empty_crops(samples, EmbeddingCache(embedder)(samples))
    return samples, {"color": color_embeddings} | {
        name: embed_degraded(embedder, samples, degrade)
        for name, degrade in (CONDITIONS | TEST_CONDITIONS).items()
    }


def measure_false_matches(
    embeddings: Mapping[str, np.ndarray],
    samples: Sequence[Sample],
    gallery_size: int,
    trial_count: int,
) -> dict[str, dict[str, float | None]]:
    """Return each kind of query's mean and worst false match rate, and its recall, in percent."""
    people = np.unique([sample.person for sample in samples], return_inverse=True)[1]
    generator, trials = np.random.default_rng(0), defaultdict(list)
    for _ in range(trial_count):
        is_calibrated = (generator.permutation(people.max() + 1) % 2 == 0)[people]
        calibration = calibrate_thresholds(
            embeddings["color"][is_calibrated],
            list(compress(samples, is_calibrated)),
            FALSE_MATCH_RATE,
            {name: embeddings[name][is_calibrated] for name in CONDITIONS},
        ).calibration
        for condition in ("color", *TEST_CONDITIONS):
            mask = ~is_calibrated & embeddings[condition].any(axis=1)
            trial_rates = _run_trial(
                calibration,
                embeddings[condition][mask],
                list(compress(samples, mask)),
                gallery_size,
            )
            for kind, rates in trial_rates.items():
                if condition == "color" or "across" not in kind:
                    trials[f"{condition} {kind}"].append(rates)
    return {
        name: _summarize_trials(100 * np.array(trial_rates)) for name, trial_rates in trials.items()
    }


def _run_trial(
    calibration: ThresholdCalibration,
    embeddings: np.ndarray,
    samples: Sequence[Sample],
    gallery_size: int,
) -> dict[str, tuple[float, float]]:
    """Return the false match rate and the recall, with every crop and track mean enrolled."""
    views = build_views(embeddings, samples)
    scores, generator = score_pairs(views), np.random.default_rng(0)
    person_count = scores.any_camera.shape[1]
    galleries = [generator.permutation(person_count)[:gallery_size] for _ in range(GALLERY_COUNT)]
    queries, trial_rates = views.embeddings[scores.view_indices], {}
    for suffix, impostor_scores in (
        ("", scores.any_camera),
        (" across cameras", scores.cross_camera),
    ):
        thresholds = calibration.compute_thresholds(queries, len(galleries[0]), bool(suffix))
        is_accepted = impostor_scores >= thresholds[:, None]
        false_match_rates = np.mean(
            [is_accepted[:, gallery].any(axis=1) for gallery in galleries], axis=0
        )
        # A known person must pass the threshold, and outscore every other person.
        is_true_match = scores.genuine >= np.fmax(
            thresholds, np.fmax.reduce(impostor_scores[:, galleries[0]], 1)
        )
        for kind, mask in (("crops", ~scores.is_mean), ("track means", scores.is_mean)):
            has_match = mask & ~np.isnan(scores.genuine)
            recall = is_true_match[has_match].mean() if has_match.any() else np.nan
            trial_rates[kind + suffix] = false_match_rates[mask].mean(), recall
    return trial_rates


def _summarize_trials(trial_rates: np.ndarray) -> dict[str, float | None]:
    false_matches, recalls = trial_rates.T
    return {
        "false_matches": float(false_matches.mean()),
        "worst_false_matches": float(false_matches.max()),
        "recall": None if np.isnan(recalls).all() else float(np.nanmean(recalls)),
    }
