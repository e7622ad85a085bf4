"""Score each of a bundle's precisions on the CPU, and find FP16's headroom."""

import argparse

from cdpm.cli.command import Report, add_model_argument, format_table
from cdpm.runtime.bundle import open_model
from cdpm.runtime.evaluation.datasets import read_dataset

EXTRA = "onnx"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, "BUNDLE")
    parser.add_argument("--data", required=True, metavar="DIR")


def run(arguments: argparse.Namespace) -> Report:
    from cdpm.benchmarks.accuracy.precisions import measure_precisions

    results = measure_precisions(open_model(arguments.model), read_dataset(arguments.data))
    rows = [[name, *(f"{value:.2f}" for value in row.values())] for name, row in results.items()]
    return Report(results, format_table(["graph", "rank-1", "mAP", "largest FP16 value"], rows))
