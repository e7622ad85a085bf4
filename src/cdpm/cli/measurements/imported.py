"""Time an imported OSNet x0.25 beside BoxMOT, or score it beside its source."""

import argparse
from pathlib import Path

from cdpm.benchmarks.speed.imported import score_beside_source, time_beside_boxmot
from cdpm.cli.command import (
    Report,
    add_engine_arguments,
    create_embedder,
    format_table,
    parse_positive,
)
from cdpm.runtime.evaluation.datasets import read_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="OSNET.onnx")
    parser.add_argument("model", metavar="BUNDLE", help="what cdpm import made of it")
    parser.add_argument("--data", metavar="DIR", help="score on this data set, in place of timing")
    parser.add_argument("--seconds", type=parse_positive(float), default=2.0)
    add_engine_arguments(parser, model_option=False)


def run(arguments: argparse.Namespace) -> Report:
    with create_embedder(arguments) as embedder:
        if arguments.data:
            scores = score_beside_source(arguments.source, embedder, read_dataset(arguments.data))
            table = format_table(list(scores), [[f"{value:.5f}" for value in scores.values()]])
            return Report(scores, f"{table}\n{embedder}")
        timings = time_beside_boxmot(arguments.source, embedder, arguments.seconds)
    milliseconds = {
        name: {box_count: row[name].median for box_count, row in timings.items()}
        for name in timings[1]
    }
    header = ["ms a frame", *(f"{box_count} boxes" for box_count in timings)]
    rows = [[name, *(f"{x:.1f}" for x in row.values())] for name, row in milliseconds.items()]
    return Report(milliseconds, f"{format_table(header, rows)}\n{embedder}")
