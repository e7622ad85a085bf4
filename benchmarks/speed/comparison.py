"""The result of `cdpm bench --peers`, and the workload that its CPU and GPU measures share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cdpm.benchmarks.speed.timing import Call, time_interleaved
from cdpm.runtime.errors import UnavailableError

OURS = "cdpm"
BOX_COUNTS = (1, 13)
FRAME_SIZE = (1080, 1920)

type Calls = dict[tuple[str, ...], Call]


@dataclass(frozen=True)
class Measure:
    name: str
    value: float
    minimum: float | None = None
    maximum: float | None = None


@dataclass
class Comparison:
    """The measures of one run, and the median times that they come from."""

    seconds: float
    """How long each call is timed for."""
    measures: list[Measure] = field(default_factory=list)
    milliseconds: dict[tuple[str, ...], float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each group of measures that is missing."""

    def time_group(self, group: str, calls: Calls) -> None:
        """Time `calls` in one interleaved run, and store each under `(group, *key)`."""
        for key, timing in time_interleaved(calls, self.seconds).items():
            self.milliseconds[group, *key] = timing.median

    @contextmanager
    def skip_if_unavailable(self, task: str) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            self.skipped[task] = str(error)

    def get_fastest(self, *prefix: str) -> float:
        """Return the lowest time among the keys that begin with `prefix`."""
        return min(time for key, time in self.milliseconds.items() if key[: len(prefix)] == prefix)


def format_box_count(box_count: int) -> str:
    return "1 box" if box_count == 1 else f"{box_count} boxes"
