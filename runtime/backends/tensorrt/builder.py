"""Building serialised TensorRT engines ("plans") from ONNX files, and caching them."""

import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from cdpm.runtime.bundle import ModelArtifact
from cdpm.runtime.cache import Cache, compute_cache_key
from cdpm.runtime.errors import CdpmError, UnavailableError
from cdpm.runtime.manifest import GraphSpec
from cdpm.runtime.messages import format_command, quote_path

log = logging.getLogger("cdpm")
MAX_BATCH = 32
TYPICAL_BATCH = 8
MIN_VERSION = (10, 3)
RTX = "tensorrt_rtx"
_BUILD_STARTED = b"started"

type Profile = Mapping[str, Sequence[tuple[int, ...]]]
"""Each input's minimum, typical and maximum shape."""


class PlanSpec(NamedTuple):
    onnx_path: Path
    profile: Profile
    key: str
    """Identifies the graph and its weights in the cache."""


def find_tensorrt_module() -> str:
    """Return the name of the TensorRT module to use, without the seconds that its import takes."""
    for name in ("tensorrt", RTX):
        if find_spec(name):
            return name
    raise UnavailableError(
        "TensorRT is not installed. JetPack has it; elsewhere: pip install '.[tensorrt]'"
    )


def import_tensorrt(name: str) -> Any:
    try:
        trt = import_module(name)
    except (ImportError, OSError) as error:
        raise UnavailableError(f"Cannot import {name}: {error}.") from error
    if name != RTX and tuple(map(int, trt.__version__.split(".")[:2])) < MIN_VERSION:
        raise UnavailableError(
            f"TensorRT {trt.__version__} is not supported. Install version 10.3 or later."
        )
    return trt


@cache
def get_logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one for the whole process."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.messages: list[str] = []
            """The latest warnings and errors."""

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                self.messages = [*self.messages[-4:], message]
                log.info("TensorRT: %s", message)

    return Logger()


def create_plan_spec(
    model: ModelArtifact, graph: GraphSpec, max_batch: int = MAX_BATCH
) -> PlanSpec:
    batch_sizes = (1, min(TYPICAL_BATCH, max_batch), max_batch)
    profile = {name: [(n, *spec.shape) for n in batch_sizes] for name, spec in graph.inputs.items()}
    key = f"{Path(graph.file).stem}-{compute_cache_key(model.manifest.files)}"
    return PlanSpec(model.path / graph.file, profile, key)


def get_plan_cache() -> Cache:
    return Cache("tensorrt", ".engine")


def get_trtexec_plan_path(spec: PlanSpec) -> Path:
    """Return the path to which trtexec saves the plan, and from which the runtime reads it."""
    return get_plan_cache().directory / f"{spec.key}.engine"


def format_trtexec_command(model: ModelArtifact, graph: GraphSpec, max_batch: int) -> str:
    spec = create_plan_spec(model, graph, max_batch)
    arguments = ["trtexec", f"--onnx={quote_path(spec.onnx_path)}"]
    arguments += [f"--saveEngine={get_trtexec_plan_path(spec)}", "--stronglyTyped"]
    for index, bound in enumerate(("min", "opt", "max")):
        shapes = (f"{name}:{'x'.join(map(str, s[index]))}" for name, s in spec.profile.items())
        arguments.append(f"--{bound}Shapes={','.join(shapes)}")
    return shlex.join([*arguments, "--noTF32", "--maxAuxStreams=0", "--skipInference"])


class EngineBuilder:
    """Builds and caches the plans for one TensorRT version and one type of GPU.

    With no `gpu_name` there is no GPU to time kernels on, which only TensorRT-RTX can do without.
    """

    def __init__(self, trt: Any, capability: tuple[int, int], gpu_name: str | None) -> None:
        self._trt, self._logger = trt, get_logger(trt)
        self._capability, self._has_gpu = capability, gpu_name is not None
        self._is_rtx = trt.__name__ == RTX
        # TensorRT-RTX compiles its kernels when it loads, so one plan serves a whole generation.
        gpu = capability if self._is_rtx else (capability, gpu_name)
        self._platform_key = compute_cache_key(trt.__name__, trt.__version__, gpu)
        self._plans, self._timings = get_plan_cache(), Cache("tensorrt", ".timing")
        self._failures = Cache("tensorrt", ".failed")

    def load_plan(self, spec: PlanSpec) -> bytes | None:
        return self._plans.load(self._get_key(spec))

    def build_plan_once(self, spec: PlanSpec, stale_plan: bytes | None) -> bytes:
        """Build a plan, unless another process has just stored one, or an earlier build failed."""
        key = self._get_key(spec)
        with self._lock_builds():
            if (plan := self.load_plan(spec)) not in (None, stale_plan):
                return plan or b""
            # A build that exhausts memory kills the process, so each attempt is recorded first.
            # One kill may be a power failure. The second counts as a build failure.
            failure_record = self._failures.load(key) or b""
            if failure_record == 2 * _BUILD_STARTED:
                failure_record = b"The process was killed in two builds, possibly out of memory."
            if failure_record not in (b"", _BUILD_STARTED):
                raise CdpmError(
                    f"An earlier TensorRT build of {quote_path(spec.onnx_path)} failed: "
                    f"{failure_record.decode()} "
                    f"To retry, {self._describe_retry(spec)}."
                )
            self._failures.store(key, failure_record + _BUILD_STARTED)
            log.warning(
                "Building a TensorRT engine for %s. This happens once.", spec.onnx_path.name
            )
            try:
                plan = self.build_plan(spec.onnx_path, spec.profile)
            except CdpmError as error:
                raise self.record_failure(spec, str(error)) from error
            except BaseException:
                self._failures.remove(key)
                raise
            self._failures.remove(key)
            self._plans.store(key, plan)
            return plan

    def record_failure(self, spec: PlanSpec, reason: str) -> CdpmError:
        """Keep `build_plan_once` from trying `spec` again. Return the error to raise."""
        self._failures.store(self._get_key(spec), reason.encode())
        return CdpmError(
            f"{reason} The build is not retried until you {self._describe_retry(spec)}."
        )

    def rebuild_plan(self, model: ModelArtifact, graph: GraphSpec, max_batch: int) -> Path:
        """Build and cache a plan, ignoring any cached plan or recorded failure."""
        spec = create_plan_spec(model, graph, max_batch)
        with self._lock_builds():
            plan = self.build_plan(spec.onnx_path, spec.profile)
            self._failures.remove(self._get_key(spec))
            path = self._plans.store(self._get_key(spec), plan)
        if path is None:
            raise CdpmError(
                f"Cannot write to {quote_path(self._plans.directory)}. Set CDPM_CACHE to a "
                "writable directory."
            )
        return path

    def build_plan(self, onnx_path: Path, profile: Profile) -> bytes:
        """Build a plan, and do not cache it."""
        trt, logger = self._trt, self._logger
        logger.messages = []

        def require_success(status: object, action: str) -> None:
            if not status:
                details = " ".join(logger.messages[-2:])
                raise CdpmError(
                    f"TensorRT {trt.__version__} could not {action} {quote_path(onnx_path)}. "
                    f"{details}"
                )

        builder = trt.Builder(logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        require_success(network is not None, "create a network for")
        parser = trt.OnnxParser(network, logger)
        is_parsed = parser.parse_from_file(str(onnx_path))
        logger.messages += [str(parser.get_error(index)) for index in range(parser.num_errors)]
        require_success(is_parsed, "parse")
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)
        # The part engines already run in parallel, and each further stream costs memory.
        config.max_aux_streams = 0
        trt_profile = builder.create_optimization_profile()
        for name, shapes in profile.items():
            trt_profile.set_shape(name, *shapes)
        require_success(config.add_optimization_profile(trt_profile) >= 0, "set the shapes of")
        if self._is_rtx:
            target = "CURRENT" if self._has_gpu else "SM{}{}".format(*self._capability)
            require_success(hasattr(trt.ComputeCapability, target), f"target {target} for")
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Or it cannot be captured.
            config.num_compute_capabilities = 1
            is_set = config.set_compute_capability(getattr(trt.ComputeCapability, target), 0)
            require_success(is_set, f"target {target} for")
        else:  # TensorRT-RTX times no kernels, and has deprecated the cache.
            timing_cache = config.create_timing_cache(self._timings.load(self._platform_key) or b"")
            if timing_cache is None or not config.set_timing_cache(
                timing_cache, ignore_mismatch=False
            ):
                timing_cache = config.create_timing_cache(b"")
                is_set = config.set_timing_cache(timing_cache, ignore_mismatch=False)
                require_success(is_set, "time kernels for")
        plan = builder.build_serialized_network(network, config)
        require_success(plan is not None, "build")
        if not self._is_rtx and (serialized_timings := timing_cache.serialize()) is not None:
            self._timings.store(self._platform_key, bytes(serialized_timings))
        return bytes(plan)

    def _get_key(self, spec: PlanSpec) -> str:
        return f"{spec.key}-{self._platform_key}"

    def _describe_retry(self, spec: PlanSpec) -> str:
        removal_hint = f"delete the .failed files in {quote_path(self._failures.directory)}"
        if not spec.onnx_path.with_name("manifest.json").exists():
            return removal_hint
        return f"run {format_command('cdpm', 'build', spec.onnx_path.parent)}, or {removal_hint}"

    @contextmanager
    def _lock_builds(self) -> Iterator[None]:
        """Two builds at once would distort each other's kernel timings, and exhaust a Jetson."""
        with ExitStack() as stack:
            with suppress(OSError):  # Where no lock can be written, nothing else can be either.
                self._plans.directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self._plans.directory / "build.lock"))
            yield
