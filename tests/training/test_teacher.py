"""Distillation."""

import torch
from torch import nn

from cdpm.training import losses
from cdpm.training.models.checkpoint import load_checkpoint
from cdpm.training.models.config import VitConfig
from cdpm.training.models.registry import build_network
from cdpm.training.teacher import fit_projection
from tests.training.helpers import (
    SMALL_CDPM,
    SMALL_DML,
    SMALL_VIT,
    draw_people,
    write_checkpoint,
)
from tests.training.test_train import embed_directory


def test_student_learns_its_teachers_embeddings_from_unlabeled_crops(train, crops, tmp_path):
    teacher = train(
        base="edge", model=SMALL_CDPM, out="teacher", stages=[{"epochs": 8, "lr": 0.01}]
    )
    stages = [
        {
            "epochs": 7,
            "lr": 0.02,
            "optimizer": "adamw",
            "schedule": "one-cycle",
            "augment": {"erase": 0},
        }
    ]
    options = ["--unlabeled", crops, "--teacher", teacher["checkpoint"]]
    settings = {"data": [], "base": "edge", "model": SMALL_CDPM, "stages": stages, "seed": 1}
    student = train(*options, **settings)
    similarity = (
        embed_directory(student["checkpoint"], crops)
        @ embed_directory(teacher["checkpoint"], crops).T
    )
    assert similarity.diagonal().mean() > 0.6  # Two unrelated models have about 0.
    assert similarity.diagonal().mean() > similarity.mean() + 0.2  # Not a constant output.


def test_default_models_recipes_distil_two_teachers_and_resume(train, interrupt, crops, tmp_path):
    data_directories = [
        crops,
        draw_people(tmp_path / "other", person_count=2, crop_count=2, first_person=9),
    ]
    settings = {
        "data": data_directories,
        "predict_boundaries": False,
        "out": "vit",
        "model": SMALL_VIT,
    }
    vit = train("--max-steps", 2, base="dinov2-teacher", **settings)["checkpoint"]
    cdpm = write_checkpoint(tmp_path / "cdpm.safetensors", "Own terms.", height=64, part_dim=4)
    init = write_checkpoint(tmp_path / "init.safetensors")
    options = ["--init", init, "--teacher", vit, cdpm, "--max-steps", 3]
    stages = [{"epochs": 1, "lr": 1e-3, "optimizer": "muon", "frozen": ["*.downsample"]}]
    settings = {
        "data": data_directories,
        "base": "edge-student",
        "model": SMALL_CDPM,
        "stages": stages,
    }
    expected = load_checkpoint(train(*options, out="uninterrupted", **settings)["checkpoint"])
    interrupt(2, *options, **settings)
    assert "another --teacher" in train(*options[:4], fails=True, **settings)
    assert load_checkpoint(train(*options, **settings)["checkpoint"]).identity == expected.identity
    assert expected.config.visible_parts
    assert "Own terms." in expected.terms
    assert expected.trained_on[0] == "elsewhere"


def test_unsuitable_students_are_refused(train, tmp_path):
    teacher = write_checkpoint(tmp_path / "teacher.safetensors")
    assert 'kind = "cdpm"' in train("--teacher", teacher, model=SMALL_DML, fails=True)
    assert "needs a GPU" in train("--compile", fails=True)
    stages = [{"epochs": 1, "lr": 1, "frozen": ["*"]}]
    message = train("--teacher", teacher, base="edge", model=SMALL_CDPM, stages=stages, fails=True)
    assert "freezes every layer" in message


def test_projection_recovers_a_rotated_subspace():
    torch.manual_seed(0)
    reference, basis = torch.randn(200, 6), torch.linalg.qr(torch.randn(20, 6))[0]
    embeddings = reference @ basis.T + 0.01 * torch.randn(200, 20)
    projected_embeddings = embeddings @ fit_projection(embeddings, reference)
    torch.testing.assert_close(projected_embeddings, reference, atol=0.06, rtol=0)


def test_ranking_loss_is_the_kl_divergence_without_the_crops_own_entry():
    torch.manual_seed(0)
    queue, student = nn.functional.normalize(torch.randn(5, 64)), torch.randn(1, 64)
    other_embeddings = queue[[0, 1, 3, 4]] / losses.RANKING_TEMPERATURE
    p, q = ((other_embeddings @ row / row.norm()).softmax(0) for row in (queue[2], student[0]))
    actual = losses.ranking_loss(student, queue[2:3], queue, torch.tensor([2]))
    torch.testing.assert_close(actual, (p * (p / q).log()).sum())


@torch.no_grad()
def test_vit_stripes_follow_the_boundaries():
    network, pixels = (
        build_network(VitConfig(**SMALL_VIT, parts=2)).eval(),
        torch.randn(1, 3, 32, 16),
    )
    full_features, upper_half_features = (
        network.pool_features(pixels, torch.tensor([span])).view(3, -1)
        for span in ([0.0, 1.0], [0.0, 2.0])
    )
    torch.testing.assert_close(upper_half_features[1], full_features[1:].mean(0))
    torch.testing.assert_close(upper_half_features[2], full_features[2])
    torch.testing.assert_close(network.pool_features(pixels).view(3, -1), full_features)
