"""A strict fake for TensorRT and CUDA, which computes with ONNX Runtime.

Its modules hold only names that the real ones have (`test_fakes.py` checks that), and it refuses
what the real ones refuse. It is stricter where real hardware would only misbehave intermittently.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from tests.fakes import drivers, tensorrt_module
from tests.fakes.device import Device


def install_fake_gpu(
    monkeypatch, adapter="cuda-bindings", version="10.3.0", name="Fake GPU", rtx=False
):
    """Replace the real packages with the fake, and return its device."""
    device = Device(name)
    modules = {
        "tensorrt": None,
        "tensorrt_rtx" if rtx else "tensorrt": tensorrt_module.create_module_contents(
            device, version, rtx
        ),
    }
    modules["cuda.bindings.driver"] = (
        drivers.create_cuda_bindings(device) if adapter == "cuda-bindings" else None
    )
    modules["pycuda.driver"] = drivers.create_pycuda(device) if adapter == "pycuda" else None
    for module_name, contents in modules.items():
        module = None
        if contents is not None:
            module = ModuleType(module_name)
            module.__dict__.update(contents, __spec__=ModuleSpec(module_name, None))
        monkeypatch.setitem(sys.modules, module_name, module)
    return device
