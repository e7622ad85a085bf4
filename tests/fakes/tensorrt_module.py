"""`tensorrt`, over the fake device. A plan is JSON that names the ONNX file to compute."""

import enum
import json
import math
import threading
import time
from functools import cache

import numpy as np

from tests.fakes.device import DeviceError

SCRATCH_BYTES = 70_000


class DataType(enum.Enum):
    FLOAT = 0
    INT32 = 3
    UINT8 = 5


class TensorFormat(enum.Enum):
    LINEAR = 0


class TensorIOMode(enum.Enum):
    INPUT = 1
    OUTPUT = 2


class BuilderFlag(enum.Enum):
    TF32 = 0
    REQUIRE_USER_ALLOCATION = 1


class ComputeCapability(enum.Enum):
    CURRENT = 1


class DynamicShapesKernelSpecializationStrategy(enum.Enum):
    EAGER = 1


class NetworkDefinitionCreationFlag(enum.IntEnum):
    STRONGLY_TYPED = 1


class ExecutionContextAllocationStrategy(enum.Enum):
    USER_MANAGED = 2


class ILogger:
    class Severity(enum.IntEnum):
        ERROR = 1
        WARNING = 2


_TYPES = {"tensor(float)": "float32", "tensor(int32)": "int32", "tensor(uint8)": "uint8"}
_DATA_TYPES = {"float32": DataType.FLOAT, "int32": DataType.INT32, "uint8": DataType.UINT8}


@cache
def _load_session(path):
    import onnxruntime  # A plain install lacks it.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def create_plan(onnx_path, shapes, version, gpu, corrupt_outputs=False):
    """`shapes` has each input's minimum, typical and maximum shape."""
    fields = {"onnx": str(onnx_path), "shapes": shapes, "version": version, "gpu": gpu}
    return json.dumps(fields | {"corrupt_outputs": corrupt_outputs}).encode()


def create_module_contents(device, version, rtx=False):
    class DeviceObject:
        """These objects hold device memory, so they must be created and freed on their GPU."""

        __slots__ = ()

        def __init__(self):
            device.require_context()
            device.live_objects[type(self).__name__] += 1

        def __del__(self):
            device.live_objects[type(self).__name__] -= 1
            if not device.get_context_depth():
                device.faults.append(f"{type(self).__name__} was destroyed with no context current")

    class IExecutionContext(DeviceObject):
        __slots__ = ("_addresses", "_busy", "_engine", "_has_run", "_scratch", "_shapes")

        def __init__(self, engine):
            super().__init__()
            self._engine, self._busy = engine, threading.Lock()
            self._shapes, self._addresses, self._scratch, self._has_run = {}, {}, None, False

        def set_input_shape(self, name, shape):
            min_shape, _, max_shape = self._engine._plan["shapes"].get(name, ([], [], []))
            is_valid = len(shape) == len(min_shape) and all(
                low <= size <= high
                for low, size, high in zip(min_shape, shape, max_shape, strict=True)
            )
            if is_valid:
                self._shapes[name], self._has_run = tuple(shape), False
            return is_valid and "set_input_shape" not in device.failing_calls

        def set_tensor_address(self, name, memory):
            self._addresses[name] = memory
            is_valid = name in self._engine._tensors and memory % 256 == 0
            return is_valid and "set_tensor_address" not in device.failing_calls

        def set_device_memory(self, memory, size):
            self._scratch = (memory, size) if size >= SCRATCH_BYTES and memory % 256 == 0 else None

        def execute_async_v3(self, stream_handle):
            if not self._busy.acquire(blocking=False):
                device.faults.append("a context is in two threads at once")
                return False
            try:
                time.sleep(0.001)  # Long enough for a second thread to run into this one.
                self._enqueue_inference(stream_handle)
            except DeviceError as error:
                device.faults.append(str(error))
                return False
            finally:
                self._busy.release()
            return "execute_async_v3" not in device.failing_calls

        def is_stream_capturable(self, stream):
            return "is_stream_capturable" not in device.failing_calls

        def _enqueue_inference(self, stream):
            plan, tensors = self._engine._plan, self._engine._tensors
            if self._shapes.keys() != plan["shapes"].keys():
                raise DeviceError(f"shape is not set for {plan['shapes'].keys() - self._shapes}")
            if self._addresses.keys() != tensors.keys() or self._scratch is None:
                raise DeviceError("an address is not set")
            if device.get_stream(stream).capture is not None and not self._has_run:
                raise DeviceError("the first run after a change of shape cannot be captured")
            dimensions, spans, arrays = {}, {}, {}
            for name, shape in self._shapes.items():
                for symbol, size in zip(tensors[name][1], shape, strict=True):
                    if dimensions.setdefault(symbol, size) != size:
                        raise DeviceError(f"the inputs disagree on the dimension {symbol}")
            for name, (dtype, symbols) in tensors.items():
                shape = [dimensions.get(symbol, symbol) for symbol in symbols]
                spans[name] = (self._addresses[name], math.prod(shape) * np.dtype(dtype).itemsize)
                arrays[name] = device.get_view(*spans[name]).view(dtype).reshape(shape)
            device.get_view(*self._scratch)
            inputs = {name: arrays.pop(name) for name in self._engine._input_names}

            def compute_outputs():
                if any(array.view(np.uint8).min() == 0xFF for array in inputs.values()):
                    return  # A warm-up on memory that nobody has written: skip the computation.
                values = _load_session(plan["onnx"]).run(list(arrays), inputs)
                for target, value in zip(arrays.values(), values, strict=True):
                    target[...] = value[..., ::-1] if plan["corrupt_outputs"] else value

            writes = [self._scratch, *(spans[name] for name in arrays)]
            device.submit_operation(
                stream, compute_outputs, [spans[name] for name in inputs], writes
            )
            self._has_run = True

    class IRuntimeConfig:
        __slots__ = ("_strategy", "dynamic_shapes_kernel_specialization_strategy")

        def set_execution_context_allocation_strategy(self, strategy):
            self._strategy = strategy

        def create_runtime_cache(self):
            return object()

        def set_runtime_cache(self, cache):
            return True

    class ICudaEngine(DeviceObject):
        __slots__ = ("_input_names", "_plan", "_runtime", "_tensors")
        device_memory_size_v2 = SCRATCH_BYTES

        def __init__(self, plan, runtime):
            super().__init__()
            session, self._plan, self._runtime = _load_session(plan["onnx"]), plan, runtime
            tensors = session.get_inputs() + session.get_outputs()
            self._tensors = {tensor.name: (_TYPES[tensor.type], tensor.shape) for tensor in tensors}
            self._input_names = [tensor.name for tensor in session.get_inputs()]

        @property
        def num_io_tensors(self):
            return len(self._tensors)

        def get_tensor_name(self, index):
            return list(self._tensors)[index]

        def get_tensor_dtype(self, name):
            return _DATA_TYPES[self._tensors[name][0]]

        def get_tensor_shape(self, name):
            return tuple(size if isinstance(size, int) else -1 for size in self._tensors[name][1])

        def get_tensor_mode(self, name):
            return TensorIOMode.INPUT if name in self._input_names else TensorIOMode.OUTPUT

        def get_tensor_format(self, name):
            return TensorFormat.LINEAR

        def get_tensor_profile_shape(self, name, profile_index):
            return self._plan["shapes"][name]

        def create_runtime_config(self):
            return IRuntimeConfig()

        def create_execution_context(self, strategy):
            return (
                None
                if "create_execution_context" in device.failing_calls
                else IExecutionContext(self)
            )

    class Runtime(DeviceObject):
        __slots__ = ("_logger",)

        def __init__(self, logger):
            super().__init__()
            self._logger = logger

        def deserialize_cuda_engine(self, serialized_engine):
            try:
                plan = json.loads(serialized_engine)
            except ValueError:
                plan = {"version": None}
            if plan["version"] != version:
                self._logger.log(ILogger.Severity.ERROR, "The engine plan file is not compatible")
                return None
            if plan["gpu"] != device.name:
                warning = "Using an engine plan file across different models of devices"
                self._logger.log(ILogger.Severity.WARNING, warning)
            return ICudaEngine(plan, self)

    class IOptimizationProfile:
        __slots__ = ("_shapes",)

        def __init__(self):
            self._shapes = {}

        def set_shape(self, input, min, opt, max):
            if not min <= opt <= max:
                raise ValueError("Shape provided for opt is inconsistent with other shapes.")
            self._shapes[input] = [min, opt, max]

    class ITimingCache:
        def __init__(self, data):
            device.counts["timing cache bytes"] = len(data)

        def serialize(self):
            return b"timings"

    class IBuilderConfig:
        __slots__ = ("_profile", "max_aux_streams", "num_compute_capabilities")

        def set_compute_capability(self, compute_capability, index):
            return index < self.num_compute_capabilities

        def set_flag(self, flag):
            assert isinstance(flag, BuilderFlag)

        def clear_flag(self, flag):
            assert isinstance(flag, BuilderFlag)

        def add_optimization_profile(self, profile):
            self._profile = profile
            return 0

        def create_timing_cache(self, serialized_timing_cache):
            return ITimingCache(serialized_timing_cache)

        def set_timing_cache(self, cache, ignore_mismatch):
            return True

    class OnnxParser:
        num_errors = 0

        def __init__(self, network, logger):
            self._network = network

        def parse_from_file(self, model):
            self._network["onnx"] = model
            return "parse_from_file" not in device.failing_calls

        def get_error(self, index):
            raise IndexError(index)

    class Builder:
        def __init__(self, logger):
            device.require_context()

        def create_network(self, flags):
            return {} if flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED else None

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            device.counts["builds"] += 1
            time.sleep(0.01)
            shapes, path = config._profile._shapes, network["onnx"]
            inputs = _load_session(path).get_inputs()
            dynamic_names = {tensor.name for tensor in inputs if isinstance(tensor.shape[0], str)}
            if shapes.keys() != dynamic_names or "build_serialized_network" in device.failing_calls:
                return None
            corrupt_outputs = any(word in path for word in device.failing_calls)
            return create_plan(path, shapes, version, device.name, corrupt_outputs)

    classes = (
        *(IExecutionContext, ICudaEngine, Runtime, IOptimizationProfile, ITimingCache),
        *(IBuilderConfig, OnnxParser, Builder, ILogger, DataType, TensorFormat, BuilderFlag),
        *(NetworkDefinitionCreationFlag, ExecutionContextAllocationStrategy, TensorIOMode),
    )
    if rtx:
        classes += (IRuntimeConfig, ComputeCapability, DynamicShapesKernelSpecializationStrategy)
    else:
        del IExecutionContext.is_stream_capturable, ICudaEngine.create_runtime_config
        del IBuilderConfig.set_compute_capability, IBuilderConfig.num_compute_capabilities
    return {cls.__name__: cls for cls in classes} | _DATA_TYPES | {"__version__": version}
