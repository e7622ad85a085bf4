"""The training loop: the same for every network, on a CPU, a GPU, or several under `torchrun`."""

import time
from collections.abc import Callable

import torch
from tqdm import tqdm

from cdpm.training.data.batches import BatchLoader
from cdpm.training.data.random_generator import derive_seed
from cdpm.training.devices import broadcast_seconds, get_process_count, get_rank
from cdpm.training.divergence import check_finite
from cdpm.training.objectives.base import Objective
from cdpm.training.optimizers import OptimizerState, freeze_layers
from cdpm.training.schedule import Schedule, TrainingProgress
from cdpm.training.teacher import Teachers
from cdpm.training.train_step import StageTrainer

MAX_SAVE_INTERVAL_SECONDS = 60.0
LOG_INTERVAL_STEPS = 20
_BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


def run_stages(
    objective: Objective,
    loader: BatchLoader,
    teachers: Teachers | None,
    schedule: Schedule,
    progress: TrainingProgress,
    optimizer_state: OptimizerState,
    save_state: Callable[[OptimizerState], None],
) -> None:
    """Train from `progress` to the end of `schedule`, and update `progress` in place.

    `save_state` is called periodically, but not after the last step.
    """
    stages, device = loader.recipe.stages, loader.crop_store.device
    for stage in stages:  # A wrong pattern in a later stage must fail now.
        freeze_layers(objective, stage.frozen)
    trainer = None
    start_time = save_time = step_end_time = time.monotonic()

    def measure_elapsed_seconds() -> float:
        nonlocal step_end_time
        previous_time, step_end_time = step_end_time, time.monotonic()
        return broadcast_seconds(step_end_time - previous_time, device)

    position, total_steps = schedule.get_resume_position(progress), schedule.total_steps
    with tqdm(
        total=total_steps,
        initial=position,
        bar_format=_BAR_FORMAT,
        mininterval=2,
        disable=get_rank() > 0,
    ) as progress_bar:
        while position < total_steps:
            stage_index, stage_fraction = schedule.locate_stage(position)
            stage = stages[stage_index]
            batch_index = progress.steps * get_process_count() + get_rank()
            batch = loader.get_batch(batch_index, stage, stage_fraction)
            if teachers is not None and loader.uses_teacher(stage):
                batch = teachers.label_batch(batch, progress.steps)
            if trainer is None or stage_index != progress.stage:
                trainer = StageTrainer(objective, stage)
                trainer.prepare(batch)
                trainer.optimizer.load_state(
                    optimizer_state if stage_index == progress.stage else {}
                )
                progress.stage, optimizer_state = stage_index, {}
                progress.overhead_seconds += measure_elapsed_seconds()
                progress_bar.set_description(
                    f"stage {stage_index + 1}/{len(stages)}", refresh=False
                )

            torch.manual_seed(derive_seed(loader.recipe.seed, batch_index, 2))
            losses = trainer.step(batch, stage_fraction)
            if progress.steps % LOG_INTERVAL_STEPS == 0:
                check_finite({f"the {name} loss": loss for name, loss in losses.items()})
                postfix = {name: f"{loss:.3f}" for name, loss in losses.items()}
                progress_bar.set_postfix({"step": progress.steps, **postfix}, refresh=False)
            progress.steps += 1
            progress.seconds += measure_elapsed_seconds()
            # The position stops at each stage's end, so that no time budget skips a stage.
            position = min(schedule.get_position(progress), schedule.stage_ends[stage_index])
            progress.finished, progress.budget = position >= total_steps, schedule.budget
            progress_bar.update(position - progress_bar.n)

            # The interval starts short, so that a run that is often killed still advances.
            interval = min(MAX_SAVE_INTERVAL_SECONDS, max(5.0, save_time - start_time))
            if step_end_time - save_time >= interval and not progress.finished:
                check_finite(objective.state_dict())
                save_state(trainer.optimizer.get_state())
                save_time = time.monotonic()
    progress.finished = True
