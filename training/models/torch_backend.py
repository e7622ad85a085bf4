"""The `torch` back end, which the runtime loads as the plugin `torch-backend`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cdpm.runtime.backends.engine import Engine, EngineConfig, Session
from cdpm.runtime.backends.scheduling import BatchLimits, get_batch_buckets, select_batch_bucket
from cdpm.runtime.backends.session_pool import SessionPool
from cdpm.runtime.bundle import Arrays, ModelArtifact
from cdpm.runtime.errors import UnavailableError
from cdpm.runtime.manifest import GraphSpec
from cdpm.runtime.preprocess.crops import Crops
from cdpm.runtime.threads import get_cpu_quota, is_forked_child
from cdpm.training.models.checkpoint import load_checkpoint
from cdpm.training.models.folded import optimize_layers
from cdpm.training.models.serving_network import build_serving_network

_capture_lock = threading.Lock()
type _Step = Callable[[], dict[str, Tensor]]


class Torch(Engine):
    """On CUDA its ResNet is folded, and it replays a CUDA graph for each batch bucket."""

    def __init__(self, model: ModelArtifact, config: EngineConfig, graphs: list[GraphSpec]) -> None:
        super().__init__(model, config, graphs)
        if config.gpu is not None and config.gpu >= torch.cuda.device_count():
            raise UnavailableError(
                f"PyTorch finds no GPU {config.gpu}, and on the CPU it serves only fp32."
            )
        if is_forked_child():  # GNU OpenMP would wait for the parent's threads.
            torch.set_num_threads(1)
        elif config.threads:
            torch.set_num_threads(config.threads)
        elif quota := get_cpu_quota():
            torch.set_num_threads(min(quota, torch.get_num_threads()))
        self.device = torch.device("cpu" if config.gpu is None else f"cuda:{config.gpu}")
        network = load_checkpoint(model.require_checkpoint()).network().to(self.device)
        serving_network = build_serving_network(network, config.view)
        split_modules = serving_network.split() if config.layout == "split" else None
        self.modules: list[nn.Module] = (
            [serving_network] if split_modules is None else [split_modules[0], *split_modules[1]]
        )
        dtype = torch.float16 if config.precision == "fp16" else torch.float32
        for module in self.modules:
            optimize_layers(module, None if config.gpu is None else dtype)
        self.batch_limits = BatchLimits(16 if config.gpu is None else 32)
        session_class = _Session if config.gpu is None else _CudaSession
        self.latency_pool = SessionPool(partial(session_class, self), 1)

    def close(self) -> None:
        super().close()
        self.modules.clear()


class _Session(Session):
    def __init__(self, engine: Torch) -> None:
        manifest, self._modules = engine.model.manifest, engine.modules
        shape = (engine.batch_limits.latency_batch_size, manifest.height, manifest.width, 3)
        self.images = np.zeros(shape, np.uint8)
        self._features = torch.empty(0)

    def run_batch(self, crops: Crops, indices: range) -> Arrays:
        self.write_crops(crops, indices)
        outputs = self._modules[0](torch.from_numpy(self.images[: len(indices)]))
        return self._download_outputs(outputs, len(indices))

    def run_parts(self, windows: np.ndarray) -> list[np.ndarray]:
        return [self._compute_parts(self._features, torch.tensor(windows))["part"].numpy()]

    def _compute_parts(self, features: Tensor, windows: Tensor) -> dict[str, Tensor]:
        parts = [module(features, windows)["part"] for module in self._modules[1:]]
        return {"part": torch.cat(parts, 1).float()}

    def _download_outputs(self, outputs: dict[str, Tensor], crop_count: int) -> Arrays:
        self._features = outputs.get("features", self._features)
        output_names = outputs.keys() - {"features"}
        return {name: outputs[name][:crop_count].cpu().numpy() for name in output_names}


class _CudaSession(_Session):
    """Every bucket is captured now: a capture fails if any thread waits for the whole device."""

    def __init__(self, engine: Torch) -> None:
        super().__init__(engine)
        device, batch_size = engine.device, len(self.images)
        self._use_fp16, self._stream = engine.config.precision == "fp16", torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        buckets, selection = get_batch_buckets(batch_size), engine.model.manifest.selection
        with _capture_lock, self._enter_inference_context(), _select_best_fp32_kernels():
            self._host_images = torch.tensor(self.images).pin_memory()
            self.images = self._host_images.numpy()
            self._device_images = self._host_images.to(device)
            shape = (batch_size, selection.parts if selection else 0)
            self._windows = torch.zeros(shape, dtype=torch.int32, device=device)
            self._first_steps = {
                bucket: self._capture_step(partial(self._modules[0], self._device_images[:bucket]))
                for bucket in buckets
            }
            self._part_steps: dict[int, _Step] = {}
            if self._modules[1:]:
                # A copy of the feature map, whose address is fixed even if the trunk's is not.
                self._part_input = self._first_steps[batch_size]()["features"].clone()
                for bucket in buckets:
                    inputs = self._part_input[:bucket], self._windows[:bucket]
                    self._part_steps[bucket] = self._capture_step(
                        partial(self._compute_parts, *inputs)
                    )

    def run_batch(self, crops: Crops, indices: range) -> Arrays:
        self.write_crops(crops, indices)
        crop_count = len(indices)
        step = self._first_steps[select_batch_bucket(crop_count, len(self.images))]
        with self._enter_inference_context():
            self._device_images[:crop_count].copy_(
                self._host_images[:crop_count], non_blocking=True
            )
            return self._download_outputs(step(), crop_count)

    def run_parts(self, windows: np.ndarray) -> list[np.ndarray]:
        crop_count = len(windows)
        step = self._part_steps[select_batch_bucket(crop_count, len(self.images))]
        with self._enter_inference_context():
            self._part_input[:crop_count] = self._features[:crop_count]
            self._windows[:crop_count] = torch.tensor(windows)
            return [step()["part"][:crop_count].cpu().numpy()]

    @contextmanager
    def _enter_inference_context(self) -> Iterator[None]:
        # Autocast's cache of weights would not outlive a capture.
        autocast = torch.autocast("cuda", torch.float16, self._use_fp16, cache_enabled=False)
        with torch.cuda.stream(self._stream), torch.inference_mode(), autocast:
            yield

    def _capture_step(self, step: _Step) -> _Step:
        for _ in range(3):
            step()
        graph = torch.cuda.CUDAGraph()
        with suppress(RuntimeError):  # What cannot be captured still runs.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                outputs = step()

            def replay_graph() -> dict[str, Tensor]:
                graph.replay()
                return outputs

            return replay_graph
        return step


@contextmanager
def _select_best_fp32_kernels() -> Iterator[None]:
    """The kernels that are chosen during a capture are the ones replayed, and TF32 is not FP32."""
    cudnn: Any = torch.backends.cudnn
    previous_settings = cudnn.benchmark, cudnn.conv.fp32_precision
    cudnn.benchmark, cudnn.conv.fp32_precision = True, "ieee"
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.conv.fp32_precision = previous_settings
