"""The `onnxruntime` and `onnxruntime-gpu` back ends. Both bind their inputs and outputs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from cdpm.runtime.backends.engine import Engine, EngineConfig, Session
from cdpm.runtime.backends.scheduling import MAX_THROUGHPUT_SESSIONS, BatchLimits
from cdpm.runtime.backends.session_pool import SessionPool
from cdpm.runtime.bundle import Arrays, ModelArtifact
from cdpm.runtime.errors import UnavailableError
from cdpm.runtime.manifest import GraphSpec
from cdpm.runtime.preprocess import crop_graph
from cdpm.runtime.preprocess.crops import MIN_CONTRAST, BoxCrops, Crops
from cdpm.runtime.preprocess.device_frames import DeviceFrame
from cdpm.runtime.threads import get_cpu_count

CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_BATCH_SIZE = 8
GPU_BATCH_SIZE = 32
GPU_SESSION_COUNT = 2


class OnnxRuntimeEngine(Engine):
    def __init__(self, model: ModelArtifact, config: EngineConfig, graphs: list[GraphSpec]) -> None:
        super().__init__(model, config, graphs)
        self._ort = _import_onnxruntime(config.gpu is not None)
        self._inference_sessions: list[list[Any]] = []
        # Given no thread count, ONNX Runtime pins its threads to cores and ignores a CPU quota.
        thread_count = config.threads or get_cpu_count()
        if config.gpu is not None:
            self.batch_limits = BatchLimits(GPU_BATCH_SIZE, GPU_BATCH_SIZE, GPU_SESSION_COUNT)
            self.latency_pool = self._create_pool(GPU_SESSION_COUNT, GPU_BATCH_SIZE, 1)
            self.throughput_pool = self.latency_pool
        elif thread_count == 1:
            self.batch_limits = BatchLimits(CPU_BATCH_SIZE)
            self.latency_pool = self._create_pool(1, CPU_BATCH_SIZE, 1)
        else:  # Cores that each take their own crops do a tenth more than cores that share each.
            session_count = min(thread_count, MAX_THROUGHPUT_SESSIONS)
            self.batch_limits = BatchLimits(1, CPU_BATCH_SIZE, session_count)
            self.latency_pool = self._create_pool(1, 1, thread_count)
            self.throughput_pool = self._create_pool(session_count, CPU_BATCH_SIZE, 1)

    def prepare_device_frame(self, frame: DeviceFrame) -> bool:
        return self.config.gpu is not None and frame.is_on_gpu(self.config.gpu)

    @cached_property
    def crop_session(self) -> Any:
        return self._load_graph(crop_graph.PATH, 1)

    def close(self) -> None:
        super().close()
        vars(self).pop("crop_session", None)
        for inference_sessions in self._inference_sessions:
            inference_sessions.clear()

    def _create_pool(
        self, session_count: int, batch_size: int, thread_count: int
    ) -> SessionPool[Session]:
        """Its sessions share one copy of the weights."""
        inference_sessions = [
            self._load_graph(self.model.path / g.file, thread_count) for g in self.graphs
        ]
        self._inference_sessions.append(inference_sessions)
        return SessionPool(lambda: _Session(self, inference_sessions, batch_size), session_count)

    def _load_graph(self, path: Path, thread_count: int) -> Any:
        ort, gpu = self._ort, self.config.gpu
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = thread_count
        # Each graph has its own threads, which would spin on while the next graph needs the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # An exhaustive search would stall the first call of each new batch size; TF32 is not FP32.
        cuda_options = {"device_id": gpu, "cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0}
        providers = ["CPUExecutionProvider"] if gpu is None else [(CUDA_PROVIDER, cuda_options)]
        with _convert_onnxruntime_errors():
            session = ort.InferenceSession(str(path), options, providers, enable_fallback=False)
        # Where CUDA does not start, ONNX Runtime only logs it, and uses the CPU.
        if gpu is not None and session.get_providers()[0] != CUDA_PROVIDER:
            raise UnavailableError(
                f"onnxruntime-gpu could not start CUDA on GPU {gpu}. It needs an NVIDIA GPU and "
                "driver, and the CUDA and cuDNN libraries that it was built for."
            )
        return session


class _Session(Session):
    def __init__(self, engine: OnnxRuntimeEngine, sessions: list[Any], batch_size: int) -> None:
        manifest, gpu = engine.model.manifest, engine.config.gpu
        self.images = np.empty((batch_size, manifest.height, manifest.width, 3), np.uint8)
        self._engine, self._sessions = engine, sessions
        self._bindings = [session.io_binding() for session in sessions]
        self._device = ("cpu", 0) if gpu is None else ("cuda", gpu)
        self._features: Any = None

    def run_batch(self, crops: Crops, indices: range) -> Arrays:
        if isinstance(crops, BoxCrops) and isinstance(crops.frame, DeviceFrame):
            with _convert_onnxruntime_errors():
                images = self._crop_on_device(crops, crops.frame, indices)
        else:
            self.write_crops(crops, indices)
            images = self.images[: len(indices)]
        return self._run_graph(0, {"images": images})

    def run_parts(self, windows: np.ndarray) -> list[np.ndarray]:
        inputs = {"features": self._features, "windows": np.ascontiguousarray(windows)}
        return [self._run_graph(index, inputs)["part"] for index in range(1, len(self._sessions))]

    def _run_graph(self, graph_index: int, inputs: dict[str, Any]) -> Arrays:
        session, binding = self._sessions[graph_index], self._bindings[graph_index]
        output_names = self._engine.graphs[graph_index].outputs
        with _convert_onnxruntime_errors():
            _bind_inputs(binding, inputs)
            binding.clear_binding_outputs()  # An earlier output would fix the batch size.
            for name in output_names:
                binding.bind_output(name, *(self._device if name == "features" else ("cpu", 0)))
            session.run_with_iobinding(binding)
            outputs = dict(zip(output_names, binding.get_outputs(), strict=True))
        self._features = outputs.pop("features", self._features)
        return {name: value.numpy() for name, value in outputs.items()}

    def _crop_on_device(self, crops: BoxCrops, frame: DeviceFrame, indices: range) -> Any:
        session, batch_slice = self._engine.crop_session, slice(indices.start, indices.stop)
        binding = session.io_binding()
        binding.bind_input("frame", *self._device, np.uint8, (frame.byte_count,), frame.address)
        _bind_inputs(binding, crop_graph.create_grid_inputs(*self.images.shape[1:3]))
        _bind_inputs(binding, crop_graph.create_frame_inputs(frame, crops.boxes[batch_slice]))
        binding.bind_output("images", *self._device)
        binding.bind_output("contrast", "cpu", 0)
        binding.synchronize_inputs()  # On CUDA this waits for the stream that writes the frame.
        session.run_with_iobinding(binding)
        images, contrast = binding.get_outputs()
        crops.has_content[batch_slice] = contrast.numpy() >= MIN_CONTRAST
        return images


def _bind_inputs(binding: Any, inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        is_array = isinstance(value, np.ndarray)
        (binding.bind_cpu_input if is_array else binding.bind_ortvalue_input)(name, value)


def _import_onnxruntime(needs_gpu: bool) -> Any:
    package = "onnxruntime-gpu" if needs_gpu else "onnxruntime"
    try:
        if needs_gpu:
            metadata.version(
                package
            )  # Avoids the slow import if only the CPU package is installed.
        import onnxruntime
    except ImportError as error:
        raise UnavailableError(
            f"backend={package!r} requires the {package} package. In cdpm's checkout, run: "
            f"pip install '.[{package}]'"
        ) from error
    onnxruntime.disable_telemetry_events()
    if needs_gpu and CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise UnavailableError(
            "The installed ONNX Runtime has no CUDA provider. The onnxruntime and onnxruntime-gpu "
            "packages overwrite each other: uninstall both, then install onnxruntime-gpu alone."
        )
    if needs_gpu:
        with redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()  # Finds CUDA and cuDNN where pip has put them.
    return onnxruntime


@contextmanager
def _convert_onnxruntime_errors() -> Iterator[None]:
    """ONNX Runtime's errors derive directly from Exception."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(str(error)) from error
