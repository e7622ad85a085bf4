"""Writing files atomically, so that a crash or a full disk leaves no partial file; checksums."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.messages import quote_path

StrPath = str | os.PathLike[str]


@contextmanager
def write_atomically(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has succeeded.

    Images and embeddings of people are `private`: only their owner may read the file.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:12]}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.touch(0o600 if private else 0o666)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise CdpmError(f"Cannot write {quote_path(path)}: {error.strerror or error}.") from error


def compute_sha256(path: StrPath) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
