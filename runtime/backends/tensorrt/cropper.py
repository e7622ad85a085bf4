"""Running the crop graph on TensorRT, from a frame on the GPU to an engine's input buffer."""

import numpy as np

from cdpm.runtime.backends.tensorrt.builder import MAX_BATCH, TYPICAL_BATCH, PlanSpec
from cdpm.runtime.backends.tensorrt.runtime import ContextHandle, EngineHandle, TensorRtRuntime
from cdpm.runtime.cache import compute_cache_key
from cdpm.runtime.files import compute_sha256
from cdpm.runtime.manifest import TensorSpec
from cdpm.runtime.preprocess import crop_graph
from cdpm.runtime.preprocess.crops import MIN_CONTRAST
from cdpm.runtime.preprocess.device_frames import ADDRESS_ALIGNMENT, DeviceArray, DeviceFrame
from cdpm.runtime.preprocess.resize import resize_into

MAX_FRAME_BYTES = 1 << 25
"""A 4K frame with four channels fits. The engine's scratch memory grows with this."""
TYPICAL_FRAME_BYTES = 1080 * 1920 * 3
MAX_SELF_CHECK_ERROR = 3
"""In grey levels."""


def create_crop_plan_spec(input_size: tuple[int, int]) -> PlanSpec:
    """`input_size` is the model's (height, width)."""
    profile: dict[str, list[tuple[int, ...]]] = {
        "frame": [(1,), (TYPICAL_FRAME_BYTES,), (MAX_FRAME_BYTES,)],
        "boxes": [(1, 4), (TYPICAL_BATCH, 4), (MAX_BATCH, 4)],
    }
    profile |= {
        name: [grid.shape] * 3 for name, grid in crop_graph.create_grid_inputs(*input_size).items()
    }
    key = compute_cache_key(compute_sha256(crop_graph.PATH), profile)
    return PlanSpec(crop_graph.PATH, profile, f"crop-{key}")


def load_crop_engine(runtime: TensorRtRuntime, input_size: tuple[int, int]) -> EngineHandle:
    tensors = {"boxes": TensorSpec("float32", (4,))}
    return runtime.load_engine(create_crop_plan_spec(input_size), tensors, will_capture=False)


class Cropper:
    """One session's buffers and contexts. Its methods need the GPU's context to be current.

    It is not captured in a CUDA graph, because each frame has another address.
    """

    def __init__(
        self, runtime: TensorRtRuntime, engine: EngineHandle, input_size: tuple[int, int]
    ) -> None:
        gpu = self._gpu = runtime.gpu
        self._runtime, self._engine, self._size = runtime, engine, input_size
        self._scratch_address = gpu.allocate(engine.scratch_bytes)
        self._contexts: dict[int, ContextHandle] = {}
        self._frame_byte_counts: dict[int, int] = {}
        """For each batch size, the frame size to which its context is set."""
        # Every small tensor is a slice of one block, so that a call needs only one upload.
        self._grids = crop_graph.create_grid_inputs(*input_size)
        arrays = {
            "boxes": np.zeros((MAX_BATCH, 4), np.float32),
            "planes": np.zeros((3, 4), np.int32),
            "color_transform": np.zeros((4, 3), np.float32),
            **self._grids,
            "contrast": np.zeros(MAX_BATCH, np.float32),
        }
        slot_sizes = [a.nbytes + -a.nbytes % ADDRESS_ALIGNMENT for a in arrays.values()]
        self._host_block = gpu.allocate_pinned(sum(slot_sizes))
        self._block_address = gpu.allocate(sum(slot_sizes))
        self._host: dict[str, np.ndarray] = {}
        self._addresses: dict[str, int] = {}
        for index, (name, array) in enumerate(arrays.items()):
            offset = sum(slot_sizes[:index])
            self._host[name] = np.ndarray(array.shape, array.dtype, self._host_block, offset)
            self._host[name][...], self._addresses[name] = array, self._block_address + offset
        self._input_byte_count = sum(slot_sizes[:-1])

    def enqueue_crops(
        self, frame: DeviceFrame, boxes: list[list[int]], images_address: int, stream: int
    ) -> None:
        """Queue the resizing of `boxes` into the (N, H, W, 3) array at `images_address`."""
        gpu, runtime, batch_size = self._gpu, self._runtime, len(boxes)
        for name, array in crop_graph.create_frame_inputs(frame, boxes).items():
            self._host[name][: len(array)] = array
        if (context := self._contexts.get(batch_size)) is None:
            context = runtime.create_context(self._engine, self._scratch_address)
            shapes = {name: grid.shape for name, grid in self._grids.items()}
            runtime.bind_tensors(context, shapes | {"boxes": (batch_size, 4)}, self._addresses)
            self._contexts[batch_size] = context
        if self._frame_byte_counts.get(batch_size) != frame.byte_count:
            runtime.bind_tensors(context, {"frame": (frame.byte_count,)}, {})
            self._frame_byte_counts[batch_size] = frame.byte_count
        runtime.bind_tensors(context, {}, {"frame": frame.address, "images": images_address})
        gpu.upload(self._block_address, self._host_block[: self._input_byte_count], stream)
        gpu.wait_for_stream(stream, frame.array.stream)
        runtime.enqueue(context, stream)
        gpu.download(self._host["contrast"][:batch_size], self._addresses["contrast"], stream)

    def get_content_mask(self) -> np.ndarray:
        """Valid once the stream of the last `enqueue_crops` has been synchronised."""
        return self._host["contrast"] >= MIN_CONTRAST

    def run_self_check(self) -> None:
        """Raise `RuntimeError` unless an enlarged and a reduced box of noise match the CPU's."""
        gpu, (height, width) = self._gpu, self._size
        pixels = np.random.default_rng(0).integers(256, size=(2 * height, 3 * width, 3), dtype="u1")
        boxes = [[3, 5, width - 2, height - 7], [1, 2, 3 * width, 2 * height]]
        expected = np.empty((len(boxes), height, width, 3), np.uint8)
        for (left, top, right, bottom), output_buffer in zip(boxes, expected, strict=True):
            resize_into(pixels[top:bottom, left:right], True, output_buffer)
        stream, actual = gpu.create_stream(), gpu.allocate_pinned(expected.nbytes)
        frame_address, images_address = gpu.allocate(pixels.nbytes), gpu.allocate(expected.nbytes)
        array = DeviceArray(
            frame_address, pixels.shape, pixels.strides, pixels.dtype, stream, None, None
        )
        try:
            gpu.upload(frame_address, pixels, stream)
            self.enqueue_crops(DeviceFrame(pixels, array, "bgr"), boxes, images_address, stream)
            gpu.download(actual, images_address, stream)
        finally:
            gpu.synchronize(stream)
        error = np.abs(actual - expected.reshape(-1).astype(int)).max()
        if error > MAX_SELF_CHECK_ERROR or not self.get_content_mask()[: len(boxes)].all():
            raise RuntimeError(
                f"the crop engine failed its self-check, with a maximum error of {error} grey "
                f"levels (limit {MAX_SELF_CHECK_ERROR})"
            )
