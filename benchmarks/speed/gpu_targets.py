"""The default model's speed on TensorRT, beside the ONNX peers on the same TensorRT."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace

import numpy as np

from cdpm.benchmarks.speed.comparison import (
    BOX_COUNTS,
    FRAME_SIZE,
    OURS,
    Calls,
    Comparison,
    Measure,
    format_box_count,
)
from cdpm.benchmarks.speed.networks import upload_array
from cdpm.benchmarks.speed.peer_networks import PeerNetworks
from cdpm.benchmarks.speed.scenes import draw_street_scene
from cdpm.runtime.backends.tensorrt.builder import find_tensorrt_module, import_tensorrt
from cdpm.runtime.backends.tensorrt.gpu import Gpu, open_gpu
from cdpm.runtime.backends.tensorrt.runtime import TensorRtRuntime
from cdpm.runtime.embedder import Embedder


def measure_on_tensorrt(
    comparison: Comparison, networks: Sequence[PeerNetworks]
) -> Iterator[Measure]:
    with ExitStack() as stack:
        embedder = stack.enter_context(Embedder(backend="tensorrt"))
        trt = import_tensorrt(find_tensorrt_module())
        runtime = stack.enter_context(closing(TensorRtRuntime(trt, open_gpu(0))))
        for box_count in BOX_COUNTS:
            group = f"TensorRT, {format_box_count(box_count)}"
            frame, boxes = draw_street_scene(FRAME_SIZE, box_count)
            frames = {"host": frame, "device": _copy_to_device(runtime.gpu, frame)}
            calls: Calls = {
                (OURS, location, embedder.precision): partial(
                    embedder.embed_boxes, frames[location], boxes, color="bgr"
                )
                for location in frames
            }
            for each in networks:
                calls |= each.create_tensorrt_calls(runtime, box_count, comparison.skipped)
            comparison.time_group(group, calls)
            get_time = partial(comparison.get_fastest, group)
            for location in frames:
                yield Measure(
                    f"ms from a frame on the {location}, {group}", get_time(OURS, location)
                )
            for name in dict.fromkeys(key[0] for key in calls if key[0] != OURS):
                ratio = get_time(name) / get_time(OURS, "device")
                yield Measure(f"speed against {name}, {group}", ratio)


def _copy_to_device(gpu: Gpu, frame: np.ndarray) -> object:
    with gpu.make_current():
        address = gpu.allocate(frame.nbytes)
        upload_array(gpu, frame, address, gpu.create_stream())
    interface = frame.__array_interface__ | {"data": (address, False)}
    return SimpleNamespace(__cuda_array_interface__=interface)
