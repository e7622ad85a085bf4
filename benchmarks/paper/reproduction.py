"""Training and scoring the rows of the papers' accuracy tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cdpm.benchmarks.paper.quoted_results import TABLES, Row
from cdpm.export.bundling import export_bundle
from cdpm.runtime.cache import compute_cache_key
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.datasets import read_dataset
from cdpm.runtime.evaluation.metrics import Scores
from cdpm.runtime.evaluation.samples import REPORTED_SPLITS, TUNING_SPLIT, Dataset
from cdpm.runtime.evaluation.scoring import EmbeddingCache, evaluate
from cdpm.runtime.manifest import MANIFEST_FILENAME, read_manifest
from cdpm.runtime.messages import quote_path
from cdpm.training.models.checkpoint import load_checkpoint
from cdpm.training.recipe import Recipe, load_recipe
from cdpm.training.schedule import Budget
from cdpm.training.train import train

# The model keys that distinguish the rows of a table.
_ABLATION_KEYS = (
    "vertical", "horizontal", "regressors_share", "plain_regressors", "granularities", "holistic",
    "visible_parts",
)  # fmt: skip


@dataclass(frozen=True)
class Experiment:
    """One row of a table, on one data set."""

    table: str
    row: Row
    recipe: Recipe
    dataset_name: str
    dataset_path: str


def plan_experiments(
    tables: Sequence[str],
    dataset_paths: Sequence[str],
    only: Sequence[str] | None,
    like: str | None,
) -> list[Experiment]:
    """Return the rows that have data. Every recipe is validated now, before hours of training."""
    path_by_name: dict[str, str] = {}
    for path in dataset_paths:
        name = read_dataset(path).name
        if path_by_name.setdefault(name, path) != path:
            raise CdpmError(
                f"--data {quote_path(path_by_name[name])} and {quote_path(path)} are both {name}. "
                "Give one of them."
            )
    recipe_names = {row.recipe for table in tables for row in TABLES[table]}
    if unknown_names := set(only or ()) - recipe_names:
        raise CdpmError(
            f"--only {min(unknown_names)} is in none of the tables {', '.join(tables)}. "
            f"Choose from {', '.join(sorted(recipe_names))}."
        )
    experiments = [
        Experiment(table, row, create_recipe(row, like), name, path_by_name[name])
        for table in tables
        for row in TABLES[table]
        for name in row.quoted
        if name in path_by_name and row.recipe in (only or recipe_names)
    ]
    if not experiments:
        raise CdpmError(
            f"None of the tables {', '.join(tables)} has a row for {', '.join(path_by_name)}. "
            "Give another --table, --only or --data."
        )
    return experiments


def create_recipe(row: Row, like: str | None) -> Recipe:
    """Return the row's recipe, or `like` with the row's modules if it has the same architecture."""
    row_recipe, base_recipe = load_recipe(row.recipe), load_recipe(like or row.recipe)
    is_same_architecture = type(base_recipe.model) is type(row_recipe.model)
    sections = msgspec.to_builtins(base_recipe if is_same_architecture else row_recipe)
    model = sections["model"]
    model |= {key: getattr(row_recipe.model, key) for key in _ABLATION_KEYS if key in model}
    if model.get("regressors_share") == "features":
        model["head_dim"] = model["part_dim"]
    for name, settings in row.changes.items():
        sections[name] |= settings
    try:
        return msgspec.convert(sections, Recipe)
    except msgspec.ValidationError as error:
        raise CdpmError(
            f"{row.title} cannot be trained with --like {quote_path(like)}: {error}. "
            "Leave that row out with --only."
        ) from error


def run_experiment(
    experiment: Experiment,
    splits: Sequence[int] | None,
    output_directory: Path,
    budget: Budget,
    boundaries: Path | None,
    device: str | None,
) -> list[Scores]:
    """Train on each split, or resume, and return the scores of its exported bundle in FP32."""
    row, recipe, scores = experiment.row, experiment.recipe, []
    run_name = f"{row.recipe}-{compute_cache_key(recipe, budget)[:6]}"
    for dataset in _read_splits(experiment, splits):
        directory = output_directory / dataset.origin.replace("/", "-") / run_name
        result = train(recipe, [dataset], directory, budget, boundaries=boundaries, device=device)
        if result is None:
            raise CdpmError("cdpm reproduce runs as one process. Use torchrun with cdpm train.")
        checkpoint, bundle = load_checkpoint(result.checkpoint), directory / "bundle"
        is_exported = (bundle / MANIFEST_FILENAME).exists()
        if not is_exported or read_manifest(bundle).identity != checkpoint.identity:
            export_bundle(checkpoint, bundle, ["fp32"])
        with Embedder(bundle, precision="fp32") as embedder:
            scores.append(evaluate([EmbeddingCache(embedder)], dataset, row.multi_query))
    return scores


def _read_splits(experiment: Experiment, splits: Sequence[int] | None) -> Iterator[Dataset]:
    dataset = read_dataset(experiment.dataset_path)
    if dataset.split is None:
        yield dataset
        return
    for split in [TUNING_SPLIT] if experiment.table == "dml-studies" else splits or REPORTED_SPLITS:
        yield read_dataset(experiment.dataset_path, split)
