"""The `tensorrt` back end, for TensorRT 10.3 to 11 and TensorRT-RTX."""

import logging
import math
import threading
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np

from cdpm.runtime.backends.engine import Engine, EngineConfig, Session
from cdpm.runtime.backends.scheduling import BatchLimits, get_batch_buckets, select_batch_bucket
from cdpm.runtime.backends.session_pool import SessionPool
from cdpm.runtime.backends.tensorrt.builder import (
    create_plan_spec,
    find_tensorrt_module,
    import_tensorrt,
)
from cdpm.runtime.backends.tensorrt.cropper import MAX_FRAME_BYTES, Cropper, load_crop_engine
from cdpm.runtime.backends.tensorrt.gpu import Gpu, open_gpu
from cdpm.runtime.backends.tensorrt.runtime import EngineHandle, TensorRtRuntime
from cdpm.runtime.bundle import Arrays, ModelArtifact
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.manifest import GraphSpec, TensorSpec
from cdpm.runtime.preprocess.crops import BoxCrops, Crops
from cdpm.runtime.preprocess.device_frames import DeviceFrame

log = logging.getLogger("cdpm")
SESSION_COUNT = 2
"""One fills its input while the other computes. Each more would cost a set of activations."""


class TensorRtEngine(Engine):
    def __init__(
        self,
        model: ModelArtifact,
        config: EngineConfig,
        graphs: list[GraphSpec],
        allow_external_plan: bool = True,
    ) -> None:
        super().__init__(model, config, graphs)
        module_name = find_tensorrt_module()
        gpu = open_gpu(config.gpu or 0)  # Before the import, which takes seconds.
        try:
            self._runtime = runtime = TensorRtRuntime(import_tensorrt(module_name), gpu)
        except BaseException:
            gpu.close()
            raise
        self._free_runtime = weakref.finalize(self, runtime.close)
        self._free_runtime.atexit = False  # The driver may already be unloaded at exit.
        self._cropper_lock = threading.Lock()
        self._has_croppers: bool | None = None
        try:
            with gpu.make_current():
                engines = [
                    runtime.load_engine(
                        create_plan_spec(model, graph),
                        graph.inputs | graph.outputs,
                        allow_external_plan,
                    )
                    for graph in graphs
                ]
                batch_size = min(engine.max_batch_size for engine in engines)
                # A capture fails if any thread waits for the whole device. So all of them happen
                # now, and none in the middle of a video, beside the host's detector.
                self._sessions = [
                    _Session(runtime, graphs, engines, batch_size) for _ in range(SESSION_COUNT)
                ]
        except BaseException:
            self._free_runtime()
            raise
        self.uses_external_plan = any(engine.is_external for engine in engines)
        self.batch_limits = BatchLimits(batch_size, batch_size, SESSION_COUNT)
        unused_sessions: list[Session] = [*self._sessions]
        self.latency_pool = self.throughput_pool = SessionPool(unused_sessions.pop, SESSION_COUNT)

    def prepare_device_frame(self, frame: DeviceFrame) -> bool:
        if not frame.is_on_gpu(self.config.gpu or 0) or frame.byte_count > MAX_FRAME_BYTES:
            return False
        with self._cropper_lock:
            if self._has_croppers is None:
                self._has_croppers = self._create_croppers()
        return self._has_croppers

    def close(self) -> None:
        super().close()
        self._free_runtime()

    def _create_croppers(self) -> bool:
        runtime, input_size = self._runtime, (self.model.manifest.height, self.model.manifest.width)
        try:
            with runtime.gpu.make_current():
                engine = load_crop_engine(runtime, input_size)
                croppers = [Cropper(runtime, engine, input_size) for _ in self._sessions]
                croppers[0].run_self_check()
        except (CdpmError, RuntimeError) as error:
            log.warning("Frames on the GPU are copied to the host to be cropped: %s", error)
            return False
        for session, cropper in zip(self._sessions, croppers, strict=True):
            session.cropper = cropper
        return True


class _Buffer:
    """A tensor for the largest batch: on the device and, except the feature map, on the host."""

    def __init__(self, gpu: Gpu, name: str, spec: TensorSpec, batch_size: int) -> None:
        byte_count = batch_size * math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
        self.address = gpu.allocate(byte_count)
        if name != "features":
            self.host = gpu.allocate_pinned(byte_count).view(spec.dtype).reshape(-1, *spec.shape)
            self.host[...] = 0  # Rows past a batch's end are computed too, so they must be valid.


class _Session(Session):
    """A stream for each graph, buffers allocated once, and a CUDA graph for each batch bucket."""

    cropper: Cropper

    def __init__(
        self,
        runtime: TensorRtRuntime,
        graphs: list[GraphSpec],
        engines: list[EngineHandle],
        batch_size: int,
    ) -> None:
        gpu = self._gpu = runtime.gpu
        self._runtime, self._graphs, self._engines = runtime, graphs, engines
        self._buffers: list[dict[str, _Buffer]] = []
        shared_buffers: dict[str, _Buffer] = {}
        for graph in graphs:
            specs = graph.inputs | graph.outputs
            for name, spec in specs.items():
                if name not in shared_buffers or name in graph.outputs:
                    shared_buffers[name] = _Buffer(gpu, name, spec, batch_size)
            self._buffers.append({name: shared_buffers[name] for name in specs})
        self.images, self._images_address = (
            shared_buffers["images"].host,
            shared_buffers["images"].address,
        )
        self._streams = [gpu.create_stream() for _ in graphs]
        # All buckets share their activations. So do the trunk and the parts, which alternate;
        # the parts run in parallel, so each has its own slice.
        scratch_sizes = [engine.scratch_bytes for engine in engines]
        block_address = gpu.allocate(max(scratch_sizes[0], sum(scratch_sizes[1:])))
        self._scratch_addresses = [
            block_address + sum(scratch_sizes[1:index]) for index in range(len(scratch_sizes))
        ]
        self._part_indices = range(1, len(graphs))
        buckets = get_batch_buckets(batch_size)
        self._launch_first_graph = {
            bucket: self._capture_graphs(range(1), bucket) for bucket in buckets
        }
        if self._part_indices:
            self._launch_parts = {
                bucket: self._capture_graphs(self._part_indices, bucket) for bucket in buckets
            }

    def run_batch(self, crops: Crops, indices: range) -> Arrays:
        crop_count, batch_slice = len(indices), slice(indices.start, indices.stop)
        bucket, stream = select_batch_bucket(crop_count, len(self.images)), self._streams[0]
        fill_images: Callable[[], None]
        if is_on_device := isinstance(crops, BoxCrops) and isinstance(crops.frame, DeviceFrame):
            assert isinstance(crops, BoxCrops) and isinstance(crops.frame, DeviceFrame)
            boxes = crops.boxes[batch_slice] + [crops.boxes[0]] * (bucket - crop_count)
            fill_images = partial(
                self.cropper.enqueue_crops, crops.frame, boxes, self._images_address, stream
            )
        else:
            self.write_crops(crops, indices)
            images = self.images[:crop_count]
            fill_images = partial(self._gpu.upload, self._images_address, images, stream)
        self._run_and_wait(range(1), fill_images, self._launch_first_graph[bucket])
        if is_on_device:
            crops.has_content[batch_slice] = self.cropper.get_content_mask()[:crop_count]
        output_names = [name for name in self._graphs[0].outputs if name != "features"]
        return {name: self._buffers[0][name].host[:crop_count] for name in output_names}

    def run_parts(self, windows: np.ndarray) -> list[np.ndarray]:
        crop_count = len(windows)
        self._buffers[1]["windows"].host[:crop_count] = windows
        bucket = select_batch_bucket(crop_count, len(self.images))
        self._run_and_wait(self._part_indices, self._launch_parts[bucket])
        return [self._buffers[index]["part"].host[:crop_count] for index in self._part_indices]

    def _run_and_wait(self, graph_indices: range, *steps: Callable[[], None]) -> None:
        main_stream, *other_streams = (self._streams[index] for index in graph_indices)
        with self._gpu.make_current():
            try:
                for step in steps:
                    step()
            except BaseException:
                for stream in other_streams:  # They may not have been joined to the main stream.
                    self._gpu.synchronize(stream)
                raise
            finally:
                self._gpu.synchronize(main_stream)

    def _capture_graphs(self, graph_indices: range, bucket: int) -> Callable[[], None]:
        """Return a function that runs these graphs in parallel and downloads their outputs."""
        gpu, runtime, contexts = self._gpu, self._runtime, {}
        main_stream, *other_streams = (self._streams[index] for index in graph_indices)
        for index in graph_indices:
            context = runtime.create_context(self._engines[index], self._scratch_addresses[index])
            shapes = {name: (bucket, *s.shape) for name, s in self._graphs[index].inputs.items()}
            addresses = {name: buffer.address for name, buffer in self._buffers[index].items()}
            runtime.bind_tensors(context, shapes, addresses)
            contexts[index] = context

        def enqueue_graphs() -> None:
            if graph_indices == self._part_indices:
                windows = self._buffers[1]["windows"]
                gpu.upload(windows.address, windows.host[:bucket], main_stream)
            for stream in other_streams:
                gpu.wait_for_stream(stream, main_stream)
            for index, context in contexts.items():
                runtime.enqueue(context, self._streams[index])
                for name in self._graphs[index].outputs.keys() - {"features"}:
                    buffer = self._buffers[index][name]
                    gpu.download(buffer.host[:bucket], buffer.address, self._streams[index])
            for stream in other_streams:
                gpu.wait_for_stream(main_stream, stream)

        self._run_and_wait(
            graph_indices, enqueue_graphs
        )  # A context's first run cannot be captured.
        if all(runtime.is_capturable(context, main_stream) for context in contexts.values()):
            return gpu.capture(main_stream, enqueue_graphs)
        return enqueue_graphs
