"""Gallery format 2. A column named `*_slot` is an address in the heap, or 0 for no value."""

from typing import NamedTuple

import msgspec

from cdpm.runtime.gallery.records import LabelOrigin
from cdpm.runtime.gallery.store import heap

VERSION = 2
RESERVE_BYTES = 64 << 10
"""The setting `reserve` holds pages for a full disk: half for any write, and half for erasures."""
SCHEMA = (
    "CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value)",
    f"INSERT INTO settings VALUES ('reserve', zeroblob({RESERVE_BYTES}))",
    # A person has at least one entry, or was merged into one who has.
    """CREATE TABLE people (id INTEGER PRIMARY KEY, label_slot INTEGER NOT NULL,
        merged_into INTEGER)""",
    "CREATE INDEX people_by_target ON people (merged_into) WHERE merged_into IS NOT NULL",
    """CREATE TABLE entries (id INTEGER PRIMARY KEY, person_id INTEGER NOT NULL, time REAL NOT NULL,
        embedding_slot INTEGER NOT NULL, details_slot INTEGER NOT NULL,
        crop_slot INTEGER NOT NULL)""",
    "CREATE INDEX entries_by_person ON entries (person_id)",
    "CREATE INDEX entries_by_time ON entries (time)",
    # One row for each write. The random token tells apart two copies of a file that diverged.
    """CREATE TABLE revisions (id INTEGER PRIMARY KEY, token INTEGER NOT NULL,
        last_entry_id INTEGER NOT NULL, last_person_id INTEGER NOT NULL, changed_ids BLOB)""",
    "INSERT INTO revisions VALUES (0, random(), 0, 0, NULL)",
    "CREATE TABLE erased_digests (digest BLOB PRIMARY KEY) WITHOUT ROWID",
    *heap.SCHEMA,
    f"PRAGMA user_version = {VERSION}",
)


class Revision(NamedTuple):
    id: int
    token: int
    last_entry_id: int
    last_person_id: int


class Details(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The fields of an `Entry` that are stored in its details slot, as MessagePack."""

    camera: str | None = None
    source: bytes | None = None
    box: tuple[int, int, int, int] | None = None
    digest: bytes | None = None
    whole: bool = False
    frame: int | None = None
    label_origin: LabelOrigin = "program"
    inferred_label: str | None = None


class EntryRow(NamedTuple):
    id: int
    person_id: int
    time: float
    embedding_slot: int
    details_slot: int
    crop_slot: int
