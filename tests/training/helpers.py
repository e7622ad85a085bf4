"""Very small recipes and data sets, and the training data pipeline without a run."""

import json

import msgspec
import torch

from cdpm.runtime.synthetic import draw_person
from cdpm.training.data.batches import BatchLoader
from cdpm.training.data.boundaries import BoundaryStore
from cdpm.training.data.crop_store import CropStore
from cdpm.training.data.sampler import BatchSampler
from cdpm.training.data.training_set import merge_datasets, read_training_dataset
from cdpm.training.models.checkpoint import Checkpoint
from cdpm.training.models.config import CdpmConfig
from cdpm.training.models.registry import build_network
from cdpm.training.objectives.base import Batch

CPU = torch.device("cpu")
SMALL_CDPM = {
    "backbone": "resnet10",
    "block_widths": (4, 4, 4, 4),
    "height": 32,
    "width": 16,
    "parts": 2,
    "part_dim": 8,
    "head_dim": 8,
}
SMALL_DML = {"height": 32, "width": 16, "channels": 4, "dim": 8}
SMALL_VIT = {"backbone": "test_vit", "height": 32, "width": 16, "patch_grid": (4, 2)}
TWO_STAGES = [{"epochs": 1, "lr": 0.01}, {"epochs": 1, "lr": 1e-3, "optimizer": "adamw"}]


def write_recipe(path, base, **tables):
    """Write a recipe with batches of 8 crops that needs no download."""

    def encode_toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{k} = {encode_toml(v)}" for k, v in value.items()) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(encode_toml, value))}]"
        return json.dumps(value).replace("Infinity", "inf")

    tables = {"base": base, "pretrained": "", "sampling": {"batch": 8, "per_person": 2}} | tables
    path.write_text("\n".join(f"{key} = {encode_toml(value)}" for key, value in tables.items()))
    return path


def write_small_recipe(name, directory):
    """Write the built-in recipe `name` with only its sizes reduced."""
    model = SMALL_DML if name.startswith("dml") else SMALL_CDPM
    tables = {"sampling": {"batch": 16 if name == "cdpm-mgf" else 8}, "predict_boundaries": False}
    if name in ("dinov2-teacher", "siglip-teacher"):
        model = SMALL_VIT
    elif name == "cdpm-mgf":
        model = SMALL_CDPM | {"height": 96, "parts": 3, "granularities": [2]}
    elif name == "edge-teacher":
        tables["sampling"]["per_person"] = 2
    return write_recipe(directory / f"{name}.toml", name, model=model, **tables)


def write_checkpoint(path, terms="", **config):
    """Write a small, untrained CDPM."""
    torch.manual_seed(0)
    network = build_network(CdpmConfig(**(SMALL_CDPM | {"part_relu": False} | config)))
    Checkpoint.of(network, terms, ("elsewhere",)).save(path)
    return path


def draw_people(directory, person_count, crop_count, first_person=0):
    """Write `directory/p<person>/<shot>.png`. The names do not depend on `first_person`."""
    for person in range(person_count):
        (directory / f"p{person}").mkdir(parents=True, exist_ok=True)
        for shot in range(crop_count):
            image = draw_person(first_person + person, shot).image.resize((16, 32))
            image.save(directory / f"p{person}" / f"{shot}.png")
    return directory


def build_loader(recipe, *sources, annotations=None, predictor=None, has_teacher=False, device=CPU):
    training_set = merge_datasets([read_training_dataset(source, 0) for source in sources])
    return BatchLoader(
        recipe,
        BatchSampler(training_set, recipe.sampling, recipe.seed),
        CropStore(training_set, recipe.model.size, device),
        BoundaryStore(len(training_set.samples), annotations, predictor, device),
        has_teacher,
    )


def replace_model(recipe, **changes):
    return msgspec.structs.replace(recipe, model=msgspec.structs.replace(recipe.model, **changes))


def draw_batch(input_size, **changes):
    """Return four random crops of two people."""
    fields = {
        "images": 255 * torch.rand(4, 3, *input_size),
        "labels": torch.tensor([0, 0, 1, 1]),
        "camera_indices": torch.tensor([0, 1, 1, 1]),
        "boundaries": torch.tensor([[0.1, 0.9]] * 4),
        "has_boundaries": torch.full((4,), True),
    }
    return Batch(**(fields | changes))
