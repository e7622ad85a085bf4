"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), in memory linear in the number of crops.

Equation numbers are the paper's. Each crop's k-reciprocal feature is a sparse vector: a pair of
sorted crop indices and their weights.
"""

from collections.abc import Iterator

import numpy as np

from cdpm.runtime.evaluation.metrics import iterate_similarity_blocks

SparseVector = tuple[np.ndarray, np.ndarray]


def rerank_similarities(
    embeddings: np.ndarray,
    query_indices: np.ndarray,
    gallery_indices: np.ndarray,
    k1: int = 20,
    k2: int = 6,
    original_weight: float = 0.3,
) -> Iterator[np.ndarray]:
    """Yield each query's negated final distances to the gallery (equation 12).

    `embeddings` has one (D,) unit row for each distinct crop. `original_weight` is lambda.
    """
    neighbors, max_distances = _find_neighbors(embeddings, max(k1 + 1, k2))
    features = _encode_features(embeddings, neighbors[:, : k1 + 1], max_distances)
    features = [_average_features([features[i] for i in row[:k2]]) for row in neighbors]
    jaccard_rows = _iterate_jaccard_distances(
        [features[i] for i in query_indices], [features[i] for i in gallery_indices], len(features)
    )
    blocks = iterate_similarity_blocks(embeddings[query_indices], embeddings[gallery_indices])
    similarity_rows = (row for block in blocks for row in block)
    for index, jaccard_distances, similarities in zip(
        query_indices, jaccard_rows, similarity_rows, strict=True
    ):
        original_distances = (1 - similarities) / max_distances[index]
        yield -((1 - original_weight) * jaccard_distances + original_weight * original_distances)


def _find_neighbors(embeddings: np.ndarray, neighbor_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each crop's nearest crops, itself first, and its largest cosine distance."""
    neighbor_count = min(neighbor_count, len(embeddings))
    neighbors: list[np.ndarray] = []
    max_distances = []
    for block in iterate_similarity_blocks(embeddings, embeddings):
        max_distances.append(1 - block.min(axis=1))
        for similarities in block:
            similarities[len(neighbors)] = np.inf
            cutoff = np.partition(similarities, -neighbor_count)[-neighbor_count]
            candidates = np.flatnonzero(similarities >= cutoff)
            neighbors.append(
                candidates[np.argsort(-similarities[candidates], kind="stable")[:neighbor_count]]
            )
    return np.stack(neighbors), np.concatenate(max_distances).clip(min=1e-6)


def _find_reciprocal_sets(neighbors: np.ndarray) -> list[set[int]]:
    """Return each crop's neighbors that also have it as a neighbor (equation 3)."""
    return [
        set(row[(neighbors[row] == index).any(axis=1)].tolist())
        for index, row in enumerate(neighbors)
    ]


def _encode_features(
    embeddings: np.ndarray, neighbors: np.ndarray, max_distances: np.ndarray
) -> list[SparseVector]:
    """Expand each reciprocal set (equation 4), and weight it by distance (equation 7)."""
    half_sets = _find_reciprocal_sets(neighbors[:, : round((neighbors.shape[1] - 1) / 2) + 1])
    features = []
    for index, reciprocal_set in enumerate(_find_reciprocal_sets(neighbors)):
        additions = [
            half_sets[member]
            for member in reciprocal_set
            if 3 * len(half_sets[member] & reciprocal_set) > 2 * len(half_sets[member])
        ]
        members = np.array(sorted(reciprocal_set.union(*additions)))
        weights = np.exp((embeddings[members] @ embeddings[index] - 1) / max_distances[index])
        features.append((members, weights / weights.sum()))
    return features


def _average_features(features: list[SparseVector]) -> SparseVector:
    """Return the mean of `features`: local query expansion (equation 11)."""
    members, weights = map(np.concatenate, zip(*features, strict=True))
    unique_members, positions = np.unique(members, return_inverse=True)
    return unique_members, np.bincount(positions, weights) / len(features)


def _iterate_jaccard_distances(
    query_features: list[SparseVector], gallery_features: list[SparseVector], crop_count: int
) -> Iterator[np.ndarray]:
    """Yield each query's Jaccard distances to the gallery (equation 10), by an inverted index."""
    members, weights = map(np.concatenate, zip(*gallery_features, strict=True))
    posting_indices = np.repeat(
        np.arange(len(gallery_features)), [len(m) for m, _ in gallery_features]
    )
    order = np.argsort(members)
    posting_indices, weights = posting_indices[order], weights[order]
    offsets = np.searchsorted(members[order], np.arange(crop_count + 1))
    for query_members, query_weights in query_features:
        starts = offsets[query_members]
        lengths = offsets[query_members + 1] - starts
        postings = np.repeat(starts - lengths.cumsum() + lengths, lengths)
        postings += np.arange(len(postings))
        minima = np.minimum(weights[postings], np.repeat(query_weights, lengths))
        intersection = np.bincount(posting_indices[postings], minima, len(gallery_features))
        # Each feature sums to 1, so the sum of maxima is 2 minus the sum of minima.
        yield 1 - intersection / (2 - intersection)
