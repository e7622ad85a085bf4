"""The tables and the plot of `cdpm bench`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdpm.benchmarks.paper.quoted_results import TABLE_SIX, TABLE_SIX_COLUMNS
from cdpm.benchmarks.speed.comparison import (
    BOX_COUNTS,
    OURS,
    Comparison,
    Measure,
    format_box_count,
)
from cdpm.cli.charts import create_chart
from cdpm.cli.command import format_table

_STAGE_HEADER = [column.replace("_", " ") for column in TABLE_SIX_COLUMNS]
_ENGINE_KEYS = ("backend", "precision", "layout", "device")


def format_machine(info: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in info["versions"].items())
    gpu = f"; {info['gpu']}" if info["gpu"] else ""
    return (
        f"{info['cpu']} ({', '.join(info['features'])}), {info['cores']} cores, "
        f"{info['threads'] or 'all'} threads{gpu}. {versions}."
    )


def _format_stages(row: Mapping[str, Any]) -> list[str]:
    return ["-" if row[column] is None else f"{row[column]:.2f}" for column in TABLE_SIX_COLUMNS]


def _format_skipped(reasons: Mapping[str, str]) -> list[str]:
    return [f"Not timed, {name}: {reason}" for name, reason in reasons.items()]


def format_table_six(results: Mapping[str, Any]) -> str:
    header = ["method", *_STAGE_HEADER]
    paper = format_table(header, [[name, *_format_stages(row)] for name, row in TABLE_SIX.items()])
    sections = [f"### The paper (quoted), ms for one image\n\n{paper}"]
    for engine, result in results["engines"].items():
        rows = [
            [
                f"{name} ({row['precision']}, {row['layout']})",
                *_format_stages(row),
                f"{row['p99']:.2f}",
                f"{row['first_vector_seconds']:.2f} s",
                f"{row['peak_megabytes']:.0f} MB",
            ]
            for name, row in result["rows"].items()
        ]
        cdpm, pcb = result["rows"]["CDPM"], result["rows"]["PCB"]
        sections.append(
            f"### {engine} on {result['device']}, ms for one image\n\n"
            f"{format_table([*header, 'p99', 'first embedding', 'peak memory'], rows)}\n\n"
            f"CDPM / PCB: {cdpm['total'] / pcb['total']:.2f}. "
            f"Part detection's share: {cdpm['part_detection'] / cdpm['total']:.1%}."
        )
    return "\n\n".join(sections + _format_skipped(results["absent"]))


def format_engine_timings(results: Mapping[str, Any]) -> str:
    stage_rows = [
        [", ".join(row[key] for key in _ENGINE_KEYS), *_format_stages(row), f"{row['p99']:.2f}"]
        for row in results["table_six"]
    ]
    stage_rows.append(["the paper's CDPM (quoted)", *_format_stages(TABLE_SIX["CDPM"]), "-"])
    cells_by_engine: dict[tuple[str, ...], list[str]] = {}
    for timing in results["timings"]:
        cells = cells_by_engine.setdefault(tuple(timing[key] for key in _ENGINE_KEYS), [])
        cells.append(f"{timing['median']:.2f} ({timing['p99']:.2f})")
    batch_header = ["back end", *_ENGINE_KEYS[1:], *(f"batch of {n}" for n in results["fastest"])]
    advice = [
        f"Fastest for {size}: Embedder({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"
        for size, arguments in results["fastest"].items()
    ]
    sections = [
        "### Table VI, ms for one image",
        format_table(["engine", *_STAGE_HEADER, "p99"], stage_rows),
        "### One call of `embed`, ms: median (p99)",
        format_table(batch_header, [[*key, *cells] for key, cells in cells_by_engine.items()]),
        "\n".join(_format_skipped(results["skipped"]) + advice),
    ]
    return "\n\n".join(sections)


def _format_target(measure: Measure) -> list[str]:
    if measure.minimum is not None:
        return [
            f"at least {measure.minimum:g}",
            "yes" if measure.value >= measure.minimum else "no",
        ]
    if measure.maximum is not None:
        return [f"at most {measure.maximum:g}", "yes" if measure.value <= measure.maximum else "no"]
    return ["", ""]


def format_comparison(comparison: Comparison) -> str:
    measures = [[m.name, f"{m.value:.3f}", *_format_target(m)] for m in comparison.measures]
    times = [[", ".join(key), f"{time:.3f}"] for key, time in comparison.milliseconds.items()]
    sections = [
        format_table(["measure", "value", "target", "met"], measures),
        "The CPU targets against peers are for a processor with VNNI.",
        format_table(["call", "median ms"], times),
    ]
    return "\n\n".join(sections + _format_skipped(comparison.skipped))


def plot_comparison(
    comparison: Comparison, rank1_by_model: Mapping[str, float], path: Path
) -> None:
    """Plot each model's rank-1 on unseen cameras against its time per person in a full frame."""
    box_count = BOX_COUNTS[-1]
    with create_chart(path) as axes:
        for name, rank1 in rank1_by_model.items():
            point = comparison.get_fastest(format_box_count(box_count), name) / box_count, rank1
            is_ours = name == OURS
            axes.scatter(
                *point,
                s=200 if is_ours else 50,
                c="#d73027" if is_ours else "#377eb8",
                marker="*" if is_ours else "o",
            )
            label = f"{name}\n{'from the frame' if is_ours else 'network alone'}"
            axes.annotate(label, point, xytext=(10, 0), textcoords="offset points", va="center")
        axes.set(
            xlabel=f"milliseconds per person, {box_count} in a 1080p frame (lower is better)",
            ylabel="mean rank-1 on unseen cameras (%)",
            xlim=(0, 1.3 * axes.get_xlim()[1]),
            ylim=(0, 100),
        )
