"""The built-in recipes, the recipe loader, and the generated reference."""

import numpy as np
import pytest

from cdpm import CdpmError, Embedder
from cdpm.__main__ import main
from cdpm.training.models.checkpoint import load_checkpoint
from cdpm.training.recipe import Recipe, list_recipe_names, load_recipe
from cdpm.training.recipe_reference import list_recipe_keys
from tests.conftest import ROOT
from tests.training.helpers import SMALL_CDPM, write_small_recipe

TESTED_ELSEWHERE = {"finetune", "edge", "dml", "dml-view", "dinov2-teacher", "edge-student"}


@pytest.mark.parametrize("name", sorted(set(list_recipe_names()) - TESTED_ELSEWHERE))
def test_recipe_trains_every_stage(name, crops, cli, tmp_path):
    recipe = write_small_recipe(name, tmp_path)
    result = cli("train", "--data", crops, "--recipe", recipe, "--out", tmp_path, "--max-steps", 1)
    assert result["steps"] == len(load_recipe(name).stages)
    assert load_checkpoint(result["checkpoint"]).config == load_recipe(recipe).model


def test_view_specific_recipe_trains_a_network_for_each_camera(
    small_market, figures, cli, tmp_path
):
    recipe = write_small_recipe("dml-view", tmp_path)
    cli("train", "--data", small_market, "--recipe", recipe, "--out", tmp_path, "--max-steps", 4)
    cli("export", tmp_path, "--out", tmp_path / "bundle")
    embedder = Embedder(tmp_path / "bundle")
    assert embedder.views == ("1", "2", "3")
    assert not np.array_equal(*(embedder.embed(figures[0], view=view) for view in "12"))


def test_run_with_fit_skip_can_be_timed_and_extended(train, monkeypatch):
    monkeypatch.setattr("cdpm.training.skip.STEP_COUNT", 2)
    settings = {"base": "edge", "model": SMALL_CDPM, "fit_skip": 0.7}
    assert train("--minutes", 1e-9, **settings)["steps"] == 2
    result = train("--max-steps", 3, **settings)
    assert result["steps"] == 3
    assert load_checkpoint(result["checkpoint"]).config.skip > 0


def test_reference_page_is_current(capsys):
    assert main(["recipes"]) == 0
    expected = capsys.readouterr().out
    assert (ROOT / "docs/recipes.md").read_text() == expected, "Run: cdpm recipes > docs/recipes.md"


def test_reference_has_every_key():
    documented_keys = {key.name for keys in list_recipe_keys().values() for key in keys}
    recipes = [load_recipe(name) for name in ("edge", "dml", "dinov2-teacher")]
    tables = [recipe.model for recipe in recipes]
    tables += [recipes[0].sampling, recipes[0].augment, recipes[0].loss, recipes[0].stages[0]]
    keys = {key for table in (Recipe, *tables) for key in table.__struct_fields__}
    assert keys - documented_keys == {"model", "stages", "sampling", "loss"}


def test_the_papers_schedule():
    recipe = load_recipe("cdpm")
    stages = [(s.trains, s.epochs, s.lr, s.step_epochs) for s in recipe.stages[1:]]
    assert stages == [("baseline", 50, 0.01, 20), ("all", 40, 0.01, 15), ("all", 30, 0.001, 20)]
    for dataset, threshold in (("market1501", 0.6), ("dukemtmc", 0.35)):
        assert (
            recipe.model.resolve_for_dataset((), recipe.thresholds.get(dataset)).threshold
            == threshold
        )


def test_recipe_with_bom_and_crlf(tmp_path):
    (tmp_path / "r.toml").write_bytes(
        b'\xef\xbb\xbfbase = "EDGE"\r\n[sampling]\r\nbatch = "48"\r\n'
    )
    assert load_recipe(tmp_path / "r.toml") == load_recipe("edge")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('base = "edge"\n[model]\nhieght = 96', "hieght"),
        ('base = "edge"\n[model]\nheight = 100', "height"),
        ('base = "edge"\n[sampling]\nbatch = 0', "batch"),
        ('base = "edge"\n[model]\nblock_widths = [64, 129, 8, 8]', "at most .64, 128"),
        ('base = "cdpm"\n[model]\nblock_widths = [8, 8, 8, 8]', "requires resnet10"),
        ('base = "cdpm"\nfit_skip = 1', "needs a CDPM with part_relu"),
        ('base = "dml"\nfit_skip = 1', "fit_skip=1.0 needs a CDPM"),
        ('base = "cdpm-variant2"\n[model]\nskip = 1', "and no skip"),
        ('base = "cdpm"\n[thresholds]\nmarket = 0.5', "'market'.*market1501"),
        ('base = "edge"\nkeep_init = 0.5', "Delete keep_init"),
        ('base = "dml"\naugment.splice = 0.5', "needs a CDPM"),
        ('base = "edge"\nsampling.batch = 8\naugment.splice = 0.5', "at least 3 people"),
        ('base = "dinov2-teacher"\nloss.cosine_scale = 0', "cosine_scale"),
        ('base = "egde"', "one of: cdpm"),
        ('base = "r.toml"', "its own base"),
        ("base = edge", "TOML"),
        ("", "model"),
    ],
)
def test_invalid_recipe_names_the_cause(tmp_path, text, cause):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(CdpmError, match=cause):
        load_recipe(tmp_path / "r.toml")
