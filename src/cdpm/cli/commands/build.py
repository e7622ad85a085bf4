"""Build a bundle's TensorRT engines ahead of time, or print the trtexec lines."""

import argparse
import re
from contextlib import ExitStack

from tqdm import tqdm

from cdpm.cli.command import Report, add_model_argument, format_table, parse_positive
from cdpm.cli.verification import format_trtexec_commands
from cdpm.runtime.backends.engine import EngineConfig
from cdpm.runtime.backends.registry import EngineOptions, open_engine
from cdpm.runtime.backends.tensorrt import builder
from cdpm.runtime.backends.tensorrt.gpu import open_gpu
from cdpm.runtime.bundle import ModelArtifact, open_model
from cdpm.runtime.errors import CdpmError, UnavailableError
from cdpm.runtime.manifest import LAYOUTS, PRECISIONS, GraphSpec
from cdpm.runtime.messages import quote_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, "BUNDLE")
    parser.add_argument("--print-trtexec", action="store_true", help="one line for each graph")
    parser.add_argument(
        "--max-batch", type=parse_positive(int), default=builder.MAX_BATCH, metavar="N"
    )
    parser.add_argument("--precision", type=str.lower, choices=PRECISIONS, action="append")
    parser.add_argument("--layout", type=str.lower, choices=LAYOUTS)
    parser.add_argument("--device", default="cuda", help="cuda:N")
    parser.add_argument(
        "--for-gpu",
        type=_parse_capability,
        metavar="SM",
        help="with TensorRT-RTX and no GPU: the compute capability to build for, such as 8.9",
    )


def run(arguments: argparse.Namespace) -> Report:
    model = open_model(arguments.model)
    graphs = [
        graph
        for graph in model.manifest.graphs
        if graph.target != "cpu"
        and graph.precision in (arguments.precision or PRECISIONS)
        and arguments.layout in (None, graph.layout)
    ]
    if not graphs:
        raise CdpmError(
            f"{quote_path(model.path)} has no graph for --precision "
            f"{','.join(arguments.precision or PRECISIONS)} and --layout "
            f"{arguments.layout or ','.join(LAYOUTS)}. Run cdpm export."
        )
    if arguments.print_trtexec:
        commands = format_trtexec_commands(model, graphs, arguments.max_batch)
        # A shell that reads these lines would otherwise exit with the last one's status.
        return Report({"commands": commands}, "\n".join(f"{line} || exit" for line in commands))

    devices = EngineOptions(device=arguments.device).list_devices()
    gpu_index = None if arguments.for_gpu else devices[0]
    with ExitStack() as stack:
        if gpu_index is not None:
            module_name = builder.find_tensorrt_module()
            try:
                gpu = open_gpu(gpu_index)
            except UnavailableError as error:
                raise CdpmError(
                    f"{error} To build without a GPU, use TensorRT-RTX with --for-gpu 8.9"
                ) from error
            stack.callback(gpu.close)
            stack.enter_context(gpu.make_current())
            engine_builder = builder.EngineBuilder(
                builder.import_tensorrt(module_name), gpu.capability, gpu.name
            )
        elif arguments.for_gpu:
            engine_builder = builder.EngineBuilder(
                builder.import_tensorrt(builder.RTX), arguments.for_gpu, None
            )
        else:
            raise CdpmError(
                f"--device {arguments.device} is not a GPU, which TensorRT requires. Give "
                "--device cuda:N, or --for-gpu."
            )
        engine_paths = {
            graph.file: engine_builder.rebuild_plan(model, graph, arguments.max_batch)
            for graph in tqdm(graphs, "building", leave=False)
        }
    failures = [] if gpu_index is None else _check_engines(model, graphs, gpu_index)
    note = (
        "Each runs its self-check when loaded on its GPU."
        if gpu_index is None
        else f"{len(failures)} failed a check."
    )
    table = format_table(["graph", "engine"], engine_paths.items())
    text = f"{table}\nBuilt {len(engine_paths)} engines. {note}"
    return Report(
        {"engines": engine_paths, "checked": gpu_index is not None},
        text,
        " ".join(failures) or None,
    )


def _check_engines(model: ModelArtifact, graphs: list[GraphSpec], gpu_index: int) -> list[str]:
    failures = []
    for precision, layout, view in dict.fromkeys((g.precision, g.layout, g.view) for g in graphs):
        try:
            config = EngineConfig("tensorrt", precision, layout, gpu_index, view=view)
            open_engine(model, config).close()
        except CdpmError as error:
            failures.append(str(error))
    return failures


def _parse_capability(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability, such as 8.9")
    return int(match[1]), int(match[2])
