"""Detecting whole video frames where crops of single people are expected."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.samples import select_evenly_spaced_indices
from cdpm.runtime.messages import quote_path
from cdpm.runtime.preprocess.images import load_image

MAX_DIRECTORIES = 500
IMAGES_PER_DIRECTORY = 3
MIN_FRAME_WIDTH = 320
MIN_FRAME_ASPECT_RATIO = 1.2
"""CIF, at 352x288, is the least wide of the common video formats."""
PORTRAIT_VIDEO_SIZES = {(1280, 720), (1920, 1080), (3840, 2160)}


def check_images_are_crops(paths: Iterable[Path]) -> None:
    """Raise if every image that is sampled from one directory has the shape of a video frame."""
    paths_by_directory = defaultdict(list)
    for path in paths:
        paths_by_directory[path.parent].append(path)
    groups = list(paths_by_directory.values())
    for group in (groups[i] for i in select_evenly_spaced_indices(len(groups), MAX_DIRECTORIES)):
        indices = select_evenly_spaced_indices(len(group), IMAGES_PER_DIRECTORY)
        if all(_is_frame(group[index]) for index in indices):
            height, width = load_image(group[0])[0].shape[:2]
            raise CdpmError(
                f"{quote_path(group[0].parent)} has whole frames, not crops of one person: "
                f"{quote_path(group[0].name)} is {width}x{height}. Crop the people first, or use "
                "cdpm track. If these are crops, give the directory as a pattern: DIR/{person}."
            )


def _is_frame(path: Path) -> bool:
    try:
        height, width = load_image(path)[0].shape[:2]
    except CdpmError:  # The command that embeds the file reports it.
        return False
    is_landscape = width >= max(MIN_FRAME_WIDTH, MIN_FRAME_ASPECT_RATIO * height)
    return is_landscape or (height, width) in PORTRAIT_VIDEO_SIZES
