"""The queries of one transaction on a gallery of the current format."""

import json
import os
import secrets
import sqlite3
from collections.abc import Iterable, Sequence, Set
from functools import cached_property
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from cdpm.runtime.gallery.records import Entry, Label, Person
from cdpm.runtime.gallery.store import heap
from cdpm.runtime.gallery.store.database import select_value
from cdpm.runtime.gallery.store.schema import RESERVE_BYTES, Details, EntryRow, Revision

MAX_REVISION_COUNT = 1 << 14
"""An open gallery that has missed more writes than this loads the whole file again."""
_IN_LIST = "IN (SELECT value FROM json_each(?))"


_NO_DETAILS = Details()
_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_details = msgspec.msgpack.Decoder(Details).decode


class Tables:
    """Reads and writes the tables inside one transaction, and records which rows it changed."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self.heap = heap.Heap(connection)
        query = "SELECT id, token, last_entry_id, last_person_id FROM revisions ORDER BY id DESC"
        self.revision = Revision(*self._execute_query(f"{query} LIMIT 1")[0])
        self.last_entry_id, self.last_person_id = self.revision[2:]
        self._changed_entry_ids: list[int] = []
        self._changed_person_ids: list[int] = []

    def save_revision(self) -> None:
        changed_ids = self._changed_entry_ids, self._changed_person_ids
        if any(changed_ids) or (self.last_entry_id, self.last_person_id) != self.revision[2:]:
            revision_id, token = self.revision.id + 1, secrets.randbits(63)
            row = (
                revision_id,
                token,
                self.last_entry_id,
                self.last_person_id,
                _encode_msgpack(changed_ids),
            )
            self._execute_query("INSERT INTO revisions VALUES (?, ?, ?, ?, ?)", *row)
            if revision_id % 256 == 0:
                self._execute_query(
                    "DELETE FROM revisions WHERE id < ?", revision_id - MAX_REVISION_COUNT
                )

    def clear_revisions(self) -> None:
        """Make every open gallery load the file again."""
        self._execute_query("DELETE FROM revisions WHERE id < ?", self.revision.id)
        self._execute_query("UPDATE revisions SET token = random(), changed_ids = NULL")

    def read_changes(self, since: Revision) -> tuple[list[int], list[int]] | None:
        """Return the entry and person ids changed after `since`; `None` if it is no ancestor."""
        query = "SELECT token FROM revisions WHERE id = ?"
        if select_value(self.connection, query, since.id) != since.token:
            return None
        rows = self._execute_query("SELECT changed_ids FROM revisions WHERE id > ?", since.id)
        changes = [msgspec.msgpack.decode(changed_ids) for (changed_ids,) in rows]
        entry_ids, person_ids = ({*chain.from_iterable(c[i] for c in changes)} for i in (0, 1))
        return list(entry_ids), list(person_ids)

    def get_setting(self, name: str) -> Any:
        return select_value(self.connection, "SELECT value FROM settings WHERE name = ?", name)

    def save_setting(self, name: str, value: Any) -> None:
        self._execute_query("REPLACE INTO settings VALUES (?, ?)", name, value)

    def shrink_reserve(self, byte_count: int) -> None:
        self._execute_query(
            "DELETE FROM settings WHERE name = 'reserve' AND length(value) > ?", byte_count
        )
        self._execute_query(
            "INSERT OR IGNORE INTO settings VALUES ('reserve', zeroblob(?))", byte_count
        )

    def restore_reserve(self) -> None:
        if len(self.get_setting("reserve")) < RESERVE_BYTES:
            self.save_setting("reserve", bytes(RESERVE_BYTES))

    def delete_thresholds(self) -> None:
        self._execute_query("DELETE FROM settings WHERE name = 'thresholds'")

    @cached_property
    def dim(self) -> int:
        return int(self.get_setting("dim"))

    def count_entries(self) -> int:
        return int(select_value(self.connection, "SELECT count(*) FROM entries"))

    def select_rows(self, entry_ids: Iterable[int]) -> list[EntryRow]:
        return self._select_rows(f"id {_IN_LIST}", json.dumps(list(entry_ids)))

    def select_rows_after(self, entry_id: int, max_count: int) -> list[EntryRow]:
        return self._select_rows("id > ? ORDER BY id LIMIT ?", entry_id, max_count)

    def select_rows_of_people(self, person_ids: Iterable[int]) -> list[EntryRow]:
        return self._select_rows(f"person_id {_IN_LIST} ORDER BY id", json.dumps(list(person_ids)))

    def select_rows_before(self, time: float, keep_labeled: bool) -> list[EntryRow]:
        is_unlabeled = "(SELECT NOT label_slot FROM people WHERE id = person_id)"
        return self._select_rows(f"time < ? AND (NOT ? OR {is_unlabeled})", time, keep_labeled)

    def select_last_rows_in_heap(self, max_count: int) -> list[EntryRow]:
        return self._select_rows("embedding_slot ORDER BY embedding_slot DESC LIMIT ?", max_count)

    def read_embeddings(self, rows: Sequence[EntryRow]) -> np.ndarray:
        """Return (N, D) embeddings. One that was damaged in format 1 is a row of zeros."""
        return self.heap.read_rows([row.embedding_slot for row in rows], 4 * self.dim).view("<f4")

    def read_details(self, rows: Sequence[EntryRow]) -> list[Details]:
        values = self.heap.read_values([row.details_slot for row in rows])
        return [_NO_DETAILS if value is None else _decode_details(value) for value in values]

    def read_entries(self, rows: Sequence[EntryRow]) -> list[Entry]:
        labels = self.read_labels({row.person_id for row in rows})
        return [
            Entry(
                row.id,
                labels.get(row.person_id),
                details.camera,
                row.time,
                None if details.source is None else os.fsdecode(details.source),
                details.box,
                details.digest,
                details.whole,
                row.person_id,
                details.frame,
                details.label_origin,
                details.inferred_label,
            )
            for row, details in zip(rows, self.read_details(rows), strict=True)
        ]

    def insert_entries(
        self,
        entry_ids: Sequence[int],
        person_ids: Sequence[int],
        entries: Sequence[Entry],
        embeddings: np.ndarray,
        crops: Sequence[bytes | None] = (),
    ) -> None:
        """Store `entries` under `entry_ids` and `person_ids`, which replace their own ids."""
        columns = (
            [entry.time for entry in entries],
            self.heap.write_rows(embeddings),
            self.heap.write_values([_encode_details(entry) for entry in entries]),
            self.heap.write_values(crops or [None] * len(entries)),
        )
        rows = zip(entry_ids, person_ids, *columns, strict=True)
        self.connection.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", rows)
        self.last_entry_id = max(self.last_entry_id, max(entry_ids, default=0))

    def replace_embeddings(self, rows: Sequence[EntryRow], embeddings: np.ndarray) -> None:
        """Store `embeddings` in the lowest free slots. The caller invalidates open galleries."""
        self.heap.erase_slots([row.embedding_slot for row in rows])
        updates = zip(self.heap.write_rows(embeddings), (row.id for row in rows), strict=True)
        self.connection.executemany("UPDATE entries SET embedding_slot = ? WHERE id = ?", updates)

    def erase_entries(
        self, rows: Sequence[EntryRow], retained_person_ids: Set[int] = frozenset()
    ) -> None:
        """Erase `rows`, and each person who then has no entry and is not about to get one."""
        if rows:
            self.heap.erase_slots([slot for row in rows for slot in row[3:]])
            entry_ids = [row.id for row in rows]
            self._execute_query(f"DELETE FROM entries WHERE id {_IN_LIST}", json.dumps(entry_ids))
            self._changed_entry_ids += entry_ids
            self.erase_empty_people({row.person_id for row in rows} - retained_person_ids)

    def move_entries(self, rows: Sequence[EntryRow], person_id: int) -> None:
        entry_ids = [row.id for row in rows]
        query = f"UPDATE entries SET person_id = ? WHERE id {_IN_LIST}"
        self._execute_query(query, person_id, json.dumps(entry_ids))
        self._changed_entry_ids += entry_ids

    def count_people(self) -> int:
        query = "SELECT count(*) FROM people WHERE merged_into IS NULL"
        return int(select_value(self.connection, query))

    def read_people(self) -> list[Person]:
        query = "SELECT person_id, count(*), min(time), max(time) FROM entries GROUP BY 1"
        labels = self.read_labels_after(0)
        return [
            Person(id_, labels.get(id_), *statistics)
            for id_, *statistics in self._execute_query(query)
        ]

    def read_labels(self, person_ids: Iterable[int]) -> dict[int, Label]:
        return self._read_labels(f"id {_IN_LIST}", json.dumps(list(person_ids)))

    def read_labels_after(self, person_id: int) -> dict[int, Label]:
        return self._read_labels("id > ?", person_id)

    def resolve_person(self, person_id: int) -> int | None:
        """Return the id that `person_id` was merged into, or itself; `None` if it is unknown."""
        query = "SELECT coalesce(merged_into, id) FROM people WHERE id = ?"
        resolved_id: int | None = select_value(self.connection, query, person_id)
        return resolved_id

    def select_merged_ids(self, person_id: int) -> list[int]:
        rows = self._execute_query("SELECT id FROM people WHERE merged_into = ?", person_id)
        return [merged_id for (merged_id,) in rows]

    def insert_people(self, labels: Sequence[Label | None]) -> range:
        person_ids = range(self.last_person_id + 1, self.last_person_id + 1 + len(labels))
        rows = zip(person_ids, self._write_labels(labels), strict=True)
        self.connection.executemany("INSERT INTO people VALUES (?, ?, NULL)", rows)
        self.last_person_id += len(labels)
        return person_ids

    def save_label(self, person_id: int, label: Label | None) -> None:
        query = "SELECT label_slot FROM people WHERE id = ?"
        label_slot = select_value(self.connection, query, person_id)
        if (label_slot == heap.NO_SLOT) != (label is None):  # The index records who has a label.
            self._changed_entry_ids += [row.id for row in self.select_rows_of_people([person_id])]
        self.heap.erase_slots([label_slot])
        query = "UPDATE people SET label_slot = ? WHERE id = ?"
        self._execute_query(query, *self._write_labels([label]), person_id)
        self._changed_person_ids.append(person_id)

    def merge_people(self, source_id: int, target_id: int) -> None:
        self.move_entries(self.select_rows_of_people([source_id]), target_id)
        self.save_label(source_id, None)
        query = "UPDATE people SET merged_into = ? WHERE id = ? OR merged_into = ?"
        self._execute_query(query, target_id, source_id, source_id)

    def erase_empty_people(self, person_ids: Iterable[int]) -> None:
        rows = self._execute_query(
            f"DELETE FROM people WHERE id {_IN_LIST} AND NOT EXISTS "
            "(SELECT 1 FROM entries WHERE person_id = people.id) RETURNING id, label_slot",
            json.dumps(list(person_ids)),
        )
        erased_ids = [person_id for person_id, _ in rows]
        self._execute_query(
            f"DELETE FROM people WHERE merged_into {_IN_LIST}", json.dumps(erased_ids)
        )
        self.heap.erase_slots([label_slot for _, label_slot in rows])
        self._changed_person_ids += erased_ids

    def read_erased_digests(self) -> set[bytes]:
        return {digest for (digest,) in self._execute_query("SELECT digest FROM erased_digests")}

    def insert_erased_digests(self, digests: Iterable[bytes]) -> None:
        self.connection.executemany("INSERT OR IGNORE INTO erased_digests VALUES (?)", zip(digests))

    def clear_erased_digests(self) -> int:
        return self.connection.execute("DELETE FROM erased_digests").rowcount

    def _execute_query(self, query: str, *parameters: Any) -> list[Any]:
        """Run `query` to completion: an unfinished cursor would keep the file locked."""
        return self.connection.execute(query, parameters).fetchall()

    def _select_rows(self, condition: str, *parameters: Any) -> list[EntryRow]:
        rows = self._execute_query(f"SELECT * FROM entries WHERE {condition}", *parameters)
        return list(map(EntryRow._make, rows))

    def _read_labels(self, condition: str, parameter: Any) -> dict[int, Label]:
        query = f"SELECT id, label_slot FROM people WHERE {condition} AND label_slot"
        slots = dict(self._execute_query(query, parameter))
        values = self.heap.read_values(list(slots.values()))
        return dict(zip(slots, map(msgspec.msgpack.decode, filter(None, values)), strict=True))

    def _write_labels(self, labels: Sequence[Label | None]) -> list[int]:
        return self.heap.write_values(
            [None if label is None else _encode_msgpack(label) for label in labels]
        )


def _encode_details(entry: Entry) -> bytes | None:
    source = None if entry.source is None else os.fsencode(entry.source)
    details = Details(entry.camera, source, entry.box, entry.digest, entry.whole, *entry[-3:])
    return None if details == _NO_DETAILS else _encode_msgpack(details)
