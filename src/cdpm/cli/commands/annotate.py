"""Convert human-parsing masks into a CSV for cdpm train --boundaries."""

import argparse
import csv
from pathlib import Path

from tqdm import tqdm

from cdpm.cli.command import Report
from cdpm.runtime.files import write_atomically
from cdpm.runtime.image_discovery import gather_images
from cdpm.training.data.annotation import compute_mask_boundaries, read_mask


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "masks", type=Path, metavar="MASKS", help="masks of LIP classes, named after their crops"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="CSV")


def run(arguments: argparse.Namespace) -> Report:
    mask_paths = gather_images([arguments.masks])
    boundaries = [
        compute_mask_boundaries(read_mask(path)) for path in tqdm(mask_paths, leave=False, delay=1)
    ]
    root = arguments.masks if arguments.masks.is_dir() else arguments.masks.parent
    with (
        write_atomically(arguments.out) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["path", "top", "bottom"])
        for path, span in zip(mask_paths, boundaries, strict=True):
            # "./" keeps a spreadsheet from reading a name such as "=1+1.png" as a formula.
            writer.writerow([f"./{path.relative_to(root).as_posix()}", *(span or ("", ""))])
    mask_count, missing_count = len(mask_paths), boundaries.count(None)
    return Report(
        {"out": arguments.out, "masks": mask_count, "part_missing": missing_count},
        f"Wrote {arguments.out}: {mask_count} masks, of which {missing_count} have a part missing.",
    )
