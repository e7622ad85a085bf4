"""Measure time and memory on a large gallery, a large evaluation or many calls."""

import argparse

from cdpm.cli.command import Report, format_table, parse_positive

DEFAULT_SIZES = {"gallery": 100_000, "rolling": 100_000, "evaluation": 82_000, "calls": 20_000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workload", choices=DEFAULT_SIZES)
    parser.add_argument("--size", type=parse_positive(int), help="entries, gallery crops or calls")


def run(arguments: argparse.Namespace) -> Report:
    from cdpm.benchmarks.speed.scale import WORKLOADS

    results = WORKLOADS[arguments.workload](arguments.size or DEFAULT_SIZES[arguments.workload])
    rows = [[name, f"{value:.4g}"] for name, value in results.items()]
    return Report(results, format_table(["measure", "value"], rows))
