import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import ThreadpoolController

from cdpm.runtime.gallery import flat_index
from tests.runtime.gallery.helpers import draw_embeddings


@given(st.integers(1, 900), st.integers(1, 200), st.integers(0, 9), st.booleans(), st.booleans())
def test_search_equals_stable_sort_after_removal(entry_count, k, seed, is_masked, per_person):
    # Multiples of a quarter give exact scores, and many ties.
    rows = np.random.default_rng(seed).integers(-1, 2, (entry_count + 3, 8)).astype("f4") / 4
    queries, embeddings = rows[:3], rows[3:]
    attributes = np.zeros(entry_count, flat_index.ATTRIBUTES)
    attributes["id"], attributes["person_id"] = range(entry_count), np.arange(entry_count) // 40
    removed_ids = [entry_count, *range(seed, entry_count, 2 + seed)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat_index, "BLOCK_SIZE", 2 * flat_index.GROUP_SIZE)
        index = flat_index.FlatIndex(8)
        index.append(attributes, embeddings)
        index.remove(removed_ids)
        mask = index.attributes["id"] % 5 == 0 if is_masked else None
        query_matches = list(index.search(queries, k, [mask], per_person))
    ids = np.setdiff1d(np.arange(0, entry_count, 5 if is_masked else 1), removed_ids)
    for query, ((matches, scores),) in zip(queries, query_matches, strict=True):
        expected = ids[np.argsort(-embeddings[ids] @ query, kind="stable")]
        if per_person:
            expected = expected[np.sort(np.unique(expected // 40, return_index=True)[1])]
        assert np.array_equal(matches["id"], expected[:k])
        assert np.array_equal(scores, embeddings[expected[:k]] @ query)


def test_search_limits_blas_to_one_thread_and_restores_it(gallery, monkeypatch):
    blas = ThreadpoolController().select(user_api="blas")
    gallery.add(draw_embeddings(2 * flat_index.BLOCK_SIZE + 1), "anna")
    matmul, thread_counts = np.matmul, set()

    def record_thread_count(*arrays, **options):
        thread_counts.update(library["num_threads"] for library in blas.info())
        return matmul(*arrays, **options)

    monkeypatch.setattr(np, "matmul", record_thread_count)
    monkeypatch.setattr(flat_index, "_get_blas_controller", lambda: blas)
    with blas.limit(limits=2):
        matches = gallery.search(draw_embeddings(3), k=1)
        assert {library["num_threads"] for library in blas.info()} == {2}
    assert (thread_counts, [best_match.id for (best_match,) in matches]) == ({1}, [1, 2, 3])
