"""The interface that a back end implements. `runner.py` drives it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from cdpm.runtime.backends.scheduling import BatchLimits
from cdpm.runtime.backends.session_pool import SessionPool
from cdpm.runtime.bundle import Arrays, ModelArtifact
from cdpm.runtime.manifest import GraphSpec
from cdpm.runtime.preprocess.crops import Crops
from cdpm.runtime.preprocess.device_frames import DeviceFrame
from cdpm.runtime.preprocess.resize import Pixels


@dataclass(frozen=True)
class EngineConfig:
    """One way to run a model."""

    backend: str
    precision: str
    layout: str
    gpu: int | None = None
    threads: int | None = None
    view: str | None = None

    def __str__(self) -> str:
        view = f", view {self.view}" if self.view else ""
        return f"{self.backend} ({self.precision}, {self.layout}{view})"


class Session(ABC):
    """The buffers and state for one batch at a time. Only one thread uses it at once.

    The arrays that it returns may be overwritten by its next call. A failure is a `RuntimeError`.
    """

    images: Pixels
    """The input buffer on the host, (max batch size, H, W, 3)."""

    def write_crops(self, crops: Crops, indices: range) -> None:
        for index, output_buffer in zip(indices, self.images, strict=False):
            crops.write(index, output_buffer)

    @abstractmethod
    def run_batch(self, crops: Crops, indices: range) -> Arrays:
        """Run the fused graph, or the trunk, on `indices` of `crops`. Keep the feature map."""

    @abstractmethod
    def run_parts(self, windows: np.ndarray) -> list[np.ndarray]:
        """Run each part's graph on the last feature map, at (N, K) int32 `windows`."""


class Engine:
    """A model, loaded on one back end in one precision and layout.

    A subclass's constructor takes the same arguments, and sets the attributes below.
    """

    batch_limits: BatchLimits
    latency_pool: SessionPool[Session]
    """Sessions that finish one batch soonest."""
    throughput_pool: SessionPool[Session] | None = None
    """Sessions that do the most work when all of them run in parallel."""
    uses_external_plan = False
    """It runs a file that another tool compiled, so compiling again may fix a failure."""

    def __init__(self, model: ModelArtifact, config: EngineConfig, graphs: list[GraphSpec]) -> None:
        self.model, self.config, self.graphs = model, config, graphs

    def prepare_device_frame(self, frame: DeviceFrame) -> bool:
        """Return whether its sessions can crop `frame` on the GPU. If not, it goes to the host."""
        return False

    def close(self) -> None:
        """Free everything. No session is in use."""
        for pool in filter(None, (self.latency_pool, self.throughput_pool)):
            pool.clear()
