"""Writing what a gallery stores about some people as ordinary files."""

import csv
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from PIL import Image

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.gallery.records import Entry
from cdpm.runtime.gallery.sources import FrameReader, crop_box, read_source
from cdpm.runtime.messages import escape_control_characters, quote_path
from cdpm.runtime.preprocess.images import load_image

_COLUMNS = "entry_id", "person_id", "label", "camera", "time", "source", "frame", "box", "image"
_EPOCH = datetime.fromtimestamp(0, UTC)


def export_people(
    gallery: Gallery,
    person_ids: Iterable[int],
    directory: Path,
    read_frame: FrameReader | None = None,
) -> tuple[int, int]:
    """Write `entries.csv`, `embeddings.npy` in the same order, and `<person id>/<entry id>.png`.

    Return the numbers of entries and of images.
    """
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise CdpmError(f"{quote_path(directory)} is not empty. Pass a new or empty directory.")
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o700)
    entries = [entry for person_id in person_ids for entry in gallery.entries(person_id)]
    row_indices = {entry.id: index for index, entry in enumerate(entries)}
    embeddings = np.zeros((len(entries), gallery.dim), np.float32)
    for person_id in {entry.person_id for entry in entries}:
        for entry_id, embedding in zip(*gallery.get_person_vectors(person_id), strict=True):
            if entry_id in row_indices:
                embeddings[row_indices[entry_id]] = embedding
    np.save(directory / "embeddings.npy", embeddings)
    image_count = 0
    # The byte-order mark makes Excel read the file as UTF-8.
    with open(directory / "entries.csv", "w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for entry in entries:
            image_name = _save_image(gallery, entry, directory, read_frame)
            image_count += image_name is not None
            time = (_EPOCH + timedelta(seconds=entry.time)).isoformat()
            box = entry.box and " ".join(map(str, entry.box))
            cells = entry.label, entry.camera, time, entry.source, entry.frame, box, image_name
            writer.writerow([entry.id, entry.person_id, *map(_escape_cell, cells)])
    return len(entries), image_count


def _save_image(
    gallery: Gallery, entry: Entry, directory: Path, read_frame: FrameReader | None
) -> str | None:
    if crop_bytes := gallery.get_crop(entry.id):
        try:
            crop = load_image(crop_bytes)[0]
        except CdpmError:
            return None
    else:
        pixels = read_source(entry, read_frame)
        if isinstance(pixels, str) or (box_pixels := crop_box(pixels, entry.box)) is None:
            return None
        crop = box_pixels
    relative_path = f"{entry.person_id}/{entry.id}.png"
    (directory / relative_path).parent.mkdir(exist_ok=True)
    Image.fromarray(crop).save(directory / relative_path, compress_level=1)
    return relative_path


def _escape_cell(value: object) -> object:
    """Prefix text that a spreadsheet would run as a formula with an apostrophe."""
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
