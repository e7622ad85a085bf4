"""Adding a directory of crops to a gallery, so that a second run adds only what is new."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.crop_listing import STEM_ROLE, get_source_root, list_crops
from cdpm.runtime.evaluation.labels import check_label_spellings
from cdpm.runtime.file_embedding import embed_files
from cdpm.runtime.gallery.file_changes import FileChanges
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.gallery.path_labels import (
    ListedCrop,
    find_named_directory,
    get_retained_camera,
    keeps_label,
)
from cdpm.runtime.gallery.records import Entry, Label
from cdpm.runtime.gallery.sources import compute_digest, find_source_problem
from cdpm.runtime.gallery.validation import check_camera, check_label, normalize_embeddings
from cdpm.runtime.messages import quote_path


@dataclass
class IndexingResult:
    """The field names are the keys of `cdpm index --json`."""

    added: int = 0
    updated: int = 0
    """Files that were overwritten, moved, copied or relabelled. Each replaces its old entry."""
    known: int = 0
    labels: list[str] = field(default_factory=list)
    """Of the files that were added or updated."""
    unreadable: dict[str, str] = field(default_factory=dict)
    erased: list[str] = field(default_factory=list)
    """Files that were skipped because an entry with the same contents was erased."""
    duplicates: dict[str, str] = field(default_factory=dict)
    """Files that were skipped because they are copies, each with its original's source."""


class Listing:
    """The labelled crops of a source. Create it first, so that a wrong path creates no gallery."""

    def __init__(self, source: Path, label: str | None = None) -> None:
        if label is not None:
            check_label(label.strip())
        self.unreadable: dict[Path, CdpmError] = {}
        root = get_source_root(source)
        pattern_parts = source.expanduser().parts[len(root.parts) :]
        # A missing path stays as it was typed, for the error message.
        self.source = Path(os.path.realpath(root), *pattern_parts) if root.exists() else source
        listing = list_crops(self.source, label, self.unreadable.__setitem__)
        stem_paths = {sample.path for sample in listing.samples_by_role.get(STEM_ROLE, ())}
        self.crops = {
            os.path.abspath(sample.path): ListedCrop(
                Path(os.path.abspath(sample.path)),
                sample.person,
                sample.camera or None,
                "filename" if sample.path in stem_paths else listing.label_source,
                is_stem=sample.path in stem_paths,
            )
            for sample in listing.samples
        }


def index_crops(
    gallery: Gallery,
    embedder: Embedder,
    listing: Listing,
    view: str | None = None,
    relabel: bool = False,
) -> IndexingResult:
    """Add the new crops of `listing`, and replace the entries of those that changed or moved."""
    result = IndexingResult(unreadable={str(p): str(e) for p, e in listing.unreadable.items()})
    digests, times = {}, {}
    for path in listing.crops:
        try:
            times[path], digests[path] = os.stat(path).st_mtime, compute_digest(path)
        except OSError as error:
            result.unreadable[path] = f"Cannot read {quote_path(path)}: {error.strerror}."
    stored_entries = list(gallery.entries())
    planner = _Planner(stored_entries, digests, gallery.get_erased_digests(), relabel, result)
    planned_entries = {
        path: entry._replace(camera=entry.camera or check_camera(view), time=times[path])
        for path in digests
        if (entry := planner.plan_entry(listing.crops[path], digests[path]))
    }
    get_replaced_ids = planner.changes.get_replaced_ids
    replaced_ids = {entry_id for path in planned_entries for entry_id in get_replaced_ids(path)}
    check_label_spellings(
        (str(entry.label) for entry in planned_entries.values() if not entry.person_id),
        "person",
        listing.source,
        known_labels={str(e.label) for e in stored_entries if e.label and e.id not in replaced_ids},
    )
    paths_by_view: dict[str | None, list[Path]] = defaultdict(list)
    # Entries that stay with their person come first, before a replacement can erase that person.
    for path in sorted(planned_entries, key=lambda path: not planned_entries[path].person_id):
        paths_by_view[planned_entries[path].camera if embedder.views else view].append(Path(path))

    def record_unreadable(path: Path, error: CdpmError) -> None:
        result.unreadable[str(path)] = str(error)

    labels: set[str] = set()
    for batch_view, paths in paths_by_view.items():
        for batch_paths, raw_embeddings in embed_files(
            embedder, paths, batch_view, record_unreadable
        ):
            embeddings, valid_mask = normalize_embeddings(raw_embeddings, gallery.dim)
            entries = []
            for file, is_valid in zip(batch_paths, valid_mask, strict=True):
                if is_valid:
                    entries.append(planned_entries[str(file)])
                else:
                    record_unreadable(file, CdpmError(f"{quote_path(file)} has no content."))
            replaced_id_groups = [ids for e in entries if (ids := get_replaced_ids(e.source or ""))]
            gallery.add_entries(
                embeddings[valid_mask], entries, [i for ids in replaced_id_groups for i in ids]
            )
            labels.update(str(entry.label) for entry in entries if entry.label is not None)
            result.updated += len(replaced_id_groups)
            result.added += len(entries) - len(replaced_id_groups)
    result.labels = sorted(labels)
    return result


class _Planner:
    """Decides, for each listed file, whether it needs a new entry and of which person."""

    def __init__(
        self,
        entries: list[Entry],
        digests: dict[str, bytes],
        erased_digests: set[bytes],
        relabel: bool,
        result: IndexingResult,
    ) -> None:
        self.changes = FileChanges(entries, digests)
        self._erased_digests, self._relabel, self._result = erased_digests, relabel, result
        self._labels = {
            str(entry.label): entry.label for entry in entries if entry.label is not None
        }
        self._owners: dict[Path, dict[int, Entry]] = defaultdict(dict)
        """For the directory of each person who was renamed or merged, an entry by person id."""
        for entry in entries:
            if entry.label_origin == "directory" and entry.inferred_label not in self._labels:
                directory = find_named_directory(
                    Path(entry.source or ""), entry.inferred_label or ""
                )
                self._owners[directory][entry.person_id] = entry

    def plan_entry(self, crop: ListedCrop, digest: bytes) -> Entry | None:
        """Return the entry to add for `crop`, or record in the result why it needs none."""
        path, changes, result = str(crop.path), self.changes, self._result
        previous_entries = changes.unchanged.get(path) or changes.relocated.get(path)
        if not previous_entries and digest in self._erased_digests:
            result.erased.append(path)
            return None
        if path in changes.duplicates:
            result.duplicates[path] = changes.duplicates[path].source or ""
            return None
        entry = self._create_entry(crop, digest)
        # A program may overwrite one file with each new person, so its label does not carry over.
        previous_entries = previous_entries or [
            e for e in changes.overwritten.get(path, ()) if e.label_origin != "program"
        ]
        if not previous_entries:
            return entry
        previous_entry = next(
            (candidate for candidate in previous_entries if str(candidate.label) == crop.label),
            previous_entries[0],
        )
        is_forced = self._relabel or crop.label_origin == "option"
        is_same_person = str(previous_entry.label) == crop.label or (
            not is_forced and keeps_label(previous_entry, crop, changes)
        )
        is_assigned = crop.label_origin == "option" and previous_entry.inferred_label is not None
        if is_same_person and path in changes.unchanged and not is_assigned:
            result.known += 1
            return None
        is_copy = path in changes.relocated and find_source_problem(previous_entry) is None
        if is_copy and not (is_same_person or is_forced):
            result.duplicates[path] = previous_entry.source or ""
            return None
        if is_same_person and not is_assigned:
            entry = entry._replace(
                label_origin=previous_entry.label_origin,
                inferred_label=previous_entry.inferred_label,
            )
        if is_same_person:
            entry = entry._replace(label=previous_entry.label, person_id=previous_entry.person_id)
        return entry._replace(
            camera=crop.camera or get_retained_camera(previous_entry, crop.path, is_same_person)
        )

    def _create_entry(self, crop: ListedCrop, digest: bytes) -> Entry:
        label: Label | None = self._labels.get(crop.label, crop.label)
        person_id = 0
        if self._owners and crop.label_origin == "directory" and not self._relabel:
            owners = self._owners.get(find_named_directory(crop.path, crop.label), {})
            if len(owners) == 1:
                ((person_id, owner),) = owners.items()
                label = owner.label
        return Entry(
            id=0,
            label=label,
            camera=crop.camera,
            time=0.0,
            source=str(crop.path),
            digest=digest,
            whole=True,
            person_id=person_id,
            label_origin=crop.label_origin,
            inferred_label=None if crop.label_origin == "option" else crop.label,
        )
