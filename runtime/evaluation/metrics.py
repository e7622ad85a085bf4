"""CMC and mAP, under the Market-1501 protocol."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.samples import Sample

MAX_RANK = 50
MAX_BLOCK_SCORES = 1 << 24
"""Bounds the score matrix in memory, which would otherwise grow with queries times gallery."""


class Protocol(Enum):
    """Which gallery crops of the query's own person are ignored."""

    CROSS_CAMERA = "cross-camera"
    """All but those that are known to come from another camera."""
    SINGLE_CAMERA = "single-camera"
    """Only the query's own file, because no person appears in two cameras."""

    @classmethod
    def select(cls, query: Sequence[Sample], gallery: Sequence[Sample]) -> "Protocol":
        cameras = defaultdict(set)
        for sample in gallery:
            cameras[sample.person].add(sample.camera)
        has_other_camera = any(s.camera and cameras[s.person] - {s.camera, ""} for s in query)
        return cls.CROSS_CAMERA if has_other_camera else cls.SINGLE_CAMERA

    def is_valid_match(self, match: Sample, query: Sample) -> bool:
        if self is Protocol.CROSS_CAMERA:
            return bool(query.camera) and match.camera not in (query.camera, "")
        return match.path != query.path


@dataclass(frozen=True)
class Scores:
    cmc: np.ndarray
    """Percent of queries with a match among the first 1, 2, ... `MAX_RANK` results."""
    map: float
    query_count: int
    """Queries without a valid match in the gallery are not scored or counted."""
    protocol: str


def iterate_similarity_blocks(queries: np.ndarray, gallery: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of `queries @ gallery.T`, in blocks of at most `MAX_BLOCK_SCORES` values."""
    row_count = max(1, MAX_BLOCK_SCORES // max(1, len(gallery)))
    for start in range(0, len(queries), row_count):
        yield queries[start : start + row_count] @ gallery.T


def compute_scores(
    query_embeddings: np.ndarray,
    query: Sequence[Sample],
    gallery_embeddings: np.ndarray,
    gallery: Sequence[Sample],
) -> Scores:
    """Score the ranking of `gallery` by dot product, for each sample of `query`."""
    blocks = iterate_similarity_blocks(query_embeddings, gallery_embeddings)
    return score_rankings((row for block in blocks for row in block), query, gallery)


def score_rankings(
    similarity_rows: Iterable[np.ndarray], query: Sequence[Sample], gallery: Sequence[Sample]
) -> Scores:
    """Score one row of similarities to `gallery` for each query, and overwrite the rows.

    An impostor that ties with a match ranks first.
    """
    indices_by_person = defaultdict(list)
    for index, sample in enumerate(gallery):
        indices_by_person[sample.person].append(index)
    protocol = Protocol.select(query, gallery)
    first_match_ranks, average_precisions = [], []
    for sample, similarities in zip(query, similarity_rows, strict=True):
        same_person_indices = indices_by_person[sample.person]
        match_indices = [
            i for i in same_person_indices if protocol.is_valid_match(gallery[i], sample)
        ]
        if not match_indices:
            continue
        match_scores = np.sort(similarities[match_indices])[::-1]
        similarities[same_person_indices] = -np.inf
        impostor_scores = np.sort(similarities[similarities >= match_scores[-1]])
        preceding_impostor_counts = len(impostor_scores) - np.searchsorted(
            impostor_scores, match_scores
        )
        match_counts = np.arange(1, len(match_scores) + 1)
        first_match_ranks.append(preceding_impostor_counts[0])
        average_precisions.append(
            (match_counts / (match_counts + preceding_impostor_counts)).mean()
        )
    if not first_match_ranks:
        raise CdpmError(
            "No query's person has another crop in the gallery, so nothing can be scored. "
            "Give at least two different crops of each person."
        )
    query_count = len(first_match_ranks)
    cmc = 100 * np.bincount(first_match_ranks, minlength=MAX_RANK)[:MAX_RANK].cumsum() / query_count
    return Scores(cmc, 100 * float(np.mean(average_precisions)), query_count, protocol.value)
