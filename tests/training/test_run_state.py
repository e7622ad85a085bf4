"""Resuming, extending and protecting a run."""

import json
import os
import tarfile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

from cdpm.training.models.checkpoint import load_checkpoint
from tests.conftest import ROOT
from tests.training.helpers import SMALL_CDPM, draw_people, write_checkpoint


def list_filenames(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


@pytest.mark.parametrize("step_index", [2, 3, 5])
def test_interrupted_run_resumes_to_the_same_model(train, interrupt, tmp_path, step_index):
    expected = load_checkpoint(train(out="uninterrupted")["checkpoint"])
    interrupt(step_index)
    assert list_filenames(tmp_path / "run") == ["resume.safetensors"]
    assert train()["steps"] == 6
    assert load_checkpoint(tmp_path / "run").identity == expected.identity


@pytest.mark.skipif(os.name == "nt", reason="POSIX permissions")
def test_resume_file_is_private_and_deleted_at_the_end(train, interrupt, tmp_path):
    interrupt(2)
    assert (tmp_path / "run/resume.safetensors").stat().st_mode & 0o777 == 0o600
    train()
    assert list_filenames(tmp_path / "run") == ["model.safetensors", "run.json"]


def test_finished_run_is_unchanged_unless_its_budget_grows(train, tmp_path):
    path = tmp_path / "run/model.safetensors"
    train("--max-steps", 2)
    inode, fingerprint = path.stat().st_ino, load_checkpoint(path).identity
    assert train("--max-steps", 2)["steps"] == 2
    assert path.stat().st_ino == inode
    assert train()["steps"] == 6
    assert load_checkpoint(path).identity != fingerprint


def test_unknown_model_is_not_overwritten(train, tmp_path):
    train("--max-steps", 2)
    write_checkpoint(tmp_path / "run/model.safetensors")
    assert "would be overwritten" in train(fails=True)


@pytest.mark.parametrize("is_finished", [False, True])
def test_other_images_with_the_same_names_are_another_run(train, interrupt, crops, is_finished):
    train() if is_finished else interrupt(2)
    draw_people(crops, person_count=1, crop_count=1, first_person=50)
    assert "1 crops are new or changed" in train(fails=True)


def test_renamed_crops_are_the_same_run(train, interrupt, crops):
    interrupt(2)
    (crops / "p0/0.png").rename(crops / "p0/renamed.png")
    assert train(data=[crops.rename(crops.with_name("moved"))])["steps"] == 6


def test_run_resumes_after_a_corrupt_crop_is_deleted(train, interrupt, crops, tmp_path):
    """The crop is its person's only one, so the classifier keeps a class without crops."""
    for path in sorted((crops / "p0").iterdir())[1:]:
        path.unlink()
    settings = {"base": "edge", "model": SMALL_CDPM, "stages": [{"epochs": 2, "lr": 0.01}]}
    interrupt(2, **settings)
    (crops / "p0/0.png").unlink()
    assert train(**settings)["steps"] == 4


def test_deleting_many_crops_or_any_after_the_end_is_another_run(train, interrupt, crops):
    train(out="finished")
    interrupt(2)
    (crops / "p0/0.png").unlink()
    assert "1 of the run's are missing" in train(out="finished", fails=True)
    (crops / "p0/1.png").unlink()
    assert "2 of the run's are missing" in train(fails=True)


def test_changed_recipe_key_is_named(train, interrupt):
    stages = [{"epochs": 2, "lr": 0.01, "step_epochs": float("inf")}]
    interrupt(2, stages=stages)
    assert "another recipe.loss.alpha." in train(stages=stages, loss={"alpha": 3}, fails=True)
    assert train(stages=stages)["steps"] == 6


def test_damaged_resume_file_is_named(train, interrupt, tmp_path):
    interrupt(2)
    (tmp_path / "run/resume.safetensors").write_bytes(b"damaged")
    assert "resume.safetensors is damaged" in train(fails=True)


@pytest.fixture
def resume_version_1(cli, tmp_path, monkeypatch):
    """Resumes a run that cdpm 0.5.0 wrote after step 2 of 4. `finished/` has its final model."""
    monkeypatch.setattr("cdpm.training.devices.get_autocast_dtype", lambda device: None)
    with tarfile.open(ROOT / "tests/stored/version-1-run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")

    def resume_run(*arguments, fails=False):
        options = ["--data", tmp_path / "crops", "--init", tmp_path / "init.safetensors"]
        options += ["--recipe", tmp_path / "recipe.toml", "--out", tmp_path / "interrupted"]
        return cli("train", *options, "--device", "cpu", *arguments, fails=fails)

    return resume_run


@pytest.mark.parametrize("restarts", [False, True])
def test_version_1_run_ends_with_the_weights_that_0_5_0_gave(resume_version_1, tmp_path, restarts):
    """Without its resume file, the run tests `--init` and `frozen` on that release's checkpoint."""
    if restarts:
        (tmp_path / "interrupted/resume.safetensors").unlink()
    assert resume_version_1()["steps"] == 4
    initial_weights, actual, expected = (
        load_checkpoint(tmp_path / name).tensors
        for name in ("init.safetensors", "interrupted", "finished")
    )
    for name in ("backbone.conv1.weight", "backbone.layer2.0.conv1.weight"):
        updates = [
            (tensors[name].float() - initial_weights[name]).flatten()
            for tensors in (actual, expected)
        ]
        assert torch.cosine_similarity(*updates, 0) > (0.9 if restarts else 0.995)
    frozen_name = "backbone.layer3.0.conv1.weight"
    assert torch.equal(actual[frozen_name], initial_weights[frozen_name])


def test_finished_version_1_run_keeps_its_model(resume_version_1, tmp_path):
    path = tmp_path / "interrupted/resume.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    metadata["position"] = metadata["position"].replace('"finished":false', '"finished":true')
    path.write_bytes(save(load_file(path), metadata))
    expected = load_checkpoint(tmp_path / "finished")
    expected.save(tmp_path / "interrupted/model.safetensors")
    assert load_checkpoint(resume_version_1()["checkpoint"]).identity == expected.identity
    assert not path.exists()


def test_version_1_checkpoint_serves_as_a_teacher(resume_version_1, tmp_path):
    (tmp_path / "interrupted/resume.safetensors").unlink()
    teacher_path = tmp_path / "finished/model.safetensors"
    result = resume_version_1("--teacher", teacher_path, "--max-steps", 2)
    record = json.loads((tmp_path / "interrupted/run.json").read_text())
    assert result["steps"] == 2
    assert record["inputs"]["--teacher"] == load_checkpoint(teacher_path).identity
    student_weights, initial_weights = (
        load_checkpoint(tmp_path / name).tensors["backbone.conv1.weight"]
        for name in ("interrupted", "init.safetensors")
    )
    assert not torch.equal(student_weights, initial_weights)


def test_version_1_run_refuses_other_data(resume_version_1, tmp_path):
    (tmp_path / "crops/p0").rename(tmp_path / "crops/other")
    assert "another data" in resume_version_1(fails=True)


def test_version_1_run_keeps_its_recipe_if_the_builtin_one_changed(resume_version_1, caplog):
    assert resume_version_1("--recipe", "finetune")["steps"] == 4
    assert "continues under the recipe" in caplog.text
    assert resume_version_1("--recipe", "finetune")["steps"] == 4


def test_version_1_run_from_a_former_default_resumes(resume_version_1, tmp_path, monkeypatch):
    former_defaults = {load_checkpoint(tmp_path / "init.safetensors").identity: "0.5.0"}
    monkeypatch.setattr("cdpm.training.run_state.FORMER_DEFAULT_FINGERPRINTS", former_defaults)
    result = resume_version_1("--init", "default")
    assert (
        load_checkpoint(result["checkpoint"]).config
        == load_checkpoint(tmp_path / "finished").config
    )
