"""What the commands that write or check a bundle share: their input crops and their tables."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from cdpm.cli.command import format_table
from cdpm.export.verify import VerificationResult
from cdpm.runtime.backends.tensorrt.builder import MAX_BATCH, format_trtexec_command, get_plan_cache
from cdpm.runtime.bundle import ModelArtifact, open_bundle
from cdpm.runtime.evaluation.samples import read_evenly_spaced_crops
from cdpm.runtime.image_discovery import gather_images
from cdpm.runtime.manifest import GraphSpec
from cdpm.runtime.messages import format_command
from cdpm.runtime.preprocess.resize import Pixels

MAX_IMAGES = 256


def read_sample_crops(directory: Path | None, size: tuple[int, int]) -> Pixels | None:
    """Read up to `MAX_IMAGES` of the crops under `directory`, at (height, width) `size`."""
    if directory is None:
        return None
    return read_evenly_spaced_crops(gather_images([directory]), MAX_IMAGES, size)


def tabulate_results(
    verification_results: list[VerificationResult],
) -> tuple[list[dict[str, object]], str]:
    """Return `verification_results` as JSON records and as a table."""
    records = [
        asdict(x.config) | asdict(x.metrics) | {"note": x.note} for x in verification_results
    ]
    table_rows = [
        [
            str(result),
            f"{result.metrics.cosine:.6f}",
            f"{result.metrics.worst_cosine:.6f}",
            f"{result.metrics.head_error:.5f}",
            f"{result.metrics.same_windows:.1%}",
            "FAILED" if result.metrics.problem else "ok",
        ]
        for result in verification_results
    ]
    header = ["engine", "cosine", "worst", "head error", "same windows", ""]
    return records, format_table(header, table_rows)


def format_trtexec_commands(
    bundle: ModelArtifact, graphs: list[GraphSpec], max_batch_size: int = MAX_BATCH
) -> list[str]:
    with suppress(OSError):  # trtexec does not create the directory that it saves to.
        get_plan_cache().directory.mkdir(parents=True, exist_ok=True)
    return [format_trtexec_command(bundle, graph, max_batch_size) for graph in graphs]


def describe_next_steps(directory: Path) -> tuple[dict[str, object], str]:
    """Return the commands that build and time the bundle in `directory`, for JSON and as text."""
    bundle = open_bundle(directory)
    graphs = [x for x in bundle.manifest.graphs if x.role == "fused" and x.target != "cpu"]
    commands = format_trtexec_commands(bundle, graphs)
    benchmark_command = format_command("python", "benchmarks/latency.py", directory)
    lines = [
        "Next, on an NVIDIA GPU, build the TensorRT engines (a CPU needs no build):",
        *commands,
        f"For every graph: {format_command('cdpm', 'build', directory, '--print-trtexec')} | sh",
        f"Then time the model, also as {format_command('cdpm', 'bench', directory)}:",
        benchmark_command,
    ]
    return {"trtexec": commands, "benchmark": benchmark_command}, "\n".join(lines)
