"""Find the best matches for crops in a gallery."""

import argparse
import logging
import os
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cdpm.cli.command import (
    Report,
    add_engine_arguments,
    add_view_argument,
    create_embedder,
    format_table,
    parse_positive,
)
from cdpm.cli.contact_sheet import (
    GREEN,
    GREY,
    TILE_HEIGHT,
    TILE_WIDTH,
    Tile,
    check_sheet_path,
    create_frame_tile,
    save_sheet,
)
from cdpm.cli.gallery_options import (
    add_filter_arguments,
    check_cameras_exist,
    format_person,
    format_time,
    read_video_frame,
)
from cdpm.runtime.errors import CdpmError, UnavailableError
from cdpm.runtime.file_embedding import embed_files
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.gallery.records import Entry
from cdpm.runtime.gallery.sources import FrameReader, crop_box, read_source
from cdpm.runtime.gallery.validation import check_threshold, check_time_range
from cdpm.runtime.image_discovery import gather_images
from cdpm.runtime.messages import escape_control_characters, quote_path

type _ScoredEntry = tuple[Entry, float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", nargs="+", type=Path, metavar="IMAGE", help="files or directories"
    )
    parser.add_argument("--gallery", required=True, type=Path, metavar="FILE")
    parser.add_argument(
        "-k", "--top", type=parse_positive(int), default=5, help="matches for each crop"
    )
    parser.add_argument("--threshold", type=float, help="default: the one saved in the gallery")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write a .png, .jpg or .html")
    add_filter_arguments(parser)
    add_engine_arguments(parser)
    add_view_argument(parser)


def run(arguments: argparse.Namespace) -> Report:
    paths = gather_images(arguments.images)
    filters = {name: getattr(arguments, name) for name in ("camera", "since", "before")}
    check_time_range(arguments.since, arguments.before)
    if arguments.threshold is not None:
        check_threshold(arguments.threshold)
    with Gallery(arguments.gallery) as gallery:  # A mistyped path must not become a new gallery.
        check_cameras_exist(gallery, arguments.camera)
        if arguments.out:
            _check_output_path(arguments.out, paths, gallery)
    embedder = create_embedder(arguments)
    batches = embed_files(embedder, paths, arguments.view)
    query_results, text_sections, sheet_rows = [], [], []
    read_frame = lru_cache(4)(read_video_frame)
    with Gallery(arguments.gallery, embedder) as gallery:
        queries = np.concatenate([embeddings for _, embeddings in batches])
        default_threshold, thresholds = arguments.threshold, [arguments.threshold] * len(paths)
        if default_threshold is None and (default_threshold := gallery.threshold) is not None:
            thresholds = gallery.compute_thresholds(queries).tolist()
        match_lists = gallery.search(queries, arguments.top, **filters)
        for path, query_matches, threshold in zip(paths, match_lists, thresholds, strict=True):
            matches = [(gallery.entry(match.id), match.score) for match in query_matches]
            accepted_entries = [
                e for e, score in matches if threshold is not None and score >= threshold
            ]
            query_results.append(_build_result(path, matches, accepted_entries, threshold))
            text_sections.append(_format_matches(path, matches, accepted_entries, threshold))
            if arguments.out:
                tiles = [
                    _create_tiles(gallery, entry, score, entry in accepted_entries, read_frame)
                    for entry, score in matches
                ]
                sheet_rows.append([Tile(path, f"query\n{path.name}"), *chain.from_iterable(tiles)])
    if arguments.out:
        save_sheet(sheet_rows, arguments.out)
        text_sections.append(f"Wrote {quote_path(arguments.out)}.")
    return Report(
        {"threshold": default_threshold, "results": query_results}, "\n\n".join(text_sections)
    )


def _check_output_path(output_path: Path, query_paths: Sequence[Path], gallery: Gallery) -> None:
    check_sheet_path(output_path)
    if not output_path.exists():
        return
    sources = {entry.source for entry in gallery.entries() if entry.source and entry.digest}
    for path in (*query_paths, gallery.path, *map(Path, sources)):
        if os.path.exists(path) and output_path.samefile(path):
            raise CdpmError(
                f"--out {quote_path(output_path)} would overwrite a query, the gallery or one of "
                "its images. Pass another path."
            )


def _build_result(
    path: Path, matches: list[_ScoredEntry], accepted_entries: list[Entry], threshold: float | None
) -> dict[str, Any]:
    return {
        "image": path,
        "label": next((entry.label for entry in accepted_entries if entry.label is not None), None),
        "person_id": accepted_entries[0].person_id if accepted_entries else None,
        "threshold": threshold,
        "matches": [entry.for_json() | {"score": score} for entry, score in matches],
    }


def _format_matches(
    path: Path, matches: list[_ScoredEntry], accepted_entries: list[Entry], threshold: float | None
) -> str:
    heading = quote_path(path)
    if threshold is not None:
        name = format_person(accepted_entries[0]) if accepted_entries else "no match"
        heading += f": {escape_control_characters(name)} (threshold {threshold:.3f})"
    cells = [
        [
            *(f"{score:.3f}", format_person(entry), entry.camera or "", format_time(entry.time)),
            (entry.source or "") + (f", frame {entry.frame}" if entry.frame else ""),
        ]
        for entry, score in matches
    ]
    return f"{heading}\n{format_table(['score', 'label', 'camera', 'time', 'source'], cells)}"


def _create_tiles(
    gallery: Gallery, entry: Entry, score: float, is_accepted: bool, read_frame: FrameReader
) -> list[Tile]:
    """Return the entry's crop, and its whole frame if the source is a video."""
    caption, color = f"{score:.2f}\n{format_person(entry)}", GREEN if is_accepted else GREY
    try:
        pixels = read_source(entry, read_frame)
    except UnavailableError as error:
        logging.getLogger("cdpm").warning(
            "Entry %d is drawn without its frame. %s", entry.id, error
        )
        pixels = str(error)
    crop = None if isinstance(pixels, str) else crop_box(pixels, entry.box)
    if isinstance(pixels, str) or crop is None:
        return [Tile(gallery.get_crop(entry.id), caption, color)]
    tiles = [Tile(Image.fromarray(crop).resize((TILE_WIDTH, TILE_HEIGHT)), caption, color)]
    if entry.frame and entry.box:
        caption = f"{entry.camera or ''} {format_time(entry.time)}".strip()
        caption += f"\n{os.path.basename(entry.source or '')}, frame {entry.frame}"
        tiles.append(create_frame_tile(pixels, entry.box, caption, color))
    return tiles
