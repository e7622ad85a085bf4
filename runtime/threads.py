"""How many threads to use, and sharing one queue of work between them."""

import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
_IMPORTING_PROCESS_ID = os.getpid()


def get_cpu_count() -> int:
    """Return how many CPUs this process may use, by its affinity and its container's quota."""
    return get_cpu_quota() or _get_affinity_count()


def get_cpu_quota() -> int | None:
    """Return the cgroups' CPU quota, rounded up, if it is below the number of usable CPUs."""
    quota = affinity_count = _get_affinity_count()
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # Version 2 names no controllers. Every ancestor's quota applies too.
            filenames = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            cgroup = PurePosixPath(name.lstrip("/"))
            for ancestor in (cgroup, *cgroup.parents):
                directory = CGROUP_ROOT / controllers / ancestor
                with suppress(OSError, ValueError):  # Unlimited is "max" or -1.
                    text = " ".join((directory / filename).read_text() for filename in filenames)
                    runtime, period = map(int, text.split())
                    quota = min(quota, math.ceil(runtime / period)) if runtime > 0 else quota
    return quota if quota < affinity_count else None


def is_forked_child() -> bool:
    return os.getpid() != _IMPORTING_PROCESS_ID


def run_in_parallel(task: Callable[[], None], executor: Executor, thread_count: int) -> None:
    """Run `task` on this thread and `thread_count - 1` others. It must drain a shared queue."""
    futures = []
    try:
        with suppress(RuntimeError):  # The executor is shut down, or Python is exiting.
            for _ in range(thread_count - 1):
                futures.append(executor.submit(task))
        task()
    finally:
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in filter(None, errors):
        raise error


def _get_affinity_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
