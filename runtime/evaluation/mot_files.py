"""Reading detections and tracks in the MOTChallenge text format."""

import math
import re
from pathlib import Path

import numpy as np

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.tables import read_text
from cdpm.runtime.files import StrPath
from cdpm.runtime.messages import quote_path

_REQUIRED_COLUMNS = ("frame", "id", "left", "top", "width", "height")
_OPTIONAL_DEFAULTS = (1.0, -1.0, -1.0)
"""Confidence, class and visibility."""
_CORNER_HEADING = re.compile(r"\b(x_?2|x_?max|(bb_)?right)\b", re.IGNORECASE)


def read_mot_file(path: StrPath, column_count: int = 7) -> np.ndarray:
    """Return (N, `column_count`) rows of frame, id, left, top, width, height and confidence.

    `column_count=9` adds class and visibility. A missing confidence is 1, and a missing class or
    visibility is -1. Title lines above the data, blank lines and `#` comments are skipped.
    """
    rows: list[list[float]] = []
    title_count = 0
    for line_number, line in enumerate(read_text(Path(path).expanduser()).split("\n"), 1):
        if not line.strip(' \t,;"') or line.lstrip().startswith("#"):
            continue
        is_title = not rows and _is_title(line)
        title_count += is_title
        try:
            if is_title and _CORNER_HEADING.search(line):
                raise ValueError("the header names a corner, not a width and height")
            if not is_title:
                rows.append(_parse_row(line, column_count))
        except ValueError as error:
            raise CdpmError(
                f"{quote_path(path)}, line {line_number} is {line[:80]!r}: {error}. Each line must "
                f"start with the numbers {', '.join(_REQUIRED_COLUMNS)}."
            ) from None
    if title_count > 1 and not rows:
        raise CdpmError(f"{quote_path(path)} has no line of numbers. Give a MOT text file.")
    return np.array(rows, np.float64).reshape(-1, column_count)


def _is_title(line: str) -> bool:
    """Return whether `line` has text, and fewer numbers than a row with one invalid cell."""
    number_count = sum(bool(re.fullmatch(r"[-+.e\d]+", cell)) for cell in _split_cells(line))
    return any(map(str.isalpha, line)) and number_count < len(_REQUIRED_COLUMNS) - 1


def _split_cells(line: str) -> list[str]:
    """Split on semicolons, commas or whitespace. Other commas are decimal separators."""
    if ";" in line:
        cells = line.split(";")
    elif len(words := line.split()) >= len(_REQUIRED_COLUMNS) and not re.search(r",\s|\s,", line):
        cells = words
    elif '"' in line:
        cells = re.findall(r'\s*("[^"]*"|[^,]*)\s*(?:,|$)', line)
    else:
        cells = line.split(",")
    return [cell.strip(' \t"').replace(",", ".") for cell in cells]


def _parse_row(line: str, column_count: int) -> list[float]:
    cells, required_count = _split_cells(line), len(_REQUIRED_COLUMNS)
    if len(cells) < required_count:
        raise ValueError(f"it has {len(cells)} columns")
    optional_cells = cells[required_count:column_count] + [""] * len(_OPTIONAL_DEFAULTS)
    values = list(map(float, cells[:required_count])) + [
        float(cell or default)
        for cell, default in zip(optional_cells, _OPTIONAL_DEFAULTS, strict=False)
    ]
    if not all(map(math.isfinite, values)):
        raise ValueError("a value is not finite")
    if values[0] < 0 or values[0] % 1 or values[1] % 1:
        raise ValueError("frame and id must be integers, and frame cannot be negative")
    return values[:column_count]
