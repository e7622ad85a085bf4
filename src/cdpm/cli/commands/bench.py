"""Time a model's engines, the paper's Table VI, or the default model beside peers.

With MODEL, it prints Table VI's columns for each engine of that model, and needs no torch. Without
it, it builds and times the paper's own PCB, MGN and CDPM.
"""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from cdpm.benchmarks.peers import Peer, find_peers
from cdpm.benchmarks.speed.comparison import OURS
from cdpm.benchmarks.speed.engines import time_engines
from cdpm.benchmarks.speed.machine import get_machine_info
from cdpm.benchmarks.speed.targets import compare_speed
from cdpm.cli import speed_reports
from cdpm.cli.charts import check_chart_path
from cdpm.cli.command import Report, add_engine_arguments, parse_positive
from cdpm.runtime.backends.registry import EngineOptions
from cdpm.runtime.errors import CdpmError, explain_missing_extra
from cdpm.runtime.messages import quote_path

_PLOT_OPTIONS = ("plot", "accuracy")


class _ModelAccuracy(msgspec.Struct):
    mean_rank1: float


class _AccuracyFile(msgspec.Struct):
    models: dict[str, _ModelAccuracy]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a bundle, a checkpoint or: default"
    )
    parser.add_argument(
        "--batch", type=parse_positive(int), nargs="+", metavar="N", help="default: 1 8 32"
    )
    parser.add_argument("--seconds", type=parse_positive(float), help="how long to time each call")
    parser.add_argument(
        "--peers",
        type=Path,
        nargs="*",
        metavar="PATH",
        help="measure the speed targets, beside the peers in these files or directories",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="with --peers: plot accuracy against latency"
    )
    parser.add_argument(
        "--accuracy",
        type=Path,
        metavar="FILE",
        help="for --plot: the output of cdpm measure unseen-cameras --peers PATH --json",
    )
    add_engine_arguments(parser, model_option=False)


def run(arguments: argparse.Namespace) -> Report:
    if arguments.peers is not None:
        data, text = _run_peers(arguments)
    elif arguments.model is None:
        data, text = _run_table_six(arguments)
    else:
        data, text = _run_model(arguments)
    machine = get_machine_info(arguments.threads)
    return Report(
        {"machine": machine, **data}, f"{speed_reports.format_machine(machine)}\n\n{text}"
    )


def _run_model(arguments: argparse.Namespace) -> tuple[dict[str, Any], str]:
    _refuse_options(arguments, "Timing a MODEL", *_PLOT_OPTIONS)
    names = ("backend", "precision", "layout", "device", "threads")
    options = EngineOptions(**{name: getattr(arguments, name) for name in names})
    batch_sizes = sorted(set(arguments.batch or (1, 8, 32)))
    results = time_engines(arguments.model, options, batch_sizes, arguments.seconds or 0.3)
    return results, speed_reports.format_engine_timings(results)


def _run_table_six(arguments: argparse.Namespace) -> tuple[dict[str, Any], str]:
    _refuse_options(arguments, "Table VI without a MODEL", "batch", "device", *_PLOT_OPTIONS)
    with explain_missing_extra("Table VI without a MODEL (such as `default`)", "train"):
        from cdpm.benchmarks.paper.table_six import measure_table_six
        from cdpm.cli.commands.train import keep_freed_memory

    keep_freed_memory()
    options = {name: getattr(arguments, name) for name in ("backend", "precision", "layout")}
    results = measure_table_six(arguments.seconds or 2, arguments.threads, **options)
    return results, speed_reports.format_table_six(results)


def _run_peers(arguments: argparse.Namespace) -> tuple[dict[str, Any], str]:
    names = ("model", "backend", "threads", "batch", "precision", "layout", "device")
    _refuse_options(arguments, "--peers", *names)
    peers = find_peers(arguments.peers)
    if (arguments.plot is None) != (arguments.accuracy is None):
        raise CdpmError(
            "--plot FILE and --accuracy FILE need each other. Write the second with: "
            "cdpm measure unseen-cameras --peers PATH --json"
        )
    if arguments.plot:  # Checked first, because the timings take minutes.
        check_chart_path(arguments.plot)
        rank1_by_model = _read_accuracy(arguments.accuracy, peers)
    comparison = compare_speed(peers, arguments.seconds or 2)
    if arguments.plot:
        speed_reports.plot_comparison(comparison, rank1_by_model, arguments.plot)
    data = {
        "measures": {measure.name: measure.value for measure in comparison.measures},
        "targets": [asdict(m) for m in comparison.measures if m.minimum or m.maximum],
        "milliseconds": {", ".join(key): time for key, time in comparison.milliseconds.items()},
        "skipped": comparison.skipped,
    }
    return data, speed_reports.format_comparison(comparison)


def _read_accuracy(path: Path, peers: Sequence[Peer]) -> dict[str, float]:
    """Return the mean rank-1 of our model and of each of `peers`."""
    try:
        models = msgspec.json.decode(path.read_bytes(), type=_AccuracyFile).models
        return {name: models[name].mean_rank1 for name in (OURS, *(peer.name for peer in peers))}
    except (OSError, KeyError, msgspec.DecodeError) as error:
        reason = f"it has no model {error}" if isinstance(error, KeyError) else error
        raise CdpmError(
            f"Cannot use --accuracy {quote_path(path)}: {reason}. Write it with the same --peers, "
            "by: cdpm measure unseen-cameras --peers PATH --json"
        ) from error


def _refuse_options(arguments: argparse.Namespace, task: str, *names: str) -> None:
    """Refuse the options that `task` would ignore, since they would mislabel its timings."""
    for name in names:
        if (value := getattr(arguments, name)) not in (None, "auto"):
            option = "MODEL" if name == "model" else f"--{name}"
            raise CdpmError(f"{task} takes no {option}, but got {value}. Leave it out.")
