"""Fixed-size slots for personal data, which can be overwritten in place and reused.

When SQLite rebalances a B-tree, it leaves copies of rows that `secure_delete` does not overwrite.
So labels, embeddings, paths and crops are not stored in rows. They are stored in large blobs,
past the first page, where they lie in overflow pages that rebalancing never copies. Rows hold only
slot addresses. Erasure therefore needs no `VACUUM`, and no free space in the file.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from cdpm.runtime.gallery.store.database import select_value

SCHEMA = (
    # `free_mask` has one byte for each slot, so freeing a slot never makes the row larger.
    """CREATE TABLE chunks (id INTEGER PRIMARY KEY, slot_size INTEGER NOT NULL,
        free_count INTEGER NOT NULL, free_mask BLOB NOT NULL)""",
    "CREATE INDEX chunks_with_space ON chunks (slot_size) WHERE free_count > 0",
    "CREATE TABLE chunk_data (id INTEGER PRIMARY KEY, data BLOB NOT NULL)",
)
NO_SLOT = 0
_INDEX_BITS = 9
"""A slot's address is its chunk's id, followed by this many bits for its index in the chunk."""
_CHUNK_BYTES = 256 << 10
_PADDING_BYTES = 4096
"""At the start of each blob: more than SQLite keeps in the B-tree page."""
_MIN_SLOT_BYTES = 32


class Heap:
    """The slots of one database, for the duration of one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def write_rows(self, rows: np.ndarray) -> list[int]:
        """Store each row of a contiguous 2-D array in the lowest free slot; return the slots."""
        rows, slots = rows.view(np.uint8), list[int]()
        slot_size = rows.shape[1]
        while len(slots) < len(rows):
            chunk_id, free_mask = self._find_or_create_chunk(slot_size)
            indices = np.flatnonzero(free_mask)[: len(rows) - len(slots)]
            self._write_chunk(chunk_id, indices, rows[len(slots) : len(slots) + len(indices)])
            free_mask[indices] = False
            self._save_free_mask(chunk_id, free_mask)
            slots += (indices + (chunk_id << _INDEX_BITS)).tolist()
        return slots

    def read_rows(self, slots: Sequence[int], slot_size: int) -> np.ndarray:
        """Return (N, slot_size) bytes. `NO_SLOT` gives a row of zeros."""
        rows = np.zeros((len(slots), slot_size), np.uint8)
        for chunk_id, positions, indices in _group_by_chunk(slots):
            rows[positions] = self._read_chunk(chunk_id, indices, slot_size)
        return rows

    def write_values(self, values: Sequence[bytes | None]) -> list[int]:
        """Store values of any length, each with a terminator, padded to a power of two."""
        positions_by_size = defaultdict(list)
        for position, value in enumerate(values):
            if value is not None:
                slot_size = max(_MIN_SLOT_BYTES, 1 << len(value).bit_length())
                positions_by_size[slot_size].append((position, value + b"\1"))
        slots = [NO_SLOT] * len(values)
        for slot_size, group in positions_by_size.items():
            padded_bytes = b"".join(value.ljust(slot_size, b"\0") for _, value in group)
            rows = np.frombuffer(padded_bytes, np.uint8).reshape(-1, slot_size)
            for (position, _), slot in zip(group, self.write_rows(rows), strict=True):
                slots[position] = slot
        return slots

    def read_values(self, slots: Sequence[int]) -> list[bytes | None]:
        values: list[bytes | None] = [None] * len(slots)
        for chunk_id, positions, indices in _group_by_chunk(slots):
            slot_size, _ = self._read_chunk_header(chunk_id)
            # NumPy's bytes type strips the trailing zeros.
            rows = self._read_chunk(chunk_id, indices, slot_size).view(f"S{slot_size}")
            for position, value in zip(positions.tolist(), rows.ravel().tolist(), strict=True):
                values[position] = value[:-1]
        return values

    def erase_slots(self, slots: Sequence[int]) -> None:
        """Overwrite `slots` with zeros and free them. A chunk with no slot in use is deleted."""
        for chunk_id, _, indices in _group_by_chunk(slots):
            slot_size, free_mask = self._read_chunk_header(chunk_id)
            self._write_chunk(chunk_id, indices, np.zeros((len(indices), slot_size), np.uint8))
            free_mask[indices] = True
            self._save_free_mask(chunk_id, free_mask)
            if free_mask.all():
                for table in ("chunks", "chunk_data"):
                    self._connection.execute(f"DELETE FROM {table} WHERE id = ?", (chunk_id,))

    def is_sparse(self, slot_size: int, min_free_fraction: float) -> bool:
        """Return whether that fraction of these slots, and at least two chunks' worth, is free."""
        query = "SELECT total(free_count) FROM chunks WHERE slot_size = ? AND free_count > 0"
        free_count = select_value(self._connection, query, slot_size)
        query = "SELECT total(length(free_mask)) FROM chunks WHERE slot_size = ?"
        return bool(
            free_count > 2 * _get_slot_count(slot_size)
            and free_count > min_free_fraction * select_value(self._connection, query, slot_size)
        )

    def _find_or_create_chunk(self, slot_size: int) -> tuple[int, np.ndarray]:
        query = "SELECT min(id) FROM chunks WHERE slot_size = ? AND free_count > 0"
        if (chunk_id := select_value(self._connection, query, slot_size)) is not None:
            return chunk_id, self._read_chunk_header(chunk_id)[1]
        slot_count = _get_slot_count(slot_size)
        query = "INSERT INTO chunks VALUES (NULL, ?, 0, zeroblob(?)) RETURNING id"
        chunk_id = select_value(self._connection, query, slot_size, slot_count)
        self._connection.execute(
            "INSERT INTO chunk_data VALUES (?, zeroblob(?))",
            (chunk_id, _PADDING_BYTES + slot_count * slot_size),
        )
        return chunk_id, np.ones(slot_count, bool)

    def _read_chunk_header(self, chunk_id: int) -> tuple[int, np.ndarray]:
        query = "SELECT slot_size, free_mask FROM chunks WHERE id = ?"
        ((slot_size, free_mask),) = self._connection.execute(query, (chunk_id,)).fetchall()
        return slot_size, np.frombuffer(free_mask, bool).copy()

    def _save_free_mask(self, chunk_id: int, free_mask: np.ndarray) -> None:
        self._connection.execute(
            "UPDATE chunks SET free_count = ?, free_mask = ? WHERE id = ?",
            (int(np.count_nonzero(free_mask)), free_mask.tobytes(), chunk_id),
        )

    def _read_chunk(self, chunk_id: int, indices: np.ndarray, slot_size: int) -> np.ndarray:
        first_index, last_index = int(indices[0]), int(indices[-1])
        with self._connection.blobopen("chunk_data", "data", chunk_id, readonly=True) as blob:
            blob.seek(_PADDING_BYTES + first_index * slot_size)
            slot_bytes = blob.read((last_index + 1 - first_index) * slot_size)
        rows = np.frombuffer(slot_bytes, np.uint8).reshape(-1, slot_size)
        return rows if len(rows) == len(indices) else rows[indices - first_index]

    def _write_chunk(self, chunk_id: int, indices: np.ndarray, rows: np.ndarray) -> None:
        with self._connection.blobopen("chunk_data", "data", chunk_id) as blob:
            for start, end in _find_runs(indices - np.arange(len(indices))):
                blob.seek(_PADDING_BYTES + int(indices[start]) * rows.shape[1])
                blob.write(rows[start:end].data)


def _get_slot_count(slot_size: int) -> int:
    return min(max(_CHUNK_BYTES // slot_size, 1), 1 << _INDEX_BITS)


def _find_runs(values: np.ndarray) -> Iterator[tuple[int, int]]:
    """Return the start and end of each run of equal values."""
    return pairwise([0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)])


def _group_by_chunk(slots: Sequence[int]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each chunk's id, its positions in distinct `slots`, and its ascending slot indices."""
    if not any(slots):
        return
    positions = np.argsort(addresses := np.array(slots, np.int64), kind="stable")
    chunk_ids, indices = np.divmod(addresses[positions], 1 << _INDEX_BITS)
    for start, end in _find_runs(chunk_ids):
        if chunk_ids[start] != NO_SLOT:
            yield int(chunk_ids[start]), positions[start:end], indices[start:end]
