"""Memory and streams on one GPU, through `cuda-bindings` or `pycuda`.

Both adapters use the device's primary context, which PyTorch uses too, and make it current only
inside `make_current()`. So they are safe beside PyTorch, and in any thread.
"""

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import numpy as np

from cdpm.runtime.errors import UnavailableError


class Gpu(ABC):
    """Every method but `make_current` and `close` must be called inside `make_current()`.

    A failed call raises `RuntimeError`. Whatever is made here lives until `close`.
    """

    name: str
    capability: tuple[int, int]

    def __init__(self) -> None:
        self._resources = ExitStack()

    @abstractmethod
    def _push_context(self) -> None: ...

    @abstractmethod
    def _pop_context(self) -> None: ...

    @contextmanager
    def make_current(self) -> Iterator[None]:
        self._push_context()
        try:
            yield
        finally:
            self._pop_context()

    def close(self) -> None:
        with self.make_current():
            self._resources.close()

    @abstractmethod
    def allocate(self, byte_count: int) -> int:
        """Return the address of `byte_count` bytes on the device."""

    @abstractmethod
    def allocate_pinned(self, byte_count: int) -> np.ndarray:
        """Return `byte_count` bytes of page-locked host memory."""

    @abstractmethod
    def create_stream(self) -> int:
        """Return a stream that does not synchronise with the default one."""

    @abstractmethod
    def upload(self, address: int, source: np.ndarray, stream: int) -> None: ...

    @abstractmethod
    def download(self, destination: np.ndarray, address: int, stream: int) -> None: ...

    @abstractmethod
    def wait_for_stream(self, stream: int, other_stream: int) -> None:
        """Make `stream` wait for the work queued so far on `other_stream`, which may be foreign."""

    @abstractmethod
    def synchronize(self, stream: int) -> None: ...

    def capture(self, stream: int, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Return a function that replays `enqueue` as a CUDA graph, or else `enqueue` itself."""
        return enqueue


class CudaBindings(Gpu):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._cu = import_module("cuda.bindings.driver")
        self._call_driver("cuInit", 0)
        self._device = self._call_driver("cuDeviceGet", index)
        self.name = self._call_driver("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        attributes = self._cu.CUdevice_attribute
        self.capability = (
            self._get_attribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
            self._get_attribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        )
        self._context = self._call_driver("cuDevicePrimaryCtxRetain", self._device)
        self._events: dict[int, Any] = {}

    def _call_driver(self, function: str, *arguments: Any) -> Any:
        status, *values = getattr(self._cu, function)(*arguments)
        if status != self._cu.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{function} returned {status.name}")
        return values[0] if values else None

    def _register_resource(self, handle: Any, free_function: str) -> Any:
        self._resources.callback(self._call_driver, free_function, handle)
        return handle

    def _get_attribute(self, attribute: Any) -> int:
        return int(self._call_driver("cuDeviceGetAttribute", attribute, self._device))

    def _push_context(self) -> None:
        self._call_driver("cuCtxPushCurrent", self._context)

    def _pop_context(self) -> None:
        self._call_driver("cuCtxPopCurrent")

    def close(self) -> None:
        super().close()
        self._call_driver("cuDevicePrimaryCtxRelease", self._device)

    def allocate(self, byte_count: int) -> int:
        return int(
            self._register_resource(self._call_driver("cuMemAlloc", byte_count), "cuMemFree")
        )

    def allocate_pinned(self, byte_count: int) -> np.ndarray:
        address = int(
            self._register_resource(
                self._call_driver("cuMemAllocHost", byte_count), "cuMemFreeHost"
            )
        )
        return np.ctypeslib.as_array((ctypes.c_uint8 * byte_count).from_address(address))

    def create_stream(self) -> int:
        flags = self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        stream = int(
            self._register_resource(self._call_driver("cuStreamCreate", flags), "cuStreamDestroy")
        )
        flags = self._cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        self._events[stream] = self._register_resource(
            self._call_driver("cuEventCreate", flags), "cuEventDestroy"
        )
        return stream

    def upload(self, address: int, source: np.ndarray, stream: int) -> None:
        self._call_driver("cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, stream)

    def download(self, destination: np.ndarray, address: int, stream: int) -> None:
        self._call_driver(
            "cuMemcpyDtoHAsync", destination.ctypes.data, address, destination.nbytes, stream
        )

    def wait_for_stream(self, stream: int, other_stream: int) -> None:
        self._call_driver("cuEventRecord", self._events[stream], other_stream)
        self._call_driver("cuStreamWaitEvent", stream, self._events[stream], 0)

    def synchronize(self, stream: int) -> None:
        self._call_driver("cuStreamSynchronize", stream)

    def capture(self, stream: int, enqueue: Callable[[], None]) -> Callable[[], None]:
        # Thread-local, so that the host application's other threads may go on allocating.
        mode = self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call_driver("cuStreamBeginCapture", stream, mode)
        try:
            with ExitStack() as cleanup:
                try:
                    enqueue()
                finally:
                    graph = self._call_driver("cuStreamEndCapture", stream)
                    cleanup.callback(self._call_driver, "cuGraphDestroy", graph)
                executable = self._register_resource(
                    self._call_driver("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy"
                )
        except RuntimeError:  # Some engines cannot be captured. They still run.
            return enqueue
        return functools.partial(self._call_driver, "cuGraphLaunch", executable, stream)


class PyCuda(Gpu):
    """pycuda has no CUDA graphs, so each batch is enqueued anew."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self._cu = import_module("pycuda.driver")
        self._call_driver(self._cu.init)
        device = self._call_driver(self._cu.Device, index)
        self.name, self.capability = device.name(), tuple(device.compute_capability())
        self._context = self._call_driver(_get_pycuda_context, self._cu, index)
        self._streams: dict[int, Any] = {}
        self._events: dict[int, Any] = {}
        self._resources.callback(self._streams.clear)
        self._resources.callback(self._events.clear)

    def _call_driver(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except self._cu.Error as error:
            raise RuntimeError(str(error)) from error

    def _push_context(self) -> None:
        self._call_driver(self._context.push)

    def _pop_context(self) -> None:
        self._call_driver(self._cu.Context.pop)

    def allocate(self, byte_count: int) -> int:
        memory = self._call_driver(self._cu.mem_alloc, byte_count)
        self._resources.callback(self._call_driver, memory.free)
        return int(memory)

    def allocate_pinned(self, byte_count: int) -> np.ndarray:
        array: np.ndarray = self._call_driver(self._cu.pagelocked_empty, (byte_count,), np.uint8)
        self._resources.callback(self._call_driver, array.base.free)  # type: ignore[union-attr]
        return array

    def create_stream(self) -> int:
        non_blocking = 1  # CU_STREAM_NON_BLOCKING, which pycuda does not name.
        stream = self._call_driver(self._cu.Stream, non_blocking)
        self._streams[stream.handle] = stream
        self._events[stream.handle] = self._call_driver(
            self._cu.Event, self._cu.event_flags.DISABLE_TIMING
        )
        return int(stream.handle)

    def upload(self, address: int, source: np.ndarray, stream: int) -> None:
        self._call_driver(self._cu.memcpy_htod_async, address, source, self._streams[stream])

    def download(self, destination: np.ndarray, address: int, stream: int) -> None:
        self._call_driver(self._cu.memcpy_dtoh_async, destination, address, self._streams[stream])

    def wait_for_stream(self, stream: int, other_stream: int) -> None:
        if other_stream not in self._streams:  # pycuda cannot wrap a foreign stream's handle.
            self._call_driver(self._cu.Context.synchronize)
            return
        self._call_driver(self._events[stream].record, self._streams[other_stream])
        self._call_driver(self._streams[stream].wait_for_event, self._events[stream])

    def synchronize(self, stream: int) -> None:
        self._call_driver(self._streams[stream].synchronize)


@functools.cache
def _get_pycuda_context(driver: Any, index: int) -> Any:
    """Kept for the life of the process: pycuda's `detach` leaves a primary context pushed."""
    return driver.Device(index).retain_primary_context()


def open_gpu(index: int) -> Gpu:
    reasons = []
    for adapter, package in ((CudaBindings, "cuda-bindings"), (PyCuda, "pycuda")):
        try:
            return adapter(index)
        except ModuleNotFoundError:
            reasons.append(f"{package} is not installed")
        except (ImportError, RuntimeError, OSError) as error:
            reasons.append(f"{package}: {str(error).strip().splitlines()[0]}")
    raise UnavailableError(
        f"TensorRT needs NVIDIA GPU {index}, its driver, and cuda-bindings or pycuda "
        f"({'; '.join(reasons)})."
    )
