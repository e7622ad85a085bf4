"""Recording which crops a model was trained on, and recognizing them later."""

import base64
from collections.abc import Iterable
from pathlib import Path

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import compute_sha256
from cdpm.runtime.messages import quote_path

DIGEST_BYTES = 6
"""With 100,000 trained crops, an unrelated crop collides with probability 4e-10."""


def encode_trained_crops(paths: Iterable[Path], inherited: Iterable[str] = ()) -> str:
    """Return a model's `trained_crops`: the files in `paths`, and its parents' `inherited`."""
    digests = set(map(compute_crop_digest, paths)).union(*map(decode_trained_crops, inherited))
    return base64.b64encode(b"".join(sorted(digests))).decode()


def decode_trained_crops(trained_crops: str) -> set[bytes]:
    try:
        digest_bytes = base64.b64decode(trained_crops, validate=True)
    except ValueError as error:
        raise CdpmError(
            f"The model's trained_crops field is invalid ({error}). Copy or export the model again."
        ) from error
    return {
        digest_bytes[start : start + DIGEST_BYTES]
        for start in range(0, len(digest_bytes), DIGEST_BYTES)
    }


def compute_crop_digest(path: Path) -> bytes:
    """Return the first `DIGEST_BYTES` bytes of the file's SHA-256."""
    try:
        return bytes.fromhex(compute_sha256(path))[:DIGEST_BYTES]
    except OSError as error:
        raise CdpmError(f"Cannot read image {quote_path(path)}: {error.strerror}.") from error
