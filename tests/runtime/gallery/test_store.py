"""Interrupts, killed writers, a full disk, replaced files, and erasure from side files."""

import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

from cdpm import CdpmError, Gallery
from cdpm.runtime.gallery import flat_index
from cdpm.runtime.gallery.store import database
from tests.runtime.gallery.helpers import (
    create_fake_embedder,
    draw_embeddings,
    get_best_labels,
    read_all_files,
)

SECRET = "a-name-to-erase"


def run_with_interrupt(call, event_index):
    """Raise KeyboardInterrupt at a call, return or C return. Return the number of such events."""
    event_count = 0

    def count_event(frame, event, _):
        nonlocal event_count
        if event != "c_call" and frame.f_code is not run_with_interrupt.__code__:
            event_count += 1
            if event_count == event_index:
                raise KeyboardInterrupt

    sys.setprofile(count_event)
    try:
        call()
    finally:
        sys.setprofile(None)
    return event_count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_search_is_correct_after_1000_interrupts(gallery, monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(database, "_PRAGMAS", (*database._PRAGMAS, "synchronous = OFF"))
    generator, embeddings = random.Random(0), draw_embeddings(30)
    other_gallery = Gallery(gallery.path, create_fake_embedder())
    calls = [
        lambda i: gallery.add(embeddings[[i, i]], i, time=i),
        lambda i: gallery.add(embeddings[i], i, time=i, replaces=range(i, 3000, 30)),
        lambda i: gallery.remove(i),
        lambda i: gallery.forget(before=i / 5),
        lambda i: gallery.search(embeddings),
        lambda i: gallery.identify(embeddings[i], 0.5),
    ]
    event_counts, errors = dict.fromkeys(calls, 1), []
    while len(errors) < 1000:
        other_gallery.add(embeddings[index := generator.randrange(30)], index, time=index)
        other_gallery.remove(generator.randrange(60))
        call, index = generator.choice(calls), generator.randrange(30)
        try:
            event_index = generator.randrange(1, int(1.1 * event_counts[call]) + 2)
            event_count = run_with_interrupt(lambda: call(index), event_index)  # noqa: B023
            event_counts[call] = event_count + 20
        except KeyboardInterrupt as error:
            errors.append(error)  # As in a notebook, the traceback keeps its frames alive.
        labels = {entry.id: entry.label for entry in other_gallery.entries()}
        (matches,) = gallery.search(embeddings[0], 10**6)
        assert {match.id: match.label for match in matches} == labels
        expected_scores = embeddings[[match.label for match in matches]] @ embeddings[0]
        assert np.allclose([match.score for match in matches], expected_scores, atol=1e-5)
    other_gallery.close()


WRITER_SCRIPT = """
import os, sys, numpy as np
from types import SimpleNamespace
from cdpm import Gallery
for _ in sys.stdin:
    if not (child := os.fork()):
        gallery = Gallery(sys.argv[1], SimpleNamespace(identity="model-one", dim=768))
        os.write(1, f"{os.getpid()}\\n".encode())
        while True:
            os.write(1, f"{gallery.add(np.ones((3, 768)), 'x')[-1]}\\n".encode())
            gallery.add(np.ones((3, 768)), "y")
            gallery.remove("y")
    os.waitpid(child, 0)
    os.write(1, b"killed\\n")
"""


def test_killed_writer_loses_no_committed_entry(tmp_path):
    path, generator, committed_ids = tmp_path / "g.db", random.Random(0), set()
    command = [sys.executable, "-W", "ignore", "-c", WRITER_SCRIPT, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    reader = Gallery(path, create_fake_embedder(768))
    with reader, subprocess.Popen(command, **pipes) as parent_process:
        for iteration in range(40):
            parent_process.stdin.write(b"start\n")
            child_pid = int(parent_process.stdout.readline())
            if iteration % 2:  # However slow the disk is, half of the writers commit something.
                committed_ids.add(int(parent_process.stdout.readline()))
            time.sleep(generator.uniform(0, 0.02))
            os.kill(child_pid, 9)
            committed_ids |= set(map(int, iter(parent_process.stdout.readline, b"killed\n")))
            assert len(reader) % 3 == 0
        (matches,) = reader.search(np.ones(768), 10**6)
    assert len(committed_ids) >= 20
    assert committed_ids <= {match.id for match in matches if match.score > 0.999}
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.fixture
def limit_file_size():
    """Return a function that makes writes past a file offset fail, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda byte_count: resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_full_disk_refuses_growth_but_allows_replacing_and_erasing(tmp_path, limit_file_size):
    embeddings = draw_embeddings(3000, dim=768)
    with Gallery(tmp_path / "g.db", create_fake_embedder(768)) as gallery:
        ids = gallery.add(embeddings, [f"{i % 3}" for i in range(3000)], time=range(3000))
        limit_file_size(byte_count := gallery.path.stat().st_size)
        with pytest.raises(CdpmError, match="full"):
            gallery.add(embeddings[:200], "too many")
        assert gallery.add(embeddings[:200], "new", replaces=ids[:200])[0] == 3001
        assert gallery.remove("0") == 933
        assert gallery.path.stat().st_size < 0.8 * byte_count
        gallery.add(embeddings[:100], "reuses the space", time=0)
        assert gallery.forget(before=2900) == 1900
        assert gallery.path.stat().st_size < byte_count / 4
        assert get_best_labels(gallery, embeddings[[0, 2998, 2999]]) == ["new", "1", "2"]


def test_erasure_uses_batches_when_the_journal_cannot_grow(tmp_path, monkeypatch):
    run_transaction = database.Database.run_transaction

    def fail_if_journal_grew(self, operation, write=False):
        def run_and_check_journal(connection):
            result = operation(connection)
            if os.path.getsize(f"{self.path}-journal") > database.JOURNAL_RESERVE_BYTES:
                error = sqlite3.OperationalError("database or disk is full")
                error.sqlite_errorcode = sqlite3.SQLITE_FULL
                failures.append(error)
                raise error
            return result

        return run_transaction(self, run_and_check_journal, write)

    failures = []
    monkeypatch.setattr(database, "JOURNAL_RESERVE_BYTES", 1 << 20)
    with Gallery(tmp_path / "g.db", create_fake_embedder(768)) as gallery:
        gallery.add(draw_embeddings(2000, dim=768), [SECRET, "bo"] * 1000)
        monkeypatch.setattr(database.Database, "run_transaction", fail_if_journal_grew)
        assert (gallery.remove(SECRET), len(gallery)) == (1000, 1000)
    assert failures
    assert SECRET.encode() not in read_all_files(tmp_path)


def test_rolling_gallery_reuses_its_space_and_never_reloads(tmp_path, monkeypatch):
    embeddings = draw_embeddings(1500, dim=768)
    with Gallery(tmp_path / "g.db", create_fake_embedder(768)) as gallery:
        gallery.add(embeddings[:500], range(500), time=range(500))
        gallery.search(embeddings[0])
        byte_count = gallery.path.stat().st_size
        monkeypatch.setattr(flat_index.FlatIndex, "__init__", None)
        for start in range(500, 1500, 20):
            labels = list(range(start, start + 20))
            gallery.add(embeddings[labels], labels, time=labels)
            assert gallery.forget(before=start - 480) == 20
            queries = embeddings[[start - 481, start - 480, start]]
            assert gallery.identify(queries, 0.9) == [None, start - 480, start]
        assert gallery.path.stat().st_size < byte_count + 400_000
        monkeypatch.undo()


@pytest.mark.parametrize("replace", [os.replace, shutil.copyfile, shutil.copy2])
def test_open_gallery_sees_a_replaced_file_with_the_same_history(gallery, tmp_path, replace):
    gallery.add(draw_embeddings(1), "anna")
    with Gallery(tmp_path / "other.db", create_fake_embedder()) as other_gallery:
        other_gallery.add(draw_embeddings(1, seed=1), "bert")
    assert get_best_labels(gallery, draw_embeddings(1)) == ["anna"]
    file_stat = gallery.path.stat()
    replace(other_gallery.path, gallery.path)
    os.utime(gallery.path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    assert gallery.identify([*draw_embeddings(1), *draw_embeddings(1, 1)], 0.99) == [None, "bert"]
    gallery.add(draw_embeddings(1), "carl")
    with Gallery(gallery.path) as reopened_gallery:
        assert [entry.label for entry in reopened_gallery.entries()] == ["bert", "carl"]


def test_restored_backup_does_not_reuse_ids_in_an_open_gallery(gallery, tmp_path):
    gallery.add(np.eye(8)[0], "anna")
    gallery.write_backup(tmp_path / "backup.db")
    assert (gallery.add_person(np.eye(8)[1], "bo"), gallery.remove("anna")) == (2, 1)
    assert gallery.identify(np.eye(8)[:2], 0.9) == [None, "bo"]
    shutil.copyfile(tmp_path / "backup.db", gallery.path)
    assert (gallery.add(np.eye(8)[2], "carl"), gallery.find_person("carl")) == ([3], 3)
    assert gallery.identify(np.eye(8)[:3], 0.9) == ["anna", None, "carl"]


def test_deleted_file_raises(gallery):
    gallery.add(draw_embeddings(1), "anna")
    gallery.path.unlink()
    with pytest.raises(CdpmError, match="No gallery"):
        gallery.add(draw_embeddings(1), "bo")


def test_every_journal_is_overwritten_before_it_is_released(gallery, tmp_path):
    gallery.add(draw_embeddings(1), SECRET, camera=SECRET, source=SECRET, crop=SECRET.encode())
    os.link(f"{gallery.path}-journal", tmp_path / "journal-blocks")
    gallery.add(draw_embeddings(1, 1), "bo", camera="door", crop=b"jpeg")
    assert not any((tmp_path / "journal-blocks").read_bytes())
    gallery.remove(SECRET)
    file_bytes = read_all_files(tmp_path)
    assert SECRET.encode() not in file_bytes
    assert draw_embeddings(1).tobytes() not in file_bytes


def test_journal_of_a_killed_writer_is_overwritten(gallery, tmp_path):
    gallery.add(draw_embeddings(1), SECRET)
    with closing(sqlite3.connect(gallery.path, isolation_level=None)) as connection:
        connection.executescript("PRAGMA cache_size = 1; BEGIN; DELETE FROM chunk_data")
        connection.execute("INSERT INTO settings VALUES ('spill', zeroblob(500000))")
        (directory := tmp_path / "crashed").mkdir()
        for suffix in ("", "-journal"):
            shutil.copy(f"{gallery.path}{suffix}", directory / f"g.db{suffix}")
    os.link(directory / "g.db-journal", directory / "journal-blocks")
    assert SECRET.encode() in (directory / "journal-blocks").read_bytes()
    with Gallery(directory / "g.db") as recovered_gallery:
        assert recovered_gallery.remove(SECRET) == 1
    assert SECRET.encode() not in read_all_files(directory)


@pytest.mark.parametrize("stays_open", [False, True])
def test_erasure_in_wal_mode_leaves_no_copy(gallery, tmp_path, stays_open):
    with closing(sqlite3.connect(gallery.path)) as other_connection:
        other_connection.execute("PRAGMA journal_mode = WAL")
        other_connection.execute("SELECT * FROM settings").fetchall()
        if not stays_open:
            other_connection.close()
        gallery.add(draw_embeddings(2), [SECRET, "bo"])
        assert gallery.remove(SECRET) == 1
        command = ["grep", "-rl", SECRET, tmp_path]  # Closing a file here would release its locks.
        assert subprocess.run(command, capture_output=True).stdout == b""
    assert get_best_labels(gallery, draw_embeddings(2)) == ["bo", "bo"]
    assert not os.path.exists(f"{gallery.path}-wal")


def test_erasure_reports_a_wal_reader_that_pins_the_data(gallery, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "CHECKPOINT_TIMEOUT_SECONDS", 0)
    gallery.add(draw_embeddings(1), SECRET)
    with closing(sqlite3.connect(gallery.path, isolation_level=None)) as other_connection:
        other_connection.execute("PRAGMA journal_mode = WAL")
        other_connection.execute("BEGIN")
        other_connection.execute("SELECT * FROM settings").fetchall()
        with pytest.raises(CdpmError, match="copies remain"):
            gallery.remove(SECRET)
    assert len(gallery) == 0
    assert SECRET.encode() not in read_all_files(tmp_path)
