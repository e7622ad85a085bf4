"""Checks of a gallery's arguments, made before anything is written."""

import math
import numbers
import unicodedata
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

import numpy as np

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.records import Label
from cdpm.runtime.preprocess.images import as_array

MAX_CROP_BYTES = 4 << 20


def normalize_embeddings(vectors: Any, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (N, dim) unit rows, and a mask of the rows that are not all zeros."""
    array = as_array(vectors)
    if array.shape == (0,):
        array = np.empty((0, dim), np.float32)
    # The adapters of `cdpm.runtime.trackers` append one non-negative component to each embedding.
    if array.dtype.kind == "f" and array.shape[-1:] == (dim + 1,) and (array[..., -1] >= 0).all():
        array = array[..., :-1]
    if array.dtype.kind != "f" or array.ndim > 2 or array.shape[-1:] != (dim,):
        raise CdpmError(
            f"vectors has dtype {array.dtype} and shape {array.shape}. Pass floats of shape "
            f"(N, {dim}), as this gallery's Embedder returns them."
        )
    rows = array.reshape(-1, dim).astype("<f4", copy=False)
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    if not np.isfinite(norms).all():
        raise CdpmError(f"vectors[{np.isfinite(norms).argmin()}] is not finite. Remove that row.")
    # A mean of unit rows is scaled. A unit row is stored bit for bit.
    divisors = np.where((norms > 0) & (np.abs(norms - 1) > 1e-5), norms, 1)
    return np.ascontiguousarray(rows / divisors[:, None], "<f4"), norms > 0


def broadcast_argument[T](
    values: Any, row_count: int, parameter_name: str, check: Callable[[Any], T]
) -> list[T]:
    """Return one checked value for each row, from one value or from `row_count` values."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if _is_scalar(values):
        return [check(values)] * row_count
    if isinstance(values, set | frozenset):
        raise CdpmError(f"{parameter_name} is a set, which is unordered. Pass a list.")
    checked_values = [check(value) for value in values]
    if len(checked_values) != row_count:
        raise CdpmError(
            f"{parameter_name} has {len(checked_values)} values, but vectors has {row_count} rows. "
            "Pass one value, or one for each row."
        )
    return checked_values


def check_label(label: Any) -> Label:
    if isinstance(label, str) and label:
        return normalize_text(label)
    if isinstance(label, numbers.Integral) and abs(int(label)) < 1 << 63:
        return int(label)
    raise CdpmError(f"label={label!r} must be a non-empty string or an integer.")


def check_optional_label(label: Any) -> Label | None:
    return None if label is None else check_label(label)


def check_id(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) >> 63:
        raise CdpmError(f"id={value!r} must be a non-negative 64-bit integer.")
    return int(value)


def check_ids(ids: Any) -> list[int]:
    """Accept one id or several. A string is never split into digits."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return list(map(check_id, [ids] if _is_scalar(ids) else ids))


def check_camera(camera: Any) -> str | None:
    return None if camera is None else normalize_text(str(camera))


def check_time(time: Any) -> float:
    """Return Unix time in seconds, from a number or a datetime."""
    seconds = time.timestamp() if isinstance(time, datetime) else time
    if not isinstance(seconds, numbers.Real) or not math.isfinite(seconds):
        raise CdpmError(f"time={time!r} must be a datetime, or Unix time in seconds.")
    if not -6e10 < float(seconds) <= 1e11:
        raise CdpmError(f"time={time} is out of range. Pass seconds, not milliseconds.")
    return float(seconds)


def check_time_range(since: Any, before: Any) -> tuple[float, float]:
    start = -math.inf if since is None else check_time(since)
    end = math.inf if before is None else check_time(before)
    if start > end:
        raise CdpmError(f"since={since} is later than before={before}. Swap them.")
    return start, end


def check_frame_number(frame: Any) -> int | None:
    if frame is not None and not (isinstance(frame, numbers.Integral) and 0 < int(frame) < 1 << 63):
        raise CdpmError(f"frame={frame!r:.60} must be the number of a video's frame, from 1.")
    return None if frame is None else int(frame)


def check_crop(crop: Any) -> bytes | None:
    if crop is not None and not (isinstance(crop, bytes) and 0 < len(crop) < MAX_CROP_BYTES):
        raise CdpmError(
            f"crop={crop!r:.60} must be the bytes of an encoded image, such as a JPEG, of less "
            f"than {MAX_CROP_BYTES:,} bytes."
        )
    return crop


def check_match_count(k: Any) -> int:
    if not isinstance(k, numbers.Integral) or int(k) < 1:
        raise CdpmError(f"k={k!r} must be an integer of at least 1.")
    return int(k)


def check_threshold(threshold: Any) -> None:
    if not isinstance(threshold, numbers.Real) or not -1 <= float(threshold) <= 1.01:
        raise CdpmError(f"threshold={threshold!r} must be a cosine from -1 to 1.")


def normalize_text(text: str) -> str:
    """Return the NFC form: macOS decomposes accents in file names, and keyboards do not."""
    try:
        return unicodedata.normalize("NFC", text.encode().decode())
    except UnicodeError as error:
        raise CdpmError(f"{text!r} is not valid Unicode text. Rename it.") from error


def _is_scalar(values: Any) -> bool:
    return isinstance(values, str | bytes) or not isinstance(values, Iterable)
