"""Reading the labels of crops from a CSV table."""

import logging
from collections import defaultdict
from pathlib import Path

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.labels import is_junk, normalize_label
from cdpm.runtime.evaluation.samples import Sample
from cdpm.runtime.evaluation.tables import (
    MissingHeaderError,
    create_file_matcher,
    read_table,
    read_text,
    resolve_table_path,
)
from cdpm.runtime.image_discovery import IMAGE_NAME_PATTERN, ROLES, SPLIT_DIRECTORIES
from cdpm.runtime.messages import quote_path

log = logging.getLogger("cdpm")
_REQUIRED_COLUMNS = ("path", "person")


def find_label_table(directory: Path, image_count: int) -> Path | None:
    """Return the CSV file that labels the `image_count` crops below `directory`, if any."""
    tables = [
        path
        for path in sorted(directory.glob("[!.]*.[ct]sv", case_sensitive=False))
        if path.is_file() and _is_label_table(path, image_count)
    ]
    if len(tables) > 1:
        raise CdpmError(
            f"{quote_path(directory)} has two label tables, {quote_path(tables[0].name)} and "
            f"{quote_path(tables[1].name)}. Give one of them in place of the directory."
        )
    return tables[0] if tables else None


def _is_label_table(path: Path, image_count: int) -> bool:
    named_count = len(IMAGE_NAME_PATTERN.findall(read_text(path)))
    if named_count == 0:
        return False
    lists_most_crops = named_count > image_count // 2
    if _has_columns(path, *_REQUIRED_COLUMNS):
        # Notes on a few crops may have a column `name` or `label`.
        if lists_most_crops or not any(_has_columns(path, "path", c) for c in ("name", "label")):
            return True
        log.warning(
            "Ignoring %s, which lists at most half of the crops. To use it, pass its path.", path
        )
    elif lists_most_crops and named_count > 1 and not _has_columns(path, "path", "top", "bottom"):
        raise CdpmError(
            f"{quote_path(path)} lists most of the crops, but has no header line with the columns "
            "path and person. Add or rename them; or, if it has no labels, move it elsewhere."
        )
    return False


def _has_columns(path: Path, *columns: str) -> bool:
    try:
        read_table(path, columns)
    except MissingHeaderError:
        return False
    return True


def read_label_table(table: Path) -> dict[str, list[Sample]]:
    """Return the table's samples by role. The role is empty where the table has no split."""
    rows = read_table(table, _REQUIRED_COLUMNS, ("camera", "split"))
    if not rows:
        raise CdpmError(f"{quote_path(table)} lists no crops below its header.")
    has_cameras = any(row["camera"] for _, row in rows)
    match_file, table_name = create_file_matcher(), quote_path(table)
    samples_by_role: dict[str, dict[Sample, None]] = defaultdict(dict)
    samples_by_path: dict[Path, Sample] = {}
    for line_number, row in rows:
        location = f"{table_name}, line {line_number}"
        if not row["person"]:
            raise CdpmError(
                f"{location}: the person is missing. Fill it in, or give -1 to skip it."
            )
        typed_path = resolve_table_path(table, row["path"])
        path = match_file(typed_path)
        if path is None or not path.is_file():
            raise CdpmError(
                f"{location}: no image {quote_path(typed_path)}. Paths are relative to the "
                "table's directory."
            )
        role = SPLIT_DIRECTORIES.get(row["split"].lower(), "")
        if row["split"] and not role:
            raise CdpmError(f"{location}: split is {row['split']!r}. Give {', '.join(ROLES)}.")
        sample = Sample(path, normalize_label(row["person"]), normalize_label(row["camera"]))
        if has_cameras and not sample.camera and not is_junk(sample):
            raise CdpmError(
                f"{location}: the camera is blank, but other rows have one. Fill it in, or remove "
                "the camera column."
            )
        if samples_by_path.setdefault(path, sample) != sample:
            raise CdpmError(f"{location}: {row['path']!r} has other labels in an earlier row.")
        samples_by_role[role][sample] = None
    return {role: list(samples) for role, samples in samples_by_role.items()}
