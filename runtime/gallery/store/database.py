"""The SQLite connection: transactions, reconnection when the file changes, and journal erasure."""

import os
import sqlite3
import stat
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.store import side_files
from cdpm.runtime.messages import quote_path

APPLICATION_ID = int.from_bytes(b"cdpm", "big")
TIMEOUT_SECONDS = 120
CHECKPOINT_TIMEOUT_SECONDS = 5
JOURNAL_RESERVE_BYTES = 8 << 20
"""The zeroed journal keeps up to this size, so that erasing works on a full disk."""
_WAL_HEADER_BYTES = 32
_PRAGMAS = (
    "synchronous = FULL",
    "fullfsync = ON",  # On macOS, fsync alone leaves data in the drive's cache.
    "secure_delete = ON",
    "temp_store = MEMORY",
    "trusted_schema = OFF",
)
_HINTS = {
    sqlite3.SQLITE_FULL: "Free some disk space, or erase entries. The gallery is intact.",
    sqlite3.SQLITE_IOERR: "The disk may be full. The gallery is intact.",
    sqlite3.SQLITE_BUSY: f"Another process has locked it for {TIMEOUT_SECONDS} seconds.",
    sqlite3.SQLITE_NOTADB: "Check the path.",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup.",
}
_DEFAULT_HINT = "Check the path, and the permissions of the file and of its -journal file."


class StorageError(CdpmError):
    """SQLite or the operating system refused an operation."""

    def __init__(self, path: Path, error: sqlite3.Error | OSError) -> None:
        extended_code = getattr(error, "sqlite_errorcode", 0)
        code = extended_code & 0xFF
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        hint = _HINTS.get(code, _DEFAULT_HINT)
        super().__init__(f"Cannot use gallery {quote_path(path)}: {reason}. {hint}")
        self.is_disk_full = extended_code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
        self.is_read_only = code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)

    def __reduce__(self) -> tuple[Any, ...]:
        return CdpmError, self.args


def select_value(connection: Connection, query: str, *parameters: Any) -> Any:
    """Return the first column of the first row, or `None` if there is no row."""
    rows = connection.execute(query, parameters).fetchall()
    return rows[0][0] if rows else None


class Database:
    """One connection, which threads share under `lock`.

    A transaction is a callback, not a context manager: a `KeyboardInterrupt` inside a generator's
    `__enter__` or `__exit__` would leave it open. The rollback journal is persistent, and is zeroed
    after each commit: SQLite would delete it, or a write-ahead log, without overwriting it.
    """

    def __init__(self, path: Path, create_schema: Callable[[Connection], None] | None) -> None:
        """With `create_schema`, a missing or empty file becomes a new gallery."""
        self.path = path
        self.lock = threading.RLock()
        self.absolute_path = path.absolute()
        self._connection: Connection | None = None
        self._file_state: tuple[int, ...] = ()
        self._real_path = ""
        self._is_closed = self._is_running = self._is_wal = self._is_memory_copy = False
        self._is_journal_scanned = False
        if create_schema is not None:
            self._run_guarded(lambda: self._create_file(create_schema))

    def run_transaction[T](self, operation: Callable[[Connection], T], write: bool = False) -> T:
        """Run `operation` atomically. With `write`, its changes are on the disk on return."""

        def run_and_commit() -> T:
            connection = self._get_connection(write)
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            result = operation(connection)
            connection.commit()
            if write:
                self._zero_side_files(connection, is_erasure=False)
                self._record_own_write()
            return result

        return self._run_guarded(run_and_commit)

    def run_statements[T](self, operation: Callable[[Connection], T]) -> T:
        """Run `operation` outside a transaction, as `VACUUM` and backups require."""
        return self._run_guarded(lambda: operation(self._get_connection()))

    def erase_side_files(self) -> bool:
        """Overwrite the journal or write-ahead log. Return whether that succeeded."""
        return self.run_statements(
            lambda connection: self._zero_side_files(connection, is_erasure=True)
        )

    def use_memory_copy(self, modify_copy: Callable[[Connection], None]) -> None:
        """Serve reads from a modified copy in memory, until the file changes or is written."""

        def copy_to_memory(connection: Connection) -> None:
            memory_connection = sqlite3.connect(
                ":memory:", isolation_level=None, check_same_thread=False
            )
            connection.backup(memory_connection)
            modify_copy(memory_connection)
            connection.close()
            self._is_memory_copy, self._is_wal, self._connection = True, False, memory_connection

        self.run_statements(copy_to_memory)

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            if not self._is_running:  # Otherwise this is a signal handler: the call disconnects.
                self._disconnect()

    def _run_guarded[T](self, operation: Callable[[], T]) -> T:
        """Run `operation` under the lock. On any exception, disconnect, which rolls back."""
        with self.lock:
            if self._is_closed:
                raise CdpmError(f"Gallery {quote_path(self.path)} is closed. Open it again.")
            if self._is_running:
                raise CdpmError(
                    f"Gallery {quote_path(self.path)} is not reentrant: a method was called "
                    "while another was running in the same thread."
                )
            try:
                self._is_running = True
                result = operation()
                self._is_running = False
                # An idle connection would keep the file in WAL mode once the other tool has gone.
                if self._is_wal or self._is_closed:
                    self._disconnect()
            except BaseException as error:
                self._is_running = False
                self._disconnect()
                if isinstance(error, sqlite3.Error | OSError):
                    raise StorageError(self.path, error) from error
                raise
        return result

    def _disconnect(self) -> None:
        self._file_state = ()
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _read_file_state(self) -> tuple[int, ...]:
        try:
            file_stat = os.stat(self.absolute_path)
        except FileNotFoundError:
            raise CdpmError(
                f"No gallery exists at {quote_path(self.path)}. Check the path, or create it with "
                "cdpm index."
            ) from None
        return (
            os.getpid(),
            file_stat.st_dev,
            file_stat.st_ino,
            file_stat.st_size,
            file_stat.st_mtime_ns,
        )

    def _record_own_write(self) -> None:
        with suppress(CdpmError, OSError):
            self._file_state = self._file_state[:3] + self._read_file_state()[3:]

    def _get_connection(self, write: bool = False) -> Connection:
        file_state = self._read_file_state()
        is_stale = file_state != self._file_state or (write and self._is_memory_copy)
        if self._connection is None or is_stale:
            self._disconnect()
            connection = self._connect()
            self._configure(connection)
            self._file_state = file_state
            return connection
        # SQLite trusts its page cache if the change counter is equal, as a copied file's may be.
        self._connection.execute("PRAGMA shrink_memory")
        return self._connection

    def _connect(self) -> Connection:
        self._is_wal = self._is_memory_copy = False
        self._real_path = os.path.realpath(self.absolute_path)
        self._connection = connection = sqlite3.connect(
            f"{Path(self._real_path).as_uri()}?mode=rw",
            uri=True,
            timeout=TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        with ExitStack() as stack:
            # The first read rolls back and deletes a killed writer's journal: keep a descriptor.
            journal, journal_path = None, f"{self._real_path}-journal"
            if os.name == "posix":
                with suppress(OSError):
                    journal = stack.enter_context(open(journal_path, "r+b"))
            for pragma in _PRAGMAS:
                connection.execute(f"PRAGMA {pragma}")
            if journal is not None and side_files.is_unlinked(journal, journal_path):
                side_files.overwrite_with_zeros(journal)
        return connection

    def _create_file(self, create_schema: Callable[[Connection], None]) -> None:
        if not self.absolute_path.exists():
            self.absolute_path.parent.mkdir(parents=True, exist_ok=True)
            # Only a new file: closing a descriptor releases this process's locks on the file.
            with suppress(FileExistsError):
                os.close(os.open(self.absolute_path, os.O_CREAT | os.O_EXCL, 0o600))
        connection, query = self._connect(), "SELECT count(*) = 0 FROM sqlite_master"
        if select_value(connection, query):
            self.absolute_path.chmod(0o600)  # The user may have created the empty file.
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            connection.execute("BEGIN IMMEDIATE")
            if select_value(connection, query):  # Another process may have created the schema.
                connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                create_schema(connection)
            connection.commit()
        self._disconnect()

    def _configure(self, connection: Connection) -> None:
        if select_value(connection, "PRAGMA application_id") != APPLICATION_ID:
            raise CdpmError(f"{quote_path(self.path)} is not a cdpm gallery. Check the path.")
        self._is_wal = select_value(connection, "PRAGMA journal_mode") == "wal"
        if self._is_wal:
            self._zero_side_files(connection, is_erasure=False)
        # Leaving WAL mode fails at once while another connection has the file open.
        with suppress(sqlite3.OperationalError):
            self._is_wal = select_value(connection, "PRAGMA journal_mode = PERSIST") == "wal"
        if side_files.starts_with_data(f"{self._real_path}-journal"):
            self._zero_side_files(connection, is_erasure=False)

    def _zero_side_files(self, connection: Connection, is_erasure: bool) -> bool:
        """Unless `is_erasure`, do not wait for a lock: its holder does this after its commit."""
        timeout = CHECKPOINT_TIMEOUT_SECONDS if self._is_wal else TIMEOUT_SECONDS
        connection.execute(f"PRAGMA busy_timeout = {1000 * timeout * is_erasure}")
        try:
            is_clean = (
                self._zero_wal(connection)
                if self._is_wal
                else self._zero_journal(connection, is_erasure)
            )
        except (sqlite3.OperationalError, OSError):
            is_clean = False
        connection.rollback()
        connection.execute(f"PRAGMA busy_timeout = {1000 * TIMEOUT_SECONDS}")
        return is_clean

    def _zero_journal(self, connection: Connection, is_erasure: bool) -> bool:
        if not os.access(self._real_path, os.W_OK):
            return False  # SQLite would not take the write lock.
        connection.execute("BEGIN IMMEDIATE")  # Under this lock, no transaction needs the journal.
        file_stat = os.stat(self._real_path)
        reserve_bytes = min(JOURNAL_RESERVE_BYTES, file_stat.st_size * 17 // 16)
        journal_path = f"{self._real_path}-journal"
        with suppress(FileNotFoundError), open(journal_path, "r+b", buffering=0) as journal:
            # The zeros reach the disk with the next commit. A power failure before that may leave
            # any block as it was, so the first erasure after opening scans them all.
            is_thorough = is_erasure and not self._is_journal_scanned
            side_files.overwrite_with_zeros(journal, is_thorough=is_thorough)
            self._is_journal_scanned |= is_thorough
            with suppress(OSError):
                side_files.resize_zeroed_file(journal, reserve_bytes)
                if os.fstat(journal.fileno()).st_mode != file_stat.st_mode:
                    os.chmod(journal_path, stat.S_IMODE(file_stat.st_mode))
        return True

    def _zero_wal(self, connection: Connection) -> bool:
        """Copy the log into the file, then zero and truncate it. An open reader prevents that."""
        data_version = select_value(connection, "PRAGMA data_version")
        if select_value(connection, "PRAGMA wal_checkpoint(RESTART)"):
            return False
        connection.execute("BEGIN IMMEDIATE")
        if select_value(connection, "PRAGMA data_version") == data_version:  # No newer frames.
            with open(f"{self._real_path}-wal", "r+b") as wal_file:
                side_files.overwrite_with_zeros(wal_file, start=_WAL_HEADER_BYTES)
        connection.rollback()
        return not select_value(connection, "PRAGMA wal_checkpoint(TRUNCATE)")


def copy_database(connection: Connection, path: Path) -> None:
    """Write a consistent copy to the empty file `path`, with no journal beside it."""
    with closing(sqlite3.connect(path)) as backup_connection:
        backup_connection.execute("PRAGMA journal_mode = OFF")
        connection.backup(backup_connection)
