"""Reading CSV files as users type them and spreadsheets save them."""

import csv
import io
import logging
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import chardet

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.image_discovery import IMAGE_NAME_PATTERN
from cdpm.runtime.messages import quote_path

log = logging.getLogger("cdpm")
# With other code pages as candidates, a table with few accents is often mistaken for one of them.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")
_DELIMITERS = ",;\t|"
_COLUMN_ALIASES = {
    "path": ("file filename image filepath imagepath imagename imagefile img crop",),
    "person": ("personid identity pid", "personname fullname name label subject"),
    "camera": ("cameraid cam camid cameraname",),
    "split": ("set subset role",),
    "top": ("upper",),
    "bottom": ("lower",),
}
"""Other headings of each column. A later group applies only if no earlier one is present."""

Row = tuple[int, dict[str, str]]
"""A line number, and its cells by column name."""


class MissingHeaderError(CdpmError):
    """No line of the file names every required column."""


def read_text(path: Path) -> str:
    """Return the file's text in its detected encoding, with every line ending as a line feed."""
    try:
        file_bytes = path.read_bytes()
    except OSError as error:
        raise CdpmError(f"Cannot read {quote_path(path)}: {error.strerror}.") from error
    detection = chardet.detect(
        file_bytes, max_bytes=len(file_bytes) + 1, include_encodings=_ENCODINGS
    )
    return io.TextIOWrapper(
        io.BytesIO(file_bytes), detection["encoding"] or "utf-8", "replace"
    ).read()


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """Return the rows below the header: the first line that names every `required` column."""
    text, columns = read_text(path) + "\n", (*required, *optional)
    for delimiter in _DELIMITERS:
        records = _iterate_records(text, delimiter)
        for _, header in records:
            if all(_find_columns(header, name) for name in required):
                return _read_rows(path, header, records, _map_columns(path, header, columns))
    raise MissingHeaderError(
        f"{quote_path(path)} has no header line with the columns {', '.join(required)}. Add one."
    )


def _iterate_records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line number and its cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error:  # An unclosed quote made a cell exceed csv.field_size_limit().
        yield line_number, ['"']


def _find_columns(header: Sequence[str], name: str) -> list[int]:
    key, *headings = ("".join(filter(str.isalnum, text.lower())) for text in (name, *header))
    for aliases in _COLUMN_ALIASES.get(name, ("",)):
        accepted_headings = {key, *aliases.split()}
        if indices := [
            index for index, heading in enumerate(headings) if heading in accepted_headings
        ]:
            return indices
    return []


def _map_columns(path: Path, header: list[str], columns: Sequence[str]) -> dict[str, int | None]:
    """Return the index of each of `columns` in `header`, or `None` if it is absent."""
    indices: dict[str, int | None] = {}
    for name in columns:
        candidates = _find_columns(header, name)
        if len(candidates) > 1:
            headings = " and ".join(repr(header[index]) for index in candidates)
            raise CdpmError(
                f"{quote_path(path)} has two columns for {name}: {headings}. Remove or rename one."
            )
        indices[name] = candidates[0] if candidates else None
    unused_headings = [
        cell for index, cell in enumerate(header) if cell and index not in indices.values()
    ]
    if unused_headings and (
        absent_columns := [name for name, index in indices.items() if index is None]
    ):
        log.warning(
            "%s has no %s column; %s is not read.",
            path,
            " or ".join(absent_columns),
            ", ".join(unused_headings),
        )
    return indices


def _read_rows(
    path: Path,
    header: list[str],
    records: Iterator[tuple[int, list[str]]],
    column_indices: dict[str, int | None],
) -> list[Row]:
    rows = []
    for line_number, cells in records:
        row = {
            name: "" if index is None or index >= len(cells) else cells[index]
            for name, index in column_indices.items()
        }
        # A comment may span lines, but one that names an image is an unclosed quote.
        if (
            cells == ['"']
            or any("\n" in cell or cell.count('"') % 2 for cell in row.values())
            or any(IMAGE_NAME_PATTERN.search(cell.partition("\n")[2]) for cell in cells)
        ):
            raise CdpmError(
                f'{quote_path(path)}, line {line_number}: a cell has an unmatched quote (") or a '
                "line break. Remove it."
            )
        if "".join(cells[len(header) :]).strip():
            raise CdpmError(
                f"{quote_path(path)}, line {line_number}: more cells than the {len(header)} "
                "columns. Quote cells that contain the delimiter."
            )
        if "".join(cells).strip() and cells != header:
            rows.append((line_number, {name: cell.strip() for name, cell in row.items()}))
    return rows


def resolve_table_path(table: Path, cell: str) -> Path:
    """Return the path that `cell` names, relative to `table` and with either kind of slash."""
    return table.parent / cell.replace("\\", "/")


def create_file_matcher() -> Callable[[Path], Path | None]:
    """Return a function that finds a typed path on disk, whatever its Unicode form and case.

    macOS stores names decomposed (NFD), and both it and Windows ignore case. A name that matches
    several directory entries matches none.
    """

    def compute_key(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    @cache
    def index_directory(directory: Path) -> dict[str, Path | None]:
        entries: dict[str, Path | None] = {}
        for name in os.listdir(directory) if os.access(directory, os.R_OK) else ():
            key = compute_key(name)
            entries[key] = None if key in entries else directory / name
        return entries

    def match_file(path: Path) -> Path | None:
        if os.path.exists(path):
            return path
        parent = match_file(path.parent) if path.parent != path else None
        if parent is None or not parent.is_dir():
            return None
        return index_directory(parent).get(compute_key(path.name))

    return match_file


def parse_fraction(text: str) -> float:
    """Parse 0.25, 0,25 or 25%. A fraction is below 2, so a comma is a decimal separator."""
    return float(text.replace(",", ".").removesuffix("%")) / (100 if text.endswith("%") else 1)
