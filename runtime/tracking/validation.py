"""Checks of the arguments of `ReIdentifier`."""

import math
import numbers
from collections import Counter
from collections.abc import Hashable, Iterable
from datetime import timedelta
from typing import Any

from cdpm.runtime.errors import CdpmError

MAX_BOXES_PER_FRAME = 2000


def check_options(embedder: Any, gallery: Any, visitor_ttl: Any) -> float | None:
    """Validate the constructor's arguments, and return `visitor_ttl` in seconds."""
    if not hasattr(embedder, "embed_boxes"):
        raise CdpmError(f"embedder={embedder!r} must be an Embedder, such as Embedder().")
    if gallery is not None and getattr(gallery, "identity", None) != embedder.identity:
        raise CdpmError(
            f"gallery={gallery!r} must be a Gallery of this embedder's model: "
            "pass Gallery(path, embedder)."
        )
    if visitor_ttl is None:
        return None
    seconds = visitor_ttl.total_seconds() if isinstance(visitor_ttl, timedelta) else visitor_ttl
    if not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise CdpmError(f"visitor_ttl={visitor_ttl!r} must be positive seconds or a timedelta.")
    return float(seconds)


def parse_track_ids(track_ids: Any, box_count: int) -> list[Hashable]:
    """Return one key for each box, or `None` where the box is untracked."""
    if box_count > MAX_BOXES_PER_FRAME:
        raise CdpmError(
            f"boxes has {box_count:,} rows, above the limit of {MAX_BOXES_PER_FRAME:,} per frame. "
            "Pass the tracker's output, not the detector's raw candidates."
        )
    if track_ids is None:  # What supervision and Ultralytics report before any track is confirmed.
        return [None] * box_count
    values = track_ids.tolist() if hasattr(track_ids, "tolist") else track_ids
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise CdpmError(f"track_ids={track_ids!r} must be a sequence with one id for each box.")
    keys = [_parse_track_id(value) for value in values]
    if len(keys) != box_count:
        raise CdpmError(
            f"track_ids has {len(keys)} ids, but boxes has {box_count} rows. Pass one id per box."
        )
    for key, count in Counter(keys).items():
        if count > 1 and key is not None:
            raise CdpmError(
                f"track_ids has the id {key!r} {count} times in one frame. Pass the tracker's ids, "
                "not class ids, with -1 for an untracked box."
            )
    return keys


def _parse_track_id(value: Any) -> Hashable:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int | float):
        if value < 0 or math.isnan(value):
            return None
        if value % 1 == 0:
            return int(value)
    raise CdpmError(f"track_ids has the value {value!r}. Each id must be an integer or a string.")
