"""Choosing a back end, precision and layout, and opening an engine that has passed its check."""

import importlib
import itertools
import logging
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cdpm.runtime.backends.engine import EngineConfig
from cdpm.runtime.backends.runner import EngineRunner
from cdpm.runtime.backends.self_check import run_self_check
from cdpm.runtime.bundle import ModelArtifact
from cdpm.runtime.errors import CdpmError, UnavailableError
from cdpm.runtime.manifest import LAYOUTS, PRECISIONS, GraphSpec, Target
from cdpm.runtime.messages import quote_path
from cdpm.runtime.plugins import load_plugin

log = logging.getLogger("cdpm")


@dataclass(frozen=True)
class Backend:
    import_engine_class: Callable[[], Any]
    """Called only when the back end is tried."""
    cpu_precisions: tuple[str, ...] = ()
    """Fastest first."""
    gpu_precisions: tuple[str, ...] = ()
    target: Target | None = "cpu"
    """Whose INT8 graphs it reads. `None` reads the checkpoint, and no graphs."""


def _defer_import(module: str, class_name: str) -> Callable[[], Any]:
    return lambda: getattr(importlib.import_module(f"{__package__}.{module}"), class_name)


_CPU_PRECISIONS = ("int8", "fp32", "fp16")  # x86 widens FP16, so it gains nothing there.
_ONNX_RUNTIME = _defer_import("onnxruntime", "OnnxRuntimeEngine")
BACKENDS = {
    "tensorrt": Backend(
        _defer_import("tensorrt.engine", "TensorRtEngine"), (), PRECISIONS[::-1], "tensorrt"
    ),
    "onnxruntime-gpu": Backend(_ONNX_RUNTIME, (), ("fp16", "fp32")),
    "openvino": Backend(_defer_import("openvino", "OpenVinoEngine"), _CPU_PRECISIONS),
    "onnxruntime": Backend(_ONNX_RUNTIME, _CPU_PRECISIONS),
    "torch": Backend(
        partial(load_plugin, "torch-backend", "The torch back end"),
        ("fp32",),
        ("fp16", "fp32"),
        target=None,
    ),
}


@dataclass(frozen=True)
class EngineOptions:
    """What the user requested. A named value is honoured or refused, never replaced."""

    backend: str = "auto"
    precision: str = "auto"
    layout: str = "auto"
    device: object = None
    threads: int | None = None

    def __post_init__(self) -> None:
        for field, valid_values in (
            ("backend", BACKENDS),
            ("precision", PRECISIONS),
            ("layout", LAYOUTS),
        ):
            value = getattr(self, field)
            if (name := str(value).strip().lower()) not in ("auto", *valid_values):
                raise CdpmError(f"{field} is {value!r}. Choose auto, {', '.join(valid_values)}.")
            object.__setattr__(self, field, name)
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise CdpmError(f"threads is {self.threads!r}. Give a positive integer, or None.")

    def list_devices(self) -> list[int | None]:
        """Return the GPU indices to try, and `None` for the CPU."""
        name = str(self.device).strip().lower()
        if self.device is None or name == "auto":
            return [0, None]
        if name == "cpu":
            return [None]
        if match := re.fullmatch(r"cuda|(?:cuda:)?(\d+)", name):
            return [int(match[1] or 0)]
        raise CdpmError(f'device is {self.device!r}. Give "cpu", "cuda", "cuda:1" or a GPU index.')

    def list_configs(self, model: ModelArtifact, view: str | None = None) -> list[EngineConfig]:
        """Return every way to run `model` that fits these options, fastest first."""
        configs = [
            EngineConfig(backend, precision, layout, gpu, self.threads, view)
            for backend, gpu in itertools.product(BACKENDS, self.list_devices())
            for precision in self._list_precisions(model, BACKENDS[backend], gpu)
            for layout in LAYOUTS
            if self.backend in ("auto", backend) and self.layout in ("auto", layout)
        ]
        if platform.machine().lower() in ("aarch64", "arm64"):
            configs.sort(key=_rank_on_arm)
        return [config for config in configs if _is_supported(model, config)]

    def _list_precisions(
        self, model: ModelArtifact, backend: Backend, gpu: int | None
    ) -> list[str]:
        supported_precisions = backend.cpu_precisions if gpu is None else backend.gpu_precisions
        if self.precision != "auto":
            return [name for name in supported_precisions if name == self.precision]
        precision_order = model.manifest.precision_order.get(
            "cpu" if gpu is None else "gpu", supported_precisions
        )
        return [name for name in precision_order if name in supported_precisions]


def has_arm_dot_product() -> bool:
    with suppress(OSError):
        return "asimddp" in Path("/proc/cpuinfo").read_text().split()
    return True  # Not Linux: Apple's processors and Windows 11's all have it.


def _rank_on_arm(config: EngineConfig) -> int:
    """By their manuals: OpenVINO has native FP16 on Arm but simulates INT8 in floating point, and
    ONNX Runtime's INT8 gains from the dot-product instructions."""
    if config.backend == "torch":
        return 5
    if config.gpu is not None:
        return 0
    if config.precision == "int8":
        return 1 if config.backend == "onnxruntime" and has_arm_dot_product() else 4
    return 2 if (config.backend, config.precision) == ("openvino", "fp16") else 3


def select_graphs(model: ModelArtifact, config: EngineConfig) -> list[GraphSpec]:
    target = BACKENDS[config.backend].target
    return model.graphs(target, config.precision, config.layout, config.view) if target else []


def _is_supported(model: ModelArtifact, config: EngineConfig) -> bool:
    if BACKENDS[config.backend].target is not None:
        return bool(select_graphs(model, config))
    selection = model.manifest.selection
    can_split = selection is not None and not selection.whole_body
    return model.checkpoint is not None and (config.layout == "fused" or can_split)


def load_engine(
    model: ModelArtifact,
    config: EngineConfig,
    graphs: list[GraphSpec] | None = None,
    **options: Any,
) -> EngineRunner:
    """Load an engine without checking it. `graphs` replaces those that `config` selects."""
    engine_class = BACKENDS[config.backend].import_engine_class()
    try:
        engine = engine_class(model, config, graphs or select_graphs(model, config), **options)
    except (RuntimeError, OSError) as error:
        raise CdpmError(f"{config} cannot load {quote_path(model.path)}: {error}") from error
    return EngineRunner(engine)


def open_engine(model: ModelArtifact, config: EngineConfig, **options: Any) -> EngineRunner:
    """Load an engine, and refuse it unless it reproduces the model's reference outputs."""
    runner = load_engine(model, config, **options)
    try:
        failure_reason = run_self_check(runner).problem
    except (CdpmError, ValueError, IndexError, KeyError) as error:
        failure_reason = f"inference failed: {error}"
    if failure_reason is None:
        return runner
    runner.close()
    if runner.engine.uses_external_plan:
        log.warning(
            "An engine from trtexec failed its self-check (%s). Rebuilding it.", failure_reason
        )
        return open_engine(model, config, allow_external_plan=False)
    raise CdpmError(
        f"{quote_path(model.path)} failed its self-check on {config}: {failure_reason}. "
        "Choose another precision or back end, or export the model again."
    )


def open_fastest_engine(
    model: ModelArtifact, options: EngineOptions, view: str | None
) -> EngineRunner:
    unavailable_errors: dict[tuple[str, int | None], CdpmError] = {}
    failures: list[CdpmError] = []
    for config in options.list_configs(model, view):
        # A fallback to torch would hide that every graph of a bundle is wrong.
        is_fallback = config.backend == "torch" != options.backend and model.manifest.graphs
        if (config.backend, config.gpu) in unavailable_errors or (is_fallback and failures):
            continue
        try:
            runner = open_engine(model, config)
        except UnavailableError as error:
            log.debug("%s", error)
            unavailable_errors[config.backend, config.gpu] = error
        except CdpmError as error:
            failures.append(error)
        else:
            if failures:
                log.warning("Using %s, because %s", config, failures[0])
            return runner
    if failures:
        raise failures[0]
    if unavailable_errors:
        raise UnavailableError(" ".join(dict.fromkeys(map(str, unavailable_errors.values()))))
    raise CdpmError(_explain_unsupported_options(model, options))


def _explain_unsupported_options(model: ModelArtifact, options: EngineOptions) -> str:
    requested_options = ", ".join(
        f"{name}={value!r}" for name, value in vars(options).items() if value not in ("auto", None)
    )
    if not model.manifest.graphs:
        return (
            f"{quote_path(model.path)} is a checkpoint, and torch cannot serve it with "
            f"{requested_options}. "
            "Create a bundle with cdpm export."
        )
    if options.backend == "torch":
        model.require_checkpoint()
    view = next(iter(model.manifest.views), None)
    precisions_by_backend: dict[str, dict[str, None]] = {}
    for precision in PRECISIONS:
        for config in EngineOptions(options.backend, precision).list_configs(model, view):
            name = f"{config.backend} on {'cpu' if config.gpu is None else 'cuda'}"
            precisions_by_backend.setdefault(name, {})[precision] = None
    supported_precisions = "; ".join(
        f"{k}: {', '.join(v)}" for k, v in precisions_by_backend.items()
    )
    layouts = " or ".join(sorted({graph.layout for graph in model.manifest.graphs}))
    return (
        f"{quote_path(model.path)} cannot run with {requested_options}. It has the {layouts} "
        "layout, for "
        f"{supported_precisions or 'other back ends'}. cdpm export --precision adds a precision."
    )
