import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from cdpm import CdpmError, Embedder, Gallery
from cdpm.runtime.evaluation.decision_rule import CameraThresholds, ThresholdCalibration
from tests.runtime.gallery.helpers import (
    create_fake_embedder,
    draw_embeddings,
    get_best_labels,
    read_all_files,
    save_thresholds,
)

QUERY = [[0.6, 0.8, 0, 0, 0, 0, 0, 0]]


def test_add_search_identify_remove(gallery):
    embeddings, time = draw_embeddings(3), datetime(2026, 3, 1)
    assert gallery.search(embeddings[0]) == [[]]
    labels = ["anna", "o'; DROP TABLE entries; --", 7]
    ids = gallery.add(embeddings, labels, camera="door", time=time)
    (best_match, *other_matches), no_matches = gallery.search([embeddings[0], np.zeros(8)], k=5)
    assert (best_match, len(other_matches), no_matches) == (
        (ids[0], "anna", pytest.approx(1)),
        2,
        [],
    )
    queries = [embeddings[2], draw_embeddings(1, 9)[0], np.zeros(8)]
    assert gallery.identify(queries, threshold=0.99) == [7, None, None]
    assert gallery.entry(ids[0])[:5] == (ids[0], "anna", "door", time.timestamp(), None)
    assert (gallery.remove("anna"), gallery.remove("anna"), len(gallery)) == (1, 0, 2)
    assert gallery.add(embeddings[0] * 3, "bo")[0] > ids[-1]
    assert gallery.search(embeddings[0], k=1)[0][0][1:] == ("bo", pytest.approx(1))
    assert gallery.add([], []) == gallery.search([]) == gallery.identify([], 0.5) == []
    assert {path.stat().st_mode & 0o777 for path in gallery.path.parent.iterdir()} == {0o600}


def test_tracker_features_are_accepted_as_embeddings(gallery):
    embeddings = draw_embeddings(2)
    gallery.add(np.column_stack([0.8 * embeddings, [0.6, 0.6]]), ["anna", "bo"])
    assert gallery.identify(embeddings, 0.9999) == ["anna", "bo"]


def test_add_replaces_entries_atomically(gallery):
    old_id, other_id = gallery.add(draw_embeddings(2), ["a name to erase", "bo"])
    with pytest.raises(CdpmError, match="all zeros"):
        gallery.add(np.zeros(8), "anna", replaces=old_id)
    assert gallery.identify(draw_embeddings(2), 0.99) == ["a name to erase", "bo"]
    (new_id,) = gallery.add(draw_embeddings(1), "anna", replaces=[old_id])
    assert [match.id for match in gallery.search(draw_embeddings(1))[0]] == [new_id, other_id]
    assert b"a name to erase" not in read_all_files(gallery.path.parent)


def test_remove_matches_integer_and_decomposed_labels(gallery):
    gallery.add(draw_embeddings(4), ["17", "Zoe\u0308", 17, "017"])
    assert (gallery.remove(17), gallery.remove("Zo\xeb"), len(gallery)) == (2, 1, 1)


def test_entry_stores_video_frame_and_crop(gallery, tmp_path):
    (video_path := tmp_path / "door.mp4").write_bytes(b"video")
    crops, boxes = [b"jpeg\0\0", None], [[1, 2, 30, 40], [5, 6, 70, 80]]
    ids = gallery.add(
        draw_embeddings(2), "anna", source=video_path, frame=[3, 9], box=boxes, crop=crops
    )
    entry = gallery.entry(ids[1])
    assert (entry.source, entry.frame, entry.box) == (str(video_path), 9, (5, 6, 70, 80))
    assert list(map(gallery.get_crop, ids)) == crops


@pytest.mark.parametrize(
    ("filters", "expected_labels"),
    [
        ({"camera": "door"}, "ac"),
        ({"camera": ["hall", 3]}, "bd"),
        ({"camera": "roof"}, ""),
        ({"since": 20}, "bcde"),
        ({"since": 20, "before": datetime.fromtimestamp(40)}, "bc"),
        ({"camera": "door", "before": 30}, "a"),
    ],
)
def test_search_filters_by_camera_and_time(gallery, filters, expected_labels):
    cameras, times = ["door", "hall", "door", 3, None], [10, 20, 30, 40, 50]
    gallery.add(draw_embeddings(5), list("abcde"), camera=cameras, time=times)
    for search in (gallery.search, gallery.search_people):
        labels = [match.label for match in search(QUERY, **filters)[0]]
        assert sorted(labels) == list(expected_labels)


def test_saved_threshold_depends_on_person_count_not_entry_count(gallery):
    gallery.add(np.eye(8)[:1], "anna")
    with pytest.raises(CdpmError, match="cdpm threshold"):
        gallery.identify(QUERY)
    save_thresholds(gallery, {1: 0.5, 4: 0.7})
    gallery.add(np.eye(8)[[0] * 50], "anna")
    gallery.add_person(QUERY)
    assert (gallery.identify(QUERY), gallery.threshold) == (["anna"], 0.5)
    gallery.add(np.eye(8)[5:], ["bo", "carl", "dora"])
    assert (gallery.identify(QUERY), gallery.threshold) == ([None], 0.7)


def test_identify_uses_cross_camera_threshold_for_other_cameras_only(gallery):
    gallery.save_calibration(ThresholdCalibration(CameraThresholds(((1, 0.9),), ((1, 0.5),))))
    gallery.add(np.eye(8)[:2], ["anna", "bo"], camera=["door", None])
    labels = [gallery.identify(QUERY, camera=camera)[0] for camera in (None, "door", "hall")]
    assert labels == [None, None, "anna"]


def test_identify_warns_when_saved_threshold_reaches_one(gallery):
    save_thresholds(gallery, {1: 0.5, 4: 1.0})
    gallery.add(draw_embeddings(4), range(4))
    with pytest.warns(UserWarning, match="exceeds its calibrated range"):
        assert gallery.identify(draw_embeddings(1, seed=1)) == [None]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda g: g.add(draw_embeddings(2) * [[1], [0]], "a"), r"vectors\[1\] is all zeros"),
        (lambda g: g.add(draw_embeddings(2) * [[1], [np.nan]], "a"), r"vectors\[1\] is not finite"),
        (lambda g: g.add(draw_embeddings(2, dim=9), "a"), r"\(N, 8\)"),
        (lambda g: g.add(draw_embeddings(2), ["a"]), "labels has 1 values"),
        (lambda g: g.add(draw_embeddings(2), ["a", None]), "label=None"),
        (lambda g: g.add(draw_embeddings(2), {"a", "b"}), "a set"),
        (lambda g: g.add(draw_embeddings(2), "a", box=[1, 2, 3, 4]), "box has 1 rows"),
        (lambda g: g.add(QUERY, "a", time=1.7e12), "milliseconds"),
        (lambda g: g.add(QUERY, "a", frame=0), "frame=0"),
        (lambda g: g.add(QUERY, "a", crop="a.jpg"), "crop='a.jpg'"),
        (lambda g: g.add_person([]), "at least one entry"),
        (lambda g: Gallery(g.path, "model"), "an Embedder"),
        (lambda g: g.search(QUERY, k=0), "k=0"),
        (lambda g: g.search(QUERY, since=9, before=1), "since=9 is later"),
        (lambda g: g.identify(QUERY, threshold=60), "cosine"),
        (lambda g: g.forget(before="yesterday"), "datetime"),
        (lambda g: g.entry(1), "no entry 1"),
        (lambda g: g.write_backup(g.path), "is the gallery"),
        (lambda g: Gallery(g.path).add(QUERY, "a"), "embedder=None"),
        (lambda g: Gallery(g.path.with_name("other.db")), "No gallery"),
    ],
)
def test_invalid_argument_raises_and_changes_nothing(gallery, call, cause):
    with pytest.raises(CdpmError, match=cause):
        call(gallery)
    assert (len(gallery), gallery.person_count) == (0, 0)


@pytest.mark.parametrize("ids", ["12", b"\x01", [1, "2"], [1.5], [True], None, [2**70]])
def test_invalid_id_erases_nothing(gallery, ids):
    gallery.add(draw_embeddings(12), "anna")
    for call in (gallery.remove_ids, gallery.entry):
        with pytest.raises(CdpmError, match="64-bit integer"):
            call(ids)
    assert len(gallery) == 12
    assert (gallery.remove_ids(12), gallery.remove_ids(np.array([1, 2]))) == (1, 2)


def test_files_that_are_not_galleries_are_not_modified(gallery, tmp_path):
    (tmp_path / "notes.db").write_text("These are my notes, and not a database at all.")
    with closing(sqlite3.connect(tmp_path / "app.db")) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE users (name)")
    contents = read_all_files(tmp_path)
    for name in ("notes.db", "app.db", "."):
        with pytest.raises(CdpmError, match=tmp_path.name):
            Gallery(tmp_path / name, create_fake_embedder())
        with pytest.raises(CdpmError, match=tmp_path.name):
            gallery.write_backup(tmp_path / name)
    assert read_all_files(tmp_path) == contents


def test_backup_is_a_private_complete_copy(gallery, tmp_path):
    gallery.add(draw_embeddings(3), ["anna", "bo", 7], camera="door")
    save_thresholds(gallery, {1: 0.99})
    for _ in range(2):
        gallery.write_backup(backup_path := tmp_path / "backups/a.db")
    assert list(backup_path.parent.iterdir()) == [backup_path]
    assert backup_path.stat().st_mode & 0o777 == 0o600
    with Gallery(backup_path) as backup:
        assert list(backup.entries()) == list(gallery.entries())
        assert backup.identify(draw_embeddings(3)) == ["anna", "bo", 7]


def test_closed_gallery_raises(gallery):
    gallery.close()
    with pytest.raises(CdpmError, match="is closed"):
        gallery.search(QUERY)


def test_gallery_accepts_any_precision_of_its_model_only(bundle, embedder, figures, tmp_path):
    with Gallery(tmp_path / "g.db", embedder) as gallery:
        gallery.add(embedder.embed(figures[::5]), range(8))
    int8_embedder = Embedder(bundle, precision="int8")
    with Gallery(tmp_path / "g.db", int8_embedder) as gallery:
        assert gallery.identify(int8_embedder.embed(figures[::5]), 0.7) == list(range(8))
    with pytest.raises(CdpmError, match=r"another model.*--rebuild"):
        Gallery(tmp_path / "g.db", create_fake_embedder(embedder.dim))


def test_threads_share_one_gallery(gallery):
    def add_and_find(seed):
        gallery.add(draw_embeddings(1, seed), seed)
        return get_best_labels(gallery, draw_embeddings(1, seed))[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add_and_find, range(40))) == list(range(40))


def get_label(person_index):
    return f"person-{person_index}-" * (1 + 9 * person_index)


class GalleryMachine(RuleBasedStateMachine):
    """Compares a writer, and a reader that stays open, with a dictionary."""

    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.writer = Gallery(Path(self.directory.name, "g.db"), create_fake_embedder(400))
        self.reader = Gallery(self.writer.path)
        self.entries, self.erased_embeddings, self.seed = {}, [], 0

    @rule(person_index=st.integers(0, 4), row_count=st.integers(0, 200), time=st.integers(0, 9))
    def add_entries(self, person_index, row_count, time):
        self.seed += 1
        embeddings = draw_embeddings(row_count, self.seed, 400)
        ids = self.writer.add(
            embeddings, get_label(person_index), time=time, source=f"file-{time}-"
        )
        self.entries |= {
            i: [person_index, time, row] for i, row in zip(ids, embeddings, strict=True)
        }

    @rule(person_index=st.integers(0, 4))
    def remove_person(self, person_index):
        assert self.writer.remove(get_label(person_index)) == self._erase_entries(
            lambda e: e[0] == person_index
        )

    @rule(before=st.integers(0, 9))
    def forget_entries(self, before):
        assert self.reader.forget(before=before) == self._erase_entries(lambda e: e[1] < before)

    @precondition(lambda self: self.entries)
    @rule(person_index=st.integers(0, 4))
    def rename_or_merge(self, person_index):
        people = [entry[0] for entry in self.entries.values()]
        method = self.writer.merge_people if person_index in people else self.writer.rename_person
        method(get_label(people[0]), get_label(person_index))
        for entry in self.entries.values():
            entry[0] = person_index if entry[0] == people[0] else entry[0]

    def _erase_entries(self, is_selected):
        ids = [i for i, entry in self.entries.items() if is_selected(entry)]
        self.erased_embeddings += [self.entries.pop(i)[2] for i in ids][:: 1 + len(ids) // 3]
        return len(ids)

    @invariant()
    def check_search_results(self):
        query = draw_embeddings(1, 0, 400)[0]
        ids = sorted(self.entries, key=lambda i: -self.entries[i][2] @ query)
        expected = [(i, get_label(self.entries[i][0])) for i in ids]
        assert [match[:2] for match in self.reader.search(query, 4)[0]] == expected[:4]
        expected_labels = list(dict.fromkeys(label for _, label in expected))
        assert [match.label for match in self.writer.search_people(query)[0]] == expected_labels
        assert (len(self.reader), self.reader.person_count) == (len(ids), len(expected_labels))

    @invariant()
    def check_no_erased_data_on_disk(self):
        file_bytes = read_all_files(self.directory.name)
        for position, prefix in enumerate(("person", "file")):
            values = {entry[position] for entry in self.entries.values()}
            assert {i for i in range(10) if f"{prefix}-{i}-".encode() in file_bytes} == values
        assert not any(
            embedding[:4].tobytes() in file_bytes for embedding in self.erased_embeddings
        )

    def teardown(self):
        self.writer.close()
        self.reader.close()
        self.directory.cleanup()


TestGalleryMachine = GalleryMachine.TestCase
TestGalleryMachine.settings = settings(max_examples=8, stateful_step_count=12)
