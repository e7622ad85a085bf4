import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cdpm.runtime.evaluation.metrics import compute_scores, score_rankings
from cdpm.runtime.evaluation.reranking import rerank_similarities
from tests.runtime.evaluation.helpers import create_clusters, create_samples, normalize_rows


def rerank_densely(embeddings, k1, k2, original_weight):
    """The paper's equations on full matrices."""
    distances = 1 - embeddings.astype(float) @ embeddings.T
    distances /= distances.max(axis=1, keepdims=True)
    order = distances.argsort(axis=1)
    ranks = order.argsort(axis=1)
    reciprocal_mask, half_mask = ((ranks <= k) & (k >= ranks.T) for k in (k1, round(k1 / 2)))
    is_added = reciprocal_mask & (
        3 * (reciprocal_mask.astype(int) @ half_mask.T) > 2 * half_mask.sum(axis=1)
    )
    features = np.exp(-distances) * (reciprocal_mask | (is_added @ half_mask))
    features = (features / features.sum(axis=1, keepdims=True))[order[:, :k2]].mean(axis=1)
    pairs = features[:, None], features[None]
    jaccard = 1 - np.minimum(*pairs).sum(axis=2) / np.maximum(*pairs).sum(axis=2)
    return (1 - original_weight) * jaccard + original_weight * distances


@settings(max_examples=20)
@given(st.integers(3, 60), st.integers(1, 20), st.integers(1, 6), st.integers(0, 99))
def test_sparse_reranking_equals_the_dense_equations(crop_count, k1, k2, seed):
    embeddings = create_clusters(np.arange(crop_count) // 5, 0.8, seed)
    query, gallery = np.split(np.arange(crop_count), [crop_count // 3])
    actual = np.stack(list(rerank_similarities(embeddings, query, gallery, k1, k2, 0.3)))
    expected = rerank_densely(embeddings, k1, k2, 0.3)[np.ix_(query, gallery)]
    assert -actual == pytest.approx(expected, abs=1e-5)


def test_reranking_raises_map_on_clusters():
    people = np.arange(600) % 30
    embeddings, samples = create_clusters(people, 1.2, 1), create_samples(people, np.arange(600))
    baseline_scores = compute_scores(embeddings[:60], samples[:60], embeddings[60:], samples[60:])
    rows = rerank_similarities(embeddings, np.arange(60), np.arange(60, 600))
    assert score_rankings(rows, samples[:60], samples[60:]).map > baseline_scores.map + 10


def test_identical_and_zero_embeddings_give_finite_distances():
    embeddings = np.concatenate([normalize_rows(np.ones((40, 4))), np.zeros((2, 4), np.float32)])
    assert np.isfinite(list(rerank_similarities(embeddings, np.arange(42), np.arange(42)))).all()
