"""List, rename, merge, split, export or erase a gallery's people, or back it up.

A PERSON is a label or a person id. Where that is ambiguous, write label:17 or id:17.
"""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from cdpm.cli.command import Report, format_table, print_text
from cdpm.cli.gallery_options import (
    add_filter_arguments,
    check_cameras_exist,
    format_time,
    parse_time,
    read_video_frame,
    select_entries,
)
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.exporting import export_people
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.gallery.people import UnknownPersonError
from cdpm.runtime.gallery.records import Person
from cdpm.runtime.messages import format_command, quote_path
from cdpm.runtime.tracking.records import TrackingResults

type _Action = Callable[[Gallery, argparse.Namespace], Report]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gallery", type=Path, metavar="FILE", help="required by every action")
    parser.set_defaults(action=_list_people, camera=None, since=None, before=None)
    subparsers = parser.add_subparsers(metavar="ACTION")

    def add_action(name: str, action: _Action, *positionals: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=action.__doc__, description=action.__doc__)
        subparser.set_defaults(action=action)
        subparser.add_argument("--gallery", type=Path, metavar="FILE", default=argparse.SUPPRESS)
        for positional in positionals:
            subparser.add_argument(positional, metavar=positional.upper())
        return subparser

    add_filter_arguments(add_action("list", _list_people))
    add_action("rename", _rename_person, "person", "label")
    add_action("merge", _merge_people, "source", "target")
    split_parser = add_action("split", _split_person, "person")
    split_parser.add_argument("--label", help="of the new person")
    split_parser.add_argument(
        "--entries", nargs="+", type=int, metavar="ID", help="only these entries"
    )
    add_filter_arguments(split_parser)
    export_parser = add_action("export", _export_people)
    export_parser.add_argument("people", nargs="*", metavar="PERSON", help="default: everyone")
    export_parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    erase_parser = add_action("erase", _erase_people)
    erase_parser.add_argument("people", nargs="*", metavar="PERSON")
    erase_parser.add_argument("--before", type=parse_time, metavar="TIME", help="all older entries")
    erase_parser.add_argument(
        "--keep-labeled", action="store_true", help="with --before: visitors only"
    )
    erase_parser.add_argument(
        "--outputs",
        action=argparse.BooleanOptionalAction,
        help="also erase the people from what cdpm track wrote (default: ask in a terminal)",
    )
    add_action("backup", _write_backup).add_argument("out", type=Path, metavar="OUT")
    add_action("clear-erased", _clear_erased_digests)


def run(arguments: argparse.Namespace) -> Report:
    if arguments.gallery is None:
        raise CdpmError("--gallery FILE is required. See cdpm gallery --help.")
    with Gallery(arguments.gallery) as gallery:
        check_cameras_exist(gallery, getattr(arguments, "camera", None))
        report: Report = arguments.action(gallery, arguments)
    return report


def _list_people(gallery: Gallery, arguments: argparse.Namespace) -> Report:
    """List the people, or those seen by a camera or in a time range."""
    people = gallery.people()
    if (arguments.camera, arguments.since, arguments.before) != (None, None, None):
        times: dict[int, list[float]] = {person.id: [] for person in people}
        for entry in select_entries(gallery.entries(), arguments):
            times.setdefault(entry.person_id, []).append(entry.time)
        people = [
            Person(person.id, person.label, len(entry_times), min(entry_times), max(entry_times))
            for person in people
            if (entry_times := times[person.id])
        ]
    cells = [
        [
            id_,
            "" if label is None else label,
            entry_count,
            format_time(first_time),
            format_time(last_time),
        ]
        for id_, label, entry_count, first_time, last_time in people
    ]
    table = format_table(["id", "label", "entries", "first seen", "last seen"], cells)
    report_fields = {"person_count": len(people), "people": [person._asdict() for person in people]}
    return Report(report_fields, f"{table}\n{len(people)} people.")


def _rename_person(gallery: Gallery, arguments: argparse.Namespace) -> Report:
    """Set a person's label."""
    person_id = _find_person(gallery, arguments.person)
    gallery.rename_person(person_id, arguments.label)
    label = gallery.get_label(person_id)
    return Report({"person_id": person_id, "label": label}, f"Person {person_id} is {label!r}.")


def _merge_people(gallery: Gallery, arguments: argparse.Namespace) -> Report:
    """Merge the person SOURCE into the person TARGET."""
    source_id, target_id = (_find_person(gallery, p) for p in (arguments.source, arguments.target))
    gallery.merge_people(source_id, target_id)
    report_fields = {
        "person_id": target_id,
        "merged_id": source_id,
        "label": gallery.get_label(target_id),
    }
    return Report(report_fields, f"Merged person {source_id} into person {target_id}.")


def _split_person(gallery: Gallery, arguments: argparse.Namespace) -> Report:
    """Move some of a person's entries to a new person."""
    person_id = _find_person(gallery, arguments.person)
    entries = {entry.id: entry for entry in gallery.entries(person_id)}
    if foreign_ids := set(arguments.entries or ()) - entries.keys():
        raise CdpmError(f"Person {person_id} has no entry {min(foreign_ids)}. Check --entries.")
    candidates = [entries[entry_id] for entry_id in dict.fromkeys(arguments.entries or entries)]
    entry_ids = [entry.id for entry in select_entries(candidates, arguments)]
    if not 0 < len(entry_ids) < len(entries):
        raise CdpmError(
            f"The filters select {len(entry_ids)} of the {len(entries)} entries of person "
            f"{person_id}. "
            "Select some but not all, with --camera, --since, --before or --entries."
        )
    new_id = gallery.split_person(entry_ids, arguments.label)
    text = f"Moved {len(entry_ids)} entries of person {person_id} to the new person {new_id}."
    return Report({"person_id": new_id, "entry_ids": entry_ids}, text)


def _export_people(gallery: Gallery, arguments: argparse.Namespace) -> Report:
    """Write people's entries, embeddings and crops to a new directory."""
    person_ids = dict.fromkeys(_find_person(gallery, person) for person in arguments.people)
    entry_count, image_count = export_people(
        gallery, person_ids or [p.id for p in gallery.people()], arguments.out, read_video_frame
    )
    report_fields = {"out": arguments.out, "entry_count": entry_count, "image_count": image_count}
    text = f"Wrote {entry_count} entries and {image_count} crops to {quote_path(arguments.out)}."
    return Report(report_fields, text)


def _erase_people(gallery: Gallery, arguments: argparse.Namespace) -> Report:
    """Erase people, or the entries before a time."""
    if bool(arguments.people) == (arguments.before is not None):
        raise CdpmError("Pass either PERSON or --before TIME.")
    if not arguments.people:
        if arguments.outputs:
            raise CdpmError("--outputs applies only to a PERSON, not to --before.")
        erased_count = gallery.forget(before=arguments.before, keep_labeled=arguments.keep_labeled)
        return Report({"erased": erased_count}, f"Erased {erased_count} entries.")
    if arguments.keep_labeled:
        raise CdpmError("--keep-labeled applies only to --before.")
    person_ids = {_find_person(gallery, p, bool(arguments.outputs)) for p in arguments.people}
    all_ids = sorted(person_ids.union(*map(gallery.get_merged_ids, person_ids)))
    directories = [
        path for path in gallery.get_output_directories() if _uses_gallery(path, gallery)
    ]
    erases_outputs = arguments.outputs
    if directories and erases_outputs is None and sys.stdin.isatty() and not arguments.json:
        erases_outputs = _confirm_output_erasure(directories)
    # The outputs come first: if that fails, the gallery still knows the label and the merged ids.
    track_count = _erase_from_outputs(directories, all_ids) if erases_outputs and directories else 0
    erased_count = sum(map(gallery.remove_person, person_ids))
    lines = [f"Erased {erased_count} entries of {len(person_ids)} people."]
    if erases_outputs:
        lines.append(f"Erased {track_count} tracks from {len(directories)} output directories.")
    elif directories:
        command = ["cdpm", "gallery", "erase", *(f"id:{person_id}" for person_id in all_ids)]
        command += ["--outputs", "--gallery", str(gallery.path)]
        lines.append(
            f"They may also be in the crops, visits and reports in {_join_paths(directories)}. "
            f"To erase those, run: {format_command(*command)}"
        )
    report_fields = {"erased": erased_count, "person_ids": all_ids, "erased_tracks": track_count}
    return Report(report_fields | {"output_directories": directories}, "\n".join(lines))


def _write_backup(gallery: Gallery, arguments: argparse.Namespace) -> Report:
    """Write a consistent copy of the gallery, even while it is in use."""
    gallery.write_backup(arguments.out)
    return Report({"out": arguments.out}, f"Wrote {quote_path(arguments.out)}.")


def _clear_erased_digests(gallery: Gallery, _: argparse.Namespace) -> Report:
    """Let cdpm index add erased crops again."""
    digest_count = gallery.clear_erased_digests()
    return Report({"cleared": digest_count}, f"Cleared the hashes of {digest_count} erased crops.")


def _find_person(gallery: Gallery, text: str, may_be_erased: bool = False) -> int:
    """Return the id of the person that `text` names. With `may_be_erased`, id:N always passes."""
    id_text = text.removeprefix("id:")
    is_number = id_text.isdecimal() and len(id_text) < 19 and id_text == str(int(id_text))
    if is_number and id_text != text:
        return (
            gallery.resolve_id(int(id_text)) if may_be_erased else gallery.find_person(int(id_text))
        )
    if not (is_number and gallery.has_person(int(text))):
        return gallery.find_person(text.removeprefix("label:"))
    person_id = gallery.find_person(int(text))
    with suppress(UnknownPersonError):
        if (labeled_id := gallery.find_person(text)) != person_id:
            raise CdpmError(
                f"{text} is a person id, and also the label of person {labeled_id}. "
                f"Write id:{text} or label:{text}."
            )
    return person_id


def _uses_gallery(directory: Path, gallery: Gallery) -> bool:
    """Return whether `directory` still has this gallery's person ids: a later run may reuse it."""
    try:
        path = TrackingResults.load(directory).gallery
    except CdpmError as error:
        if directory.exists():
            logging.getLogger("cdpm").warning(
                "Skipping output directory %s: %s", quote_path(directory), error
            )
        return False
    # A path that no longer exists is that of this gallery before it was moved.
    return path is not None and (not os.path.exists(path) or os.path.samefile(path, gallery.path))


def _confirm_output_erasure(directories: Sequence[Path]) -> bool:
    question = f"Also erase them from what cdpm track wrote in {_join_paths(directories)}? [y/N]"
    print_text(question, sys.stderr)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _erase_from_outputs(directories: Sequence[Path], person_ids: Sequence[int]) -> int:
    from cdpm.runtime.tracking.results import erase_person

    return sum(erase_person(path, id_) for path in directories for id_ in person_ids)


def _join_paths(paths: Sequence[Path]) -> str:
    return ", ".join(map(quote_path, paths))
