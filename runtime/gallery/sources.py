"""An entry's source: recording its path and digest, and reading its pixels again."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cdpm.runtime.errors import CdpmError, UnavailableError
from cdpm.runtime.files import StrPath, compute_sha256
from cdpm.runtime.gallery.records import Entry
from cdpm.runtime.image_discovery import IMAGE_SUFFIXES
from cdpm.runtime.preprocess.boxes import clip_boxes
from cdpm.runtime.preprocess.images import load_image
from cdpm.runtime.preprocess.private_pillow import MAX_PIXELS

type FrameReader = Callable[[Path, int], np.ndarray]
"""Returns the RGB pixels of a video's frame, by its number from 1."""

_VIDEO_DIGEST_BYTES = 64 << 10
"""Only the start of a video is hashed: the file is large, and may still be growing."""


def compute_digest(path: StrPath, is_video: bool = False) -> bytes:
    if not is_video:
        return bytes.fromhex(compute_sha256(path))[:16]
    with open(path, "rb") as file:
        return hashlib.sha256(file.read(_VIDEO_DIGEST_BYTES)).digest()[:16]


def check_source(source: Any) -> str | None:
    if source is not None and not isinstance(source, str | os.PathLike):
        raise CdpmError(f"source={source!r} must be a path or a string.")
    return None if source is None else os.fsdecode(source)


def resolve_source(source: str | None, is_video: bool) -> tuple[str | None, bytes | None]:
    """Return a file's absolute path and digest, or any other `source` unchanged with `None`."""
    path = os.path.expanduser(source or "")
    if os.path.isfile(path) and (is_video or os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES):
        with suppress(OSError):
            return os.path.abspath(path), compute_digest(path, is_video)
    return source, None


def check_boxes(boxes: Any, row_count: int) -> list[Any]:
    """Return a tuple of corners for each row, or `None`s for `None` or `"whole"`."""
    if boxes is None or (isinstance(boxes, str) and boxes == "whole"):
        return [None] * row_count
    corners = clip_boxes(boxes, MAX_PIXELS, MAX_PIXELS).tolist()
    if len(corners) != row_count:
        raise CdpmError(
            f"box has {len(corners)} rows, but vectors has {row_count}. Pass one box for each row."
        )
    return list(map(tuple, corners))


def find_source_problem(entry: Entry) -> str | None:
    """Return why the entry's source is not the file that it was added with, or `None` if it is."""
    if entry.source is None or entry.digest is None:
        return "it was added without an image file"
    try:
        digest = compute_digest(entry.source, is_video=entry.frame is not None)
    except FileNotFoundError:
        return "its file does not exist"
    except OSError:
        return "its file cannot be read"
    # An overwritten file may show another person.
    return None if digest == entry.digest else "its file has changed"


def read_source(entry: Entry, read_frame: FrameReader | None = None) -> np.ndarray | str:
    """Return the RGB pixels of the entry's image file or video frame, or why there are none."""
    if problem := find_source_problem(entry):
        return problem
    path = Path(entry.source or "")
    try:
        if entry.frame is None:
            return load_image(path)[0]
        return "its source is a video" if read_frame is None else read_frame(path, entry.frame)
    except UnavailableError:
        raise
    except CdpmError:
        return "its file cannot be read"


def crop_box(pixels: np.ndarray, box: tuple[int, int, int, int] | None) -> np.ndarray | None:
    """Return the pixels inside `box`, all of them if it is `None`, or `None` if there are none."""
    crop = pixels if box is None else pixels[box[1] : box[3], box[0] : box[2]]
    return crop if crop.size else None


def looks_like_frame(entries: list[Entry], pixels: np.ndarray) -> bool:
    """Return whether the source that `entries` share shows more than one person's crop."""
    has_several_people = len({entry.person_id for entry in entries}) > 1
    is_landscape = pixels.shape[0] < pixels.shape[1]
    return has_several_people or is_landscape or any(e.box or e.frame for e in entries)
