"""The pure choice of batches and sessions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdpm.runtime.backends.scheduling import (
    BatchLimits,
    MeasuredTimes,
    get_batch_buckets,
    plan_batches,
    select_batch_bucket,
)

TWO_CORES, EIGHT_CORES, GPU = BatchLimits(1, 32, 2), BatchLimits(1, 32, 8), BatchLimits(32, 32, 2)


@pytest.mark.parametrize(
    ("limits", "crop_count", "other_crop_counts", "times", "expected_batch_sizes"),
    [
        (TWO_CORES, 0, [], [], ([], [])),
        (TWO_CORES, 1, [], [], ([], [1])),
        (TWO_CORES, 13, [], [0.001], ([7, 6], [])),
        (TWO_CORES, 13, [], [0.01], ([6, 6], [1])),  # A slow model's odd crop gets both cores,
        (TWO_CORES, 13, [1], [0.01], ([7, 6], [])),  # unless another call needs them,
        (TWO_CORES, 13, [], [0.01, 0.009], ([7, 6], [])),  # or that was measured to be no faster.
        (TWO_CORES, 100, [], [], ([25] * 4, [])),
        (TWO_CORES, 1, [1], [], ([], [1])),
        (TWO_CORES, 1, [1, 1], [], ([1], [])),  # Single crops from many threads get a core each.
        (TWO_CORES, 4, [500], [], ([], [1] * 4)),  # A frame does not queue behind a long call.
        (EIGHT_CORES, 4, [], [], ([], [1] * 4)),
        (EIGHT_CORES, 5, [], [], ([1] * 5, [])),
        (BatchLimits(8), 20, [3], [1], ([], [8, 8, 4])),
        (GPU, 13, [], [], ([], [13])),
        (GPU, 70, [], [], ([32, 32, 6], [])),
    ],
)
def test_batch_sizes(limits, crop_count, other_crop_counts, times, expected_batch_sizes):
    schedule = plan_batches(limits, crop_count, other_crop_counts, MeasuredTimes(*times))
    assert tuple(list(map(len, batches)) for batches in schedule) == expected_batch_sizes


@given(
    st.sampled_from([TWO_CORES, EIGHT_CORES, GPU, BatchLimits(8), BatchLimits(1, 8, 3)]),
    st.integers(0, 40) | st.integers(0, 3000),
    st.lists(st.integers(0, 100), max_size=4),
    st.sampled_from([0, 1]),
)
def test_batches_cover_every_crop_once_within_the_limits(
    limits, crop_count, other_crop_counts, seconds
):
    throughput_batches, latency_batches = plan_batches(
        limits, crop_count, other_crop_counts, MeasuredTimes(seconds)
    )
    indices = [index for batch in throughput_batches + latency_batches for index in batch]
    assert indices == list(range(crop_count))
    assert all(0 < len(batch) <= limits.throughput_batch_size for batch in throughput_batches)
    assert all(0 < len(batch) <= limits.latency_batch_size for batch in latency_batches)


@pytest.mark.parametrize("max_batch_size", [1, 3, 8, 20, 32])
def test_selected_bucket_is_the_smallest_that_fits(max_batch_size):
    buckets = get_batch_buckets(max_batch_size)
    for batch_size in range(1, max_batch_size + 1):
        expected = min(bucket for bucket in buckets if bucket >= batch_size)
        assert select_batch_bucket(batch_size, max_batch_size) == expected
