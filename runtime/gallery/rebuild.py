"""Moving a gallery to another model, while other processes may be adding to it."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.gallery.mapping import map_embeddings
from cdpm.runtime.gallery.records import Entry
from cdpm.runtime.gallery.sources import (
    FrameReader,
    find_source_problem,
    looks_like_frame,
    read_source,
)
from cdpm.runtime.gallery.store.side_files import overwrite_with_zeros
from cdpm.runtime.gallery.store.tables import Tables
from cdpm.runtime.messages import quote_path

BATCH_SIZE = 256
type _EmbeddingResults = Iterator[tuple[int, np.ndarray | str]]
"""Entry ids, each with its new embedding or with the reason why it has none."""


@dataclass
class RebuildResult:
    embedded_count: int = 0
    kept: dict[Entry, str] = field(default_factory=dict)
    """Entries that have no image, each with the reason. Their embeddings were kept or mapped."""
    missing: dict[Entry, str] = field(default_factory=dict)
    """Entries that have no image, and whose embeddings could not be kept."""


class _StoredEntry(NamedTuple):
    entry: Entry
    embedding: np.ndarray
    crop: bytes | None


def rebuild_gallery(
    gallery: Gallery,
    embedder: Embedder,
    *,
    mapping: np.ndarray | None = None,
    drop_missing: bool = False,
    view: str | None = None,
    read_frame: FrameReader | None = None,
) -> RebuildResult:
    """Give each entry an embedding of `embedder`'s model, in one transaction.

    An entry without an image keeps its embedding if the model is the same, or gets it through
    `mapping`; `drop_missing` erases it instead. If any entry is left with none, nothing changes.
    """
    try:
        # A spool, so that the gallery is locked only while the new embeddings are copied into it.
        with tempfile.TemporaryFile(dir=gallery.path.parent) as spool:
            try:
                return _Rebuilder(
                    gallery, embedder, spool, mapping, drop_missing, view, read_frame
                ).rebuild_entries()
            finally:
                overwrite_with_zeros(spool)
    except OSError as error:
        raise CdpmError(
            f"Cannot write a temporary file beside {quote_path(gallery.path)}: {error.strerror}."
        ) from error


@dataclass
class _Rebuilder:
    gallery: Gallery
    embedder: Embedder
    spool: BinaryIO
    mapping: np.ndarray | None
    drop_missing: bool
    view: str | None
    read_frame: FrameReader | None

    def rebuild_entries(self) -> RebuildResult:
        self._result, self._spooled_ids, self._last_id = RebuildResult(), list[int](), 0
        self._is_same_model = self.gallery.identity == self.embedder.identity
        store = self.gallery.store
        self._revision = store.read(lambda tables: tables.revision)
        self._entries_by_source: dict[object, list[Entry]] = defaultdict(list)
        for entry in self.gallery.entries():
            if entry.digest and not entry.whole:
                self._entries_by_source[entry.source, entry.digest].append(entry)
        with tqdm(None, "rebuilding", len(self.gallery), leave=False, delay=1) as progress:
            while batch := store.read(self._read_batch):
                self._spool_embeddings(batch)
                progress.update(len(batch))
                if len(batch) < BATCH_SIZE:
                    break
        with store.database.lock:
            if not store.write(self._switch_model):
                return RebuildResult(missing=self._result.missing)
            store.fingerprint, store.dim = self.embedder.identity, self.embedder.dim
        store.finish_replacement(len(self._spooled_ids) + len(self._result.missing))
        return self._result

    def _read_batch(self, tables: Tables) -> list[_StoredEntry]:
        if tables.read_changes(self._revision) is None:
            raise CdpmError(
                f"Gallery {quote_path(self.gallery.path)} was replaced or rebuilt during this "
                "rebuild, so nothing was changed. Run it again."
            )
        self._revision = tables.revision
        rows = tables.select_rows_after(self._last_id, BATCH_SIZE)
        self._last_id = rows[-1].id if rows else self._last_id
        crops = tables.heap.read_values([row.crop_slot for row in rows])
        return list(
            map(_StoredEntry, tables.read_entries(rows), tables.read_embeddings(rows), crops)
        )

    def _switch_model(self, tables: Tables) -> bool:
        # Under the write lock, so the entries that were added in the meantime are the last ones.
        while batch := self._read_batch(tables):
            self._spool_embeddings(batch)
        result = self._result
        missing_rows = tables.select_rows(entry.id for entry in result.missing)
        live_ids = {row.id for row in missing_rows}
        result.missing = {e: reason for e, reason in result.missing.items() if e.id in live_ids}
        if missing_rows and not self.drop_missing:
            return False
        tables.erase_entries(missing_rows)
        self.spool.seek(0)
        for entry_ids in batched(self._spooled_ids, BATCH_SIZE):
            embedding_bytes = self.spool.read(4 * self.embedder.dim * len(entry_ids))
            embeddings = np.frombuffer(embedding_bytes, "<f4").reshape(len(entry_ids), -1)
            rows = sorted(tables.select_rows(entry_ids))
            is_live = np.isin(entry_ids, [row.id for row in rows])
            tables.replace_embeddings(rows, embeddings[is_live])
        if not self._is_same_model:
            tables.delete_thresholds()
        tables.save_setting("identity", self.embedder.identity)
        tables.save_setting("dim", self.embedder.dim)
        tables.clear_revisions()
        return True

    def _spool_embeddings(self, batch: Sequence[_StoredEntry]) -> None:
        embeddings_or_reasons = dict(self._embed_images(batch))
        fallback_embeddings = np.stack([stored.embedding for stored in batch])
        if self.mapping is not None and not self._is_same_model:
            fallback_embeddings = map_embeddings(fallback_embeddings, self.mapping)
        can_use_fallback = not self.drop_missing and (
            self._is_same_model or self.mapping is not None
        )
        self.spool.seek(0, os.SEEK_END)
        for (entry, *_), embedding in zip(batch, fallback_embeddings, strict=True):
            embedding_or_reason = embeddings_or_reasons[entry.id]
            if not isinstance(embedding_or_reason, str):
                self._result.embedded_count += 1
                embedding = embedding_or_reason
            elif can_use_fallback and embedding.any():
                self._result.kept[entry] = embedding_or_reason
            else:
                self._result.missing[entry] = embedding_or_reason
                continue
            self._spooled_ids.append(entry.id)
            self.spool.write(embedding.astype("<f4").tobytes())

    def _embed_images(self, batch: Iterable[_StoredEntry]) -> _EmbeddingResults:
        crops: dict[str | None, dict[int, bytes | Path]] = defaultdict(dict)
        groups: dict[tuple[str | None, object], list[Entry]] = defaultdict(list)
        for entry, _, crop in batch:
            view = (entry.camera or self.view) if self.embedder.views else None
            if crop is not None:
                crops[view][entry.id] = crop
            elif entry.whole and entry.is_crop_file and not find_source_problem(entry):
                crops[view][entry.id] = Path(entry.source or "")
            else:
                groups[view, (entry.source, entry.digest, entry.frame)].append(entry)
        for (view, _), group in groups.items():
            pixels = read_source(first_entry := group[0], self.read_frame)
            if isinstance(pixels, str):
                yield from ((entry.id, pixels) for entry in group)
            elif looks_like_frame(
                group + self._entries_by_source[first_entry.source, first_entry.digest], pixels
            ):
                yield from self._embed_boxes(group, pixels, view)
            else:
                crops[view] |= {entry.id: Path(entry.source or "") for entry in group}
        for view, images in crops.items():
            embeddings = self.embedder.embed(
                list(images.values()), view=view, on_error=lambda *_: None
            )
            yield from _explain_zero_rows(images, embeddings)

    def _embed_boxes(
        self, entries: list[Entry], pixels: np.ndarray, view: str | None
    ) -> _EmbeddingResults:
        boxes = {}
        for entry in entries:
            if entry.box is None:
                yield entry.id, "it has no box, and its file is wide or shows several people"
            elif entry.box[0] < entry.box[2] and entry.box[1] < entry.box[3]:
                boxes[entry.id] = entry.box
            else:
                yield entry.id, "its box is empty"
        embeddings = self.embedder.embed_boxes(pixels, list(boxes.values()), color="rgb", view=view)
        yield from _explain_zero_rows(boxes, embeddings)


def _explain_zero_rows(entry_ids: Iterable[int], embeddings: np.ndarray) -> _EmbeddingResults:
    for entry_id, embedding in zip(entry_ids, embeddings, strict=True):
        yield entry_id, embedding if embedding.any() else "its crop is unreadable or has no content"
