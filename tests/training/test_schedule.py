import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdpm import CdpmError
from cdpm.training.recipe import Stage
from cdpm.training.schedule import Budget, Schedule, TrainingProgress, compute_lr_factor

STAGES = (Stage(epochs=1, lr=1), Stage(epochs=3, lr=1))


def test_time_budget_moves_the_position_by_the_clock_less_the_overhead():
    timed_schedule, progress = (
        Schedule(STAGES, 10, Budget(minutes=2)),
        TrainingProgress(7, seconds=30),
    )
    assert Schedule(STAGES, 10, Budget()).get_position(progress) == 7
    assert timed_schedule.get_position(progress) == 10
    progress.overhead_seconds = 60
    assert timed_schedule.get_position(progress) == 20
    assert timed_schedule.locate_stage(25) == (1, 0.5)


def test_another_budget_cannot_end_an_unfinished_run():
    progress = TrainingProgress(steps=8)
    assert Schedule(STAGES, 10, Budget(max_steps=90)).get_resume_position(progress) == 8
    with pytest.raises(CdpmError, match="Repeat its --max-steps"):
        Schedule(STAGES, 10, Budget(max_steps=8)).get_resume_position(progress)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.integers(1, 500))
def test_max_steps_shortens_every_stage(epochs, max_steps):
    schedule = Schedule(tuple(Stage(epochs=count, lr=1) for count in epochs), 10, Budget(max_steps))
    assert min(schedule.step_counts) >= 1
    assert schedule.total_steps == max(len(epochs), min(max_steps, 10 * sum(epochs)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"step_epochs": 20}, {0: 1, 0.38: 1, 0.4: 0.1, 0.8: 0.01}),
        ({"schedule": "one-cycle"}, {0: 0.04, 0.1: 1, 0.55: 0.5, 1: 0}),
        ({"schedule": "one-cycle", "decay_start": 0.6}, {0.3: 1, 0.6: 1, 0.9: 0.25}),
        ({"schedule": "cosine", "warmup": 0}, {0: 1, 1 / 3: 0.75, 1: 0}),
    ],
)
def test_learning_rate_factors(settings, expected):
    stage = Stage(epochs=50, lr=0.01, **settings)
    assert {key: compute_lr_factor(stage, key) for key in expected} == pytest.approx(expected)
