"""The third layer's metric, which is fitted after training, and parts of equal length."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cdpm.training import skip
from cdpm.training.losses import contrastive_loss
from cdpm.training.models.config import CdpmConfig
from cdpm.training.models.registry import build_network
from cdpm.training.objectives.base import UnaugmentedBatch
from tests.training.models.test_models import SMALL

LABELS = torch.arange(48) // 4


@pytest.fixture(autouse=True)
def set_seed_and_step_count(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(skip, "STEP_COUNT", 40)


def fit_small_network(relative_length, labels=LABELS, **settings):
    """A network, its copy with the skip, and the crops that this was fitted on."""
    original_network = build_network(CdpmConfig(**SMALL | settings, part_relu=False)).eval()
    crops = torch.randint(100, (len(labels), original_network.config.height, 32, 3))
    crops = (crops + torch.randint(155, (48, 1, 1, 3))[labels]).byte()
    return (
        original_network,
        skip.fit_skip(
            original_network, [UnaugmentedBatch(crops, labels, labels * 0)], relative_length
        ),
        crops,
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mirror": True},
        {"skip": 2.0},
        {"horizontal": "global"},
        {"horizontal": "none", "vertical": "global"},
        {"height": 192, "granularities": (2,), "holistic": True},
    ],
)
@torch.no_grad()
def test_negligible_relative_length_only_centers_the_embeddings(settings):
    original_network, fitted_network, crops = fit_small_network(1e-6, **settings)
    expected, actual = original_network(crops), fitted_network(crops)
    centered_embeddings = expected["raw_vectors"] - expected["raw_vectors"].mean(0)
    torch.testing.assert_close(
        actual["raw_vectors"],
        centered_embeddings,
        atol=2e-3 * centered_embeddings.abs().max(),
        rtol=0,
    )
    for name in ("scores", "offsets", "windows"):
        torch.testing.assert_close(actual[name], expected[name])


@torch.no_grad()
def test_large_relative_length_makes_embeddings_depend_only_on_layer3():
    _, fitted_network, crops = fit_small_network(100.0, vertical="none")
    embeddings = fitted_network(crops)["vectors"]
    assert (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1).div(4).long().equal(LABELS)
    fitted_network.backbone.layer4[0].bn2.weight.neg_()
    assert torch.cosine_similarity(fitted_network(crops)["vectors"], embeddings).min() > 0.99
    fitted_network.backbone.layer3[0].bn2.weight.neg_()
    assert torch.cosine_similarity(fitted_network(crops)["vectors"], embeddings).mean() < 0.9


def test_learned_metric_generalizes_to_unseen_identities():
    """Eight of 64 directions encode the identity, and the others vary five times as much."""
    labels = torch.arange(1200) // 6
    signal = torch.randn(2, 200, 8)[:, labels] + 0.3 * torch.randn(2, 1200, 8)
    rotation = torch.linalg.qr(torch.randn(64, 64))[0]
    inputs = torch.cat([signal, 5 * torch.randn(2, 1200, 56)], 2) @ rotation

    def compute_rank1(parts):
        embeddings = torch.nn.functional.normalize(parts.transpose(0, 1).flatten(1))
        nearest_indices = (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1)
        return (labels[nearest_indices] == labels[:300]).float().mean()

    assert compute_rank1(inputs[:, 900:]) < 0.2
    assert compute_rank1(inputs[:, 900:] @ skip.learn_metric(inputs[:, :900], labels[:900])) > 0.9


@torch.no_grad()
def test_one_crop_per_identity_still_gives_unit_embeddings():
    _, fitted_network, crops = fit_small_network(0.7, torch.arange(5))
    assert fitted_network(crops)["vectors"].norm(dim=1).numpy() == pytest.approx(1)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=8))
def test_contrastive_loss_is_each_genuine_pairs_cross_entropy_among_impostors(labels):
    embeddings = torch.nn.functional.normalize(torch.randn(len(labels), 5))
    weights = (embeddings @ embeddings.T / 0.5).exp().numpy()
    is_genuine = np.equal.outer(labels, labels)
    terms = [
        -np.log(weights[i, j] / (weights[i, j] + weights[i, ~is_genuine[i]].sum()))
        for i, j in np.argwhere(is_genuine)
        if i != j
    ]
    loss = contrastive_loss(3 * embeddings, torch.tensor(labels), 0.5)
    assert loss.item() == pytest.approx(np.mean(terms or [0]), abs=1e-5)


@torch.no_grad()
def test_unit_parts_gives_every_part_the_same_length():
    _, network, crops = fit_small_network(0.7, unit_parts=True)
    parts = network(crops)["vectors"].unflatten(1, (6, -1))
    assert parts.norm(dim=2).numpy() == pytest.approx(6**-0.5, abs=1e-4)
