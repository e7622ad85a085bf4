"""Frames and arrays in a GPU's memory, received through DLPack or `__cuda_array_interface__`."""

import ctypes
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cdpm.runtime.preprocess.frames import Box, Frame, open_frame
from cdpm.runtime.preprocess.images import YUV_COLORS, parse_color, validate_pixel_layout
from cdpm.runtime.preprocess.resize import Pixels

LEGACY_DEFAULT_STREAM = 1
"""Its handle in CUDA, DLPack and `__cuda_array_interface__` alike."""
ADDRESS_ALIGNMENT = 256
"""TensorRT needs it, and every CUDA allocation has it."""
_DLPACK_CUDA = 2
_DLPACK_TYPE_KINDS = {0: "i", 1: "u", 2: "f"}
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class DeviceArray:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    dtype: np.dtype[Any]
    stream: int
    """The data is ready after the work that is queued on this stream."""
    gpu: int | None
    """`__cuda_array_interface__` does not name it."""
    owner: object
    """Keeps the memory alive."""

    @property
    def is_contiguous(self) -> bool:
        expected_strides = _compute_contiguous_strides(self.shape, self.dtype.itemsize)
        pairs = zip(self.shape, self.strides, expected_strides, strict=True)
        return all(
            axis_length <= 1 or actual_stride == stride
            for axis_length, actual_stride, stride in pairs
        )


class DeviceFrame(Frame):
    """Channel `c` of pixel (y, x) is a byte of the `byte_count` bytes at `address`.

    With `offset, row_stride, column_stride, subsampling = planes[c]`, its index is
    `offset + y // subsampling * row_stride + x // subsampling * column_stride`.
    """

    def __init__(self, source: Any, array: DeviceArray, color: str | None) -> None:
        validate_pixel_layout(array.shape, array.dtype, color)
        self._source, self.array, self.color = source, array, color
        self.height, self.width = array.shape[:2]
        row_stride, column_stride = array.strides[:2]
        if color in YUV_COLORS:
            self.height = self.height * 2 // 3
            chroma_offset = self.height * row_stride
            planes = [(0, row_stride, column_stride, 1)]
            if color == "nv12":
                planes += [
                    (chroma_offset + i * column_stride, row_stride, 2 * column_stride, 2)
                    for i in (0, 1)
                ]
            else:
                planes += [
                    (chroma_offset + i * chroma_offset // 4, row_stride // 2, 1, 2) for i in (0, 1)
                ]
        else:
            channel_order = {"rgb": (0, 1, 2), "bgr": (2, 1, 0)}.get(str(color), (0, 0, 0))
            planes = [
                (index * array.strides[-1], row_stride, column_stride, 1) for index in channel_order
            ]
        extents = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        first_address = array.address + sum(extent for extent in extents if extent < 0)
        self.address = first_address - first_address % ADDRESS_ALIGNMENT
        self.byte_count = first_address - self.address + sum(map(abs, extents)) + 1
        self.planes = [(array.address - self.address + offset, *rest) for offset, *rest in planes]

    def is_on_gpu(self, gpu: int) -> bool:
        """Whether the crop graph can read it on GPU `gpu`."""
        has_valid_planes = self.color != "i420" or self.array.is_contiguous
        return self.array.gpu in (None, gpu) and has_valid_planes and self.byte_count < 1 << 31

    @cached_property
    def host_frame(self) -> Frame:
        return open_frame(self._source, self.color)

    def crop(self, box: Box) -> Pixels:
        return self.host_frame.crop(box)


def open_frame_on_any_device(image: Any, color: object) -> Frame:
    """As `open_frame`, but a frame in a GPU's memory stays there."""
    if (array := read_device_array(image)) is None:
        return open_frame(image, color)
    return DeviceFrame(image, array, parse_color(color))


def read_device_array(value: Any) -> DeviceArray | None:
    """Return `None` unless `value` is in a CUDA device's memory."""
    try:
        # DLPack first: PyTorch's `__cuda_array_interface__` does not name the stream that writes.
        if hasattr(value, "__dlpack_device__"):
            is_cuda = value.__dlpack_device__()[0] == _DLPACK_CUDA
            return _read_dlpack(value.__dlpack__(stream=LEGACY_DEFAULT_STREAM)) if is_cuda else None
    except (BufferError, RuntimeError, TypeError, KeyError):
        return None  # The copy to the host then succeeds, or its error names the cause.
    if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
        return None
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = interface.get("strides") or _compute_contiguous_strides(shape, dtype.itemsize)
    stream = interface.get("stream") or LEGACY_DEFAULT_STREAM
    return DeviceArray(interface["data"][0], shape, tuple(strides), dtype, stream, None, value)


def _read_dlpack(capsule: object) -> DeviceArray:
    """The capsule is not consumed, so its destructor releases the tensor."""
    tensor = _DLTensor.from_address(_get_capsule_pointer(capsule, b"dltensor"))
    dtype = np.dtype(f"{_DLPACK_TYPE_KINDS[tensor.type_code]}{tensor.type_bits // 8}")
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple(dtype.itemsize * stride for stride in tensor.strides[: tensor.ndim])
    else:
        strides = _compute_contiguous_strides(shape, dtype.itemsize)
    address = tensor.data + tensor.byte_offset
    stream, gpu = LEGACY_DEFAULT_STREAM, tensor.device_id
    return DeviceArray(address, shape, strides, dtype, stream, gpu, capsule)


def _compute_contiguous_strides(shape: tuple[int, ...], item_size: int) -> tuple[int, ...]:
    return tuple(item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
