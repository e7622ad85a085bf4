"""Embedding many image files, with a progress bar."""

from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.image_discovery import ErrorHandler

CHUNK_SIZE = 512


def embed_files(
    embedder: Embedder,
    paths: Sequence[Path],
    view: str | None = None,
    on_error: ErrorHandler | None = None,
) -> Iterator[tuple[list[Path], np.ndarray]]:
    """Yield chunks of `paths` and their embeddings. With `on_error`, skip unreadable files."""
    errors: dict[int, CdpmError] = {}
    with tqdm(None, "embedding", len(paths), leave=False, unit=" crops", delay=1) as progress:
        for chunk in batched(paths, CHUNK_SIZE):
            embeddings = embedder.embed(chunk, view=view, on_error=errors.__setitem__)
            for index, error in errors.items():
                if on_error is None:
                    raise error
                on_error(chunk[index], error)
            valid_indices = [index for index in range(len(chunk)) if index not in errors]
            errors.clear()
            yield [chunk[index] for index in valid_indices], embeddings[valid_indices]
            progress.update(len(chunk))
