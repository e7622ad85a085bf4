"""The `openvino` back end.

Graphs are compiled for fixed batch sizes, which get faster kernels. One crop alone gets every core.
Many crops get a core each, and run in pairs, which share each layer's fixed cost and weight reads.
"""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from cdpm.runtime.backends.engine import Engine, EngineConfig, Session
from cdpm.runtime.backends.scheduling import MAX_THROUGHPUT_SESSIONS, BatchLimits, split_range
from cdpm.runtime.backends.session_pool import SessionPool
from cdpm.runtime.bundle import Arrays, ModelArtifact
from cdpm.runtime.cache import Cache, compute_cache_key
from cdpm.runtime.errors import UnavailableError
from cdpm.runtime.manifest import GraphSpec
from cdpm.runtime.preprocess.crops import Crops
from cdpm.runtime.threads import get_cpu_quota

try:
    import openvino as ov
except ImportError as error:
    raise UnavailableError(
        f"Cannot import openvino ({error}). Run: pip install openvino"
    ) from error

__all__ = ["OpenVinoEngine", "ov"]  # Others take `ov` from here, after its telemetry is off.
MAX_CACHE_BYTES = 1 << 30
type CompiledModels = dict[int, list[Any]]
"""By the number of crops in a request, a compiled model for each graph."""


class OpenVinoEngine(Engine):
    def __init__(self, model: ModelArtifact, config: EngineConfig, graphs: list[GraphSpec]) -> None:
        super().__init__(model, config, graphs)
        self._core = ov.Core()
        has_fp16 = "FP16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self._properties: dict[str, Any] = {
            # By default, OpenVINO computes in bfloat16 wherever the CPU has it.
            "INFERENCE_PRECISION_HINT": "f16" if config.precision == "fp16" and has_fp16 else "f32",
            # The cores belong to the host application.
            "ENABLE_CPU_PINNING": False,
            "INFERENCE_NUM_THREADS": config.threads or get_cpu_quota() or 0,
        }
        self._compiled_models: list[CompiledModels] = []
        self.batch_limits = BatchLimits(1)
        self.latency_pool = self._create_pool(stream_count=1, batch_size=1, request_sizes=[1])
        thread_count = self._compiled_models[0][1][0].get_property("INFERENCE_NUM_THREADS")
        if (stream_count := min(thread_count, MAX_THROUGHPUT_SESSIONS)) > 1:
            self._properties["INFERENCE_NUM_THREADS"] = thread_count
            # Decoding many crops in a row is cheaper, but the split layout keeps a map for each.
            batch_size, request_sizes = (32, [1, 2]) if config.layout == "fused" else (8, [1])
            self.batch_limits = BatchLimits(1, batch_size, stream_count)
            self.throughput_pool = self._create_pool(stream_count, batch_size, request_sizes)

    def close(self) -> None:
        super().close()
        for compiled_models in self._compiled_models:
            compiled_models.clear()

    def _create_pool(
        self, stream_count: int, batch_size: int, request_sizes: list[int]
    ) -> SessionPool[Session]:
        properties = self._properties | {"NUM_STREAMS": stream_count}
        compiled_models = {
            size: [self._compile_graph(graph, size, properties) for graph in self.graphs]
            for size in request_sizes
        }
        self._compiled_models.append(compiled_models)
        return SessionPool(
            partial(_Session, compiled_models, self.graphs, batch_size), stream_count
        )

    def _compile_graph(self, graph: GraphSpec, crop_count: int, properties: dict[str, Any]) -> Any:
        core, cache = self._core, Cache("openvino", ".blob", MAX_CACHE_BYTES)
        property_names = ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
        cpu_properties = [core.get_property("CPU", name) for name in property_names]
        settings = ov.__version__, cpu_properties, properties, crop_count
        key = compute_cache_key(graph.file, self.model.manifest.files, *settings)
        if (blob := cache.load(key)) is not None:
            with suppress(RuntimeError):
                return core.import_model(blob, "CPU", properties)
        # Naming the front end keeps a file that only claims to be ONNX away from the other ones.
        front_end = ov.frontend.FrontEndManager().load_by_framework("onnx")
        try:
            network = front_end.convert(front_end.load(str(self.model.path / graph.file)))
        except Exception as error:  # The front end's errors share no base class.
            raise RuntimeError(" ".join(str(error).split())) from error
        network.reshape({name: [crop_count, *spec.shape] for name, spec in graph.inputs.items()})
        compiled_model = core.compile_model(network, "CPU", properties)
        stream = io.BytesIO()
        compiled_model.export_model(stream)
        cache.store(key, stream.getvalue())
        return compiled_model


class _Session(Session):
    """Requests that are bound to rows of fixed arrays, so nothing is copied."""

    def __init__(
        self, compiled_models: CompiledModels, graphs: list[GraphSpec], batch_size: int
    ) -> None:
        self._compiled_models = compiled_models
        self._buffers: list[Arrays] = []
        """For each graph. An input is the buffer of the earlier tensor with its name."""
        shared_buffers: Arrays = {}
        for graph in graphs:
            specs = graph.inputs | graph.outputs
            for name, spec in specs.items():
                if name not in shared_buffers or name in graph.outputs:
                    shared_buffers[name] = np.empty((batch_size, *spec.shape), spec.dtype)
            self._buffers.append({name: shared_buffers[name] for name in specs})
        self._output_names = [name for name in graphs[0].outputs if name != "features"]
        self._requests: dict[range, list[Any]] = {}
        """By their rows of the buffers, a request for each graph."""
        self._started_requests: list[Any] = []
        """Those that may still be running. An interrupt can cut short the wait for them."""
        self.images = shared_buffers["images"]

    def run_batch(self, crops: Crops, indices: range) -> Arrays:
        def prepare_requests() -> Iterator[Any]:
            for rows in split_range(0, len(indices), max(self._compiled_models)):
                for row in rows:
                    crops.write(indices[row], self.images[row])
                yield self._get_requests(rows)[0]

        self._wait_for_started_requests()
        self._run_requests(prepare_requests())
        return {name: self._buffers[0][name][: len(indices)] for name in self._output_names}

    def run_parts(self, windows: np.ndarray) -> list[np.ndarray]:
        crop_count = len(windows)
        self._buffers[1]["windows"][:crop_count] = windows
        # Part by part, so that each one's weights stay in the CPU's cache for all the crops.
        requests_by_row = map(self._get_requests, split_range(0, crop_count, 1))
        requests_by_graph = list(zip(*requests_by_row, strict=True))
        self._run_requests([request for requests in requests_by_graph[1:] for request in requests])
        return [buffers["part"][:crop_count] for buffers in self._buffers[1:]]

    def _get_requests(self, rows: range) -> list[Any]:
        if rows not in self._requests:
            requests = [model.create_infer_request() for model in self._compiled_models[len(rows)]]
            for request, buffers in zip(requests, self._buffers, strict=True):
                for name, buffer in buffers.items():
                    tensor = ov.Tensor(buffer[rows.start : rows.stop], shared_memory=True)
                    request.set_tensor(name, tensor)
            self._requests[rows] = requests
        return self._requests[rows]

    def _run_requests(self, requests: Iterable[Any]) -> None:
        if len(self.images) == 1:  # In this thread, with no context switch.
            for request in requests:
                request.infer(share_outputs=True)
            return
        # Each is queued as soon as its crop is ready, so resizing overlaps with inference.
        try:
            for request in requests:
                self._started_requests.append(request)
                request.start_async()
        finally:
            self._wait_for_started_requests()

    def _wait_for_started_requests(self) -> None:
        try:
            for request in self._started_requests:
                request.wait()
        except RuntimeError:  # Waiting again would raise that request's error again.
            self._started_requests.remove(request)
            raise
        self._started_requests.clear()
