"""The papers' formulas, against literal expected values and against plain loops."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pytest import approx

from cdpm.runtime.selection import Selection
from cdpm.training import losses

PAPER = Selection(rows=24, window=4, threshold=0.6)


def test_the_paper_has_21_windows():
    assert (PAPER.positions, PAPER.parts) == (21, 6)


def test_labels_and_offsets_for_a_person_in_rows_3_to_21():
    spans = losses.compute_part_spans(torch.tensor([[3 / 24, 21 / 24]]), PAPER)
    assert spans[0].flatten().tolist() == approx([3, 6, 6, 9, 9, 12, 12, 15, 15, 18, 18, 21])
    labels = losses.compute_window_labels(spans, PAPER)[0]
    assert labels[:, 0].tolist() == approx([0.25, 0, 0, 0, 0, 0, 0.75], abs=1e-6)
    assert labels[:, 5].tolist() == approx([0.25, 0.75, 0, 0, 0, 0, 0], abs=1e-6)
    assert labels[:, 20].tolist() == approx([0, 0, 0, 0, 0, 0.25, 0.75], abs=1e-6)
    offsets = losses.compute_window_offsets(spans, PAPER)[0]
    assert offsets[0, [0, 3]].tolist() == approx([(4.5 - 2) / 4, (4.5 - 5) / 4])


@given(st.floats(-0.3, 0.4), st.floats(0.6, 1.3))
def test_each_windows_labels_sum_to_one(top, bottom):
    labels = losses.compute_window_labels(
        losses.compute_part_spans(torch.tensor([[top, bottom]]), PAPER), PAPER
    )
    assert labels.min() >= 0
    assert labels.sum(1).numpy() == approx(1, abs=1e-5)


def test_classification_loss_sums_classes_and_averages_windows():
    logits = torch.full((2, 3, 5), math.log(3))  # Each probability is 3/4.
    labels = torch.tensor([1, 0, 0.5]).view(1, 3, 1).expand(2, 3, 5)
    expected = -1.5 * (math.log(0.75) + math.log(0.25))
    assert losses.classification_loss(logits, labels, torch.ones(2) > 0).item() == approx(expected)
    logits[1] = 9
    assert losses.classification_loss(logits, labels, torch.arange(2) < 1).item() == approx(
        expected
    )
    assert losses.classification_loss(logits, labels, torch.ones(2) < 0).item() == 0


def test_regression_loss_counts_only_offsets_inside_one_window():
    offsets = torch.tensor([[[0.5, -0.5, 1.0], [0.2, 3.0, -1.5]]])
    predicted_offsets = torch.tensor([[[0.0, 0.5, 0.0], [0.6, 0.0, 0.0]]])
    valid_mask = torch.tensor([True])
    assert losses.regression_loss(predicted_offsets, offsets, valid_mask).item() == approx(
        1.25 / 4 + 0.16 / 2
    )
    assert losses.regression_loss(predicted_offsets, offsets, ~valid_mask).item() == 0


def test_identity_loss_sums_the_parts():
    logits = torch.tensor([[[0.0, 0.0], [math.log(3), 0.0]]])
    assert losses.identity_loss(logits, torch.tensor([0])).item() == approx(-math.log(0.5 * 0.75))


def test_triplet_loss_averages_the_violating_triplets():
    # Squared distances: 2 at a right angle, 4 opposite. Only anchors 1 and 2 have an impostor at 0.
    embeddings = torch.tensor([[1.0, 0], [0, 2], [0, 5], [-1, 0], [0, -1], [0, -3]])
    labels = torch.tensor([0, 0, 1, 1, 2, 2])
    hinges = [0.4, 2.4, 2.4, 0.4]
    assert losses.triplet_loss(embeddings, labels, 0.4).item() == approx(sum(hinges) / (2 * 4))


@pytest.mark.parametrize(
    ("scores", "offsets", "window"),
    [
        ([0.7, 0.9, 0.8], [0.3, -0.5, -0.1], 2),  # Several above T: the smallest offset.
        ([0.5, 0.9, 0.1], [0.0, 0.9, 0.0], 1),  # One above T.
        ([0.1, 0.2, 0.3], [0.0, 0.1, 0.9], 2),  # None: the best score.
        ([0.6, 0.7, 0.1], [0.0, 0.5, 0.0], 1),  # T itself is not above T.
        ([0.1, 0.7, 0.9], [0.0, 0.2, -0.2], 1),  # Ties go to the upper window.
        ([0.1, 0.4, 0.4], [0.0, 0.9, 0.0], 1),
    ],
)
def test_selection_rule(scores, offsets, window):
    selection = Selection(rows=4, window=2, threshold=0.6)
    assert selection.select_windows(np.array([[scores]]), np.array([[offsets]])).item() == window


@given(
    arrays(np.float32, (2, 6, 21), elements=st.sampled_from([0, 2**-99, 0.25, 0.5, 0.75, 1])),
    arrays(np.float32, (2, 6, 21), elements=st.sampled_from([-1, -0.5, 0, 0.25, 0.5, 1])),
)
def test_numpy_and_torch_selection_equal_the_papers_rule(scores, offsets):
    def select_window(score, offset):
        candidates = [r for r in range(21) if score[r] > 0.6]
        return (
            min(candidates, key=lambda r: abs(offset[r])) if len(candidates) > 1 else score.argmax()
        )

    expected = [list(map(select_window, *pair)) for pair in zip(scores, offsets, strict=True)]
    assert PAPER.select_windows(scores, offsets).tolist() == expected
    assert (
        PAPER.select_windows(torch.tensor(scores), torch.tensor(offsets), torch).tolist()
        == expected
    )


def test_bounds_move_a_window_by_its_offset():
    windows, offsets = np.array([[2, 20]]), np.full((1, 2, 21), 0.25)
    assert PAPER.compute_bounds(windows, offsets)[0] * 24 == approx(np.array([[3, 7], [20, 24]]))
    whole_body_bounds = (
        Selection(24, 4, 0.6, whole_body=True).compute_bounds(windows, offsets)[0] * 24
    )
    assert whole_body_bounds[:, 0] == approx(3 + 3.5 * np.arange(6))


@pytest.fixture(params=["general", "view-specific"])
def pairs(request):
    torch.manual_seed(0)
    x, y = torch.randn(6, 4, dtype=torch.float64), torch.randn(4, 4, dtype=torch.float64)
    p, q = torch.tensor([0, 0, 1, 1, 2, 3]), torch.tensor([0, 1, 2, 4])
    if request.param == "general":
        return x, x, torch.where(p[:, None] == p, 1, -1).triu(1)
    return x, y, torch.where(p[:, None] == q, 1, -1)


def test_dml_costs_equal_a_plain_loop_over_pairs(pairs):
    x, y, mask = pairs
    cosines_by_sign = {1: [], -1: []}
    for i, j in mask.nonzero().tolist():
        cosines_by_sign[mask[i, j].item()].append(float(x[i] @ y[j] / x[i].norm() / y[j].norm()))
    deviance = sum(
        math.log(1 + math.exp(-2 * (s - 0.5) * cost)) / len(cosines_by_sign[sign])
        for sign, cost in ((1, 1), (-1, -2))
        for s in cosines_by_sign[sign]
    )
    fisher = -((np.mean(cosines_by_sign[1]) - np.mean(cosines_by_sign[-1])) ** 2) / np.var(
        cosines_by_sign[1] + cosines_by_sign[-1]
    )
    similarity = losses.compute_cosines(x, y)
    assert losses.binomial_deviance(similarity, mask, 2, 0.5, 2).item() == approx(deviance)
    assert losses.fisher_criterion(similarity, mask).item() == approx(fisher)


def test_dml_gradients_match_numerical_ones(pairs):
    x, y, mask = pairs
    inputs = (x.clone().requires_grad_(), y.clone().requires_grad_())

    def compute_costs(rows, columns):
        similarity = losses.compute_cosines(rows, columns)
        deviance = losses.binomial_deviance(similarity, mask, 2, 0.5, 2)
        return deviance, losses.fisher_criterion(similarity, mask)

    assert torch.autograd.gradcheck(compute_costs, inputs)
