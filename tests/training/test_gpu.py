"""Training on a real GPU. `make test-gpu` runs these tests."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from cdpm.training.data.annotation import SILHOUETTE_SIZE, Annotations
from cdpm.training.models.checkpoint import load_checkpoint
from cdpm.training.models.registry import build_network
from cdpm.training.objectives.registry import build_objective
from cdpm.training.recipe import list_recipe_names, load_recipe
from cdpm.training.teacher import Teachers
from cdpm.training.train_step import StageTrainer
from tests.conftest import TINY
from tests.training.helpers import build_loader, write_checkpoint, write_small_recipe

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("name", list_recipe_names())
def test_every_recipe_trains(name, market, cli, tmp_path):
    options = ["--recipe", write_small_recipe(name, tmp_path), "--max-steps", 8, "--device", "cuda"]
    assert cli("train", "--data", market, *options, "--out", tmp_path)["steps"] == 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_teacher_and_student_learn(dtype, market, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("cdpm.training.devices.get_autocast_dtype", lambda device: dtype)
    (tmp_path / "r.toml").write_text(TINY.replace("epochs = 8", "epochs = 16"))
    command = ["train", "--data", market, "--recipe", tmp_path / "r.toml", "--device", "cuda"]
    cli(*command, "--out", tmp_path / "teacher")
    cli(*command, "--out", tmp_path / "student", "--teacher", tmp_path / "teacher")
    for name in ("teacher", "student"):
        assert cli("eval", tmp_path / name, "--data", market)["rank1"] > 60  # Chance is 3.


def test_replayed_steps_equal_eager_ones_and_never_synchronize(crops, tmp_path):
    recipe = load_recipe(write_small_recipe("edge-student", tmp_path))
    masks = np.full((24, *SILHOUETTE_SIZE), 255, np.uint8)
    annotations = Annotations(np.float32([[0.1, 0.9]] * 24), np.full(24, True), masks)
    loader = build_loader(recipe, crops, annotations=annotations, has_teacher=True, device=CUDA)
    teacher = load_checkpoint(write_checkpoint(tmp_path / "teacher.safetensors"))
    stage, updates = replace(recipe.stages[0], schedule="step"), []
    for is_replayed in (False, True):
        torch.manual_seed(1)
        objective = build_objective(build_network(recipe.model), recipe.loss, 4).to(CUDA)
        initial_weights = torch.cat(
            [weights.detach().flatten() for weights in objective.parameters()]
        )
        teachers = Teachers([teacher], objective.network, recipe)
        trainer = StageTrainer(objective, stage)
        if is_replayed:
            trainer.prepare(teachers.label_batch(loader.get_batch(0, stage), 0))
        assert (trainer.replay_graph is not None) == is_replayed
        try:
            torch.cuda.set_sync_debug_mode("error" if is_replayed else "default")
            for step in range(2):
                trainer.step(teachers.label_batch(loader.get_batch(step, stage), step), 0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        updates.append(
            torch.cat([w.detach().flatten() for w in objective.parameters()]) - initial_weights
        )
    assert torch.cosine_similarity(*updates, 0) > 0.9
