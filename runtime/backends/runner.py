"""Running an engine: its batches on threads, window selection, and its lifetime."""

import ctypes
import math
import os
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from cdpm.runtime.backends.engine import Engine, Session
from cdpm.runtime.backends.scheduling import MeasuredTimes, plan_batches
from cdpm.runtime.backends.session_pool import SessionPool
from cdpm.runtime.bundle import Arrays
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.linear_algebra import l2_normalize
from cdpm.runtime.messages import quote_path
from cdpm.runtime.preprocess.crops import Crops
from cdpm.runtime.preprocess.device_frames import DeviceFrame
from cdpm.runtime.threads import run_in_parallel

HANDOVER_DECAY = 0.98
"""For each call, so that a handover that was too slow is tried again after some dozens."""
_open_runners: "weakref.WeakSet[EngineRunner]" = weakref.WeakSet()


class EngineRunner:
    """Threads may share it. `close` takes no lock, so a signal handler may call it."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.model, self.config = engine, engine.model, engine.config
        self.is_closed = False
        self.is_inherited = False
        """True in a forked child, which has none of the engine's threads."""
        session_count = engine.batch_limits.throughput_session_count
        self._executor = ThreadPoolExecutor(max(1, session_count - 1), "cdpm")
        self._times = MeasuredTimes()
        self.crop_counts: dict[object, int] = {}
        """Of each call in flight, and 0 for other work that uses the engine."""
        self._unfreed_engines = [engine]
        _open_runners.add(self)

    def run(self, crops: Crops, windows: np.ndarray | None = None) -> Arrays:
        """Return `vectors` and, with a vertical head, `scores`, `offsets` and `windows`.

        Checks pass `windows`, which the split layout then uses in place of its own.
        """
        engine, outputs = self.engine, self._allocate_outputs(len(crops))
        run_batches = partial(self._run_batches, crops, windows, outputs)
        other_crop_counts = [
            other_count for other_count in list(self.crop_counts.values()) if other_count
        ]
        with _ActiveCall(self, len(crops)):
            schedule = plan_batches(engine.batch_limits, len(crops), other_crop_counts, self._times)
            start_time = time.perf_counter()
            if (batches := schedule.throughput_batches) and (pool := engine.throughput_pool):
                task = partial(run_batches, pool, iter(batches))
                run_in_parallel(task, self._executor, min(pool.size, len(batches)))
            handover_time = time.perf_counter()
            run_batches(engine.latency_pool, iter(schedule.latency_batches))
            if batches and engine.throughput_pool is not engine.latency_pool:
                durations = handover_time - start_time, time.perf_counter() - handover_time
                self._record_times(batches[-1].stop, len(crops), *durations)
        if not all(crops.has_content):
            outputs["vectors"][~crops.has_content] = 0
        return outputs

    def can_crop_on_device(self, frame: DeviceFrame) -> bool:
        with _ActiveCall(self, 0):
            return self.engine.prepare_device_frame(frame)

    def validate_open(self) -> None:
        if self.is_closed:
            raise CdpmError("This Embedder is closed. Create a new one.")

    def close(self) -> None:
        """Free the engine now, or when the last call in flight has finished its current batch."""
        self.is_closed = True
        if self.crop_counts or self.is_inherited:
            return
        try:
            engine = self._unfreed_engines.pop()  # Atomic, so only one thread goes on.
        except IndexError:
            return
        self._executor.shutdown(wait=False)
        engine.close()

    def _run_batches(
        self,
        crops: Crops,
        windows: np.ndarray | None,
        outputs: Arrays,
        pool: SessionPool[Session],
        batches: Iterator[range],
    ) -> None:
        try:
            for indices in batches:
                task = partial(self._run_batch, crops, indices, windows, outputs)
                with _ActiveCall(self, 0):  # This thread may outlive an interrupted call.
                    pool.run_with_session(task)
        except BaseException as error:
            list(batches)  # Drain the shared iterator, so that the other threads stop too.
            if isinstance(error, RuntimeError):
                raise CdpmError(
                    f"{self.config} failed on {quote_path(self.model.path)}: {error}"
                ) from error
            raise

    def _run_batch(
        self,
        crops: Crops,
        indices: range,
        windows: np.ndarray | None,
        outputs: Arrays,
        session: Session,
    ) -> None:
        batch_slice, selection = slice(indices.start, indices.stop), self.model.manifest.selection
        for name, values in session.run_batch(crops, indices).items():
            outputs[name][batch_slice] = values
        if self.config.layout == "fused" or selection is None:
            return
        scores, offsets = outputs["scores"][batch_slice], outputs["offsets"][batch_slice]
        selected_windows = (
            selection.select_windows(scores, offsets) if windows is None else windows[batch_slice]
        )
        embeddings = selection.weight_parts(
            np.concatenate(session.run_parts(selected_windows), 1), scores
        )
        outputs["vectors"][batch_slice], outputs["windows"][batch_slice] = (
            l2_normalize(embeddings),
            selected_windows,
        )

    def _record_times(
        self, parallel_count: int, crop_count: int, parallel_seconds: float, latency_seconds: float
    ) -> None:
        limits = self.engine.batch_limits
        crops_per_round = limits.latency_batch_size * limits.throughput_session_count
        round_seconds = parallel_seconds / math.ceil(parallel_count / crops_per_round)
        if parallel_count < crop_count:
            handover_seconds = latency_seconds / (crop_count - parallel_count)
        else:
            handover_seconds = self._times.handover_seconds * HANDOVER_DECAY
        self._times = MeasuredTimes(round_seconds, handover_seconds)

    def _allocate_outputs(self, crop_count: int) -> Arrays:
        manifest = self.model.manifest
        outputs: Arrays = {"vectors": np.empty((crop_count, manifest.dim), np.float32)}
        if (selection := manifest.selection) is not None:
            shape = crop_count, 2 if selection.whole_body else selection.parts, selection.positions
            outputs["scores"], outputs["offsets"] = np.empty((2, *shape), np.float32)
            outputs["windows"] = np.empty(shape[:2], np.int32)
        return outputs


class _ActiveCall:
    """Keeps `close` from freeing the engine inside a `with` block."""

    def __init__(self, runner: EngineRunner, crop_count: int) -> None:
        self._runner, self._crop_count = runner, crop_count

    def __enter__(self) -> None:
        try:
            self._runner.crop_counts[self] = self._crop_count
            self._runner.validate_open()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._runner.crop_counts.pop(self, None)
        if self._runner.is_closed:
            self._runner.close()


def _abandon_inherited_runners() -> None:
    """Leak the parent's engines: their destructors would join threads that the child lacks."""
    for runner in _open_runners:
        runner.is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited_runners)
