import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pytest import approx

from cdpm.runtime.selection import Selection

SELECTION = Selection(rows=3, window=1, threshold=0.4, visible_parts=True)
SCORES = arrays(np.float32, (2, 3, 3), elements=st.floats(0, 1, width=32))


def test_part_weight_is_peak_score_over_threshold_clipped_to_one():
    scores = np.array([[[0.9, 0.1, 0], [0, 0.1, 0.05], [0, 0, 0]]], np.float32)
    assert SELECTION.compute_visibility(scores)[0] == approx([1, 0.25, 0])
    weighted_embeddings = SELECTION.weight_parts(np.array([[1.0, 2, 4, 8, 5, 6]]), scores)
    assert weighted_embeddings[0] == approx([1, 2, 1, 2, 0, 0])


def test_parts_are_weighted_equally_if_none_is_visible():
    scores = np.array([[[1e-6, 0, 0], [0, 1e-9, 0], [0, 0, 0]]], np.float32)
    assert SELECTION.weight_parts(np.ones((1, 3)), scores) == approx(0.1, rel=1e-3)


def test_parts_are_not_weighted_without_visible_parts():
    embeddings = np.ones((1, 3))
    assert Selection(3, 1, 0.4).weight_parts(embeddings, np.zeros((1, 3, 3))) is embeddings


@given(SCORES, st.sampled_from([0.0, 0.35, 1.0]))
def test_weights_are_bounded_and_equal_in_numpy_and_torch(scores, threshold):
    selection = Selection(3, 1, threshold, visible_parts=True)
    weights = selection.weight_parts(np.ones((2, 3), np.float32), scores)
    assert weights.dtype == np.float32
    assert weights.min() >= 0 and weights.max() <= 1 and weights.max(1).min() > 0.0999
    torch_weights = selection.weight_parts(torch.ones(2, 3), torch.tensor(scores), torch)
    assert torch_weights.numpy() == approx(weights, abs=1e-6)
