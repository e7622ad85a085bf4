"""Whole runs of `cdpm train`."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from cdpm import CdpmError
from cdpm.runtime.bundle import open_model
from cdpm.runtime.evaluation.provenance import decode_trained_crops
from cdpm.runtime.gallery.mapping import map_embeddings
from cdpm.runtime.preprocess.images import read_crop
from cdpm.training import finalization, inference
from cdpm.training.data.random_generator import derive_seed
from cdpm.training.models.checkpoint import load_checkpoint
from tests.training.helpers import (
    SMALL_CDPM,
    SMALL_DML,
    TWO_STAGES,
    draw_people,
    write_checkpoint,
    write_recipe,
)


def embed_directory(model, directory):
    network = load_checkpoint(model).network()
    crops = [read_crop(path, network.config.size) for path in sorted(directory.rglob("*.png"))]
    return network(torch.tensor(np.stack(crops)))["vectors"].numpy()


@pytest.mark.parametrize("model", ["bundle", "dml_bundle"])
def test_tiny_model_retrieves_unseen_people_far_above_chance(model, request, market, cli):
    scores = cli("eval", request.getfixturevalue(model), "--data", market)
    assert (scores["precision"], scores["queries"]) == ("int8", 24)
    assert scores["rank1"] > 60  # Chance is 3.
    assert scores["map"] > 50


def test_two_processes_train_one_model(crops, tmp_path):
    recipe = write_recipe(tmp_path / "r.toml", "dml", model=SMALL_DML, stages=TWO_STAGES)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "cdpm", "train", "--data", crops, "--recipe", recipe, "--device", "cpu"]
    result = subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Wrote") == 1
    assert "after 4 steps" in result.stdout  # Each process takes half of an epoch's three batches.
    assert load_checkpoint(tmp_path).ranges


def test_time_budget_skips_no_stage_and_warns_of_the_overrun(train, caplog):
    assert train("--minutes", 1e-9)["steps"] == 2
    assert "will exceed --minutes" in caplog.text


def test_time_budget_reserves_the_finalization(train, monkeypatch):
    """On a clock that only the steps advance, by 1 s each, 60 s less 45 s leave 15 steps."""
    from cdpm.training.train_step import StageTrainer

    clock, step = [1.0], StageTrainer.step

    def step_for_one_second(*arguments):
        clock[0] += 1
        return step(*arguments)

    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr(StageTrainer, "step", step_for_one_second)
    monkeypatch.setattr(finalization.Finalizer, "estimate_seconds", lambda *arguments: 45)
    assert train("--minutes", 1)["steps"] == 15


def test_time_budget_limits_the_crops_of_each_pass(train, monkeypatch):
    crop_counts, measure_ranges = [], finalization.measure_activation_ranges
    monkeypatch.setattr(inference, "MIN_PASS_CROP_COUNT", 5)
    monkeypatch.setattr(
        finalization,
        "measure_activation_ranges",
        lambda network, crops: crop_counts.append(len(crops)) or measure_ranges(network, crops),
    )
    train("--minutes", 1e-9)
    train(out="unlimited")
    assert crop_counts == [5, 24]


@pytest.mark.parametrize("lr", [1e8, 1e30])
def test_divergence_in_the_last_step_writes_nothing(train, tmp_path, lr):
    """At 1e8 the weights are finite in FP32, and overflow only in the checkpoint's FP16."""
    stages = [{"epochs": 1, "lr": lr}]
    assert "diverged" in train("--max-steps", 1, stages=stages, fails=True)
    assert not list(tmp_path.glob("run/*.safetensors"))
    assert train()["steps"] == 6


def test_every_bit_of_the_seed_reaches_torch(train):
    seeds = (0, 1, 2**32, 2**70)
    generators = [torch.Generator().manual_seed(derive_seed(seed, 0)) for seed in seeds]
    assert len({torch.rand(1, generator=generator).item() for generator in generators}) == len(
        seeds
    )
    assert train(seed=2**70)["steps"] == 6


@pytest.mark.parametrize(("person_count", "held_out_count"), [(59, None), (150, 5)])
def test_held_out_score_needs_five_unseen_people(train, tmp_path, person_count, held_out_count):
    for person in range(person_count):
        (directory := tmp_path / "many" / f"p{person}").mkdir(parents=True)
        pixels = np.random.default_rng(person).integers(0, 250, (4, 2, 3), np.uint8)
        for shot in range(2):
            Image.fromarray(pixels + 4 * shot).resize((16, 32)).save(directory / f"{shot}.png")
    settings = {"data": [tmp_path / "many"], "sampling": {"batch": 8, "hold_out": 24}}
    result = train("--max-steps", 2, **settings)
    assert result.get("held_out", {}).get("person_count") == held_out_count
    trained_crops = decode_trained_crops(load_checkpoint(tmp_path / "run").trained_crops)
    assert len(trained_crops) == 2 * (person_count - (held_out_count or 0))
    if held_out_count:
        assert result["held_out"]["rank1"] == 100
        assert train("--max-steps", 2, **settings) == result
        options = ["--init", result["checkpoint"], "--max-steps", 2]
        assert "held_out" in train(*options, out="same-people", **settings)
        assert "held_out" not in train(*options, out="trained-people", seed=1, **settings)


def test_labeled_and_unlabeled_sets_train_together(train, crops, tmp_path):
    other_directory = draw_people(tmp_path / "other", person_count=2, crop_count=2, first_person=20)
    flat_directory = (
        draw_people(tmp_path / "flat", person_count=1, crop_count=3, first_person=30) / "p0"
    )
    nested_directory = draw_people(tmp_path / "tree", person_count=2, crop_count=1, first_person=40)
    settings = {"base": "edge", "model": SMALL_CDPM, "augment": {"splice": 0.5}}
    train(
        "--unlabeled",
        nested_directory,
        "--max-steps",
        2,
        data=[crops, other_directory, flat_directory],
        **settings,
    )
    checkpoint = load_checkpoint(tmp_path / "run")
    assert len(checkpoint.trained_on) == 3
    assert len(decode_trained_crops(checkpoint.trained_crops)) == 24 + 4 + 3 + 2
    assert "no labels" in train(data=[flat_directory], out="a", fails=True, **settings)
    assert "need --teacher" in train(data=[crops, flat_directory], out="b", fails=True)
    assert "two of the data sets" in train(data=[crops, crops], out="c", fails=True)


def test_fine_tuning_the_default_model_stays_near_it(cli, tmp_path):
    data_directory = draw_people(tmp_path / "data", person_count=2, crop_count=2)
    recipe = write_recipe(tmp_path / "r.toml", "finetune")
    options = ["--recipe", recipe, "--init", "default", "--max-steps", 1]
    tuned_path = cli("train", "--data", data_directory, *options, "--out", tmp_path)["checkpoint"]
    checkpoint, default = load_checkpoint(tuned_path), load_checkpoint(None)
    assert checkpoint.config == default.config
    assert checkpoint.identity != default.identity
    assert checkpoint.terms.startswith(default.terms)
    assert (
        embed_directory(tuned_path, data_directory) * embed_directory(None, data_directory)
    ).sum(1).min() > 0.7


def test_fine_tuned_model_maps_the_embeddings_of_each_ancestor(train, crops, tmp_path):
    """The second call extends the run, so its first model becomes an ancestor too."""
    models = [write_checkpoint(tmp_path / "parent.safetensors"), tmp_path / "first.safetensors"]
    settings = {"base": "finetune", "stages": [{"epochs": 1, "lr": 0.05}]}
    load_checkpoint(train("--init", models[0], "--max-steps", 1, **settings)["checkpoint"]).save(
        models[1]
    )
    child = train("--init", models[0], **settings)["checkpoint"]
    mappings, expected = open_model(child).load_parent_mappings(), embed_directory(child, crops)
    assert len(mappings) == 2
    assert len(list(tmp_path.glob("run/parent-mappings-*"))) == 1
    for model in models:
        embeddings = embed_directory(model, crops)
        mapped_embeddings = map_embeddings(embeddings, mappings[load_checkpoint(model).identity])
        assert np.linalg.norm(mapped_embeddings - expected) < 0.5 * np.linalg.norm(
            embeddings - expected
        )


def test_trained_model_is_not_hidden_by_its_older_bundle(bundle_copy):
    exported_checkpoint = load_checkpoint(bundle_copy)
    exported_checkpoint.with_settings(mirror=True).save(bundle_copy / "model.safetensors")
    assert load_checkpoint(bundle_copy).identity == exported_checkpoint.identity
    exported_checkpoint.with_settings(threshold=0.1).save(bundle_copy / "model.safetensors")
    with pytest.raises(CdpmError, match="holds two models"):
        load_checkpoint(bundle_copy)


def test_masks_and_their_csv_train_the_same_model(train, cli, crops, tmp_path):
    for index, path in enumerate(sorted(crops.rglob("*.png"))):
        mask = np.zeros((128, 64), np.uint8)
        mask[8:24, 20:44], mask[60:120, 20:44] = 2, 9 if index else 0
        (mask_path := tmp_path / "masks" / path.relative_to(crops)).parent.mkdir(0o777, True, True)
        Image.fromarray(mask).save(mask_path)
    assert cli("annotate", tmp_path / "masks", "--out", tmp_path / "b.csv")["part_missing"] == 1
    assert "0.0625,0.9375" in (tmp_path / "b.csv").read_text()
    settings = {"base": "edge", "model": SMALL_CDPM, "augment": {"loosen_annotated": False}}
    results = [
        train("--boundaries", tmp_path / source, "--max-steps", 2, out=source[0], **settings)
        for source in ("masks", "b.csv")
    ]
    assert len({load_checkpoint(result["checkpoint"]).identity for result in results}) == 1
