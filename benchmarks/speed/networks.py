"""Calls that run a network alone: on inputs that are already in place, compiled for one batch size.

They give a peer its best time, and give the time that our own engine takes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cdpm.benchmarks.peers import compile_on_cpu
from cdpm.benchmarks.speed.timing import Call
from cdpm.runtime.backends.openvino import ov
from cdpm.runtime.backends.tensorrt.builder import PlanSpec
from cdpm.runtime.backends.tensorrt.gpu import Gpu
from cdpm.runtime.backends.tensorrt.runtime import TensorRtRuntime
from cdpm.runtime.files import compute_sha256
from cdpm.runtime.manifest import TensorSpec

ONE_BATCH = "one batch"
REQUEST_SIZE_BY_STREAM_MODE = {"streams": 1, "streams of pairs": 2}


def create_openvino_calls(
    path: Path, sample_shape: Sequence[int], batch_size: int, precision_hint: str = "f32"
) -> dict[str, Call]:
    """Return calls that run `batch_size` samples as `ONE_BATCH`, and in each stream mode."""
    compile_model = partial(compile_on_cpu, path, INFERENCE_PRECISION_HINT=precision_hint)

    def create_latency_call(size: int) -> Call:
        request = compile_model((size, *sample_shape)).create_infer_request()
        _fill_input(request)
        return partial(request.infer, share_outputs=True)

    def create_stream_call(request_size: int, infer_one: Call) -> Call:
        model = compile_model((request_size, *sample_shape), PERFORMANCE_HINT="THROUGHPUT")
        queue = ov.AsyncInferQueue(model)
        for request in queue:
            _fill_input(request)
        round_count, remainder = divmod(batch_size, request_size * len(queue))

        def run_streams() -> None:
            for _ in range(round_count * len(queue)):
                queue.start_async()
            queue.wait_all()
            for _ in range(remainder):
                infer_one()

        return run_streams

    calls = {ONE_BATCH: create_latency_call(batch_size)}
    if batch_size > 1:
        infer_one = create_latency_call(1)
        for mode, request_size in REQUEST_SIZE_BY_STREAM_MODE.items():
            calls[mode] = create_stream_call(request_size, infer_one)
    return calls


def _fill_input(request: Any) -> None:
    data = request.get_input_tensor().data
    high = 255 if data.dtype == np.uint8 else 1
    data[...] = np.random.default_rng(0).uniform(0, high, data.shape)


def create_onnxruntime_call(
    path: Path, sample_shape: Sequence[int], batch_size: int
) -> Call | None:
    """Return a call for a float32 graph, or `None` if it is fixed to another batch size."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    (spec,) = session.get_inputs()
    if isinstance(spec.shape[0], int) and spec.shape[0] != batch_size:
        return None
    inputs = np.random.default_rng(0).random((batch_size, *sample_shape), np.float32)
    return partial(session.run, None, {spec.name: inputs})


def create_tensorrt_call(
    runtime: TensorRtRuntime, path: Path, tensors: Mapping[str, TensorSpec], batch_size: int
) -> Call:
    """Return a call that replays the graph at `path`, with all its `tensors` left on the GPU."""
    gpu, shape = runtime.gpu, (batch_size, *tensors["images"].shape)
    profile = {"images": [(1, *shape[1:]), shape, shape]}
    plan_spec = PlanSpec(path, profile, f"peer-{compute_sha256(path)[:16]}-{batch_size}")
    with gpu.make_current():
        engine, stream = runtime.load_engine(plan_spec, tensors), gpu.create_stream()
        context = runtime.create_context(engine, gpu.allocate(engine.scratch_bytes))
        addresses = {
            name: gpu.allocate(batch_size * math.prod(spec.shape) * np.dtype(spec.dtype).itemsize)
            for name, spec in tensors.items()
        }
        images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        upload_array(gpu, images, addresses["images"], stream)
        runtime.bind_tensors(context, {"images": shape}, addresses)
        launch: Callable[[], None] = partial(runtime.enqueue, context, stream)
        launch()  # A context's first run cannot be captured.
        gpu.synchronize(stream)
        if runtime.is_capturable(context, stream):
            launch = gpu.capture(stream, launch)

    def run() -> None:
        with gpu.make_current():
            launch()
            gpu.synchronize(stream)

    return run


def upload_array(gpu: Gpu, array: np.ndarray, address: int, stream: int) -> None:
    """Copy a uint8 `array` to `address` and wait. The GPU's context must be current."""
    pinned = gpu.allocate_pinned(array.nbytes)
    pinned[:] = array.ravel()
    gpu.upload(address, pinned, stream)
    gpu.synchronize(stream)
