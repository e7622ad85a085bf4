"""Draw clips from two cameras, track their figures, and write a report."""

import argparse
from pathlib import Path

from cdpm.cli.command import Report
from cdpm.cli.commands import track

EXTRA = "video"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")


def run(arguments: argparse.Namespace) -> Report:
    from cdpm.benchmarks.demo import DEMO_WALKS, write_clip

    clips = [
        write_clip(arguments.out.absolute() / "clips" / f"{camera}.mp4", walks, scene)
        for scene, (camera, walks) in enumerate(DEMO_WALKS.items())
    ]
    detections = [clip.with_suffix(".txt") for clip in clips]
    options = [f"--out={arguments.out}", "--detections", *detections]
    options += ["--start-time", *["2026-01-05T09:00"] * len(clips)]
    parser = argparse.ArgumentParser()
    track.add_arguments(parser)
    return track.run(parser.parse_args(list(map(str, [*clips, *options]))))
