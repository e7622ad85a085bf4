"""The part of `Gallery` that opens the file, and reads and writes entries and settings."""

import json
import os
import time as clock
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import StrPath, write_atomically
from cdpm.runtime.gallery import sources, validation
from cdpm.runtime.gallery.records import Entry, Label
from cdpm.runtime.gallery.replica import LOAD_BATCH_SIZE, Replica
from cdpm.runtime.gallery.store.database import copy_database
from cdpm.runtime.gallery.store.schema import EntryRow
from cdpm.runtime.gallery.store.store import Store
from cdpm.runtime.gallery.store.tables import Tables
from cdpm.runtime.messages import quote_path


class GalleryBase:
    def __init__(self, path: StrPath, embedder: Embedder | None = None) -> None:
        if not isinstance(path, str | os.PathLike) or not (
            embedder is None or hasattr(embedder, "dim")
        ):
            raise CdpmError(
                f"Gallery(path={path!r}, embedder={embedder!r}) is invalid. Pass a path, and an "
                "Embedder or None."
            )
        self.path = Path(path).expanduser()
        self._has_embedder = embedder is not None
        self._replica = Replica()
        self.store = Store(
            self.path, None if embedder is None else (embedder.identity, embedder.dim)
        )
        """For this package's modules only."""

    @property
    def identity(self) -> str:
        """The fingerprint of the model whose embeddings these are."""
        return self.store.fingerprint

    @property
    def dim(self) -> int:
        return self.store.dim

    def entries(self, person_id: int | None = None) -> Iterator[Entry]:
        """Yield every entry, or those of one person, oldest first."""
        if person_id is None:
            return self._iterate_in_batches(Tables.read_entries)
        checked_id = validation.check_id(person_id)

        def read_person_entries(tables: Tables) -> list[Entry]:
            resolved_id = tables.resolve_person(checked_id) or checked_id
            return tables.read_entries(tables.select_rows_of_people([resolved_id]))

        return iter(self.store.read(read_person_entries))

    def entry(self, id: int) -> Entry:
        return self.store.read(lambda t: t.read_entries(self._select_existing_rows(t, [id]))[0])

    def get_crop(self, entry_id: int) -> bytes | None:
        """Return the encoded image that was stored with an entry, if there is one."""
        return self.store.read(
            lambda t: t.heap.read_values([self._select_existing_rows(t, [entry_id])[0].crop_slot])[
                0
            ]
        )

    def vectors(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each entry's id and embedding, oldest first. A damaged one is omitted."""

        def read_embeddings(
            tables: Tables, rows: list[EntryRow]
        ) -> Iterable[tuple[int, np.ndarray]]:
            rows = [row for row in rows if row.embedding_slot]
            return zip([row.id for row in rows], tables.read_embeddings(rows), strict=True)

        return self._iterate_in_batches(read_embeddings)

    def add_entries(
        self,
        embeddings: np.ndarray,
        entries: Sequence[Entry],
        replaced_ids: Sequence[int] = (),
        crops: Sequence[bytes | None] = (),
    ) -> tuple[list[int], list[int]]:
        """Store checked `entries` in one transaction, and return their entry and person ids.

        Each joins its `person_id`; if that is 0, the person with its `label`, who is created if
        needed. Entries with neither become one new person.
        """

        def write_entries(tables: Tables) -> tuple[list[int], list[int], int]:
            labels = dict.fromkeys(entry.label for entry in entries if not entry.person_id)
            existing_person_ids: dict[Any, int] = {}
            if labels.keys() - {None}:
                self._replica.update_labels(tables)
                existing_person_ids = self._replica.person_ids
            new_labels = [label for label in labels if label not in existing_person_ids]
            new_ids = dict(zip(new_labels, tables.insert_people(new_labels), strict=True))
            resolved_ids = {
                person_id: self._resolve_existing_person(tables, person_id)
                for person_id in {entry.person_id for entry in entries} - {0}
            }
            person_ids = [
                resolved_ids.get(entry.person_id)
                or new_ids.get(entry.label)
                or existing_person_ids[entry.label]
                for entry in entries
            ]
            replaced_rows = tables.select_rows(replaced_ids) if replaced_ids else []
            tables.erase_entries(replaced_rows, retained_person_ids=set(person_ids))
            entry_ids = [tables.last_entry_id + 1 + index for index in range(len(entries))]
            tables.insert_entries(entry_ids, person_ids, entries, embeddings, crops)
            return entry_ids, person_ids, len(replaced_rows)

        entry_ids, person_ids, replaced_count = self.store.write(write_entries)
        self.store.finish_replacement(replaced_count)
        return entry_ids, person_ids

    def get_output_directories(self) -> list[Path]:
        """Return the directories in which `cdpm track` wrote this gallery's person ids."""
        return list(map(Path, self.store.read(_read_output_directories)))

    def register_output_directory(self, directory: StrPath) -> None:
        def write_directories(tables: Tables) -> None:
            paths = dict.fromkeys([*_read_output_directories(tables), os.path.realpath(directory)])
            tables.save_setting("output_directories", json.dumps(list(paths)))

        self.store.write(write_directories)

    def get_erased_digests(self) -> set[bytes]:
        """Return the digests of erased entries' crop files, which `cdpm index` skips."""
        return self.store.read(Tables.read_erased_digests)

    def clear_erased_digests(self) -> int:
        """Let `cdpm index` add erased crops again, and return how many digests were stored."""
        digest_count = self.store.write(Tables.clear_erased_digests)
        self.store.finish_replacement(digest_count)
        return digest_count

    def write_backup(self, path: StrPath) -> None:
        """Write a consistent copy, which only its owner can read, while others use the gallery."""
        backup_path = Path(path).expanduser()
        if backup_path.exists():
            if backup_path.samefile(self.path):
                raise CdpmError(
                    f"The backup path {quote_path(backup_path)} is the gallery file. "
                    "Pass another path."
                )
            if backup_path.stat().st_size:
                Store(backup_path, None).database.close()  # Replace nothing but a gallery.
        with write_atomically(backup_path, private=True) as temporary_path:
            self.store.database.run_statements(partial(copy_database, path=temporary_path))

    def __len__(self) -> int:
        return self.store.read(Tables.count_entries)

    def close(self) -> None:
        self.store.database.close()
        self._replica = Replica()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _validate_and_add(
        self,
        vectors: ArrayLike,
        labels: Any,
        person_id: int = 0,
        /,
        *,
        camera: Any = None,
        time: Any = None,
        source: Any = None,
        box: ArrayLike | None = None,
        frame: Any = None,
        crop: Any = None,
        replaces: int | Iterable[int] = (),
        check_label: Callable[[Any], Label | None] = validation.check_optional_label,
    ) -> tuple[list[int], list[int]]:
        """Check the arguments of `add`, `add_person` or `add_to_person`, and store the entries."""
        if not self._has_embedder:
            raise CdpmError(
                f"Cannot add entries to a gallery that was opened with embedder=None. Open it with "
                f"Gallery({str(self.path)!r}, embedder)."
            )
        embeddings, valid_mask = validation.normalize_embeddings(vectors, self.dim)
        if not valid_mask.all():
            raise CdpmError(
                f"vectors[{valid_mask.argmin()}] is all zeros, as for an empty box. Nothing was "
                "added. Omit such rows: mask = vectors.any(axis=1)."
            )

        def broadcast_values(
            values: Any, parameter_name: str, check: Callable[[Any], Any]
        ) -> list[Any]:
            return validation.broadcast_argument(values, len(embeddings), parameter_name, check)

        frames = broadcast_values(frame, "frame", validation.check_frame_number)
        paths = broadcast_values(source, "source", sources.check_source)
        source_keys = [
            (path, frame_number is not None)
            for path, frame_number in zip(paths, frames, strict=True)
        ]
        resolved_sources = {key: sources.resolve_source(*key) for key in set(source_keys)}
        columns = (
            broadcast_values(labels, "labels", check_label),
            broadcast_values(camera, "camera", validation.check_camera),
            broadcast_values(clock.time() if time is None else time, "time", validation.check_time),
            [resolved_sources[key][0] for key in source_keys],
            sources.check_boxes(box, len(embeddings)),
            [resolved_sources[key][1] for key in source_keys],
        )
        is_declared_crop = isinstance(box, str)
        entries = [
            Entry(0, *values, is_declared_crop, person_id, frame_number)  # type: ignore[call-arg]
            for frame_number, *values in zip(frames, *columns, strict=True)
        ]
        crops = broadcast_values(crop, "crop", validation.check_crop)
        return self.add_entries(embeddings, entries, validation.check_ids(replaces), crops)

    def _iterate_in_batches[T](
        self, read_items: Callable[[Tables, list[EntryRow]], Iterable[T]]
    ) -> Iterator[T]:
        def read_batch(tables: Tables) -> tuple[list[EntryRow], list[T]]:
            rows = tables.select_rows_after(last_id, LOAD_BATCH_SIZE)
            return rows, list(read_items(tables, rows))

        last_id = 0
        while True:
            rows, items = self.store.read(read_batch)
            yield from items
            if len(rows) < LOAD_BATCH_SIZE:
                return
            last_id = rows[-1].id

    def _load_replica(self) -> Replica:
        """Bring the replica up to date. Hold the database's lock for as long as it is used."""
        replica = self._replica
        while not self.store.read(replica.load_entries):
            pass
        return replica

    def _select_existing_rows(self, tables: Tables, entry_ids: Any) -> list[EntryRow]:
        checked_ids = validation.check_ids(entry_ids)
        rows = tables.select_rows(checked_ids)
        if missing_ids := set(checked_ids) - {row.id for row in rows}:
            raise CdpmError(f"Gallery {quote_path(self.path)} has no entry {min(missing_ids)}.")
        return rows

    def _resolve_existing_person(self, tables: Tables, person: int | str) -> int:
        """Return the current id of the person with this id, or with this string as their label."""
        if isinstance(person, str):
            person_id = next(iter(self._find_people_by_label(tables, person)), None)
        else:
            person_id = tables.resolve_person(validation.check_id(person))
        if person_id is None:
            raise UnknownPersonError(
                f"Gallery {quote_path(self.path)} has no person with the "
                f"{'label' if isinstance(person, str) else 'id'} {person!r}. They may have been "
                "erased. To list its people, run cdpm gallery list."
            )
        return person_id

    def _find_people_by_label(self, tables: Tables, label: Label) -> list[int]:
        """Return the ids of the people labelled `label`. Both 17 and "17" match either."""
        self._replica.update_labels(tables)
        spellings: list[Label] = [text := str(validation.check_label(label))]
        if len(text) <= 20 and text.removeprefix("-").isdecimal() and str(int(text)) == text:
            spellings.append(int(text))
        return [self._replica.person_ids[s] for s in spellings if s in self._replica.person_ids]


class UnknownPersonError(CdpmError):
    """No person in the gallery has this id or label."""


def _read_output_directories(tables: Tables) -> list[str]:
    directories: list[str] = json.loads(tables.get_setting("output_directories") or "[]")
    return directories
