"""The record that identifies a run, and the comparison of a stored run with a requested one."""

import hashlib
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tqdm import tqdm

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.provenance import compute_crop_digest
from cdpm.runtime.messages import quote_path
from cdpm.training.data.annotation import Annotations
from cdpm.training.data.training_set import TrainingSet
from cdpm.training.models.config import ModelConfig
from cdpm.training.recipe import Recipe
from cdpm.training.schedule import TrainingProgress

VERSION = 2
MAX_DELETED_FRACTION = 0.05
"""A run resumes after the deletion of this fraction of its crops, or of one crop."""


class HeldOutScore(msgspec.Struct):
    rank1: float
    map: float
    person_count: int


class RunRecord(msgspec.Struct, kw_only=True):
    """It contains no names, pixels or embeddings."""

    version: int = VERSION
    recipe: Recipe
    inputs: dict[str, str]
    """The fingerprints of `--init` and `--teacher`, and the number of processes."""
    crop_digests: list[str]
    labels: list[int]
    """Each crop's label in the `TrainingSet`. They are stored, so that deletions change none."""
    class_count: int
    model: ModelConfig
    """The config of the network in training."""
    progress: TrainingProgress = msgspec.field(default_factory=TrainingProgress)
    original_recipe: Recipe | None = None
    """The recipe that the run follows, if it began under another version of a built-in recipe."""
    fingerprint: str = ""
    """That of the checkpoint which was written at `progress`, if one was."""
    held_out: HeldOutScore | None = None


def compute_crop_digests(training_set: TrainingSet, annotations: Annotations | None) -> list[str]:
    """Hash each crop's content, data set, person, camera and boundaries; not its file name."""
    digests = []
    for index, sample in enumerate(tqdm(training_set.samples, "hashing", leave=False, delay=2)):
        boundaries = annotations and annotations.boundaries[index].tolist()
        dataset_index = int(training_set.dataset_indices[index])
        labels = [dataset_index, sample.person, sample.camera, boundaries]
        content = compute_crop_digest(sample.path) + json.dumps(labels).encode()
        digests.append(hashlib.sha256(content).hexdigest()[:16])
    return digests


def decode_json(text: str | bytes) -> Any:
    """Drop the nulls, so that they become defaults: JSON stores an infinite float as null."""
    return json.loads(
        text, object_hook=lambda table: {k: v for k, v in table.items() if v is not None}
    )


def check_same_settings(
    stored_record: RunRecord, requested_record: RunRecord, directory: Path
) -> None:
    def get_settings(record: RunRecord) -> dict[str, Any]:
        recipe = msgspec.convert(decode_json(msgspec.json.encode(record.recipe)), Recipe)
        return {"recipe": msgspec.to_builtins(recipe) | {"base": ""}, **record.inputs}

    if differences := _list_differences(
        get_settings(stored_record), get_settings(requested_record)
    ):
        hint = " Each release's `default` may be another model." * ("--init" in differences)
        raise CdpmError(
            f"{quote_path(directory)} holds a run with another {' and '.join(differences)}. "
            f"Repeat that run's settings to resume it, or choose another --out.{hint}"
        )


def _list_differences(
    stored_value: object, requested_value: object, key_path: str = ""
) -> list[str]:
    """Return dotted keys such as `recipe.model.skip`. An unset key equals a false one."""
    if not (isinstance(stored_value, dict) and isinstance(requested_value, dict)):
        return [] if (stored_value or None) == (requested_value or None) else [key_path.lstrip(".")]
    return [
        difference
        for key in stored_value | requested_value
        for difference in _list_differences(
            stored_value.get(key), requested_value.get(key), f"{key_path}.{key}"
        )
    ]


def restore_labels(
    stored_record: RunRecord, crop_digests: list[str], training_set: TrainingSet, directory: Path
) -> TrainingSet:
    """Return `training_set` with the stored run's labels. It may lack a few of that run's crops."""
    labels_by_digest = defaultdict(list)
    for digest, label in zip(stored_record.crop_digests, stored_record.labels, strict=True):
        labels_by_digest[digest].append(label)
    labels = [labels_by_digest[digest].pop() for digest in crop_digests if labels_by_digest[digest]]
    new_count, deleted_count = (
        len(crop_digests) - len(labels),
        len(stored_record.labels) - len(labels),
    )
    if new_count or deleted_count > max(1, MAX_DELETED_FRACTION * len(stored_record.labels)):
        raise create_data_error(directory, new_count, deleted_count)
    return replace(training_set, labels=np.array(labels), class_count=stored_record.class_count)


def create_data_error(directory: Path, new_count: int, deleted_count: int) -> CdpmError:
    return CdpmError(
        f"{quote_path(directory)} holds a run with another data set or --boundaries: {new_count} "
        "crops are "
        f"new or changed, and {deleted_count} of the run's are missing. Repeat that run's --data "
        "and --boundaries, or choose another --out."
    )
