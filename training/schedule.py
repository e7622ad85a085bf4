"""A run's position in its stages under a step or time budget, and the learning rate there."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

from cdpm.runtime.errors import CdpmError
from cdpm.training.recipe import Stage

MIN_TRAINING_FRACTION = 0.25
"""The fraction of `--minutes` that the steps get, however long the other work takes."""
INITIAL_LR_FACTOR = 0.04


@dataclass(frozen=True)
class Budget:
    """Limits on a whole run. All stages are scaled in proportion."""

    max_steps: int | None = None
    minutes: float | None = None


@dataclass
class TrainingProgress:
    """The completed work of a run. The field names are part of the resume format."""

    steps: int = 0
    seconds: float = 0.0
    """The time in the training loop."""
    overhead_seconds: float = 0.0
    """The time before the first step, and the estimated time after the last."""
    stage: int = 0
    """The index of the last step's stage, to which the optimizer state belongs."""
    finished: bool = False
    budget: Budget = Budget()


class Schedule:
    """A position is a number of scheduled steps. Under `budget.minutes` it follows the clock."""

    def __init__(self, stages: tuple[Stage, ...], steps_per_epoch: float, budget: Budget) -> None:
        self.budget = budget
        step_counts = [max(1, round(stage.epochs * steps_per_epoch)) for stage in stages]
        if budget.max_steps is not None and sum(step_counts) > budget.max_steps:
            # Every stage keeps at least one step, so that the whole model is trained.
            extra_steps = max(0, budget.max_steps - len(stages))
            step_counts = [
                1 + extra_steps * step_count // sum(step_counts) for step_count in step_counts
            ]
            step_counts[-1] += max(0, budget.max_steps - sum(step_counts))
        self.step_counts = step_counts
        self.stage_ends = list(accumulate(step_counts))
        self.total_steps = self.stage_ends[-1]

    def get_position(self, progress: TrainingProgress) -> float:
        if self.budget.minutes is None:
            return min(progress.steps, self.total_steps)
        budget_seconds = 60 * self.budget.minutes
        training_seconds = max(
            budget_seconds - progress.overhead_seconds, MIN_TRAINING_FRACTION * budget_seconds
        )
        position = self.total_steps * progress.seconds / training_seconds
        return min(max(position, progress.steps if self.budget.max_steps else 0), self.total_steps)

    def get_resume_position(self, progress: TrainingProgress) -> float:
        """A finished run continues under a larger budget. An unfinished one stays in its stage."""
        position, is_same_budget = self.get_position(progress), self.budget == progress.budget
        if progress.finished or not progress.steps:
            return self.total_steps if progress.finished and is_same_budget else position
        if is_same_budget:
            return min(position, self.stage_ends[progress.stage])
        if bisect_right(self.stage_ends, position) != progress.stage:
            raise CdpmError(
                f"This run has completed {progress.steps} steps and {progress.seconds / 60:.1f} "
                f"minutes of {progress.budget}, and {self.budget} would move it to another stage "
                "or past its end. Repeat its --max-steps and --minutes, or choose another --out."
            )
        return position

    def locate_stage(self, position: float) -> tuple[int, float]:
        """Return the index of the stage at `position`, and the completed fraction of that stage."""
        index = bisect_right(self.stage_ends, position)
        start = self.stage_ends[index] - self.step_counts[index]
        return index, (position - start) / self.step_counts[index]


def compute_lr_factor(stage: Stage, stage_fraction: float) -> float:
    """Return the ratio of the learning rate to its peak, after `stage_fraction` of `stage`."""
    if stage.schedule == "step":
        return 0.1 ** math.floor(stage_fraction * stage.epochs / stage.step_epochs + 1e-9)
    if stage_fraction < stage.warmup:
        return INITIAL_LR_FACTOR + (1 - INITIAL_LR_FACTOR) * stage_fraction / stage.warmup
    remaining_fraction = min(1, (1 - stage_fraction) / (1 - max(stage.warmup, stage.decay_start)))
    return (
        (1 - math.cos(math.pi * remaining_fraction)) / 2
        if stage.schedule == "cosine"
        else remaining_fraction
    )
