"""Score the top halves of a data set's queries against whole gallery crops."""

import argparse

from cdpm.benchmarks.accuracy.half_bodies import measure_half_bodies, select_people
from cdpm.cli.command import (
    Report,
    add_engine_arguments,
    add_model_argument,
    create_embedder,
    format_table,
    parse_positive,
)
from cdpm.runtime.evaluation.datasets import read_dataset
from cdpm.runtime.evaluation.leakage import remove_leakage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--data", required=True, metavar="DIR", help="such as Market-1501")
    parser.add_argument("--people", type=parse_positive(int), default=100, metavar="N")
    add_engine_arguments(parser, model_option=False)


def run(arguments: argparse.Namespace) -> Report:
    with create_embedder(arguments) as embedder:
        dataset = remove_leakage(read_dataset(arguments.data), [embedder])
        results = measure_half_bodies(embedder, select_people(dataset, arguments.people))
    data = {name: {"rank1": scores.cmc[0], "map": scores.map} for name, scores in results.items()}
    rows = [[name, *(f"{value:.1f}" for value in row.values())] for name, row in data.items()]
    return Report(data, format_table(["queries", "rank-1", "mAP"], rows))
