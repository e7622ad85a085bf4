"""Make a verified bundle from a third party's ONNX re-identification model."""

import argparse
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path

from cdpm.cli.command import Report
from cdpm.cli.verification import describe_next_steps, read_sample_crops, tabulate_results
from cdpm.export.importing.presets import PRESETS, InputFormat
from cdpm.runtime.manifest import read_manifest
from cdpm.runtime.messages import quote_path

EXTRA = "onnx"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--out", required=True, type=Path, metavar="BUNDLE")
    parser.add_argument(
        "--like", type=str.lower, choices=PRESETS, help="take that project's preprocessing"
    )
    parser.add_argument("--size", type=_parse_size, metavar="HxW", help="such as 256x128")
    parser.add_argument(
        "--color", type=str.lower, choices=["rgb", "bgr"], help="the model's channel order"
    )
    for name in ("mean", "std"):
        parser.add_argument(
            f"--{name}",
            type=_parse_numbers,
            nargs="+",
            metavar="X",
            help="one number or three, in the model's channel order: it takes "
            "(pixel - mean) / std. Values below 1 are for pixels from 0 to 1, others for 0 to 255",
        )
    parser.add_argument(
        "--output",
        "--output-name",
        metavar="NAME",
        help="the tensor that is the embedding, if the model has several outputs",
    )
    parser.add_argument(
        "--calibrate", type=Path, metavar="IMAGES", help="add INT8, calibrated on these crops"
    )
    parser.add_argument("--terms", help="what the weights may be used for, stored in the bundle")


def run(arguments: argparse.Namespace) -> Report:
    from cdpm.export.importing.bundling import import_model

    mean, std = (groups and sum(groups, ()) for groups in (arguments.mean, arguments.std))
    result = import_model(
        arguments.model.expanduser(),
        arguments.out,
        arguments.like,
        input_format=InputFormat(arguments.size, arguments.color, mean, std),
        output_name=arguments.output,
        read_calibration_crops=partial(read_sample_crops, arguments.calibrate),
        terms=arguments.terms,
    )
    manifest, input_format, int8_report = (
        read_manifest(arguments.out),
        result.input_format,
        result.int8,
    )
    records, table = tabulate_results(result.checks)
    has_int8 = int8_report is not None and int8_report.int8_layer_count > 0
    precision = manifest.precision_order["cpu"][0] if has_int8 else "fp32"
    mean, std = (
        " ".join(f"{x:g}" for x in values or ()) for values in (input_format.mean, input_format.std)
    )
    lines = [
        table,
        f"Input: {manifest.height}x{manifest.width}, {input_format.color}, mean {mean}, std {std}.",
        f"Embedding: {result.output_name!r}, {manifest.dim} dimensions.",
    ]
    if int8_report is not None and has_int8:
        lines.append(
            f"INT8: {int8_report.int8_layer_count} of {int8_report.layer_count} convolutions, "
            f"with a loss of {int8_report.loss:.4f}, at {int8_report.speedup:.2f}x the speed of "
            "FP32 on this CPU."
        )
    elif int8_report is not None:
        lines.append("INT8 is omitted: it exceeds the accuracy loss limit for this model.")
    next_steps, next_steps_text = describe_next_steps(arguments.out)
    lines += [
        f"Wrote {quote_path(arguments.out)}. A CPU serves {precision} by default.",
        "",
        next_steps_text,
    ]
    report_fields = {
        "out": arguments.out,
        "identity": manifest.identity,
        "terms": manifest.terms,
        "input": asdict(input_format),
        "output": result.output_name,
        "dim": manifest.dim,
        "precision": precision,
        "int8": int8_report and asdict(int8_report),
        "checks": records,
    }
    return Report(report_fields | next_steps, "\n".join(lines))


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,6})\s*[x,\u00d7]\s*(\d{1,6})", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text} is not HEIGHTxWIDTH, such as 256x128")
    return int(match[1]), int(match[2])


def _parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, re.findall(r"[^\s,\[\]()]+", text) or [text]))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not a list of numbers") from None
