import pytest
import torch

from cdpm import CdpmError
from cdpm.training.models.config import CdpmConfig, DmlConfig, VitConfig
from cdpm.training.models.registry import build_network
from cdpm.training.objectives.registry import build_objective
from cdpm.training.optimizers import freeze_layers, group_parameters
from cdpm.training.recipe import Loss, Stage, load_recipe
from cdpm.training.train_step import StageTrainer
from tests.training.helpers import SMALL_CDPM, SMALL_DML, SMALL_VIT, draw_batch


def build_small_objective(config):
    torch.manual_seed(0)
    return build_objective(build_network(config), Loss(), 2)


def compute_updates(objective, trainer, step_count=1):
    initial_state = {name: value.clone() for name, value in objective.network.state_dict().items()}
    for _ in range(step_count):
        trainer.step(draw_batch((32, 16)), 0)
    return {
        name: value - initial_state[name] for name, value in objective.network.state_dict().items()
    }


def test_the_papers_second_stage_changes_only_the_new_modules():
    objective = build_small_objective(CdpmConfig(**SMALL_CDPM))
    updates = compute_updates(objective, StageTrainer(objective, load_recipe("cdpm").stages[2]))
    changed_names = {name for name, update in updates.items() if update.any()}
    assert not objective.classifiers.requires_grad
    assert {"vertical.reduce.conv.weight", "branches.0.attention.fuse.weight"} <= changed_names
    assert all(name.startswith(("vertical.", "branches.0.attention.")) for name in changed_names)


def test_unmatched_frozen_pattern_lists_the_layers():
    with pytest.raises(CdpmError, match=r"'backbone'.*Layers: towers"):
        freeze_layers(build_small_objective(DmlConfig(**SMALL_DML)), ("backbone",))


def test_muon_orthogonalizes_the_updates_of_block_kernels():
    objective = build_small_objective(CdpmConfig(**SMALL_CDPM))
    stage = Stage(epochs=1, lr=0.01, optimizer="muon", weight_decay=0, frozen=("*.downsample",))
    updates = compute_updates(objective, StageTrainer(objective, stage))
    singular_values = torch.linalg.svdvals(updates["backbone.layer1.0.conv1.weight"].flatten(1))
    assert singular_values / (0.01 * 0.2 * (64 * 9) ** 0.5) == pytest.approx(1, abs=0.4)
    assert updates["backbone.conv1.weight"].abs().median() == pytest.approx(0.01, rel=0.01)


def test_layer_decay_lowers_the_rate_of_earlier_blocks():
    stage = Stage(epochs=1, lr=1, backbone_lr=64, layer_decay=0.5)
    groups = group_parameters(build_small_objective(VitConfig(**SMALL_VIT)), stage)
    rates = {name: settings.peak_lr for settings, names in groups.items() for name in names}
    names = ("pos_embed", "blocks.0.norm1.bias", "blocks.5.norm1.bias", "norm.bias")
    assert [rates[f"network.backbone.{name}"] for name in names] == [1, 2, 64, 64]
    assert rates["classifiers"] == 1


def test_classifier_biases_have_no_weight_decay():
    objective = build_small_objective(CdpmConfig(**SMALL_CDPM))
    groups = group_parameters(objective, Stage(epochs=1, lr=1, weight_decay=0.1))
    decays = {name: settings.weight_decay for settings, names in groups.items() for name in names}
    assert (decays["classifiers"], decays["biases"], decays["ide.1.bias"]) == (0.1, 0, 0)


def test_clip_norm_limits_the_update():
    objective = build_small_objective(DmlConfig(**SMALL_DML))
    stage = Stage(epochs=1, lr=1, weight_decay=0, clip_norm=0.01)
    updates = compute_updates(objective, StageTrainer(objective, stage))
    norms = [updates[name].norm() for name, _ in objective.network.named_parameters()]
    assert torch.stack(norms).norm() == pytest.approx(0.01, rel=0.01)


def test_fp16_overflow_in_the_first_step_leaves_the_momentum_clean(monkeypatch):
    objective, scaler_class = build_small_objective(DmlConfig(**SMALL_DML)), torch.GradScaler
    scaler = scaler_class("cpu", init_scale=2.0**100, backoff_factor=2.0**-100)
    monkeypatch.setattr("cdpm.training.devices.get_autocast_dtype", lambda device: torch.float16)
    monkeypatch.setattr(torch, "GradScaler", lambda *arguments, **options: scaler)
    trainer = StageTrainer(objective, Stage(epochs=1, lr=0.01))
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, 1e9))
    assert 0 < compute_updates(objective, trainer, 2)["towers.0.fuse.weight"].abs().max() < 1
