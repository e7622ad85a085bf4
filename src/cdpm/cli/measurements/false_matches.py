"""Calibrate a 1% threshold on half of the people, and test it on the others."""

import argparse

from cdpm.benchmarks.accuracy.false_matches import embed_conditions, measure_false_matches
from cdpm.cli.command import (
    Report,
    add_engine_arguments,
    add_model_argument,
    create_embedder,
    format_table,
    parse_positive,
)
from cdpm.runtime.evaluation.datasets import read_dataset
from cdpm.runtime.evaluation.thresholds import select_calibration_samples


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--data", required=True, metavar="DIR")
    count = parse_positive(int)
    parser.add_argument("--people", type=count, default=200, metavar="N", help="use at most N")
    parser.add_argument("--gallery-size", type=count, default=20, metavar="N", help="in people")
    parser.add_argument("--trials", type=count, default=10, metavar="N", help="random halvings")
    add_engine_arguments(parser, model_option=False)


def run(arguments: argparse.Namespace) -> Report:
    with create_embedder(arguments) as embedder:
        samples = select_calibration_samples(
            embedder, read_dataset(arguments.data), arguments.people
        )
        samples, embeddings = embed_conditions(embedder, samples)
    results = measure_false_matches(embeddings, samples, arguments.gallery_size, arguments.trials)
    rows = [
        [name, *("unknown" if value is None else f"{value:.1f}" for value in row.values())]
        for name, row in results.items()
    ]
    header = ["queries", "false matches, mean %", "worst trial %", "recall %"]
    return Report(results, format_table(header, rows))
