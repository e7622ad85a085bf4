"""Score a gallery whose embeddings were mapped from a parent model.

This uses the mapping in MODEL's bundle, or fits one on the data set's training crops.
"""

import argparse

from cdpm.benchmarks.accuracy.mapping import measure_mapping
from cdpm.cli.command import Report, add_model_argument, format_table
from cdpm.runtime.bundle import open_model
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.evaluation.datasets import read_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("parent", metavar="PARENT", help="the bundle that wrote the gallery")
    add_model_argument(parser)
    parser.add_argument("--data", required=True, metavar="DIR")


def run(arguments: argparse.Namespace) -> Report:
    dataset = read_dataset(arguments.data)
    with Embedder(arguments.parent) as parent, Embedder(arguments.model) as embedder:
        mapping = open_model(arguments.model).load_parent_mappings().get(parent.identity)
        results = measure_mapping(parent, embedder, dataset, mapping)
    data = {name: {"rank1": scores.cmc[0], "map": scores.map} for name, scores in results.items()}
    rows = [[name, *(f"{value:.1f}" for value in row.values())] for name, row in data.items()]
    return Report(data, format_table(["gallery", "rank-1", "mAP"], rows))
