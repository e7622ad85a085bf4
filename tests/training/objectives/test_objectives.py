import pytest
import torch
from torch import nn

from cdpm.training import losses
from cdpm.training.models.config import CdpmConfig, DmlConfig, VitConfig
from cdpm.training.models.registry import build_network
from cdpm.training.objectives.base import UnaugmentedBatch
from cdpm.training.objectives.cosine_softmax import cosine_softmax_loss
from cdpm.training.objectives.registry import build_objective
from cdpm.training.recipe import Loss, Stage
from tests.training.helpers import SMALL_CDPM, SMALL_DML, SMALL_VIT, draw_batch

SIZE, STAGE = (32, 16), Stage(epochs=1, lr=1)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def build_cdpm_objective(loss, class_count=2, **config):
    return build_objective(build_network(CdpmConfig(**SMALL_CDPM | config)), loss, class_count)


def draw_colored_crops(person_count, crop_count):
    labels = torch.arange(person_count).repeat_interleave(crop_count)
    colors = torch.randint(155, (person_count, 1, 1, 3))[labels]
    crops = (torch.randint(100, (len(labels), *SIZE, 3)) + colors).byte()
    return UnaugmentedBatch(crops, labels, 0 * labels)


def test_crops_without_boundaries_do_not_train_the_vertical_head():
    objective = build_cdpm_objective(Loss(predicted_windows=True), visible_parts=True)
    batch = draw_batch(SIZE, has_boundaries=torch.full((4,), False))
    sum(objective(batch, STAGE).values()).backward()
    assert not any(parameter.grad.any() for parameter in objective.network.vertical.parameters())
    assert objective.network.backbone.conv1.weight.grad.any()


@pytest.mark.parametrize("visible_parts", [False, True])
@pytest.mark.parametrize("supervision", ["linear", "cosine", "teacher"])
def test_part_outside_the_box_has_no_loss_if_visible_parts(visible_parts, supervision):
    loss = Loss(cosine_scale=20 * (supervision == "cosine"))
    objective = build_cdpm_objective(loss, visible_parts=visible_parts)
    batch = draw_batch(SIZE, boundaries=torch.tensor([[0.0, 2.0]] * 4))
    batch.teacher_embeddings = torch.randn(4, 16) if supervision == "teacher" else None
    sum(objective(batch, STAGE).values()).backward()
    gradients = objective.network.levels[0].embed.conv.weight.grad
    assert [bool(part.any()) for part in gradients.chunk(2)] == [True, not visible_parts]


@torch.no_grad()
def test_predicted_windows_give_the_served_embedding():
    objective = build_cdpm_objective(Loss(predicted_windows=True), visible_parts=True).eval()
    batch = draw_batch(SIZE)
    batch.teacher_embeddings = objective.network(batch.images.permute(0, 2, 3, 1))["raw_vectors"]
    assert objective(batch, STAGE)["distillation"] == pytest.approx(0, abs=1e-4)


def test_each_part_of_a_spliced_crop_targets_the_person_at_its_height():
    objective = build_cdpm_objective(Loss(), height=96, parts=6, granularities=(2,))
    objective.classifiers.data.zero_()
    batch = draw_batch((96, 16), band_labels=torch.tensor([[0] * 3 + [1] * 9] * 4))
    objective(batch, STAGE)["identity"].backward()
    first_class_targets = 0.5 - objective.biases.grad[:, 0, 0]
    assert first_class_targets.tolist() == pytest.approx([1, 0.5, 0, 0, 0, 0, 0.5, 0], abs=1e-6)


def test_masked_identity_loss_equals_the_loss_within_the_data_set():
    logits, labels = torch.randn(2, 1, 5), torch.tensor([1, 0])
    class_mask = torch.tensor([[True] * 3 + [False] * 2, [False] * 5])  # Crop 1 is unlabelled.
    expected = nn.functional.cross_entropy(logits[:1, 0, :3], labels[:1], label_smoothing=0.1) / 2
    torch.testing.assert_close(losses.identity_loss(logits, labels, 0.1, class_mask), expected)


def test_masked_triplet_loss_ignores_the_negatives_of_other_data_sets():
    embeddings, labels = torch.randn(8, 3), torch.arange(8) // 2
    pair_mask = (labels // 2)[:, None] == labels // 2
    expected = sum(map(losses.soft_triplet_loss, embeddings.chunk(2), labels.chunk(2))) / 2
    torch.testing.assert_close(losses.soft_triplet_loss(embeddings, labels, pair_mask), expected)


@pytest.mark.parametrize(("stage_fraction", "margin"), [(0.0, 0.0), (0.125, 0.1), (0.9, 0.2)])
def test_cosine_margin_ramps_up(stage_fraction, margin):
    batch = draw_batch(SIZE, stage_fraction=torch.tensor(stage_fraction))
    embeddings, targets = torch.tensor([[[3.0, 4.0]]]), torch.tensor([[[1.0, 0.0]]])
    loss = Loss(cosine_scale=10, cosine_margin=0.2)
    actual = cosine_softmax_loss(embeddings, 5 * torch.eye(2)[None], targets, batch, loss)
    torch.testing.assert_close(actual, nn.functional.softplus(torch.tensor(2 + 10 * margin)))


@pytest.mark.parametrize(
    ("config", "cosine_scale"),
    [(CdpmConfig(**SMALL_CDPM), 0), (CdpmConfig(**SMALL_CDPM), 500), (VitConfig(**SMALL_VIT), 20)],
)
@torch.no_grad()
def test_imprinting_lowers_the_identity_loss(config, cosine_scale):
    crops, loss = draw_colored_crops(2, 2), Loss(cosine_scale=cosine_scale, predicted_windows=True)
    objective = build_objective(build_network(config), loss, 2).eval()
    batch = draw_batch(SIZE, images=crops.images.permute(0, 3, 1, 2).float())
    initial_loss = objective(batch, STAGE)["identity"]
    objective.imprint_classifiers([crops])
    assert objective(batch, STAGE)["identity"] < initial_loss / 4


def test_dml_pairs_cross_cameras_and_stay_within_data_sets():
    network = build_network(DmlConfig(**SMALL_DML, view_specific=True, views=("a", "b")))
    objective = build_objective(network, Loss(), 2)
    similarity, signs = objective.compute_pairs(draw_batch(SIZE))
    assert (similarity.shape, signs.tolist()) == ((1, 3), [[1, -1, -1]])
    pair_mask = torch.block_diag(*torch.full((2, 2, 2), True))
    assert objective.compute_pairs(draw_batch(SIZE, pair_mask=pair_mask))[1].tolist() == [[1, 0, 0]]


@torch.no_grad()
def test_dml_whitening_centers_the_embeddings_and_equalizes_their_variance():
    network, crops = build_network(DmlConfig(**SMALL_DML)).eval(), draw_colored_crops(200, 1)

    def measure_variance_ratio_and_offset():
        pixels = network.normalize_pixels(crops.images.permute(0, 3, 1, 2).float())
        embeddings = network.towers[0](pixels)
        variances = torch.linalg.eigvalsh(embeddings.T.cov())
        return variances[-1] / variances[0], (embeddings.mean(0) / embeddings.std(0)).abs().max()

    build_objective(network, Loss(whiten=0), 2).fit_whitening([crops])
    assert min(measure_variance_ratio_and_offset()) > 1.5
    build_objective(network, Loss(whiten=1e-4), 2).fit_whitening([crops])
    assert measure_variance_ratio_and_offset() == pytest.approx((1, 0), abs=0.02)


@pytest.mark.parametrize("mirror", [False, True])
@torch.no_grad()
def test_cdpm_whitening_equalizes_within_class_variance_in_both_modes(mirror):
    objective = build_cdpm_objective(Loss(whiten=1e-4), 12, part_relu=False, mirror=mirror).eval()
    network, crops = objective.network, draw_colored_crops(12, 5)
    layer = network.levels[0].embed
    for tensor in (layer.norm.weight, layer.norm.bias, layer.norm.running_mean):
        nn.init.uniform_(tensor, 0.2, 2)

    def compute_variance_ratios(embeddings):
        by_person = embeddings.reshape(12, -1, 2, 8)
        residuals = (by_person - by_person.mean(1, keepdim=True)).flatten(0, 1)
        variances = torch.linalg.eigvalsh(torch.einsum("nki,nkj->kij", residuals, residuals))
        return variances[:, -1] / variances[:, 0]

    assert compute_variance_ratios(network(crops.images)["raw_vectors"]).min() > 3
    objective.fit_whitening([crops])
    served_embeddings = network(crops.images)["raw_vectors"]
    assert compute_variance_ratios(served_embeddings).max() < 1.1
    layer.train()
    assert (
        torch.cosine_similarity(network(crops.images)["raw_vectors"], served_embeddings).min()
        > 0.999
    )
