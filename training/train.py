"""A whole training run: from a recipe and data sets to a checkpoint."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from cdpm.runtime.bundle import get_parent_mappings_path, open_model
from cdpm.runtime.evaluation.samples import Dataset
from cdpm.training import devices
from cdpm.training.data.batches import BatchLoader
from cdpm.training.data.boundaries import BoundaryStore
from cdpm.training.data.crop_store import INFERENCE_BATCH_SIZE, CropStore
from cdpm.training.data.random_generator import derive_seed
from cdpm.training.data.sampler import BatchSampler
from cdpm.training.divergence import DivergenceError, check_network
from cdpm.training.finalization import Finalizer, ParentModel, collect_provenance
from cdpm.training.held_out import select_query_crops
from cdpm.training.inference import measure_pass_limit
from cdpm.training.initialization import load_pretrained_backbone, load_weights
from cdpm.training.loop import run_stages
from cdpm.training.models.checkpoint import Checkpoint, load_checkpoint
from cdpm.training.models.network import Network
from cdpm.training.models.registry import build_network
from cdpm.training.models.vit import Vit
from cdpm.training.objectives.base import Objective
from cdpm.training.objectives.registry import build_objective
from cdpm.training.optimizers import OptimizerState
from cdpm.training.recipe import Recipe
from cdpm.training.run_record import HeldOutScore, create_data_error
from cdpm.training.run_setup import Run, open_run
from cdpm.training.run_state import RunDirectory
from cdpm.training.schedule import MIN_TRAINING_FRACTION, Budget, Schedule, TrainingProgress
from cdpm.training.teacher import Teachers

log = logging.getLogger("cdpm")
IMPRINTING_CROP_COUNT = 4096


@dataclass(frozen=True)
class TrainingResult:
    checkpoint: Path
    progress: TrainingProgress
    held_out: HeldOutScore | None
    was_finished: bool
    """The output directory already held the finished run, and its model is unchanged."""


def train(
    recipe: Recipe,
    datasets: Sequence[Dataset],
    output_directory: Path,
    budget: Budget = Budget(),  # noqa: B008
    *,
    boundaries: Path | None = None,
    init: ParentModel | None = None,
    teachers: Sequence[Checkpoint] = (),
    device: str | None = None,
    compile: bool = False,
    start_time: float | None = None,
    on_start: Callable[[Run], None] = lambda run: None,
) -> TrainingResult | None:
    """Start or resume a run. Under `torchrun`, all processes but the first return None.

    `budget.minutes` counts from `start_time`, a value of `time.monotonic`.
    """
    start_time = start_time or time.monotonic()
    directory = RunDirectory(output_directory)
    with (
        devices.open_device(device) as torch_device,
        directory.lock() if devices.get_rank() == 0 else nullcontext(),
    ):
        if compile:
            devices.check_compile_support(torch_device)
        run = open_run(directory, recipe, datasets, boundaries, init, teachers)
        record, is_main_process = run.record, devices.get_rank() == 0
        sampler = BatchSampler(run.training_set, run.recipe.sampling, run.recipe.seed)
        steps_per_epoch = sampler.batches_per_epoch / devices.get_process_count()
        schedule = Schedule(run.recipe.stages, steps_per_epoch, budget)
        is_at_end = schedule.get_resume_position(record.progress) >= schedule.total_steps
        was_finished = is_at_end and bool(record.fingerprint)
        if was_finished and (deleted_count := len(record.labels) - len(run.training_set.labels)):
            raise create_data_error(output_directory, 0, deleted_count)
        if not was_finished:
            if is_main_process:
                on_start(run)
            _execute_run(run, sampler, schedule, torch_device, compile, start_time)
        if not is_main_process:
            return None
        directory.finish_run(record)
        return TrainingResult(
            directory.checkpoint_path, record.progress, record.held_out, was_finished
        )


def _execute_run(
    run: Run,
    sampler: BatchSampler,
    schedule: Schedule,
    device: torch.device,
    compile: bool,
    start_time: float,
) -> None:
    """Train to the end of `schedule`, write the model, and update `run.record`."""
    recipe, record, directory, budget = run.recipe, run.record, run.directory, schedule.budget
    parents = [run.init] if run.init else []
    if is_extension := directory.checkpoint_path.exists():
        parents.insert(0, load_parent_model(directory.checkpoint_path))
    objective, is_trained = _build_objective(run, parents, device)
    network = objective.network
    teachers = Teachers(run.teachers, network, recipe) if run.teachers else None
    crop_store = CropStore(run.training_set, recipe.model.size, device)
    max_crop_count, seconds_per_crop = measure_pass_limit(network, crop_store, budget)

    optimizer_state: OptimizerState = {}
    teacher_state = teachers.state if teachers else {}
    if directory.resume_path.exists():
        stored_teacher_state, optimizer_state = directory.load_state(record, objective)
        teacher_state |= stored_teacher_state
    elif teachers is not None:
        crop_limits = [
            measure_pass_limit(teacher, crop_store, budget)[0] for teacher in teachers.networks
        ]
        teachers.fit_projections(crop_store, min(crop_limits))
    elif is_trained or recipe.loss.cosine_scale:
        crop_count = min(max(IMPRINTING_CROP_COUNT, 4 * record.class_count), max_crop_count)
        indices = run.training_set.select_per_class(crop_count)
        objective.eval().imprint_classifiers(crop_store.iterate_batches(indices, "imprinting"))

    predictor = _load_boundary_predictor(run, network) if recipe.predict_boundaries else None
    boundary_store = BoundaryStore(
        len(run.training_set.samples), run.annotations, predictor, device
    )
    loader = BatchLoader(recipe, sampler, crop_store, boundary_store, teachers is not None)
    sources = [*([run.init.checkpoint] if run.init else []), *run.teachers]
    queries = select_query_crops(run.training_set, run.datasets, sources)
    finalizer = Finalizer(recipe, crop_store, parents, queries, max_crop_count, bool(run.teachers))
    provenance = collect_provenance(run.datasets, run.training_set, sources)
    if budget.minutes is not None and not record.progress.steps:
        overhead_seconds = (
            finalizer.estimate_seconds(seconds_per_crop) + time.monotonic() - start_time
        )
        record.progress.overhead_seconds = devices.broadcast_seconds(overhead_seconds, device)
        if overhead_seconds > (1 - MIN_TRAINING_FRACTION) * 60 * budget.minutes:
            message = "The run will exceed --minutes %g: setup and finalization take about %.0f s."
            log.warning(message, budget.minutes, overhead_seconds)

    def save_state(optimizer_state: OptimizerState) -> None:
        if devices.get_rank() == 0:
            directory.save_state(record, objective, teacher_state, optimizer_state)

    record.fingerprint, record.held_out = "", None
    devices.wait_for_all_processes()
    compiled_networks = [network, *(teachers.networks if teachers else [])] if compile else []
    try:
        with devices.compile_backbones(compiled_networks):
            run_stages(
                objective, loader, teachers, schedule, record.progress, optimizer_state, save_state
            )
        if devices.get_rank() == 0:
            indices = run.training_set.select_evenly(INFERENCE_BATCH_SIZE)
            check_network(network, crop_store.get_crops(indices))
            save_state({})
            path = directory.checkpoint_path
            checkpoint, record.held_out = finalizer.write_model(objective, provenance, path)
            record.fingerprint = checkpoint.identity
            if (
                is_extension
                and (replaced_fingerprint := parents[0].checkpoint.identity) != record.fingerprint
            ):
                get_parent_mappings_path(path, replaced_fingerprint).unlink(missing_ok=True)
    except DivergenceError:
        # Resuming would repeat the same steps, and the file would block a corrected recipe.
        directory.resume_path.unlink(missing_ok=True)
        raise


def load_parent_model(model: str | Path) -> ParentModel:
    """Load a checkpoint or a bundle, with the mappings from its ancestors."""
    return ParentModel(load_checkpoint(model), open_model(model).load_parent_mappings())


def _build_objective(
    run: Run, parents: Sequence[ParentModel], device: torch.device
) -> tuple[Objective, bool]:
    """Return the objective, and whether all of its network's layers are already trained."""
    recipe, record, is_resuming = run.recipe, run.record, run.directory.resume_path.exists()
    if record.progress.steps and not is_resuming:  # `fit_skip` may have changed the config.
        record.model = parents[0].checkpoint.config
    torch.manual_seed(derive_seed(recipe.seed))
    network, is_trained = build_network(record.model), False
    if parents and not is_resuming:
        weights = parents[0].checkpoint.get_state_dict()
        is_trained = load_weights(network, weights, "The --init checkpoint")
    elif recipe.pretrained.lower() not in ("", "none") and not is_resuming:
        load_pretrained_backbone(network, recipe.pretrained)
    objective = build_objective(network, recipe.loss, max(1, record.class_count))
    return objective.to(device), is_trained


def _load_boundary_predictor(run: Run, network: Network) -> Network | None:
    """Return `--init` if it has a vertical head, or else the default model; None if unneeded."""
    if network.selection is None and not isinstance(network, Vit):
        return None
    predictor = run.init.checkpoint.network() if run.init else None
    if predictor is None or predictor.selection is None:
        predictor = load_checkpoint(None).network()
    return predictor.to(network.pixel_mean.device)
