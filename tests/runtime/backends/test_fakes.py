"""The fake GPU is compared with the real libraries, as far as they run without a GPU."""

import inspect
import re
import subprocess
import sys

import numpy as np
import pytest

from cdpm.runtime.backends.tensorrt import gpu
from cdpm.runtime.backends.tensorrt.builder import get_logger
from cdpm.runtime.bundle import open_model
from cdpm.runtime.preprocess import crop_graph
from tests.fakes import drivers, tensorrt_module
from tests.fakes.device import Device, DeviceError, Stream


@pytest.mark.parametrize("package", ["tensorrt_rtx", "tensorrt_lean"])
def test_fake_has_only_tensorrts_names(package):
    """The back end runs on the fake, so it can call nothing else."""
    pytest.importorskip(package)
    names = []
    for name, cls in tensorrt_module.create_module_contents(
        Device(""), "", package == "tensorrt_rtx"
    ).items():
        if package == "tensorrt_rtx" or not re.search(
            "Build|Parser|Profile|Timing|Network|Format", name
        ):
            members = getattr(cls, "__members__", vars(cls)) if isinstance(cls, type) else []
            members = [member for member in members if member[0] != "_"]
            names += [name, *(f"{name}.{member}" for member in members)]
    assert len(names) > 25
    # In a process of its own, since two TensorRTs in one would share their C++ types.
    code = f"import {package} as trt, operator; operator.attrgetter(*{names!r})(trt)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_fake_has_only_cudas_names_and_signatures():
    real_driver = pytest.importorskip("cuda.bindings.driver")
    functions = drivers.create_driver_functions(Device(""))
    assert set(re.findall(r'"(cu[A-Z]\w+)"', inspect.getsource(gpu))) == functions.keys()
    for name, function in functions.items():
        actual, expected = (
            list(inspect.signature(f).parameters) for f in (function, getattr(real_driver, name))
        )
        assert actual == expected, name
    for cls in drivers.ENUMS:
        for member in cls:
            assert getattr(getattr(real_driver, cls.__name__), member.name).value == member.value


def test_fake_rejects_what_tensorrt_rejects(bundle, device):
    trt, model = sys.modules["tensorrt"], open_model(bundle)
    (graph,) = model.graphs("tensorrt", "fp32", "fused", None)
    shapes = {"images": [(n, 96, 32, 3) for n in (1, 2, 4)]}
    plan = tensorrt_module.create_plan(bundle / graph.file, shapes, "10.3.0", device.name)
    with pytest.raises(DeviceError, match="no context"):
        device.allocate(8)
    device.push_context()
    context = trt.Runtime(None).deserialize_cuda_engine(plan).create_execution_context(None)
    stream, other_stream = (device.create_resource(device.streams, Stream()) for _ in range(2))

    def get_enqueue_error(stream=stream):
        return "" if context.execute_async_v3(stream) else device.faults.pop()

    assert "shape is not set" in get_enqueue_error()
    assert not context.set_input_shape("images", (5, 96, 32, 3))
    assert context.set_input_shape("images", (2, 96, 32, 3))
    assert "address is not set" in get_enqueue_error()
    context.set_device_memory(device.allocate(1 << 17), 1 << 17)
    for byte_count, expected in ((16, "too small"), (1 << 16, "")):
        addresses = {name: device.allocate(byte_count) for name in graph.inputs | graph.outputs}
        assert all(context.set_tensor_address(*pair) for pair in addresses.items())
        assert expected in (message := get_enqueue_error()) and bool(message) == bool(expected)
    assert "default stream" in get_enqueue_error(0)
    assert "race" in get_enqueue_error(other_stream)
    with context._busy:
        assert "two threads" in get_enqueue_error()
    host_address = device.allocate(8, device.pinned)
    device.download(host_address, addresses["vectors"], 8, stream)
    assert np.isnan(device.pinned[host_address].view(np.float32)).all()
    device.memory[addresses["images"]].fill(128)
    device.synchronize(stream)
    assert np.isfinite(device.pinned[host_address].view(np.float32)).all()


@pytest.mark.parametrize("layout", ["fused", "split"])
def test_fake_engine_has_the_tensors_that_tensorrts_parser_finds(bundle, device, layout):
    trt, fake_trt, model = (
        pytest.importorskip("tensorrt_rtx"),
        sys.modules["tensorrt"],
        open_model(bundle),
    )
    paths = [bundle / graph.file for graph in model.graphs("tensorrt", "int8", layout, None)[:2]]
    device.push_context()
    for path in (*paths, crop_graph.PATH):
        builder = trt.Builder(get_logger(trt))
        network = builder.create_network(0)
        parser = trt.OnnxParser(network, get_logger(trt))
        assert parser.parse_from_file(str(path))
        tensors = [network.get_input(index) for index in range(network.num_inputs)]
        tensors += [network.get_output(index) for index in range(network.num_outputs)]
        plan = tensorrt_module.create_plan(path, {}, fake_trt.__version__, device.name)
        engine = fake_trt.Runtime(None).deserialize_cuda_engine(plan)
        assert engine.num_io_tensors == len(tensors)
        for tensor in tensors:
            assert engine.get_tensor_dtype(tensor.name).value == tensor.dtype.value
            assert engine.get_tensor_shape(tensor.name) == tuple(tensor.shape)
            assert (engine.get_tensor_mode(tensor.name).name == "INPUT") == tensor.is_network_input
