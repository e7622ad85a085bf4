"""Score a model as it is served: CMC and mAP, in percent."""

import argparse
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from cdpm.cli.charts import check_chart_path, create_chart
from cdpm.cli.command import (
    Report,
    add_engine_arguments,
    add_model_argument,
    create_embedder,
    format_table,
)
from cdpm.runtime.evaluation.datasets import read_dataset
from cdpm.runtime.evaluation.leakage import select_test_splits
from cdpm.runtime.evaluation.metrics import Scores
from cdpm.runtime.evaluation.samples import TUNING_SPLIT, parse_split
from cdpm.runtime.evaluation.scoring import EmbeddingCache, evaluate

REPORTED_RANKS = (1, 5, 10, 20, 30)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--data", required=True, metavar="DIR", help="a directory or a CSV file")
    parser.add_argument(
        "--split",
        type=parse_split,
        nargs="+",
        action="extend",
        metavar="N",
        help="default: the model's own, or 1 to 10. {split} in a model's path stands for each",
    )
    parser.add_argument("--multi-query", action="store_true", help="pool Market's gt_bbox crops")
    parser.add_argument("--rerank", action="store_true", help="apply k-reciprocal re-ranking")
    parser.add_argument(
        "--fuse", action="append", default=[], metavar="MODEL", help="add its scores"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the CMC curve")
    add_engine_arguments(parser, model_option=False)


def run(arguments: argparse.Namespace) -> Report:
    if arguments.plot:
        check_chart_path(arguments.plot)
    dataset = read_dataset(arguments.data, arguments.split[-1] if arguments.split else TUNING_SPLIT)
    model_paths = [arguments.model, *arguments.fuse]

    @cache
    def open_model(path: str | None) -> EmbeddingCache:
        return EmbeddingCache(create_embedder(arguments, path))

    shared_embedders = [
        open_model(path).embedder for path in model_paths if "{split}" not in (path or "")
    ]
    splits = select_test_splits(shared_embedders, dataset, arguments.split)
    split_scores = []
    for split in splits or [TUNING_SPLIT]:
        models = [open_model(path and path.replace("{split}", str(split))) for path in model_paths]
        dataset = read_dataset(arguments.data, split) if splits else dataset
        split_scores.append(evaluate(models, dataset, arguments.multi_query, arguments.rerank))
    if arguments.plot:
        plot_cmc(split_scores, dataset.name, arguments.plot)
    report_fields, table = summarize_scores(split_scores)
    embedder = models[0].embedder
    report_fields |= {"dataset": dataset.name, "splits": splits or None, "rerank": arguments.rerank}
    report_fields |= {name: getattr(embedder, name) for name in ("backend", "precision", "layout")}
    split_text = f", split {' '.join(map(str, splits))}" if splits else ""
    heading = (
        f"{dataset.name}{split_text}: {report_fields['queries']} queries, "
        f"{report_fields['protocol']} protocol"
        f"{', re-ranked' * arguments.rerank}, on {embedder.backend} in {embedder.precision}"
    )
    return Report(report_fields, f"{heading}\n{table}")


def summarize_scores(split_scores: list[Scores]) -> tuple[dict[str, Any], str]:
    """Return the mean and, over several splits, the standard deviation: as JSON and as a table."""
    columns = {f"rank{rank}": [s.cmc[rank - 1] for s in split_scores] for rank in REPORTED_RANKS}
    columns["map"] = [scores.map for scores in split_scores]
    report_fields: dict[str, Any] = {
        name: float(np.mean(values)) for name, values in columns.items()
    }
    cells = [f"{mean:.2f}" for mean in report_fields.values()]
    if len(split_scores) > 1:
        report_fields["std"] = {
            name: float(np.std(values, ddof=1)) for name, values in columns.items()
        }
        report_fields["per_split"] = columns
        cells = [
            f"{cell} ± {std:.2f}"
            for cell, std in zip(cells, report_fields["std"].values(), strict=True)
        ]
    report_fields |= {"queries": split_scores[0].query_count, "protocol": split_scores[0].protocol}
    return report_fields, format_table(
        [*(f"rank-{rank}" for rank in REPORTED_RANKS), "mAP"], [cells]
    )


def plot_cmc(split_scores: list[Scores], title: str, path: Path) -> None:
    curves = np.stack([scores.cmc for scores in split_scores])
    ranks = np.arange(1, curves.shape[1] + 1)
    with create_chart(path) as axes:
        axes.plot(ranks, curves.mean(0), label=f"mean of {len(curves)}")
        if len(curves) > 1:
            axes.fill_between(
                ranks, curves.min(0), curves.max(0), alpha=0.2, label="range of splits"
            )
            axes.legend(loc="lower right")
        axes.set(title=title, xlabel="rank", ylabel="queries matched (%)", ylim=(0, 101))
