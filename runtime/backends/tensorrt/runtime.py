"""TensorRT's objects on one GPU: loading plans, and creating and running contexts."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from cdpm.runtime.backends.tensorrt.builder import (
    RTX,
    EngineBuilder,
    PlanSpec,
    get_logger,
    get_trtexec_plan_path,
)
from cdpm.runtime.backends.tensorrt.gpu import Gpu
from cdpm.runtime.manifest import TensorSpec
from cdpm.runtime.messages import quote_path

SCRATCH_ALIGNMENT = 512


class EngineHandle(NamedTuple):
    engine_index: int
    name: str
    max_batch_size: int
    scratch_bytes: int
    is_external: bool
    """trtexec built its plan."""


class ContextHandle(NamedTuple):
    context_index: int
    name: str


class TensorRtRuntime:
    """Every method but `close` must be called with the GPU's context current.

    It holds the only references to TensorRT's objects, so that they are destroyed in order. Others
    get handles: an exception's traceback would keep an object itself alive past `close`.
    """

    def __init__(self, trt: Any, gpu: Gpu) -> None:
        self.gpu, self._trt, self._logger = gpu, trt, get_logger(trt)
        self._is_rtx = trt.__name__ == RTX
        self._builder = EngineBuilder(trt, gpu.capability, gpu.name)
        self._contexts: list[Any] = []
        self._context_configs: list[Any] = []
        self._kernel_caches: list[Any] = []
        self._engines: list[Any] = []
        self._runtimes: list[Any] = []

    def load_engine(
        self,
        spec: PlanSpec,
        tensors: Mapping[str, TensorSpec],
        allow_external_plan: bool = False,
        will_capture: bool = True,
    ) -> EngineHandle:
        """Load our cached plan, or trtexec's, or a new one, that has these batched `tensors`."""
        self._runtimes = self._runtimes or [self._trt.Runtime(self._logger)]
        cached_plan, is_external = self._builder.load_plan(spec), False
        max_batch_size = self._deserialize_plan(cached_plan, tensors, is_external)
        if not max_batch_size and allow_external_plan:
            with suppress(OSError):
                plan = get_trtexec_plan_path(spec).read_bytes()
                is_external = bool(max_batch_size := self._deserialize_plan(plan, tensors, True))
        if not max_batch_size:
            plan = self._builder.build_plan_once(spec, cached_plan)
            max_batch_size = self._deserialize_plan(plan, tensors, is_external)
        if not max_batch_size:
            reason = (
                f"TensorRT cannot load the engine that it built for {quote_path(spec.onnx_path)}."
            )
            raise self._builder.record_failure(spec, " ".join([reason, *self._logger.messages]))
        self._add_context_config(will_capture)
        block_count = max(1, -(-self._engines[-1].device_memory_size_v2 // SCRATCH_ALIGNMENT))
        index, scratch_bytes = len(self._engines) - 1, block_count * SCRATCH_ALIGNMENT
        return EngineHandle(index, spec.onnx_path.name, max_batch_size, scratch_bytes, is_external)

    def create_context(self, engine: EngineHandle, scratch_address: int) -> ContextHandle:
        index, contexts = engine.engine_index, self._contexts
        contexts.append(self._engines[index].create_execution_context(self._context_configs[index]))
        context = ContextHandle(len(contexts) - 1, engine.name)
        self._require_success(contexts[-1] is not None, "create a context for", context)
        contexts[-1].set_device_memory(scratch_address, engine.scratch_bytes)
        return context

    def bind_tensors(
        self,
        context: ContextHandle,
        input_shapes: Mapping[str, tuple[int, ...]],
        addresses: Mapping[str, int],
    ) -> None:
        for name, shape in input_shapes.items():
            status = self._contexts[context.context_index].set_input_shape(name, shape)
            self._require_success(status, f"set the shape of {name} in", context)
        for name, address in addresses.items():
            status = self._contexts[context.context_index].set_tensor_address(name, address)
            self._require_success(status, f"bind {name} in", context)

    def enqueue(self, context: ContextHandle, stream: int) -> None:
        status = self._contexts[context.context_index].execute_async_v3(stream)
        self._require_success(status, "run", context)

    def is_capturable(self, context: ContextHandle, stream: int) -> bool:
        return not self._is_rtx or self._contexts[context.context_index].is_stream_capturable(
            stream
        )

    def close(self) -> None:
        with self.gpu.make_current():
            self._contexts.clear()
            self._context_configs.clear()
            self._kernel_caches.clear()
            self._engines.clear()
            self._runtimes.clear()
        self.gpu.close()

    def _deserialize_plan(
        self, plan: bytes | None, tensors: Mapping[str, TensorSpec], is_external: bool
    ) -> int:
        """Add the plan's engine and return its maximum batch size, or 0 if it does not fit."""
        if not plan:
            return 0
        self._logger.messages = []
        engine = self._runtimes[0].deserialize_cuda_engine(plan)
        # TensorRT only warns of a plan from another model of GPU, and does not support it.
        if engine is None or (
            is_external and "different models" in " ".join(self._logger.messages)
        ):
            return 0
        tensor_names = list(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        if is_external and set(tensor_names) != tensors.keys():
            return 0
        max_batch_sizes = []
        for name, spec in tensors.items():
            if (
                engine.get_tensor_format(name) != self._trt.TensorFormat.LINEAR
                or engine.get_tensor_dtype(name) != getattr(self._trt, spec.dtype)
                or tuple(engine.get_tensor_shape(name))[1:] != spec.shape
            ):
                return 0
            if engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT:
                min_shape, _, max_shape = engine.get_tensor_profile_shape(name, 0)
                max_batch_sizes.append(int(max_shape[0]) if min_shape[0] == 1 else 0)
        if min(max_batch_sizes):
            self._engines.append(engine)
        return min(max_batch_sizes)

    def _add_context_config(self, will_capture: bool) -> None:
        trt, configs = self._trt, self._context_configs
        if not self._is_rtx:
            configs.append(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            return
        configs.append(self._engines[-1].create_runtime_config())
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        configs[-1].set_execution_context_allocation_strategy(strategy)
        if will_capture:  # By default it starts on slow generic kernels, which a graph would keep.
            eager_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            configs[-1].dynamic_shapes_kernel_specialization_strategy = eager_strategy
        self._kernel_caches.append(configs[-1].create_runtime_cache())
        if not configs[-1].set_runtime_cache(self._kernel_caches[-1]):
            raise RuntimeError("TensorRT-RTX could not cache its compiled kernels")

    def _require_success(self, status: bool, action: str, context: ContextHandle) -> None:
        if not status:
            details = " ".join(self._logger.messages[-2:])
            raise RuntimeError(f"TensorRT could not {action} {context.name}. {details}")
