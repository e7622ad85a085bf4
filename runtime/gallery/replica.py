"""The in-memory copy of a gallery's labels and embeddings, updated from its revision log."""

from collections.abc import Mapping, Sequence

import numpy as np

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.flat_index import ATTRIBUTES, FlatIndex
from cdpm.runtime.gallery.records import Label
from cdpm.runtime.gallery.store.schema import EntryRow, Revision
from cdpm.runtime.gallery.store.tables import Tables

LOAD_BATCH_SIZE = 1024
"""Entries read in one transaction, so that a large gallery never blocks a writer for long."""
UNKNOWN_CAMERA = 0


class Replica:
    """Holds only committed state. An update that was interrupted makes the next one start again."""

    def __init__(self) -> None:
        self._revision: Revision | None = None
        self._last_entry_id = 0
        self._reset_state(0)

    def update_labels(self, tables: Tables) -> None:
        """Apply the changes since the last call. In a write transaction, call this first."""
        if self._revision == tables.revision:
            return
        revision, self._revision = self._revision, None
        if revision is None or (changes := tables.read_changes(revision)) is None:
            self._reset_state(tables.dim)
            self._add_labels(tables.read_labels_after(0))
        else:
            entry_ids, person_ids = changes
            for person_id in self.labels.keys() & person_ids:
                del self.person_ids[self.labels.pop(person_id)]
            if person_ids:
                self._add_labels(tables.read_labels(person_ids))
            if tables.revision.last_person_id > revision.last_person_id:
                self._add_labels(tables.read_labels_after(revision.last_person_id))
            if loaded_ids := [
                entry_id for entry_id in entry_ids if entry_id <= self._last_entry_id
            ]:
                self.index.remove(loaded_ids)
                self._add_entries(tables, tables.select_rows(loaded_ids))
        self._revision = tables.revision

    def load_entries(self, tables: Tables) -> bool:
        """Apply changes and load one batch of new entries. Return whether the index is complete."""
        self.update_labels(tables)
        if self._last_entry_id == tables.last_entry_id:
            return True
        self._revision = None
        rows = tables.select_rows_after(self._last_entry_id, LOAD_BATCH_SIZE)
        self._add_entries(tables, rows)
        is_complete = len(rows) < LOAD_BATCH_SIZE
        self._last_entry_id = tables.last_entry_id if is_complete else rows[-1].id
        self._revision = tables.revision
        return is_complete

    def get_camera_mask(self, camera: str | None) -> np.ndarray:
        mask: np.ndarray = self.index.attributes["camera"] == self._camera_codes.get(camera, -1)
        return mask

    def _reset_state(self, dim: int) -> None:
        self.labels: dict[int, Label] = {}
        self.person_ids: dict[Label, int] = {}
        self.index = FlatIndex(dim)
        self._camera_codes: dict[str | None, int] = {None: UNKNOWN_CAMERA}
        self._last_entry_id = 0

    def _add_labels(self, labels: Mapping[int, Label]) -> None:
        self.labels |= labels
        self.person_ids |= zip(labels.values(), labels, strict=True)

    def _add_entries(self, tables: Tables, rows: Sequence[EntryRow]) -> None:
        if damaged_ids := [row.id for row in rows if not row.embedding_slot]:
            raise CdpmError(
                f"The embedding of gallery entry {damaged_ids[0]} is damaged. Run cdpm index "
                "--rebuild, or erase the entry."
            )
        if not rows:
            return
        attributes, camera_codes = np.empty(len(rows), ATTRIBUTES), self._camera_codes
        attributes["id"], person_ids, attributes["time"], *_ = zip(*rows, strict=True)
        attributes["person_id"] = person_ids
        attributes["is_labeled"] = [person_id in self.labels for person_id in person_ids]
        cameras = (details.camera for details in tables.read_details(rows))
        attributes["camera"] = [
            camera_codes.setdefault(camera, len(camera_codes)) for camera in cameras
        ]
        self.index.append(attributes, tables.read_embeddings(rows))
