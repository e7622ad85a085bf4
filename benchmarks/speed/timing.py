"""The method behind every timing: untimed warm-up, interleaved calls, median and p99."""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tqdm import tqdm

from cdpm.benchmarks.speed.machine import read_proc_field

type Call = Callable[[], object]

SLICE_SECONDS = 0.04
MIN_ROUND_COUNT = 3


@dataclass(frozen=True)
class Timing:
    """The median and the 99th percentile, in milliseconds, of `calls` samples."""

    median: float
    p99: float
    calls: int


def call_repeatedly(call: Call, count: int) -> None:
    for _ in range(count):
        call()


def time_interleaved[Key](calls: Mapping[Key, Call], seconds: float) -> dict[Key, Timing]:
    """Time each of `calls` for about `seconds`, in time slices whose order is shuffled each round.

    A call must return only when its result is complete, so it synchronises any device. Each slice
    begins with an untimed call, which warms the caches and lets the previous call's threads idle.
    """
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    for call in calls.values():
        call()
    keys, generator = list(calls), random.Random(0)
    round_count, start_time = 0, time.perf_counter()
    total_seconds = seconds * len(keys)
    with tqdm(total=1.0, leave=False, delay=2, bar_format="timing {percentage:3.0f}%") as bar:
        while round_count < MIN_ROUND_COUNT or time.perf_counter() - start_time < total_seconds:
            generator.shuffle(keys)
            for key in keys:
                call = calls[key]
                call()
                now = slice_start = time.perf_counter()
                while now - slice_start < min(SLICE_SECONDS, seconds):
                    call_start = time.perf_counter()
                    call()
                    now = time.perf_counter()
                    samples[key].append(1000 * (now - call_start))
            round_count += 1
            bar.update(min(1.0, (time.perf_counter() - start_time) / total_seconds) - bar.n)
    return {
        key: Timing(float(np.median(times)), float(np.quantile(times, 0.99)), len(times))
        for key, times in samples.items()
    }


_STARTUP_SCRIPT = """
import json, sys, time
import numpy as np
from cdpm import Embedder
crop = np.random.default_rng(0).integers(0, 256, (128, 64, 3), np.uint8)
Embedder(**json.loads(sys.argv[1])).embed([crop], color="rgb")
end_time = time.time()
from cdpm.benchmarks.speed.timing import get_peak_megabytes
print(end_time, get_peak_megabytes())
"""


def measure_startup(run_count: int = 1, **embedder_options: Any) -> tuple[float, float]:
    """Return the seconds from starting Python to the first embedding, and the peak memory in MB.

    An untimed run fills our cache, and compiles the bytecode that an ordinary install has.
    """
    results = []
    command = [sys.executable, "-c", _STARTUP_SCRIPT, json.dumps(embedder_options, default=str)]
    environment = dict(os.environ)
    if environment.pop("PYTHONDONTWRITEBYTECODE", ""):
        environment["PYTHONPYCACHEPREFIX"] = _get_bytecode_directory().name
    for _ in range(1 + run_count):
        start_time = time.time()
        output = subprocess.check_output(command, env=environment)
        end_time, megabytes = map(float, output.split()[-2:])
        results.append((end_time - start_time, megabytes))
    seconds, megabytes = np.median(results[1:], axis=0)
    return float(seconds), float(megabytes)


@cache
def _get_bytecode_directory() -> TemporaryDirectory[str]:
    """Return one directory for all the timed processes. It is removed when Python exits."""
    return TemporaryDirectory()


def get_peak_megabytes() -> float:
    """Return Linux's peak resident set size. Unlike `getrusage`, it excludes the parent process."""
    return 1024 * float(read_proc_field("self/status", "VmHWM", "nan").split()[0]) / 1e6
