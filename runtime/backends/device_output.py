"""Writing embeddings into the caller's array, on the host or on a GPU."""

import threading
from functools import cache
from typing import Any

import numpy as np

from cdpm.runtime.backends.tensorrt.gpu import Gpu, open_gpu
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.preprocess.device_frames import read_device_array

_upload_lock = threading.Lock()


def write_output(embeddings: np.ndarray, out: Any, default_gpu: int | None) -> Any:
    """Copy `embeddings` to `out` and return `out`. The copy is complete on return."""
    device_array = read_device_array(out)
    array = out if isinstance(out, np.ndarray) else device_array
    if array is None or (array.shape, array.dtype) != (embeddings.shape, np.float32):
        actual_description = (
            type(out).__name__ if array is None else f"{array.dtype} of shape {array.shape}"
        )
        raise CdpmError(
            f"out is {actual_description}. Give a float32 array of shape {embeddings.shape}: "
            "NumPy's, or one "
            "on a GPU with DLPack or __cuda_array_interface__."
        )
    if device_array is None:
        if not out.flags.writeable:
            raise CdpmError("out is read-only. Give a writable array.")
        out[...] = embeddings
    elif not device_array.is_contiguous:
        raise CdpmError(f"out has the strides {device_array.strides}. Give a contiguous array.")
    elif len(embeddings):
        gpu_index = (default_gpu or 0) if device_array.gpu is None else device_array.gpu
        gpu, stream = _open_upload_stream(gpu_index)
        try:
            with _upload_lock, gpu.make_current():
                gpu.wait_for_stream(stream, device_array.stream)
                gpu.upload(device_array.address, embeddings, stream)
                gpu.synchronize(stream)
        except RuntimeError as error:
            raise CdpmError(f"Cannot write to out on GPU {gpu_index}: {error}.") from error
    return out


@cache
def _open_upload_stream(gpu_index: int) -> tuple[Gpu, int]:
    gpu = open_gpu(gpu_index)
    with gpu.make_current():
        return gpu, gpu.create_stream()
