"""Inferring which directory level names the person, and which the camera.

A layout is a tuple of levels, each `{split}`, `{person}`, `{camera}` or `*`. Where the names do
not decide between two layouts, the error offers both as patterns that the user can pass instead.
"""

import re
from collections.abc import Collection
from pathlib import Path

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.image_discovery import SPLIT_DIRECTORIES
from cdpm.runtime.messages import quote_path

PERSON, CAMERA, SPLIT, WILDCARD = LEVELS = ("{person}", "{camera}", "{split}", "*")
TRACKS_FILENAME = "tracks.csv"
"""`cdpm track` writes it beside directories of `camera/track/`."""
Layout = tuple[str, ...]
Directories = tuple[str, ...]
"""The names of the directories between a root and one image."""

_CAMERA_NAME = re.compile(
    r"(?<![a-z])(cam(era)?s?[ab]?|cctv|ipcam|channel|view|(front|back|side)?door|entrance|entry|exit"
    r"|gate|lobby|reception|hall(way)?|corridor|stairs|elevator|aisle|checkout|yard|street|parking"
    r"|garage|office|kitchen|warehouse|front|back|rear|left|right|north|south|east|west)(?![a-z])",
    re.IGNORECASE,
)
_SECOND_LEVEL_NAME = re.compile(r"[a-z]|ch?[ _-]?\d+|\d{4}-\d\d-\d\d.*", re.IGNORECASE)
"""Names that indicate a camera or a session only when they are below another directory."""
_PERSON_NAME = re.compile(r"(person|people|pid|id|identity|subject|p)[ _-]?\d+", re.IGNORECASE)
_WRAPPER_NAME = re.compile(
    r"(?<![a-z])(crops|images|imgs?|photos|pictures|data(set)?|people|persons|export|archive"
    r"|labell?ed|reid)(?![a-z])",
    re.IGNORECASE,
)
_AMBIGUOUS_SPLITS = {"val", "test"}
"""Split names that can also be a person's label."""


def parse_layout_pattern(source: Path) -> tuple[Path, Layout | None]:
    """Split `crops/{camera}/{person}` into its root and its layout. A plain path has no layout."""
    start = next((index for index, part in enumerate(source.parts) if part in LEVELS), None)
    if start is None or source.exists():
        return source, None
    layout = source.parts[start:]
    if layout.count(PERSON) != 1 or not set(layout) <= set(LEVELS):
        raise CdpmError(
            f"The pattern {quote_path(source)} is invalid. After the directory, give {PERSON} "
            f"once, and {CAMERA}, {SPLIT} or {WILDCARD} for each other level."
        )
    return Path(*source.parts[:start]), layout


def find_split_directories(root: Path, tree: Collection[Directories], is_dataset: bool) -> set[str]:
    """Return the lowercase names of the first-level directories that are splits, not people."""
    first_level_names = {directories[0].lower() for directories in tree if directories}
    nested_names = {directories[0].lower() for directories in tree if directories[1:]}
    splits = first_level_names & SPLIT_DIRECTORIES.keys()
    if splits != first_level_names:
        return splits - (
            _AMBIGUOUS_SPLITS - (nested_names if is_dataset or "train" in splits else set())
        )
    if len(splits) == 1 and splits <= _AMBIGUOUS_SPLITS and not is_dataset:
        if nested_names:
            raise _create_wrapper_error(root / next(filter(None, tree))[0])
        return set()
    return splits


def is_wrapper_directory(directory: Path, tree: Collection[Directories], is_dataset: bool) -> bool:
    """Return whether its parent's only subdirectory contains the data, or is itself one label.

    `tree` is relative to `directory`. A data set needs several people; an index does not.
    """
    child_names = {directories[0] for directories in tree if directories}
    if (directory.parent / TRACKS_FILENAME).exists():
        return False
    if (
        _WRAPPER_NAME.search(directory.name)
        or (child_names and directory.name in (directory.resolve().parent.name, *child_names))
        or {name.lower() for name in child_names} & (SPLIT_DIRECTORIES.keys() - _AMBIGUOUS_SPLITS)
    ):
        return True
    if not child_names or _are_cameras([directory.name]):
        return False
    has_third_level = any(directories[1:] for directories in tree)
    if _are_second_level_names(child_names):
        if not has_third_level:
            return False
    elif has_third_level or all(map(_PERSON_NAME.fullmatch, child_names)):
        return True
    if is_dataset or len(child_names) == 1:
        return is_dataset
    raise _create_wrapper_error(directory)


def infer_layout(root: Path, tree: Collection[Directories]) -> Layout:
    """Return `{person}/{camera}` or `{camera}/{person}`, for a `tree` without split levels."""
    first_level_names = {directories[0] for directories in tree if directories}
    second_level_names = {directories[1] for directories in tree if directories[1:]}
    if not first_level_names or all(map(_PERSON_NAME.fullmatch, first_level_names)):
        return PERSON, CAMERA
    starts_with_cameras = _are_cameras(first_level_names)
    if starts_with_cameras and not second_level_names:
        raise CdpmError(
            f"The directories in {quote_path(root)}, such as {min(first_level_names)!r}, are "
            "named like cameras. Sort the crops into one directory for each person; or, if these "
            f"are people, give {quote_path(root / PERSON)}."
        )
    if second_level_names and all(map(_PERSON_NAME.fullmatch, second_level_names)):
        return CAMERA, PERSON
    has_tracks = (root / TRACKS_FILENAME).exists()
    if starts_with_cameras:
        # Numbers below a camera may be its own track ids, which mean nothing in another camera.
        has_numbers = any(re.search(r"\d", name) for name in second_level_names)
        if not (has_numbers or has_tracks or _are_cameras(second_level_names)):
            return CAMERA, PERSON
    elif not (has_tracks and second_level_names) and (
        len(second_level_names) <= len(first_level_names)
        or _are_second_level_names(second_level_names)
    ):
        return PERSON, CAMERA
    example_path = Path(*min(directories[:2] for directories in tree if directories[1:]))
    raise CdpmError(
        f"Cannot infer which level of {quote_path(example_path)} is the person. Give "
        f"{quote_path(root / PERSON / CAMERA)} or {quote_path(root / CAMERA / PERSON)}. "
        "A tracker's ids are not people: use those directories with cdpm adapt."
    )


def _are_cameras(names: Collection[str]) -> bool:
    return 2 * sum(bool(_CAMERA_NAME.search(name)) for name in names) > len(names)


def _are_second_level_names(names: Collection[str]) -> bool:
    matches = [_CAMERA_NAME.search(name) or _SECOND_LEVEL_NAME.fullmatch(name) for name in names]
    return 2 * sum(map(bool, matches)) >= len(names)


def _create_wrapper_error(directory: Path) -> CdpmError:
    return CdpmError(
        f"{quote_path(directory)} may be one person's directory, or contain one for each person. "
        "If it contains people, give that directory itself. If it is one person, give --label."
    )
