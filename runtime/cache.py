"""Compiled models and engines, kept between runs.

They hold machine code, so they are stored in the user's cache directory and never in a bundle,
which may be untrusted. A file's name holds its checksum: a damaged file is a miss, not a crash.
"""

import hashlib
import logging
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import write_atomically

log = logging.getLogger("cdpm")


class Cache:
    """Files with one `suffix`, in a subdirectory of `$CDPM_CACHE` or the user's cache directory.

    It deletes only files whose names it could have written, since `$CDPM_CACHE` may hold others.
    """

    def __init__(self, subdirectory: str, suffix: str, max_bytes: int | None = None) -> None:
        root = os.environ.get("CDPM_CACHE") or platformdirs.user_cache_dir("cdpm")
        self.directory = Path(root).expanduser().absolute() / subdirectory
        self._suffix, self._max_bytes = suffix, max_bytes

    def load(self, key: str) -> bytes | None:
        for path in self._list_files(re.escape(key)):
            with suppress(OSError):
                data = path.read_bytes()
                if path == self._get_path(key, data):
                    return data
        return None

    def store(self, key: str, data: bytes) -> Path | None:
        """Replace the key's earlier files with `data`. Log a failure, and return `None`."""
        path = self._get_path(key, data)
        try:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(data)
        except CdpmError as error:
            log.warning("%s Set CDPM_CACHE to a writable directory for a faster start.", error)
            return None
        self.remove(key, keep=path)
        with suppress(OSError):
            self._trim()
        return path

    def remove(self, key: str, keep: Path | None = None) -> None:
        with suppress(OSError):
            for path in self._list_files(re.escape(key)):
                if path != keep:
                    path.unlink()

    def _trim(self) -> None:
        """Delete the oldest files past `max_bytes`."""
        if self._max_bytes is None:
            return
        byte_count = 0
        for path in sorted(self._list_files("[0-9a-f]{12}"), key=os.path.getmtime, reverse=True):
            if byte_count > self._max_bytes:
                path.unlink()
            else:
                byte_count += path.stat().st_size

    def _list_files(self, key_pattern: str) -> list[Path]:
        pattern = re.compile(rf"{key_pattern}\.[0-9a-f]{{8}}{re.escape(self._suffix)}")
        return [path for path in self.directory.glob("*") if pattern.fullmatch(path.name)]

    def _get_path(self, key: str, data: bytes) -> Path:
        return self.directory / f"{key}.{zlib.crc32(data):08x}{self._suffix}"


def compute_cache_key(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]
