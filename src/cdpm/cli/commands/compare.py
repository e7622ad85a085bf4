"""Compare models' accuracy and latency, on your crops and this machine."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from cdpm.benchmarks.accuracy.comparison import BATCH_SIZE, compare_models
from cdpm.cli.charts import check_chart_path, create_chart
from cdpm.cli.command import (
    Report,
    add_engine_arguments,
    create_embedder,
    format_table,
    parse_positive,
)
from cdpm.runtime.evaluation.datasets import read_dataset
from cdpm.runtime.evaluation.leakage import select_test_splits
from cdpm.runtime.messages import escape_control_characters

COLUMNS = {
    "rank1": "rank-1",
    "rank5": "rank-5",
    "map": "mAP",
    "latency_ms": "1 crop, ms",
    "batch_latency_ms": f"{BATCH_SIZE} crops, ms",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="a bundle, a checkpoint or default"
    )
    parser.add_argument("--data", required=True, metavar="DIR", help="a directory or a CSV file")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw mAP against latency")
    parser.add_argument(
        "--seconds", type=parse_positive(float), default=1.0, help="for each timing (default: 1)"
    )
    add_engine_arguments(parser, model_option=False)
    parser.set_defaults(model="")


def run(arguments: argparse.Namespace) -> Report:
    if arguments.plot:
        check_chart_path(arguments.plot)
    dataset = read_dataset(arguments.data)
    with ExitStack() as stack:
        embedders = [stack.enter_context(create_embedder(arguments, m)) for m in arguments.models]
        splits = select_test_splits(embedders, dataset)
        datasets = [read_dataset(arguments.data, split) for split in splits] or [dataset]
        comparisons = compare_models(embedders, datasets, arguments.seconds)
    rows: list[dict[str, Any]] = [
        {
            "model": name,
            "rank1": float(np.mean([scores.cmc[0] for scores in comparison.scores])),
            "rank5": float(np.mean([scores.cmc[4] for scores in comparison.scores])),
            "map": float(np.mean([scores.map for scores in comparison.scores])),
            "latency_ms": comparison.single_crop.median,
            "latency_p99_ms": comparison.single_crop.p99,
            "batch_latency_ms": comparison.batch.median,
        }
        | {key: getattr(embedder, key) for key in ("backend", "precision", "device", "dim")}
        for name, embedder, comparison in zip(arguments.models, embedders, comparisons, strict=True)
    ]
    scores = comparisons[0].scores[0]
    lines = [
        f"{dataset.name}: {scores.query_count} queries, {scores.protocol} protocol",
        format_table(
            ["model", *COLUMNS.values(), "served as"],
            [
                [
                    row["model"],
                    *(f"{row[key]:.2f}" for key in COLUMNS),
                    f"{row['backend']} {row['precision']}",
                ]
                for row in rows
            ],
        ),
    ]
    if arguments.plot:
        _plot_comparison(rows, dataset.name, arguments.plot)
    report_fields = {
        "dataset": dataset.name,
        "splits": splits or None,
        "queries": scores.query_count,
        "protocol": scores.protocol,
        "batch_size": BATCH_SIZE,
        "models": rows,
    }
    return Report(report_fields, "\n".join(lines))


def _plot_comparison(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    with create_chart(path) as axes:
        markers = [axes.scatter(row["latency_ms"], row["map"], s=70) for row in rows]
        axes.legend(markers, [escape_control_characters(row["model"]) for row in rows])
        axes.set(title=title, xlabel="median latency of one crop (ms)", ylabel="mAP (%)")
        axes.set(xlim=(0, 1.15 * max(row["latency_ms"] for row in rows)), ylim=(0, 103))
