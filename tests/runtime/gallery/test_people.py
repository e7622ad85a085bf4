from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cdpm import CdpmError, Gallery
from cdpm.runtime.gallery.people import UnknownPersonError
from tests.runtime.gallery.helpers import create_fake_embedder, get_best_labels, read_all_files

BASIS = np.eye(8, dtype=np.float32)


@pytest.fixture
def reader(gallery):
    """A second connection that has loaded anna (person 1), and visitors 2 and 3."""
    gallery.add(BASIS[:2], "anna", time=[10, 20])
    assert [gallery.add_person(BASIS[i], time=10 * i) for i in (2, 3)] == [2, 3]
    with Gallery(gallery.path) as opened_gallery:
        assert get_best_labels(opened_gallery, BASIS[:4]) == ["anna", "anna", None, None]
        yield opened_gallery


def test_people_lists_labels_counts_and_times(reader):
    assert reader.people() == [(1, "anna", 2, 10, 20), (2, None, 1, 20, 20), (3, None, 1, 30, 30)]
    assert [reader.get_label(i) for i in (-1, 1, 2, 99)] == [None, "anna", None, None]
    assert [reader.has_person(i) for i in (-1, 1, 99)] == [False, True, False]


def test_person_ids_are_unique_across_connections_and_never_reused(gallery):
    def add_and_erase_people(_):
        with Gallery(gallery.path, create_fake_embedder()) as connection:
            person_ids = [connection.add_person(BASIS[0]) for _ in range(10)]
            assert sum(map(connection.remove_person, person_ids)) == 10
            return person_ids

    with ThreadPoolExecutor(3) as pool:
        person_ids = [i for ids in pool.map(add_and_erase_people, range(3)) for i in ids]
    assert sorted(person_ids) == list(range(1, 31))
    assert gallery.add_person(BASIS[0]) == 31


def test_replacing_every_entry_keeps_the_person(gallery, reader):
    (entry_id,) = gallery.add_to_person(1, BASIS[7], replaces=[1, 2], camera="door")
    entry_ids, embeddings = reader.get_person_vectors(1)
    assert (entry_ids, embeddings.tolist()) == ([entry_id], BASIS[7:].tolist())
    assert reader.search_people(BASIS[7], 1) == [[(1, "anna", 1, entry_id)]]


def test_rename_propagates_to_open_galleries_and_erases_the_old_label(gallery, reader):
    gallery.rename_person("anna", "Berta")
    gallery.rename_person(2, "carl")
    assert reader.identify(BASIS[:4], 0.9) == ["Berta", "Berta", "carl", None]
    assert b"anna" not in read_all_files(gallery.path.parent)
    with pytest.raises(CdpmError, match="Person 2 already has the label 'carl'"):
        gallery.rename_person(3, "carl")
    gallery.rename_person("carl", None)
    assert reader.identify(BASIS[2], 0.9) == [None]
    assert gallery.add_person(BASIS[5], "anna") == 4


def test_merges_resolve_transitively_and_carry_the_label(gallery, reader):
    assert (gallery.merge_people("anna", 2), gallery.merge_people(1, 3)) == (2, 3)
    assert gallery.merge_people(3, 1) == 3
    assert [reader.resolve_id(i) for i in (1, 2, 3, 99)] == [3, 3, 3, 99]
    assert (reader.get_merged_ids(3), reader.get_label(1)) == ([1, 2], "anna")
    assert reader.identify(BASIS[:4], 0.9) == ["anna"] * 4
    gallery.add_to_person(1, BASIS[4])
    assert {entry.person_id for entry in reader.entries(2)} == {3}
    assert (gallery.remove_person(1), gallery.remove_person(1), reader.person_count) == (5, 0, 0)
    with pytest.raises(UnknownPersonError, match="id 2"):
        gallery.add_to_person(2, BASIS[0])


def test_split_and_move_entries(gallery, reader):
    assert gallery.split_person([2], "bo") == 4
    gallery.move_entries(3, "bo")
    assert reader.identify(BASIS[:4], 0.9) == ["anna", "bo", "bo", None]
    with pytest.raises(CdpmError, match="no entry 99"):
        gallery.split_person([1, 99])
    assert [person.id for person in reader.people()] == [1, 3, 4]


def test_forget_can_keep_labeled_people(gallery, reader):
    assert gallery.forget(before=25, keep_labeled=True) == 1
    assert [person.id for person in reader.people()] == [1, 3]
    assert (gallery.forget(before=25), reader.has_person(1)) == (2, False)


def test_output_directories_persist(gallery, reader, tmp_path):
    for _ in range(2):
        gallery.register_output_directory(tmp_path / "out")
    assert reader.get_output_directories() == [tmp_path.resolve() / "out"]
