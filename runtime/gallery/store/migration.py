"""Creating a gallery's schema, and migrating format 1 in place, inside one transaction."""

import json
import os
import sqlite3
from pathlib import PurePath
from typing import Any

import numpy as np

from cdpm.runtime.gallery.records import Entry, Label
from cdpm.runtime.gallery.store.database import select_value
from cdpm.runtime.gallery.store.heap import NO_SLOT
from cdpm.runtime.gallery.store.schema import SCHEMA
from cdpm.runtime.gallery.store.tables import Tables
from cdpm.runtime.gallery.validation import normalize_text

_BATCH_SIZE = 1024


def create_schema(connection: sqlite3.Connection, **settings: Any) -> Tables:
    for statement in SCHEMA:
        connection.execute(statement)
    tables = Tables(connection)
    for name, value in settings.items():
        tables.save_setting(name, value)
    return tables


def migrate_format_1(connection: sqlite3.Connection) -> None:
    """Make each distinct label a person. Entries keep their ids."""
    if select_value(connection, "PRAGMA user_version") != 1:
        return  # Another process has migrated it.
    last_id = select_value(connection, "SELECT seq FROM sqlite_sequence WHERE name = 'entries'")
    connection.execute("ALTER TABLE entries RENAME TO format_1_entries")
    connection.execute("DELETE FROM settings WHERE name IN ('generation', 'blanks')")
    tables = create_schema(connection)
    tables.last_entry_id = last_id or 0
    person_ids: dict[Label | None, int] = {}
    query = (
        f"SELECT * FROM format_1_entries WHERE label IS NOT NULL ORDER BY id LIMIT {_BATCH_SIZE}"
    )
    while rows := connection.execute(query).fetchall():
        # Deleting first lets the new tables reuse these pages, so the file does not double.
        connection.execute("DELETE FROM format_1_entries WHERE id <= ?", (rows[-1][0],))
        entries = [_convert_entry(*row[:-1]) for row in rows]
        labels = list(dict.fromkeys(e.label for e in entries if e.label not in person_ids))
        person_ids |= zip(labels, tables.insert_people(labels), strict=True)
        byte_count = 4 * tables.dim
        blobs = {i: b for i, *_, b in rows if isinstance(b, bytes) and len(b) == byte_count}
        embedding_bytes = b"".join(blobs.get(entry.id) or bytes(byte_count) for entry in entries)
        tables.insert_entries(
            [entry.id for entry in entries],
            [person_ids[entry.label] for entry in entries],
            entries,
            np.frombuffer(embedding_bytes, np.uint8).reshape(len(entries), byte_count),
        )
        for damaged_row in tables.select_rows(e.id for e in entries if e.id not in blobs):
            tables.heap.erase_slots([damaged_row.embedding_slot])
            update_query = "UPDATE entries SET embedding_slot = ? WHERE id = ?"
            connection.execute(update_query, (NO_SLOT, damaged_row.id))
    connection.execute("DROP TABLE format_1_entries")
    tables.save_revision()


def _convert_entry(
    entry_id: int,
    label: Label,
    camera: str | None,
    time: float,
    source: bytes | None,
    box: str | None,
    digest: bytes | None,
) -> Entry:
    is_whole = box == "whole"
    corners = tuple(json.loads(box)) if box and not is_whole else None
    path = None if source is None else os.fsdecode(source)
    entry = Entry(entry_id, label, camera, time, path, corners, digest, is_whole)
    if is_whole and digest and path and isinstance(label, str):
        # Format 1 did not store where a label came from. `cdpm index` set `whole`.
        normalized_path = PurePath(normalize_text(path.encode(errors="replace").decode()))
        if label == normalized_path.stem:
            return entry._replace(label_origin="filename", inferred_label=label)
        if label in normalized_path.parent.parts:
            return entry._replace(label_origin="directory", inferred_label=label)
        return entry._replace(label_origin="option")
    return entry
