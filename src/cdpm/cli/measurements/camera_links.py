"""Score ReIdentifier's links between the three cameras of WARD."""

import argparse
from pathlib import Path

from cdpm.benchmarks.accuracy.camera_links import measure_camera_links
from cdpm.cli.command import (
    Report,
    add_engine_arguments,
    create_embedder,
    format_table,
    parse_positive,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, type=Path, metavar="DIR", help="WARD's images")
    parser.add_argument(
        "--concurrency",
        type=parse_positive(int),
        nargs="+",
        default=[1, 4],
        help="people on screen at once (default: 1 4)",
    )
    parser.add_argument("--first-person", type=int, default=1, help="leave out lower numbers")
    add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> Report:
    embedder = create_embedder(arguments)
    results = {
        str(count): measure_camera_links(embedder, arguments.data, count, arguments.first_person)
        for count in arguments.concurrency
    }
    rows = [[count, *(f"{value:.1f}" for value in row.values())] for count, row in results.items()]
    return Report(results, format_table(["on screen", "precision", "recall", "F1"], rows))
