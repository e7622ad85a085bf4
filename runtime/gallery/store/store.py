"""Transactions on one model's gallery, and erasure that works on a full disk."""

import logging
import shutil
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.mapping import FORMER_DEFAULT_FINGERPRINTS
from cdpm.runtime.gallery.store.database import Database, StorageError, select_value
from cdpm.runtime.gallery.store.migration import create_schema, migrate_format_1
from cdpm.runtime.gallery.store.schema import RESERVE_BYTES, VERSION, EntryRow
from cdpm.runtime.gallery.store.tables import Tables
from cdpm.runtime.messages import format_command, quote_path

_SHRINK_BATCH_SIZE = 128
"""Embeddings or pages moved in one transaction. Their journal fits in the journal's reserve."""
_MAX_VACUUM_PAGE_COUNT = 4096
_LOW_DISK_BYTES = 16 << 20
"""With less free disk space than this, the file shrinks even if it is less than half empty."""


class _MigrationRequiredError(Exception):
    pass


class Store:
    """A gallery file that holds the embeddings of the model with `fingerprint`."""

    def __init__(self, path: Path, model: tuple[str, int] | None) -> None:
        """With `model`, a fingerprint and a dimension, create the file if it is missing."""

        def create_model_schema(connection: sqlite3.Connection) -> None:
            assert model is not None
            create_schema(connection, identity=model[0], dim=model[1])

        self.database = Database(path, create_model_schema if model else None)
        self.fingerprint = model[0] if model else ""
        self._last_entry_id = self._last_person_id = 0
        self._has_hit_full_disk = False
        self.fingerprint, self.dim = self.read(lambda t: (t.get_setting("identity"), t.dim))

    def read[T](self, operation: Callable[[Tables], T]) -> T:
        return self._run_transaction(operation, write=False)

    def write[T](self, operation: Callable[[Tables], T]) -> T:
        """Run `operation` in a write transaction. On a full disk, it runs a second time."""

        def write_with_reserve(tables: Tables) -> T:
            tables.shrink_reserve(RESERVE_BYTES // 2)
            return operation(tables)

        try:
            return self._run_transaction(operation, write=True)
        except StorageError as error:
            if not error.is_disk_full:
                raise
        self._has_hit_full_disk = True
        # Freed slots are of no use unless the tables can take a few more pages.
        return self._run_transaction(write_with_reserve, write=True)

    def erase(self, select_rows: Callable[[Tables], list[EntryRow]]) -> int:
        """Erase the selected entries, remember their crops' digests, and return their count.

        This is one transaction, unless the disk has no space for its journal.
        """
        pending_ids: list[int] = []

        def erase_all(tables: Tables) -> int:
            rows = select_rows(tables)
            pending_ids[:] = [row.id for row in rows]
            return _erase_rows(tables, rows)

        try:
            erased_count = self.write(erase_all)
        except StorageError as error:
            if not (error.is_disk_full and pending_ids):
                raise
            erased_count = self._erase_in_batches(pending_ids)
        if not self.finish_erasure(erased_count):
            raise CdpmError(self._format_side_file_error())
        return erased_count

    def finish_erasure(self, erased_count: int) -> bool:
        """Shrink the file if it is mostly empty, and return whether its side files are clean."""
        if not erased_count:
            return True
        with suppress(CdpmError, OSError):  # The erasure is committed. The next one shrinks again.
            self._shrink_file(erased_count)
        with suppress(CdpmError):
            return self.database.erase_side_files()
        return False

    def finish_replacement(self, erased_count: int) -> None:
        """As `finish_erasure`, for a call whose result must not be lost to an exception."""
        if not self.finish_erasure(erased_count):
            logging.getLogger("cdpm").warning(self._format_side_file_error())

    def _erase_in_batches(self, entry_ids: list[int]) -> int:
        def erase_batch(tables: Tables) -> int:
            tables.shrink_reserve(0)
            return _erase_rows(tables, tables.select_rows(entry_ids[start : start + batch_size]))

        start, erased_count, batch_size = 0, 0, min(len(entry_ids), 2 * _SHRINK_BATCH_SIZE)
        while start < len(entry_ids):
            try:
                erased_count += self.write(erase_batch)
                start += batch_size
            except StorageError as error:
                if not error.is_disk_full or batch_size == 1:
                    raise CdpmError(
                        f"Erased {erased_count} of {len(entry_ids)} entries. {error}"
                    ) from error
                batch_size //= 2
        return erased_count

    def _format_side_file_error(self) -> str:
        return (
            f"The entries were erased from {quote_path(self.database.path)}, but copies remain in "
            "its -wal or -journal file. Close other programs that read it, then open it again."
        )

    def _run_transaction[T](self, operation: Callable[[Tables], T], write: bool) -> T:
        def run_with_tables(connection: sqlite3.Connection) -> T:
            tables = self._open_tables(connection)
            # A restored backup must not reissue an id that this process has already seen.
            if write:
                tables.last_entry_id = max(tables.last_entry_id, self._last_entry_id)
                tables.last_person_id = max(tables.last_person_id, self._last_person_id)
            page_count = write and select_value(connection, "PRAGMA page_count")
            result = operation(tables)
            if write:
                tables.save_revision()
                if select_value(connection, "PRAGMA page_count") > page_count:
                    tables.restore_reserve()
            seen_ids[:] = tables.last_entry_id, tables.last_person_id
            return result

        seen_ids = [0, 0]
        with self.database.lock:
            try:
                result = self.database.run_transaction(run_with_tables, write)
            except _MigrationRequiredError:
                self._migrate_file(write)
                result = self.database.run_transaction(run_with_tables, write)
            self._last_entry_id = max(self._last_entry_id, seen_ids[0])
            self._last_person_id = max(self._last_person_id, seen_ids[1])
        return result

    def _open_tables(self, connection: sqlite3.Connection) -> Tables:
        """Check the format and the model: another process may have changed either."""
        version, path = select_value(connection, "PRAGMA user_version"), self.database.path
        if version == 1:
            raise _MigrationRequiredError
        if version != VERSION:
            raise CdpmError(
                f"Gallery {quote_path(path)} has format version {version}, and this cdpm reads "
                f"versions up to {VERSION}. Upgrade cdpm."
            )
        tables = Tables(connection)
        stored_fingerprint = tables.get_setting("identity")
        if self.fingerprint in ("", stored_fingerprint):
            return tables
        command = format_command("cdpm", "index", "--rebuild", "--gallery", path)
        if stored_fingerprint in FORMER_DEFAULT_FINGERPRINTS:
            raise CdpmError(
                f"Gallery {quote_path(path)} was created with a former default model, that of "
                f"cdpm {FORMER_DEFAULT_FINGERPRINTS[stored_fingerprint]}. To upgrade it, run: "
                f"{command} (with --model MODEL for another model than the default)"
            )
        raise CdpmError(
            f"Gallery {quote_path(path)} holds the embeddings of another model "
            f"({stored_fingerprint[:8]}, not {self.fingerprint[:8]}). Use that model, or run: "
            f"{command} --model MODEL"
        )

    def _migrate_file(self, write: bool) -> None:
        try:
            self.database.run_transaction(migrate_format_1, write=True)
        except StorageError as error:
            if write or not (error.is_read_only or error.is_disk_full):
                raise
            self.database.use_memory_copy(migrate_format_1)

    def _shrink_file(self, erased_count: int) -> None:
        """Do work in proportion to `erased_count`, so that a small erasure never stalls."""
        max_count = 2 * erased_count + _SHRINK_BATCH_SIZE
        free_bytes = shutil.disk_usage(self.database.absolute_path).free
        min_free_fraction = 0 if self._has_hit_full_disk or free_bytes < _LOW_DISK_BYTES else 0.5

        def select_ids_to_move(tables: Tables) -> list[int]:
            if not tables.heap.is_sparse(4 * tables.dim, min_free_fraction):
                return []
            return [row.id for row in tables.select_last_rows_in_heap(max_count)]

        for entry_ids in batched(self.read(select_ids_to_move), _SHRINK_BATCH_SIZE):
            self.write(partial(_move_embeddings, entry_ids))
        page_count, free_count, is_incremental = self.database.run_transaction(_read_page_counts)
        if free_count < max(min_free_fraction * page_count, _SHRINK_BATCH_SIZE):
            return
        if is_incremental:
            for _ in range(0, min(free_count, 4 * max_count), _SHRINK_BATCH_SIZE):
                self.database.run_transaction(_release_pages, write=True)
        elif page_count - free_count <= _MAX_VACUUM_PAGE_COUNT:  # The file was format 1.
            script = "PRAGMA auto_vacuum = INCREMENTAL; VACUUM"
            self.database.run_statements(lambda connection: connection.executescript(script))


def _erase_rows(tables: Tables, rows: list[EntryRow]) -> int:
    entries = tables.read_entries([row for row in rows if row.details_slot])
    tables.erase_entries(rows)
    tables.insert_erased_digests(e.digest for e in entries if e.digest and e.is_crop_file)
    return len(rows)


def _move_embeddings(entry_ids: Sequence[int], tables: Tables) -> None:
    rows = tables.select_rows(entry_ids)
    tables.replace_embeddings(rows, tables.read_embeddings(rows))


def _read_page_counts(connection: sqlite3.Connection) -> list[int]:
    pragma_names = "page_count", "freelist_count", "auto_vacuum"
    return [select_value(connection, f"PRAGMA {name}") for name in pragma_names]


def _release_pages(connection: sqlite3.Connection) -> None:
    Tables(connection).restore_reserve()
    connection.execute(f"PRAGMA incremental_vacuum({_SHRINK_BATCH_SIZE})").fetchall()
