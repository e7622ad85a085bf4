"""The part of `Gallery` that works on people. A person exists as long as they have an entry.

A parameter called `person`, `source` or `target` is a person id, or a label as a string.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery import validation
from cdpm.runtime.gallery.base import GalleryBase
from cdpm.runtime.gallery.base import UnknownPersonError as UnknownPersonError
from cdpm.runtime.gallery.records import Label, Person
from cdpm.runtime.gallery.store.tables import Tables


class PeopleMixin(GalleryBase):
    @property
    def person_count(self) -> int:
        return self.store.read(Tables.count_people)

    def people(self) -> list[Person]:
        """Return every person, in the order of their ids."""
        return self.store.read(Tables.read_people)

    def add_person(self, vectors: ArrayLike, label: Label | None = None, **details: Any) -> int:
        """Store a person's entries and return their id, which is new unless `label` is known.

        `details` are the keyword arguments of `add`.
        """
        if not len(validation.normalize_embeddings(vectors, self.dim)[0]):
            raise CdpmError("vectors is empty. A person needs at least one entry.")
        return self._validate_and_add(vectors, validation.check_optional_label(label), **details)[
            1
        ][0]

    def add_to_person(self, person_id: int, vectors: ArrayLike, **details: Any) -> list[int]:
        """Store more entries of a person, as `add` does. Raise `UnknownPersonError` if erased."""
        if not validation.check_id(person_id):
            raise UnknownPersonError("person_id is 0. Pass an id that add_person returned.")
        return self._validate_and_add(vectors, None, int(person_id), **details)[0]

    def find_person(self, person: int | str) -> int:
        """Return the current id of a person, or raise `UnknownPersonError`."""
        return self.store.read(lambda tables: self._resolve_existing_person(tables, person))

    def has_person(self, person_id: int) -> bool:
        return self._resolve_person_id(person_id) is not None

    def resolve_id(self, person_id: int) -> int:
        """Return the id that `person_id` has been merged into, or itself."""
        return self._resolve_person_id(person_id) or int(person_id)

    def get_merged_ids(self, person_id: int) -> list[int]:
        """Return the former ids that resolve to `person_id`."""
        return self.store.read(lambda t: t.select_merged_ids(validation.check_id(person_id)))

    def get_label(self, person_id: int) -> Label | None:
        """Return the label of a person, or `None` if they have none or are unknown."""
        resolved_id = self.resolve_id(person_id)
        if resolved_id < 0:
            return None
        return self.store.read(lambda tables: tables.read_labels([resolved_id]).get(resolved_id))

    def get_person_vectors(self, person_id: int) -> tuple[list[int], np.ndarray]:
        """Return a person's entry ids, oldest first, and their (N, D) embeddings."""
        checked_id = validation.check_id(person_id)

        def read_embeddings(tables: Tables) -> tuple[list[int], np.ndarray]:
            rows = tables.select_rows_of_people([tables.resolve_person(checked_id) or 0])
            return [row.id for row in rows], tables.read_embeddings(rows)

        return self.store.read(read_embeddings)

    def rename_person(self, person: int | str, label: Label | None) -> None:
        """Set a person's label, which no one else may have. `None` removes it."""
        label = validation.check_optional_label(label)

        def write_label(tables: Tables) -> None:
            person_id = self._resolve_existing_person(tables, person)
            self._check_label_is_unused(tables, label, person_id)
            tables.save_label(person_id, label)

        self.store.write(write_label)
        self.store.finish_replacement(1)

    def merge_people(self, source: int | str, target: int | str) -> int:
        """Move the entries of `source` to `target`, and return the id to which both now resolve.

        `target` keeps their label, or takes that of `source` if they have none.
        """

        def write_merge(tables: Tables) -> int:
            source_id, target_id = (
                self._resolve_existing_person(tables, p) for p in (source, target)
            )
            if source_id != target_id:
                labels = tables.read_labels([source_id, target_id])
                tables.merge_people(source_id, target_id)
                if source_id in labels and target_id not in labels:
                    tables.save_label(target_id, labels[source_id])
            return target_id

        target_id = self.store.write(write_merge)
        self.store.finish_replacement(1)
        return target_id

    def split_person(self, entry_ids: int | Iterable[int], label: Label | None = None) -> int:
        """Move entries to a new person, and return that person's id."""
        checked_ids, label = validation.check_ids(entry_ids), validation.check_optional_label(label)
        if not checked_ids:
            raise CdpmError("entry_ids is empty. A person needs at least one entry.")

        def write_split(tables: Tables) -> int:
            self._check_label_is_unused(tables, label, None)
            (person_id,) = tables.insert_people([label])
            self._move_entries(tables, checked_ids, person_id)
            return person_id

        return self.store.write(write_split)

    def move_entries(self, entry_ids: int | Iterable[int], person: int | str) -> None:
        """Move entries to an existing person."""
        checked_ids = validation.check_ids(entry_ids)
        self.store.write(
            lambda t: self._move_entries(t, checked_ids, self._resolve_existing_person(t, person))
        )

    def remove_person(self, person: int | str) -> int:
        """Erase a person, and return the number of their entries: 0 if they are unknown."""
        try:
            return self.store.erase(
                lambda t: t.select_rows_of_people([self._resolve_existing_person(t, person)])
            )
        except UnknownPersonError:
            return 0

    def _resolve_person_id(self, person_id: int) -> int | None:
        if isinstance(person_id, int | np.integer) and person_id == -1:  # An undecided track.
            return None
        return self.store.read(lambda t: t.resolve_person(validation.check_id(person_id)))

    def _move_entries(self, tables: Tables, entry_ids: list[int], person_id: int) -> None:
        rows = self._select_existing_rows(tables, entry_ids)
        tables.move_entries(rows, person_id)
        tables.erase_empty_people({row.person_id for row in rows})

    def _check_label_is_unused(
        self, tables: Tables, label: Label | None, person_id: int | None
    ) -> None:
        owner_ids = (
            set() if label is None else set(self._find_people_by_label(tables, label)) - {person_id}
        )
        if owner_ids:
            raise CdpmError(
                f"Person {owner_ids.pop()} already has the label {label!r}. Choose another label, "
                "or merge the two people (merge_people, or cdpm gallery merge)."
            )
