"""Comparing a bundle's graphs, and every back end, with the source model's outputs."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from tqdm import tqdm

from cdpm.runtime.backends.engine import EngineConfig
from cdpm.runtime.backends.openvino import ov
from cdpm.runtime.backends.registry import EngineOptions, load_engine
from cdpm.runtime.backends.runner import EngineRunner
from cdpm.runtime.backends.self_check import ParityMetrics, check_parity, run_self_check
from cdpm.runtime.bundle import Arrays, ModelArtifact
from cdpm.runtime.errors import CdpmError, UnavailableError
from cdpm.runtime.manifest import LAYOUTS, LOWEST_MIN_COSINE, PRECISIONS, GraphSpec
from cdpm.runtime.preprocess.crops import ResizedCrops

ExpectedOutputs = Mapping[str | None, Arrays]
"""For each view, crops as `images`, and the source model's outputs for them."""


@dataclass(frozen=True)
class VerificationResult:
    config: EngineConfig
    metrics: ParityMetrics
    note: str = ""

    def __str__(self) -> str:
        return f"{self.config} {self.note}".strip()


def verify_graphs(
    model: ModelArtifact,
    expected: ExpectedOutputs | None = None,
    precisions: Sequence[str] = PRECISIONS,
    layouts: Sequence[str] = LAYOUTS,
) -> list[VerificationResult]:
    """Run each of a bundle's graphs on the CPU, TensorRT's INT8 graphs included."""
    jobs = []
    for view in model.manifest.views or (None,):
        for precision in precisions:
            for layout in layouts:
                config = EngineConfig("openvino", precision, layout, view=view)
                cpu_graphs = model.graphs("cpu", precision, layout, view)
                gpu_graphs = model.graphs("tensorrt", precision, layout, view)
                jobs += [(config, cpu_graphs, "")] if cpu_graphs else []
                if gpu_graphs and gpu_graphs != cpu_graphs:
                    jobs.append((config, gpu_graphs, "TensorRT's graph"))
    return [
        VerificationResult(config, _verify_engine(model, config, graphs, expected), note)
        for config, graphs, note in tqdm(jobs, "verifying", leave=False, disable=None)
    ]


def verify_backends(
    model: ModelArtifact, expected: ExpectedOutputs | None
) -> tuple[list[VerificationResult], dict[str, str]]:
    """Return a result for each way to run `model` here, and why each other back end was skipped."""
    verification_results, skip_reasons = [], {}
    configs = [
        config
        for view in model.manifest.views or (None,)
        for precision in PRECISIONS
        for config in EngineOptions(precision=precision).list_configs(model, view)
    ]
    for config in tqdm(configs, "verifying", leave=False, disable=None):
        name = f"{config.backend} on {'cpu' if config.gpu is None else 'cuda'}"
        try:
            if name not in skip_reasons:
                metrics = _verify_engine(model, config, None, expected)
                verification_results.append(VerificationResult(config, metrics))
        except UnavailableError as error:
            skip_reasons[name] = str(error)
    return verification_results, skip_reasons


def describe_failures(
    verification_results: list[VerificationResult], message_prefix: str
) -> str | None:
    if not (failures := [result for result in verification_results if result.metrics.problem]):
        return None
    return (
        f"{message_prefix}: {len(failures)} of {len(verification_results)} checks failed. "
        f"The first is {failures[0]}: {failures[0].metrics.problem}."
    )


def require_parity(verification_results: list[VerificationResult], message_prefix: str) -> None:
    if message := describe_failures(verification_results, message_prefix):
        is_int8_only = all(
            x.config.precision == "int8" for x in verification_results if x.metrics.problem
        )
        hint = (
            " Give --calibrate representative crops, or omit --precision int8."
            if is_int8_only
            else ""
        )
        raise CdpmError(message + hint)


def _verify_engine(
    model: ModelArtifact,
    config: EngineConfig,
    graphs: list[GraphSpec] | None,
    expected: ExpectedOutputs | None,
) -> ParityMetrics:
    try:
        with closing(load_engine(model, config, graphs)) as engine:
            metrics = run_self_check(engine)
            if expected is not None and not metrics.problem:
                metrics = check_parity(engine, expected[config.view])
            if graphs and (graphs[0].role, graphs[0].target) == ("fused", "cpu"):
                problem = metrics.problem or _check_dynamic_batch(engine, model, graphs[0])
                metrics = replace(metrics, problem=problem)
            return metrics
    except UnavailableError:
        raise
    except CdpmError as error:
        return ParityMetrics(0.0, 0.0, 0.0, 0.0, str(error))


def _check_dynamic_batch(
    engine: EngineRunner, model: ModelArtifact, graph: GraphSpec
) -> str | None:
    """Run an INT8 graph as a user's program would. Our back end compiles it for one batch size."""
    images = model.load_reference_outputs(graph.view)["images"]
    actual = ov.Core().compile_model(model.path / graph.file, "CPU")(images)["vectors"]
    cosine = (actual * engine.run(ResizedCrops(images))["vectors"]).sum(1).mean()
    if cosine > LOWEST_MIN_COSINE:
        return None
    return f"its cosine is {cosine:.3f} in a dynamic batch; the minimum is {LOWEST_MIN_COSINE}"
