"""The hardware and library versions that a timing is reported with."""

import platform
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from cdpm.runtime.backends.tensorrt.gpu import open_gpu
from cdpm.runtime.errors import UnavailableError
from cdpm.runtime.threads import get_cpu_count

_PACKAGES = (
    "numpy", "openvino", "onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx", "torch",
)  # fmt: skip
_CPU_FEATURES = ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8")


def get_machine_info(threads: int | None) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    flags = read_proc_field("cpuinfo", "flags", "").split()
    gpu_name = None  # Only cuda-bindings or pycuda can name a GPU.
    with suppress(UnavailableError), closing(open_gpu(0)) as gpu:
        gpu_name = gpu.name
    return {
        "gpu": gpu_name,
        "cpu": read_proc_field("cpuinfo", "model name", platform.machine()),
        "features": [feature for feature in _CPU_FEATURES if feature in flags],
        "cores": get_cpu_count(),
        "versions": versions,
        "threads": threads,
    }


def read_proc_field(filename: str, key: str, default: str) -> str:
    """Return the value of `key` in `/proc/<filename>`, or `default` on other systems."""
    path = Path("/proc", filename)
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.split(":", 1)[1].strip() for line in lines if line.startswith(key)), default)
