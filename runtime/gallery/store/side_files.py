"""Overwriting the files to which SQLite copies database pages, before it reuses or deletes them."""

import os
from typing import BinaryIO

_ZEROS = bytes(32 << 10)
"""Several pages long, so that any such block inside a journal has a non-zero page number."""


def overwrite_with_zeros(file: BinaryIO, *, is_thorough: bool = True, start: int = 0) -> None:
    """Zero `file` from offset `start`, keep its size, and sync it.

    Unless `is_thorough`, stop at the first block of zeros, and do not sync. Blocks are zeroed last
    to first, so an interrupted call leaves the first one non-zero.
    """
    dirty_blocks, offset = [], file.seek(start)
    while block := file.read(len(_ZEROS)):
        if not _ZEROS.startswith(block):
            dirty_blocks.append((offset, len(block)))
        elif not is_thorough:
            break
        offset += len(block)
    for offset, byte_count in reversed(dirty_blocks):
        file.seek(offset)
        file.write(_ZEROS[:byte_count])
    file.flush()
    if is_thorough:
        os.fsync(file.fileno())


def resize_zeroed_file(file: BinaryIO, byte_count: int) -> None:
    """Truncate `file`, or extend it with allocated blocks, to `byte_count` bytes."""
    file_size = file.seek(0, os.SEEK_END)
    if file_size > byte_count:
        os.fsync(file.fileno())  # Otherwise the zeros never reach the blocks that are released.
        file.truncate(byte_count)
    elif file_size < byte_count:
        file.write(bytes(byte_count - file_size))


def is_unlinked(file: BinaryIO, path: str) -> bool:
    """Return whether `path` no longer names the open `file`."""
    try:
        return not os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return True


def starts_with_data(path: str) -> bool:
    """Return whether `path` is a readable file whose first block is not all zeros."""
    try:
        with open(path, "rb", buffering=0) as file:
            return not _ZEROS.startswith(file.read(len(_ZEROS)))
    except OSError:
        return False
