"""Train and score our rows of the papers' tables, beside the papers' own.

A row whose data set is not given is left out. A second run resumes the first.
"""

import argparse
from pathlib import Path
from typing import Any

from cdpm.benchmarks.paper.quoted_results import TABLES
from cdpm.cli.command import Report, format_table
from cdpm.cli.commands.evaluate import summarize_scores
from cdpm.cli.commands.train import add_budget_arguments, keep_freed_memory
from cdpm.training.schedule import Budget

EXTRA = "train"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, nargs="+", action="extend", metavar="DIR")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument(
        "--table", choices=TABLES, nargs="+", default=["I", "II", "III", "IV", "V", "dml"]
    )
    parser.add_argument("--only", nargs="+", metavar="RECIPE", help="only these recipes' rows")
    parser.add_argument("--split", type=int, nargs="+", metavar="N", help="default: 1 to 10")
    parser.add_argument(
        "--like",
        metavar="RECIPE",
        help="give the rows of its kind of model this recipe's backbone and schedule",
    )
    add_budget_arguments(parser)


def run(arguments: argparse.Namespace) -> Report:
    from cdpm.benchmarks.paper.reproduction import plan_experiments, run_experiment

    keep_freed_memory()
    budget = Budget(arguments.max_steps, arguments.minutes)
    results: dict[str, list[dict[str, Any]]] = {}
    for experiment in plan_experiments(
        arguments.table, arguments.data, arguments.only, arguments.like
    ):
        # The masks of --boundaries belong to the first data set.
        boundaries = arguments.boundaries if experiment.dataset_path == arguments.data[0] else None
        scores = run_experiment(
            experiment, arguments.split, arguments.out, budget, boundaries, arguments.device
        )
        row, dataset_name = experiment.row, experiment.dataset_name
        result = {"row": row.title, "dataset": dataset_name, "paper": row.quoted[dataset_name]}
        results.setdefault(experiment.table, []).append(result | summarize_scores(scores)[0])

    header = ["row", "data", "rank-1", "mAP", "paper's rank-1", "paper's mAP"]
    sections = [
        f"Table {table}\n\n{format_table(header, map(_format_row, rows))}"
        for table, rows in results.items()
    ]
    names = ("like", "max_steps", "minutes")
    limits = {name: getattr(arguments, name) for name in names if getattr(arguments, name)}
    text = "\n\n".join([*sections, f"Budget: {limits or 'full'}"])
    return Report({"tables": results, "budget": limits}, text)


def _format_row(result: dict[str, Any]) -> list[str]:
    deviations = result.get("std")
    measured = [
        f"{result[key]:.1f}" + (f" ± {deviations[key]:.1f}" if deviations else "")
        for key in ("rank1", "map")
    ]
    quoted = [str(value or "-") for value in result["paper"]]
    return [result["row"], result["dataset"], *measured, *quoted]
