"""From unlabelled tracks to a validated projection of the embeddings."""

from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from cdpm.runtime.errors import CdpmError
from cdpm.training.adaptation.linking import link_tracks, split_identity_switches
from cdpm.training.adaptation.projection import fit_nuisance_spectrum
from cdpm.training.adaptation.tracks import Floats, TrackSet
from cdpm.training.adaptation.validation import (
    HeldOutScores,
    compute_impostor_scores,
    score_projection,
)

MIN_PERSON_COUNT = 12
FOLD_COUNT = 3
SHRINKAGES = (16.0, 4.0, 1.0)
"""The candidates, from the gentlest to the strongest."""
MIN_GAIN = 0.1
"""In points of held-out mAP. A smaller gain does not justify a new fingerprint."""
FALSE_MATCH_RATE = 0.01
MIN_SIMULTANEOUS_PAIRS = 100


@dataclass(frozen=True)
class Adaptation:
    projection: Floats | None
    """(D, D), to apply to a unit embedding. `None` if no candidate beat the parent model."""
    before: HeldOutScores
    after: HeldOutScores
    """Of the best candidate, even if that was rejected."""
    threshold: float
    """The cosine that `FALSE_MATCH_RATE` of the pairs of different people's track means exceed."""
    impostor_pair_count: int
    impostors_are_simultaneous: bool
    """Whether those pairs were on screen together. Otherwise they were merely left unlinked."""
    switch_count: int
    person_count: int
    cross_camera_person_count: int


def adapt_to_tracks(original_tracks: TrackSet) -> Adaptation:
    """Fit a projection to all tracks, at the strength that does best under cross-validation."""
    tracks = split_identity_switches(original_tracks)
    identity = np.eye(tracks.embeddings.shape[1], dtype=np.float32)
    reference_people = link_tracks(tracks, identity)
    if (person_count := int(reference_people.max()) + 1) < MIN_PERSON_COUNT:
        raise CdpmError(
            f"The {len(original_tracks)} tracks seem to show only {person_count} different people, "
            f"and adaptation needs at least {MIN_PERSON_COUNT}. Record for longer."
        )
    fold_indices = np.random.default_rng(0).permutation(person_count)[reference_people] % FOLD_COUNT
    fold_projections, fold_scores = [], []
    for fold in tqdm(range(FOLD_COUNT), "validating", leave=False, delay=1):
        is_held_out = fold_indices == fold
        spectrum, _ = fit_nuisance_spectrum(tracks.select(~is_held_out))
        projections = [identity, *map(spectrum.create_projection, SHRINKAGES)]
        held_out = tracks.select(is_held_out), reference_people[is_held_out]
        fold_scores.append([score_projection(*held_out, matrix) for matrix in projections])
        fold_projections.append(projections)
    before, *candidates = map(HeldOutScores.average, zip(*fold_scores, strict=True))
    if before.mean is None:
        raise CdpmError(
            "No track has two crops or a match in another camera, so an adaptation cannot be "
            "checked. Save several crops of each track."
        )
    best = int(np.argmax([scores.mean or 0.0 for scores in candidates]))
    is_better = (candidates[best].mean or 0.0) >= before.mean + MIN_GAIN

    spectrum, people = fit_nuisance_spectrum(tracks)
    impostor_scores = [
        compute_impostor_scores(
            tracks.select(fold_indices == fold),
            people[fold_indices == fold],
            projections[best + 1 if is_better else 0],
        )
        for fold, projections in enumerate(fold_projections)
    ]
    simultaneous, unlinked = map(np.concatenate, zip(*impostor_scores, strict=True))
    has_simultaneous = len(simultaneous) >= MIN_SIMULTANEOUS_PAIRS
    impostors = simultaneous if has_simultaneous else unlinked
    camera_counts = np.bincount(np.unique(np.stack([people, tracks.camera_indices]), axis=1)[0])
    return Adaptation(
        projection=spectrum.create_projection(SHRINKAGES[best]) if is_better else None,
        before=before,
        after=candidates[best],
        threshold=float(np.quantile(impostors, 1 - FALSE_MATCH_RATE, method="higher")),
        impostor_pair_count=len(impostors),
        impostors_are_simultaneous=has_simultaneous,
        switch_count=len(tracks) - len(original_tracks),
        person_count=len(camera_counts),
        cross_camera_person_count=int((camera_counts > 1).sum()),
    )
