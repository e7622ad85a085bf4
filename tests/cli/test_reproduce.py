import pytest

from cdpm.benchmarks.paper.quoted_results import TABLES
from cdpm.benchmarks.paper.reproduction import create_recipe
from cdpm.training.recipe import load_recipe


@pytest.mark.parametrize("like", [None, "edge", "dml-view"])
def test_create_recipe_keeps_the_rows_of_a_table_distinct(like):
    for name in ("IV", "V", "dml-studies"):
        recipes = [create_recipe(row, like) for row in TABLES[name]]
        assert len(set(map(repr, recipes))) == len(recipes)
        for row, recipe in zip(TABLES[name], recipes, strict=True):
            uses_like = like is not None and like.startswith("dml") == row.recipe.startswith("dml")
            assert recipe.stages == load_recipe(like if uses_like else row.recipe).stages


def test_reproduce_trains_nothing_if_a_later_recipe_is_invalid(market, cli, tmp_path):
    (tmp_path / "r.toml").write_text('base = "edge"\nfit_skip = 0.7')
    options = ["--data", market, "--like", tmp_path / "r.toml", "--out", tmp_path / "runs"]
    assert "Variant 2 cannot" in cli("reproduce", *options, fails=True)
    assert not (tmp_path / "runs").exists()


def test_reproduce_prints_our_row_beside_the_papers(bundle, market, cli, tmp_path):
    options = ["--like", bundle.parent / "recipe.toml", "--max-steps", 2, "--out", tmp_path]
    (row,) = cli("reproduce", "--data", market, "--table", "IV", "--only", "pcb", *options)[
        "tables"
    ]["IV"]
    assert (row["row"], row["paper"], row["queries"]) == ("Baseline", [93.5, 81.9], 24)


def test_reproduce_refuses_arguments_that_it_would_ignore(market, small_market, cli, tmp_path):
    options = ["reproduce", "--out", tmp_path, "--data", market]
    assert "are both market1501" in cli(*options, small_market, fails=True)
    assert "--only pbc is in none" in cli(*options, "--only", "cdpm", "pbc", fails=True)
