"""Add a directory of crops to a gallery.

A second run adds only what is new. The layout is person/crop.jpg, person/camera/crop.jpg,
person.jpg, or any other that cdpm eval reads.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from cdpm.cli.command import Report, add_engine_arguments, add_view_argument, create_embedder
from cdpm.cli.gallery_options import read_video_frame
from cdpm.runtime.bundle import open_model
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.gallery.indexing import IndexingResult, Listing, index_crops
from cdpm.runtime.gallery.mapping import FORMER_DEFAULT_FINGERPRINTS
from cdpm.runtime.gallery.rebuild import rebuild_gallery
from cdpm.runtime.messages import escape_control_characters, format_command, quote_path

MAX_LABELS_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", type=Path, metavar="DIR", help="crops, or a CSV file")
    parser.add_argument("--gallery", required=True, type=Path, metavar="FILE")
    parser.add_argument("--label", help="one label for every crop")
    parser.add_argument("--relabel", action="store_true", help="replace known crops' labels")
    parser.add_argument("--rebuild", action="store_true", help="embed every entry's image again")
    parser.add_argument(
        "--drop-missing", action="store_true", help="let --rebuild erase entries with no image"
    )
    add_engine_arguments(parser)
    add_view_argument(parser)


def run(arguments: argparse.Namespace) -> Report:
    source = arguments.source
    if arguments.drop_missing and not arguments.rebuild:
        raise CdpmError("--drop-missing applies only to --rebuild. Add --rebuild, or omit it.")
    if source is None and not arguments.rebuild:
        raise CdpmError("DIR is required unless --rebuild is set.")
    if source is None and (arguments.label is not None or arguments.relabel):
        raise CdpmError("--label and --relabel apply only to a DIR of crops. Pass one.")
    listing = None if source is None else Listing(source, arguments.label)
    embedder = create_embedder(arguments)
    rebuild_report = _run_rebuild(arguments, embedder) if arguments.rebuild else Report({}, "")
    if rebuild_report.failure or listing is None:
        return rebuild_report
    with Gallery(arguments.gallery, embedder) as gallery:
        result = index_crops(gallery, embedder, listing, arguments.view, arguments.relabel)
        entry_count = len(gallery)
    lines = map(escape_control_characters, _format_summary(result, entry_count, arguments.gallery))
    text = "\n".join(filter(None, [rebuild_report.text, *lines]))
    return Report(rebuild_report.data | asdict(result) | {"total": entry_count}, text)


def _format_summary(result: IndexingResult, entry_count: int, gallery_path: Path) -> list[str]:
    lines = [f"skipped: {reason}" for reason in result.unreadable.values()]
    if result.erased:
        lines.append(
            f"Skipped {len(result.erased)} crops that were erased from this gallery, such as "
            f"{quote_path(result.erased[0])}. To add them again, first run: "
            + format_command("cdpm", "gallery", "clear-erased", "--gallery", gallery_path)
        )
    if result.duplicates:
        copy_path, original_path = map(quote_path, next(iter(result.duplicates.items())))
        lines.append(
            f"Skipped {len(result.duplicates)} copies of crops that are in the gallery, such as "
            f"{copy_path} of {original_path}. To relabel a crop, move it instead."
        )
    if labels := result.labels:
        omitted_count = len(labels) - MAX_LABELS_SHOWN
        suffix = f", and {omitted_count} more" if omitted_count > 0 else ""
        lines.append(f"Labels: {', '.join(labels[:MAX_LABELS_SHOWN])}{suffix}.")
    lines.append(
        f"Added {result.added} and updated {result.updated}; {result.known} were unchanged, and "
        f"{len(result.unreadable)} unreadable. The gallery has {entry_count} entries."
    )
    return lines


def _run_rebuild(arguments: argparse.Namespace, embedder: Embedder) -> Report:
    with Gallery(arguments.gallery) as gallery:
        had_thresholds, fingerprint = gallery.has_thresholds, gallery.identity
        is_same_model = fingerprint == embedder.identity
        is_default = is_same_model or fingerprint in FORMER_DEFAULT_FINGERPRINTS
        if arguments.model is None and not is_default:
            raise CdpmError(
                f"Gallery {quote_path(gallery.path)} was not created with the default model. "
                "Give --model with its own model or a new one, or --model default to change to the "
                "default."
            )
        mappings = {} if is_same_model else open_model(arguments.model).load_parent_mappings()
        result = rebuild_gallery(
            gallery,
            embedder,
            mapping=mappings.get(fingerprint),
            drop_missing=arguments.drop_missing,
            view=arguments.view,
            read_frame=read_video_frame,
        )
        thresholds_dropped = had_thresholds and not gallery.has_thresholds
    kept_entries, missing_entries = result.kept, result.missing
    report_fields = {
        "rebuilt": result.embedded_count,
        "kept": len(kept_entries),
        "missing": [
            entry.for_json() | {"reason": reason} for entry, reason in missing_entries.items()
        ],
        "thresholds_dropped": thresholds_dropped,
    }
    # Of the kept entries, list only those whose file the user could restore.
    listed_entries = missing_entries or {
        entry: reason for entry, reason in kept_entries.items() if entry.digest
    }
    lines = [
        escape_control_characters(f"entry {entry.id}, {entry.label} ({entry.source}): {reason}")
        for entry, reason in listed_entries.items()
    ]
    if missing_entries and not arguments.drop_missing:
        failure = (
            f"{len(missing_entries)} entries have no source to embed, so nothing was changed. "
            "Restore their files, or pass --drop-missing to erase them."
        )
        return Report(report_fields, "\n".join(lines), failure)
    remainder_text = (
        f"kept {len(kept_entries)} with no source to embed"
        if kept_entries
        else f"erased {len(missing_entries)}"
    )
    lines.append(f"Rebuilt {result.embedded_count} entries, and {remainder_text}.")
    if kept_entries and not is_same_model:
        lines.append("Mapped embeddings are less accurate. Add those people again if you can.")
    if thresholds_dropped:
        lines.append("The old model's thresholds were deleted. Run cdpm threshold again.")
    return Report(report_fields, "\n".join(lines))
