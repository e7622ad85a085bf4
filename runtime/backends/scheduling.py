"""Pure functions that decide which crops form a batch, and which kind of session runs it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_THROUGHPUT_SESSIONS = 16
MIN_HANDOVER_SECONDS = 0.004
"""If a round on the throughput sessions is shorter, moving the last crops to the latency session
costs what it saves: its copy of the weights has left the CPU's cache."""
MAX_HANDOVER_TO_ROUND = 0.75
"""On a busy machine, threads that share one crop wait for each other, and save nothing."""


class BatchLimits(NamedTuple):
    latency_batch_size: int
    """The maximum batch size of a latency session."""
    throughput_batch_size: int = 0
    throughput_session_count: int = 0


class MeasuredTimes(NamedTuple):
    """The seconds that recent calls took, or 0 if unknown."""

    round_seconds: float = 0.0
    """For every throughput session to do `latency_batch_size` crops."""
    handover_seconds: float = 0.0
    """For the latency session to do one crop that is left over after such rounds."""


class Schedule(NamedTuple):
    """The throughput batches run in parallel. The latency batches follow, one after the other."""

    throughput_batches: list[range]
    latency_batches: list[range]


def plan_batches(
    limits: BatchLimits,
    crop_count: int,
    other_crop_counts: Sequence[int],
    measured_times: MeasuredTimes,
) -> Schedule:
    """Split `range(crop_count)` into batches. `other_crop_counts` are the other calls in flight."""
    parallel_count = _count_parallel_crops(limits, crop_count, other_crop_counts, measured_times)
    latency_batches = split_range(parallel_count, crop_count, limits.latency_batch_size)
    if not parallel_count:
        return Schedule([], latency_batches)
    # Every session gets the same number of batches, of nearly equal size.
    session_count = limits.throughput_session_count
    batches_per_session = math.ceil(parallel_count / (session_count * limits.throughput_batch_size))
    batch_size = math.ceil(parallel_count / (session_count * batches_per_session))
    batch_size = max(batch_size, limits.latency_batch_size)
    return Schedule(split_range(0, parallel_count, batch_size), latency_batches)


def get_batch_buckets(max_batch_size: int) -> list[int]:
    """Return the batch sizes that a GPU prepares for. A batch is padded to the next one."""
    return [*(1 << power for power in range((max_batch_size - 1).bit_length())), max_batch_size]


def select_batch_bucket(batch_size: int, max_batch_size: int) -> int:
    return min(1 << (batch_size - 1).bit_length(), max_batch_size)


def _count_parallel_crops(
    limits: BatchLimits,
    crop_count: int,
    other_crop_counts: Sequence[int],
    measured_times: MeasuredTimes,
) -> int:
    """Return how many of `crop_count` crops go to the throughput sessions."""
    if not limits.throughput_session_count:
        return 0
    # Work that would leave half of the throughput sessions idle is faster on the latency session.
    small_call_limit = limits.latency_batch_size * max(1, limits.throughput_session_count // 2)
    max_other_count = max(other_crop_counts, default=0)
    if crop_count <= small_call_limit:  # Unless the small calls of many threads fill them together.
        is_busy = crop_count + sum(other_crop_counts) > 2 * small_call_limit
        return crop_count if is_busy and max_other_count <= small_call_limit else 0
    if crop_count <= limits.throughput_batch_size < max_other_count:
        return 0  # A frame's crops must not queue behind those of a much larger call.
    remainder = crop_count % (limits.latency_batch_size * limits.throughput_session_count)
    handover_is_faster = (
        measured_times.round_seconds > MIN_HANDOVER_SECONDS
        and remainder * measured_times.handover_seconds
        < MAX_HANDOVER_TO_ROUND * measured_times.round_seconds
    )
    if handover_is_faster and remainder <= small_call_limit and not other_crop_counts:
        return crop_count - remainder
    return crop_count


def split_range(start: int, stop: int, batch_size: int) -> list[range]:
    return [range(index, min(index + batch_size, stop)) for index in range(start, stop, batch_size)]
