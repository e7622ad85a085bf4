"""Score and time ReIdentifier and cdpm track on a MOTChallenge sequence."""

import argparse
from pathlib import Path

from cdpm.cli.command import Report, add_engine_arguments, create_embedder, format_table

EXTRA = "dev"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sequence", required=True, type=Path, help="such as ADL-Rundle-6")
    parser.add_argument("--detections", type=Path, help="default: the sequence's det/det.txt")
    parser.add_argument("--video", type=Path, help="default: encode the sequence's img1/")
    add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> Report:
    from cdpm.benchmarks.accuracy.tracking import measure_tracking

    detections = arguments.detections or arguments.sequence / "det" / "det.txt"
    embedder = create_embedder(arguments)
    results = measure_tracking(embedder, arguments.sequence, detections, arguments.video)
    scores = [
        [name, f"{row['idf1']:.1f}", row["switch_count"], row["person_count"]]
        for name, row in results["scores"].items()
    ]
    timings = [[name, f"{seconds:.2f}"] for name, seconds in results["seconds"].items()]
    tables = [
        format_table(["ids from", "IDF1", "switches", "people"], scores),
        format_table(["all frames", "seconds"], timings),
    ]
    return Report(results, "\n\n".join(tables))
