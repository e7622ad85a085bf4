"""Train a model, and write DIR/model.safetensors. Run again, it resumes."""

import argparse
import ctypes
import platform
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from cdpm.cli.command import Report, parse_positive, print_text
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.samples import parse_split
from cdpm.runtime.manifest import MANIFEST_FILENAME
from cdpm.runtime.messages import format_command, quote_path
from cdpm.training.data.training_set import (
    HELD_OUT,
    MIN_HELD_OUT_PEOPLE,
    PEOPLE_PER_HELD_OUT_PERSON,
    has_labels,
    read_training_dataset,
    read_unlabeled_dataset,
)
from cdpm.training.recipe import list_recipe_names, load_recipe
from cdpm.training.schedule import Budget

if TYPE_CHECKING:
    from cdpm.training.run_setup import Run
    from cdpm.training.train import TrainingResult

EXTRA = "train"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list_argument(*flags: str, metavar: str, help: str) -> None:
        parser.add_argument(
            *flags, nargs="+", action="extend", default=[], metavar=metavar, help=help
        )

    add_list_argument("--data", metavar="DIR", help="one or more data sets: directories or CSVs")
    add_list_argument(
        "--unlabeled", "--unlabelled", metavar="DIR", help="more crops, whose labels are ignored"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument(
        "--recipe",
        metavar="NAME_OR_FILE",
        help=f"{', '.join(list_recipe_names())} (default: edge, or finetune with --init)",
    )
    parser.add_argument("--split", type=parse_split, default=0, metavar="N", help="a seed, or all")
    parser.add_argument("--init", metavar="CHECKPOINT", help="start from this model, or: default")
    parser.add_argument("--pretrained", metavar="FILE", help="the backbone's weights, or: none")
    add_list_argument("--teacher", metavar="CHECKPOINT", help="distil one or more models")
    parser.add_argument("--compile", action="store_true", help="on a GPU, use torch.compile")
    add_budget_arguments(parser)


def add_budget_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--boundaries", type=Path, help="a directory of parsing masks, or a CSV")
    parser.add_argument(
        "--max-steps", type=parse_positive(int), metavar="N", help="shorten every stage"
    )
    parser.add_argument(
        "--minutes",
        type=parse_positive(float),
        metavar="N",
        help="fit the whole run into this time",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def run(arguments: argparse.Namespace) -> Report:
    start_time = time.monotonic()
    if not arguments.data and not arguments.unlabeled:
        raise CdpmError("--data is missing. Give a directory or a CSV of labelled crops.")
    if arguments.init is not None and (arguments.pretrained or "none").lower() != "none":
        raise CdpmError(
            f"--init {arguments.init} and --pretrained {arguments.pretrained} both give the "
            "backbone's weights. Omit one of them."
        )
    from cdpm.training.models.checkpoint import load_checkpoint
    from cdpm.training.train import load_parent_model, train

    datasets = [read_training_dataset(source, arguments.split) for source in arguments.data]
    datasets += map(read_unlabeled_dataset, arguments.unlabeled)
    init = None if arguments.init is None else load_parent_model(arguments.init)
    recipe_name = arguments.recipe or ("finetune" if init else "edge")
    recipe = load_recipe(recipe_name, init.checkpoint.config if init else None)
    if arguments.pretrained is not None:
        recipe = msgspec.structs.replace(recipe, pretrained=arguments.pretrained)
    keep_freed_memory()
    result = train(
        recipe,
        datasets,
        arguments.out,
        Budget(arguments.max_steps, arguments.minutes),
        boundaries=arguments.boundaries,
        init=init,
        teachers=[load_checkpoint(path) for path in arguments.teacher],
        device=arguments.device,
        compile=arguments.compile,
        start_time=start_time,
        on_start=partial(_print_data_summary, [*arguments.data, *arguments.unlabeled]),
    )
    return Report({}, "") if result is None else _build_report(result)


def _print_data_summary(sources: list[str], run: "Run") -> None:
    """Show how the data was read, before hours are spent on it."""
    training_set = run.training_set
    for index, (source, dataset) in enumerate(zip(sources, run.datasets, strict=True)):
        is_member = training_set.dataset_indices == index
        is_trained = is_member & (training_set.labels != HELD_OUT)
        text = f"{quote_path(source)} ({dataset.origin}): {is_trained.sum()} "
        if has_labels(dataset):
            person_count = len(np.unique(training_set.labels[is_trained]))
            camera_count = len({sample.camera for sample in dataset.train})
            text += f"crops of {person_count} people in {camera_count} cameras"
        else:
            text += "unlabelled crops"
        if run.annotations is not None:
            text += (
                f", {np.isfinite(run.annotations.boundaries[is_trained, 0]).sum()} with boundaries"
            )
        if held_out_count := is_member.sum() - is_trained.sum():
            text += f"; {held_out_count} more are held out"
        print_text(f"{text}.", sys.stderr)
    if run.recipe.sampling.hold_out and HELD_OUT not in training_set.labels:
        print_text(
            f"There is no held-out set: a score needs sampling.hold_out >= {MIN_HELD_OUT_PEOPLE}, "
            f"and {MIN_HELD_OUT_PEOPLE * PEOPLE_PER_HELD_OUT_PERSON} people.",
            sys.stderr,
        )


def _build_report(result: "TrainingResult") -> Report:
    path, step_count = result.checkpoint, result.progress.steps
    minutes = result.progress.seconds / 60
    json_fields: dict[str, object] = {"checkpoint": path, "steps": step_count, "minutes": minutes}
    lines = [f"Wrote {path} after {step_count} steps ({minutes:.1f} minutes)."]
    if result.was_finished:
        lines = [f"This run had already finished, after {step_count} steps. {path} is unchanged."]
    if (score := result.held_out) is not None:
        json_fields["held_out"] = msgspec.to_builtins(score)
        lines.append(
            f"On {score.person_count} held-out people: "
            f"rank-1 {score.rank1:.1f}, mAP {score.map:.1f}."
        )
    if (path.parent / MANIFEST_FILENAME).exists() and not result.was_finished:
        command = format_command("cdpm", "export", path, "--out", path.parent)
        lines.append(f"The directory still serves its last export. Run: {command}")
    return Report(json_fields, "\n".join(lines))


def keep_freed_memory() -> None:
    """Stop glibc from unmapping large tensors, whose page faults slow down each CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)
