"""`cuda.bindings.driver` and `pycuda.driver`, over the fake device."""

import enum
from types import SimpleNamespace

import numpy as np

from tests.fakes.device import DeviceError, Stream


class CUresult(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1


class CUdevice_attribute(enum.IntEnum):
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76


class CUstream_flags(enum.IntEnum):
    CU_STREAM_NON_BLOCKING = 1


class CUevent_flags(enum.IntEnum):
    CU_EVENT_DISABLE_TIMING = 2


class CUstreamCaptureMode(enum.IntEnum):
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1


ENUMS = (CUresult, CUdevice_attribute, CUstream_flags, CUevent_flags, CUstreamCaptureMode)


def _require_gpu_zero(index):
    if index != 0:
        raise DeviceError(f"invalid device ordinal {index}")
    return 0


def _create_stream(device, flags):
    if flags != 1:
        raise DeviceError("a blocking stream would wait on the host application's default stream")
    return device.create_resource(device.streams, Stream())


def create_driver_functions(device):
    def add_references(reference_count):
        device.context_refcount += reference_count
        return "context" if reference_count > 0 else None

    return {
        "cuInit": lambda Flags: None,
        "cuDeviceGet": lambda ordinal: _require_gpu_zero(ordinal),
        "cuDeviceGetName": lambda length, dev: device.name.encode().ljust(length, b"\0"),
        "cuDeviceGetAttribute": lambda attrib, dev: {75: 8, 76: 7}[attrib.value],
        "cuDevicePrimaryCtxRetain": lambda dev: add_references(1),
        "cuDevicePrimaryCtxRelease": lambda dev: add_references(-1),
        "cuCtxPushCurrent": lambda ctx: device.push_context(),
        "cuCtxPopCurrent": lambda: device.pop_context(),
        "cuMemAlloc": lambda bytesize: device.allocate(bytesize),
        "cuMemFree": lambda dptr: device.destroy_resource(device.memory, dptr),
        "cuMemAllocHost": lambda bytesize: device.allocate(bytesize, device.pinned),
        "cuMemFreeHost": lambda p: device.destroy_resource(device.pinned, p),
        "cuStreamCreate": lambda Flags: _create_stream(device, Flags),
        "cuStreamDestroy": lambda hStream: device.destroy_resource(device.streams, hStream),
        "cuEventCreate": lambda Flags: device.create_resource(device.events, ({}, None)),
        "cuEventDestroy": lambda hEvent: device.destroy_resource(device.events, hEvent),
        "cuEventRecord": lambda hEvent, hStream: device.record_event(hEvent, hStream),
        "cuStreamWaitEvent": lambda hStream, hEvent, Flags: device.wait_for_event(hStream, hEvent),
        "cuStreamSynchronize": lambda hStream: device.synchronize(hStream),
        "cuMemcpyHtoDAsync": lambda dstDevice, srcHost, ByteCount, hStream: device.upload(
            dstDevice, srcHost, ByteCount, hStream
        ),
        "cuMemcpyDtoHAsync": lambda dstHost, srcDevice, ByteCount, hStream: device.download(
            dstHost, srcDevice, ByteCount, hStream
        ),
        "cuStreamBeginCapture": lambda hStream, mode: device.begin_capture(hStream),
        "cuStreamEndCapture": lambda hStream: device.end_capture(hStream),
        "cuGraphInstantiate": lambda hGraph, flags: device.create_resource(
            device.graphs, device.graphs[hGraph]
        ),
        "cuGraphDestroy": lambda hGraph: device.destroy_resource(device.graphs, hGraph),
        "cuGraphExecDestroy": lambda hGraphExec: device.destroy_resource(device.graphs, hGraphExec),
        "cuGraphLaunch": lambda hGraphExec, hStream: device.launch_graph(hGraphExec, hStream),
    }


def create_cuda_bindings(device):
    """Like the real ones, these never raise: they return a status, and then any value."""

    def wrap_with_status(function):
        def call_with_status(*arguments):
            try:
                value = function(*arguments)
            except DeviceError as error:
                device.faults.append(str(error))
                return CUresult.CUDA_ERROR_INVALID_VALUE, None
            return (CUresult.CUDA_SUCCESS,) if value is None else (CUresult.CUDA_SUCCESS, value)

        return call_with_status

    functions = {name: wrap_with_status(f) for name, f in create_driver_functions(device).items()}
    return functions | {enum_class.__name__: enum_class for enum_class in ENUMS}


def create_pycuda(device):
    class Context:
        push = staticmethod(device.push_context)
        pop = staticmethod(device.pop_context)
        synchronize = staticmethod(device.synchronize_all)

    class Device:
        def __init__(self, index):
            _require_gpu_zero(index)

        name = staticmethod(lambda: device.name)
        compute_capability = staticmethod(lambda: (8, 7))
        retain_primary_context = staticmethod(Context)

    class Allocation:
        def __init__(self, size, table):
            self._table, self._address = table, device.allocate(size, table)
            self.__array_interface__ = table[self._address].__array_interface__

        def __int__(self):
            return self._address

        def free(self):
            device.destroy_resource(self._table, self._address)

    class PyStream:
        def __init__(self, flags=0):
            self.handle = _create_stream(device, flags)

        def synchronize(self):
            device.synchronize(self.handle)

        def wait_for_event(self, event):
            device.wait_for_event(self.handle, event._handle)

        def __del__(self):
            device.streams.pop(self.handle)

    class Event:
        def __init__(self, flags=0):
            self._handle = device.create_resource(device.events, ({}, None))

        def record(self, stream):
            device.record_event(self._handle, stream.handle)

        def __del__(self):
            device.events.pop(self._handle)

    def get_address(array):
        if not array.flags.c_contiguous:
            raise ValueError("ndarray is not contiguous")
        return array.ctypes.data

    return {
        "Error": DeviceError,
        "init": lambda: None,
        "Device": Device,
        "Context": Context,
        "Stream": PyStream,
        "Event": Event,
        "event_flags": SimpleNamespace(DISABLE_TIMING=2),
        "mem_alloc": lambda size: Allocation(size, device.memory),
        "pagelocked_empty": lambda shape, dtype: np.asarray(Allocation(shape[0], device.pinned)),
        "memcpy_htod_async": lambda dest, src, stream: device.upload(
            dest, get_address(src), src.nbytes, stream.handle
        ),
        "memcpy_dtoh_async": lambda dest, src, stream: device.download(
            get_address(dest), src, dest.nbytes, stream.handle
        ),
    }
