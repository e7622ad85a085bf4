"""How the calls of several threads share one engine."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import numpy as np
import pytest

from cdpm import CdpmError
from cdpm.runtime.backends.engine import EngineConfig
from cdpm.runtime.backends.registry import load_engine
from cdpm.runtime.backends.session_pool import SessionPool
from cdpm.runtime.bundle import open_model
from cdpm.runtime.preprocess.crops import Crops, ResizedCrops

TIMEOUT_SECONDS = 20
pytestmark = pytest.mark.timeout(3 * TIMEOUT_SECONDS)


class BlockingCrops(Crops):
    def __init__(self, crop_count, started_semaphore, release_event):
        super().__init__(crop_count)
        self._started, self._release = started_semaphore, release_event

    def write(self, index, output_buffer):
        self._started.release()
        assert self._release.wait(TIMEOUT_SECONDS)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture(params=["openvino", "onnxruntime"])
def runner(bundle, request):
    pytest.importorskip(request.param)
    runner = load_engine(open_model(bundle), EngineConfig(request.param, "fp32", "fused", None, 2))
    if runner.engine.throughput_pool is None:
        pytest.skip("One core has no throughput sessions.")
    return runner


def test_waiting_thread_gets_the_session_before_a_looping_one():
    pool, order = SessionPool(object, 1), []
    waiter = threading.Thread(
        target=pool.run_with_session, args=[lambda _: order.append("waiting")], daemon=True
    )
    pool.run_with_session(lambda _: (waiter.start(), wait_until(pool._turnstile.locked)))
    pool.run_with_session(lambda _: order.append("looping"))
    assert order == ["waiting", "looping"]


def test_pool_keeps_its_capacity_when_open_session_or_a_task_raises():
    pool, sessions = SessionPool(MagicMock(side_effect=[OSError, "first"]), 1), []
    for error_type in (OSError, KeyboardInterrupt):
        with pytest.raises(error_type):
            pool.run_with_session(MagicMock(side_effect=KeyboardInterrupt))
    pool.run_with_session(sessions.append)
    assert sessions == ["first"]


@pytest.mark.parametrize(("blocked_counts", "crop_count"), [([100], 1), ([100], 4), ([1, 1], 1)])
def test_small_call_does_not_wait_for_blocked_calls(runner, blocked_counts, crop_count):
    reference = runner.model.load_reference_outputs(None)
    started_semaphore, release_event = threading.Semaphore(0), threading.Event()
    with ThreadPoolExecutor(len(blocked_counts) + 1) as executor:
        try:
            for call_count, blocked_count in enumerate(blocked_counts, 1):
                executor.submit(
                    runner.run, BlockingCrops(blocked_count, started_semaphore, release_event)
                )
                wait_until(
                    lambda count=call_count: sum(map(bool, [*runner.crop_counts.values()])) == count
                )
            for _ in range(min(blocked_counts[0], 2)):
                assert started_semaphore.acquire(timeout=TIMEOUT_SECONDS)
            future = executor.submit(runner.run, ResizedCrops(reference["images"][:crop_count]))
            actual = future.result(TIMEOUT_SECONDS / 2)["vectors"]
        finally:
            release_event.set()
    assert np.allclose(actual, reference["vectors"][:crop_count], atol=1e-3)


def test_close_returns_at_once_and_the_last_call_frees_the_engine(runner, monkeypatch):
    started_semaphore, release_event = threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(runner.engine, "close", close := MagicMock(wraps=runner.engine.close))
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(runner.run, BlockingCrops(100, started_semaphore, release_event))
        assert started_semaphore.acquire(timeout=TIMEOUT_SECONDS)
        runner.close()
        close_count_in_flight = close.call_count
        release_event.set()
        with pytest.raises(CdpmError, match="closed"):
            future.result(TIMEOUT_SECONDS)
    runner.close()
    assert (close_count_in_flight, close.call_count) == (0, 1)


@pytest.mark.parametrize("min_handover_seconds", [0, 1000])
def test_rows_keep_their_order_wherever_the_last_crop_runs(
    runner, monkeypatch, min_handover_seconds
):
    target = "cdpm.runtime.backends.scheduling.MIN_HANDOVER_SECONDS"
    monkeypatch.setattr(target, min_handover_seconds)
    reference = runner.model.load_reference_outputs(None)
    for crop_count in (2, 3, 5, 17, 67):
        indices = np.random.default_rng(crop_count).integers(4, size=crop_count)
        actual = runner.run(ResizedCrops(reference["images"][indices]))["vectors"]
        assert np.allclose(actual, reference["vectors"][indices], atol=1e-3)
