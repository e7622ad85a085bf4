"""The validation of a run's inputs, and their comparison with the run in the output directory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.samples import Dataset
from cdpm.training.data.annotation import Annotations, read_annotations
from cdpm.training.data.training_set import TrainingSet, has_labels, hold_out_people, merge_datasets
from cdpm.training.devices import get_process_count, wait_for_all_processes
from cdpm.training.finalization import ParentModel
from cdpm.training.models.checkpoint import Checkpoint
from cdpm.training.models.config import CdpmConfig, DmlConfig
from cdpm.training.recipe import Recipe
from cdpm.training.run_record import (
    RunRecord,
    check_same_settings,
    compute_crop_digests,
    restore_labels,
)
from cdpm.training.run_state import RunDirectory

log = logging.getLogger("cdpm")


@dataclass(frozen=True)
class Run:
    directory: RunDirectory
    record: RunRecord
    recipe: Recipe
    datasets: Sequence[Dataset]
    training_set: TrainingSet
    annotations: Annotations | None
    init: ParentModel | None
    teachers: Sequence[Checkpoint]


def open_run(
    directory: RunDirectory,
    recipe: Recipe,
    datasets: Sequence[Dataset],
    boundaries: Path | None,
    init: ParentModel | None,
    teachers: Sequence[Checkpoint],
) -> Run:
    """Return the run in `directory` if it has these inputs, or a new run if there is none."""
    _check_inputs(recipe, datasets, boundaries is not None, bool(teachers))
    merged_set = merge_datasets(datasets)
    training_set = hold_out_people(merged_set, recipe)
    annotations = read_annotations(boundaries, merged_set.samples) if boundaries else None
    thresholds = {name.lower(): threshold for name, threshold in recipe.thresholds.items()}
    record = RunRecord(
        recipe=recipe,
        inputs={
            "number of processes": str(get_process_count()),
            "--init": init.checkpoint.identity if init else "",
            "--teacher": " ".join(teacher.identity for teacher in teachers),
        },
        crop_digests=compute_crop_digests(merged_set, annotations),
        labels=training_set.labels.tolist(),
        class_count=training_set.class_count,
        model=recipe.model.resolve_for_dataset(
            training_set.camera_names, thresholds.get(datasets[0].name)
        ),
    )
    if (stored_record := directory.load_record(record, merged_set, annotations)) is not None:
        check_same_settings(stored_record, record, directory.path)
        training_set = restore_labels(
            stored_record, record.crop_digests, merged_set, directory.path
        )
        record, recipe = stored_record, stored_record.original_recipe or recipe
    wait_for_all_processes()
    return Run(directory, record, recipe, datasets, training_set, annotations, init, teachers)


def _check_inputs(
    recipe: Recipe, datasets: Sequence[Dataset], has_boundaries: bool, has_teacher: bool
) -> None:
    model = recipe.model
    has_vertical_head = isinstance(model, CdpmConfig) and model.vertical != "none"
    needs_labels = recipe.fit_skip or any(stage.trains == "ide" for stage in recipe.stages)
    if not any(map(has_labels, datasets)) and (needs_labels or not has_teacher):
        raise CdpmError(
            "The crops in --data have no labels. Give --data a directory for each person, or give "
            "--teacher "
            "with a recipe that has no `fit_skip` and no IDE stage. For tracks, use cdpm adapt."
        )
    if not all(map(has_labels, datasets)) and not has_teacher:
        if not has_vertical_head:
            raise CdpmError(
                "Unlabelled crops need --teacher, or a CDPM with a vertical head. Give --teacher, "
                "or omit them from --data and --unlabeled."
            )
        log.warning("Without --teacher, unlabelled crops train only the vertical head.")
    if len(datasets) > 1 and isinstance(model, DmlConfig) and model.view_specific:
        raise CdpmError(
            f"model.view_specific needs the cameras of one data set, but --data has "
            f"{len(datasets)}. Give one, or use the recipe dml."
        )
    for name in recipe.thresholds:
        if name.lower().startswith("own-") and name.lower() != datasets[0].name:
            raise CdpmError(
                f"[thresholds] has the key {name!r}, but the first --data is named "
                f"{datasets[0].name}. Correct the key, or set model.threshold."
            )
    augmentations = [stage.augment or recipe.augment for stage in recipe.stages]
    can_align = has_boundaries or recipe.predict_boundaries or any(a.loosen for a in augmentations)
    if has_vertical_head and not can_align:
        log.warning(
            "With no --boundaries and augment.loosen = 0, every crop is assumed to be a tight box."
        )
    if not has_teacher and (recipe.loss.ranking or any(a.dye or a.blend for a in augmentations)):
        log.warning(
            "Without --teacher, loss.ranking, augment.dye and augment.blend have no effect."
        )
