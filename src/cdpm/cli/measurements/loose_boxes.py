"""Measure what located parts gain on boxes with margins above and below."""

import argparse
from pathlib import Path

from cdpm.benchmarks.accuracy.half_bodies import select_people
from cdpm.benchmarks.accuracy.loose_boxes import measure_center_errors, measure_loose_queries
from cdpm.cli.command import Report, add_model_argument, format_table, parse_positive
from cdpm.runtime.bundle import open_model
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.evaluation.datasets import read_dataset
from cdpm.runtime.evaluation.leakage import remove_leakage
from cdpm.runtime.evaluation.mot_files import read_mot_file
from cdpm.runtime.image_discovery import gather_images


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "--sequence", required=True, type=Path, metavar="DIR", help="with img1/ and gt/gt.txt"
    )
    parser.add_argument("--data", metavar="DIR", help="also score this set with loosened queries")
    parser.add_argument("--people", type=parse_positive(int), metavar="N", help="score only N")


def run(arguments: argparse.Namespace) -> Report:
    frame_paths = gather_images([arguments.sequence / "img1"])
    tracks = read_mot_file(arguments.sequence / "gt" / "gt.txt")
    with Embedder(arguments.model) as embedder:
        results = measure_center_errors(embedder, frame_paths, tracks)
        if arguments.data:
            dataset = remove_leakage(read_dataset(arguments.data), [embedder])
            dataset = select_people(dataset, arguments.people) if arguments.people else dataset
            model = open_model(arguments.model)
            results |= measure_loose_queries(embedder, model, dataset, frame_paths)
    rows = [[name.replace("_", " "), f"{value:.4g}"] for name, value in results.items()]
    return Report(results, format_table(["measure", "value"], rows))
