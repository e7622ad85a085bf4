import numpy as np
import pytest

from cdpm import CdpmError
from cdpm.runtime.gallery.mapping import chain_mappings, fit_embedding_mapping, map_embeddings


def draw_matrix(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_mapping_recovers_linear_relation_on_held_out_rows():
    parent_embeddings = draw_matrix(0, 300, 24)
    expected = map_embeddings(parent_embeddings, draw_matrix(1, 24, 16))
    noisy_embeddings = expected + 0.05 * draw_matrix(2, 300, 16)
    noisy_embeddings[:20] = 0
    mapping = fit_embedding_mapping(parent_embeddings[:200], noisy_embeddings[:200])
    assert (mapping.shape, mapping.dtype) == ((24, 16), np.float32)
    assert (map_embeddings(parent_embeddings[200:], mapping) * expected[200:]).sum(1).mean() > 0.98


def test_mapping_of_fine_tuned_model_keeps_directions_that_the_samples_do_not_span():
    parent_embeddings = map_embeddings(draw_matrix(0, 60, 64), np.eye(64))
    expected = map_embeddings(parent_embeddings, np.eye(64) + 0.02 * draw_matrix(1, 64, 64))
    mapping = fit_embedding_mapping(parent_embeddings[:10], expected[:10])
    assert (map_embeddings(parent_embeddings[10:], mapping) * expected[10:]).sum(1).min() > 0.95


def test_chained_mapping_equals_two_mappings_in_sequence():
    embeddings, first_mapping, second_mapping = (
        draw_matrix(0, 5, 6),
        draw_matrix(1, 6, 7),
        draw_matrix(2, 7, 4),
    )
    mappings = chain_mappings("parent", second_mapping, {"grandparent": first_mapping})
    assert mappings["parent"] is second_mapping
    assert map_embeddings(embeddings, mappings["grandparent"]) == pytest.approx(
        map_embeddings(map_embeddings(embeddings, first_mapping), second_mapping), abs=1e-5
    )


@pytest.mark.parametrize(
    ("parent_embeddings", "cause"),
    [(np.ones((4, 3)), "same N"), (np.zeros((5, 3)), "0 non-zero"), ([[np.nan]] * 5, "finite")],
)
def test_fit_rejects_invalid_embeddings(parent_embeddings, cause):
    with pytest.raises(CdpmError, match=cause):
        fit_embedding_mapping(parent_embeddings, np.ones((5, 3)))
