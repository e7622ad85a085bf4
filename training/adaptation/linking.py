"""Deciding which tracks show the same person, from their appearance alone."""

from itertools import combinations

import numpy as np

from cdpm.runtime.linear_algebra import l2_normalize
from cdpm.training.adaptation.tracks import (
    Floats,
    Indices,
    TrackSet,
    average_by_index,
    renumber,
)

SWITCH_DEVIATIONS = 2.0
"""A track is cut where its two sides are no more alike than this many impostor deviations."""
CROSS_CAMERA_DEVIATIONS = 2.5
SAME_CAMERA_DEVIATIONS = 4.0
SAME_CAMERA_QUANTILE = 0.1
"""Most people pass a camera once, so there the nearest track is often a lookalike. Two tracks of
one camera must also be as alike as the two halves of a track are at this quantile."""
SAME_CAMERA_ROUNDS = 4
"""Each round can halve the number of tracks that one person is split over."""
MAX_DEVIATION_SAMPLES = 1000


def estimate_impostor_deviation(embeddings: Floats) -> float:
    """Return the standard deviation of cosines between different people's centred embeddings.

    It is read from the negative cosines, which the pairs of one person hardly reach.
    """
    sample = embeddings[:: 1 + len(embeddings) // MAX_DEVIATION_SAMPLES]
    cosines = sample @ sample.T
    return float(np.sqrt(np.square(np.minimum(cosines, 0)).sum() / max(1, (cosines < 0).sum())))


def split_identity_switches(tracks: TrackSet) -> TrackSet:
    """Cut each track wherever its appearance jumps to another person's."""
    min_cosine = SWITCH_DEVIATIONS * estimate_impostor_deviation(
        l2_normalize(tracks.centered_means)
    )
    is_start = np.zeros(len(tracks.embeddings), bool)
    pending = tracks.crop_ranges.copy()
    while pending:
        start, end = pending.pop()
        is_start[start] = True
        if end - start < 4:
            continue
        bias = tracks.camera_means[tracks.camera_indices[tracks.track_indices[start]]]
        sums = (tracks.embeddings[start:end] - bias).cumsum(0)
        before, after = sums[1:-2], sums[-1] - sums[1:-2]  # Each side has at least two crops.
        cosines = (l2_normalize(before) * l2_normalize(after)).sum(1)
        if cosines.min() < min_cosine:
            cut = start + 2 + int(cosines.argmin())
            pending += [(start, cut), (cut, end)]
    parents = tracks.track_indices[is_start]
    # The frame at which a track was cut is unknown, so its pieces overlap with nothing for certain.
    is_whole = np.bincount(parents)[parents] == 1
    return TrackSet(
        tracks.embeddings,
        is_start.cumsum() - 1,
        tracks.camera_indices[parents],
        np.where(is_whole[:, None], tracks.frame_spans[parents], np.nan),
    )


def link_tracks(tracks: TrackSet, projection: Floats) -> Indices:
    """Return a person index for each track, (T,), comparing them through the (D, D) `projection`.

    Tracks are linked when each is the other's nearest, and they are much more alike than impostors.
    """
    means = l2_normalize(tracks.centered_means @ projection)
    deviation = estimate_impostor_deviation(means)
    first_halves, second_halves = (l2_normalize(m @ projection) for m in tracks.centered_half_means)
    half_cosines = (first_halves * second_halves).sum(1)
    min_fragment_cosine = max(
        SAME_CAMERA_DEVIATIONS * deviation,
        np.quantile(half_cosines, SAME_CAMERA_QUANTILE) if len(half_cosines) else 1.0,
    )
    cameras = [
        np.flatnonzero(tracks.camera_indices == camera)
        for camera in range(len(tracks.camera_means))
    ]
    group_indices = np.empty(len(tracks), np.intp)
    group_count = 0
    for rows in cameras:
        groups = _merge_fragments(tracks, rows, means[rows], min_fragment_cosine)
        group_indices[rows] = group_count + groups
        group_count += int(groups.max()) + 1
    group_means = l2_normalize(average_by_index(means, group_indices))
    camera_groups = [np.unique(group_indices[rows]) for rows in cameras]
    links: list[tuple[float, int, int]] = []
    for first, second in combinations(camera_groups, 2):
        cosines = group_means[first] @ group_means[second].T
        rows, columns = _find_mutual_nearest(cosines, CROSS_CAMERA_DEVIATIONS * deviation)
        links += zip(cosines[rows, columns], first[rows], second[columns], strict=True)
    return renumber(_join_groups(camera_groups, links)[group_indices])


def _find_mutual_nearest(cosines: Floats, min_cosine: float) -> tuple[Indices, Indices]:
    rows, columns = np.arange(len(cosines)), cosines.argmax(1)
    is_link = (cosines.argmax(0)[columns] == rows) & (cosines[rows, columns] > min_cosine)
    return rows[is_link], columns[is_link]


def _merge_fragments(tracks: TrackSet, rows: Indices, means: Floats, min_cosine: float) -> Indices:
    """Return a group index for each of one camera's tracks. Overlapping tracks stay apart."""
    groups = np.arange(len(rows))
    overlapping_pairs = np.nonzero(tracks.find_overlaps(rows, rows))
    for _ in range(SAME_CAMERA_ROUNDS):
        group_means = l2_normalize(average_by_index(means, groups))
        cosines = group_means @ group_means.T
        np.fill_diagonal(cosines, -1)
        cosines[groups[overlapping_pairs[0]], groups[overlapping_pairs[1]]] = -1
        first, second = _find_mutual_nearest(cosines, min_cosine)
        if not len(first):
            break
        merged = np.arange(len(cosines))
        merged[first] = np.minimum(first, second)
        groups = renumber(merged)[groups]
    return groups


def _join_groups(camera_groups: list[Indices], links: list[tuple[float, int, int]]) -> Indices:
    """Apply the links, best first, but never so that a person has two groups in one camera."""
    members = {
        int(group): {camera: int(group)}
        for camera, groups in enumerate(camera_groups)
        for group in groups
    }
    people = np.arange(len(members))
    for _, first, second in sorted(links, reverse=True):
        target, source = people[first], people[second]
        if members[target].keys().isdisjoint(members[source]):
            people[list(members[source].values())] = target
            members[target] |= members.pop(source)
    return people
