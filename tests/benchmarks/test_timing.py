from itertools import pairwise
from types import SimpleNamespace

import pytest

from cdpm.benchmarks.speed import timing


def test_time_interleaved_alternates_calls_and_excludes_warm_up(monkeypatch):
    clock, keys = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def create_call(key, seconds):
        def call():
            is_cold = keys[-1:] != [key]
            clock.now += 0.1 if is_cold else seconds
            keys.append(key)

        return call

    calls = {"fast": create_call("fast", 0.002), "slow": create_call("slow", 0.01)}
    times = timing.time_interleaved(calls, seconds=1)
    assert (times["fast"].median, times["fast"].p99) == pytest.approx((2, 2))
    assert (times["slow"].median, times["slow"].p99) == pytest.approx((10, 10))
    assert sum(a != b for a, b in pairwise(keys)) > 2 * timing.MIN_ROUND_COUNT
