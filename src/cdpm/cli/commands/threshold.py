"""Find the threshold for a false-match rate, on your own cameras."""

import argparse
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from cdpm.cli.charts import check_chart_path, create_chart
from cdpm.cli.command import (
    Report,
    add_engine_arguments,
    create_embedder,
    format_table,
    parse_positive,
)
from cdpm.runtime.evaluation.datasets import read_dataset
from cdpm.runtime.evaluation.leakage import get_trained_splits
from cdpm.runtime.evaluation.tables import parse_fraction
from cdpm.runtime.evaluation.thresholds import (
    MAX_USEFUL_MISS_RATE,
    CalibrationResult,
    calibrate_model,
    select_calibration_samples,
)
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.messages import quote_path

REPORTED_SIZES = (1, 10, 100, 1000, 10_000, 100_000)
COLUMNS = {
    "threshold": "threshold",
    "miss_rate": "crops missed",
    "track_miss_rate": "track means missed",
    "cross_camera_threshold": "across cameras",
    "cross_camera_miss_rate": "crops missed",
    "grayscale_threshold": "grayscale",
    "night_threshold": "night",
}
MISS_RATE_HINT = (
    "To miss fewer, raise --false-match-rate, enrol fewer people (--gallery-size), or adapt the "
    "model to these cameras (cdpm adapt)."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", required=True, metavar="DIR", help="labelled crops: a directory or a CSV file"
    )
    parser.add_argument(
        "--false-match-rate",
        "--fmr",
        type=_parse_rate,
        default=0.01,
        metavar="RATE",
        help="the fraction of unknown people who may be given a name: 0.01 or 1%% (the default)",
    )
    parser.add_argument("--gallery", type=Path, metavar="FILE", help="save the thresholds in it")
    parser.add_argument(
        "--gallery-size",
        type=parse_positive(int),
        metavar="N",
        help="the number of people to report for (default: the gallery's labelled people, "
        "or else the data's people)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw both score distributions")
    add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> Report:
    if arguments.plot:
        check_chart_path(arguments.plot)
    dataset = read_dataset(arguments.data)
    false_match_rate, gallery_size = arguments.false_match_rate, arguments.gallery_size
    gallery_path = arguments.gallery and arguments.gallery.expanduser()
    is_new_gallery = bool(gallery_path) and not gallery_path.exists()
    with ExitStack() as stack:
        embedder = stack.enter_context(create_embedder(arguments))
        if gallery_path and not is_new_gallery:  # Another model's gallery is refused at once.
            with Gallery(gallery_path, embedder) as gallery:
                # `Gallery.identify` counts only labelled people.
                gallery_size = gallery_size or sum(
                    person.label is not None for person in gallery.people()
                )
        if splits := get_trained_splits(embedder, dataset):
            dataset = read_dataset(arguments.data, splits[0])
        result = calibrate_model(
            embedder, select_calibration_samples(embedder, dataset), false_match_rate
        )
        gallery_size = gallery_size or result.person_count
        is_useful = not result.calibration.is_outgrown(gallery_size)
        if gallery_path and is_useful:
            stack.enter_context(Gallery(gallery_path, embedder)).save_calibration(
                result.calibration
            )
    summary = _summarize_calibration(result, gallery_size)
    rows = [
        _summarize_calibration(result, row_size)
        for row_size in sorted({*REPORTED_SIZES, gallery_size})
    ]
    lines = [
        f"For {100 * false_match_rate:g}% false matches among {gallery_size:,} people, "
        f"use {summary['threshold']:.3f}. "
        f"It misses {summary['miss_rate']:.0%} of known people's crops.",
        format_table(["people", *COLUMNS.values()], [_format_row(row, result) for row in rows]),
    ]
    if summary["miss_rate"] > 0.5:
        lines.append(MISS_RATE_HINT)
    if gallery_path and is_useful:
        lines.append(f"Saved in {'the new ' * is_new_gallery}{quote_path(gallery_path)}.")
    if arguments.plot:
        _plot_scores(result, gallery_size, arguments.plot)
    report_fields = summary | {
        "false_match_rate": false_match_rate,
        "crops": result.crop_count,
        "people": result.person_count,
        "saved": bool(gallery_path) and is_useful,
        "by_size": rows,
    }
    failure = (
        f"Nothing was saved: among {gallery_size:,} people, the threshold misses over "
        f"{MAX_USEFUL_MISS_RATE:.0%} of true matches. {MISS_RATE_HINT}"
    )
    return Report(
        report_fields, "\n".join(lines), failure if gallery_path and not is_useful else None
    )


def _summarize_calibration(result: CalibrationResult, gallery_size: int) -> dict[str, Any]:
    calibration, scores = result.calibration, result.scores
    threshold = calibration.get_threshold(gallery_size)
    cross_camera_threshold = calibration.get_threshold(gallery_size, cross_camera=True)
    return {
        "gallery_size": gallery_size,
        "threshold": threshold,
        "miss_rate": scores.compute_miss_rate(threshold, is_mean=False),
        "track_miss_rate": scores.compute_miss_rate(threshold, is_mean=True),
        "cross_camera_threshold": cross_camera_threshold,
        "cross_camera_miss_rate": scores.compute_miss_rate(cross_camera_threshold, is_mean=False),
    } | {
        f"{name}_threshold": max(threshold, rule.thresholds.interpolate(gallery_size, False))
        for name, rule in calibration.conditions.items()
    }


def _format_row(row: dict[str, Any], result: CalibrationResult) -> list[str]:
    gallery_size = row["gallery_size"]
    return [f"{gallery_size:,}{' (extrapolated)' * (gallery_size > result.person_count)}"] + [
        "unknown" if row.get(key) is None else format(row[key], ".1%" if "miss" in key else ".3f")
        for key in COLUMNS
    ]


def _plot_scores(result: CalibrationResult, gallery_size: int, path: Path) -> None:
    threshold, scores = result.calibration.get_threshold(gallery_size), result.scores
    person_count = min(max(gallery_size, 2), result.person_count)
    distributions = {
        f"an unknown person's best of {person_count:,} people": np.fmax.reduce(
            scores.any_camera[:, :person_count], axis=1
        ),
        "a known person's best own entry": scores.genuine,
    }
    with create_chart(path) as axes:
        for label, values in distributions.items():
            axes.hist(values[~np.isnan(values)], 50, density=True, alpha=0.55, label=label)
        axes.axvline(
            threshold, color="black", label=f"threshold for {gallery_size:,}: {threshold:.3f}"
        )
        axes.set(xlabel="cosine", ylabel="density")
        axes.legend()


def _parse_rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < (false_match_rate := parse_fraction(text)) <= 0.5:
            return false_match_rate
    raise argparse.ArgumentTypeError(f"{text} is not a rate in (0, 0.5], such as 0.01 or 1%")
