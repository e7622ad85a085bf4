"""Galleries of format 1. Earlier releases wrote the stored files: never generate them again."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from cdpm import CdpmError, Gallery
from tests.runtime.gallery.helpers import (
    STORED_DIRECTORY,
    create_fake_embedder,
    draw_embeddings,
    read_all_files,
)


@pytest.fixture
def path(tmp_path):
    return shutil.copy(STORED_DIRECTORY / "version-1.gallery", tmp_path)


def insert_format_1_rows(path, rows):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executemany("INSERT INTO entries VALUES (NULL, ?, NULL, 0, ?, ?, ?, ?)", rows)


def check_stored_entries(gallery):
    first_entry, second_entry = gallery.entry(1), gallery.entry(3)
    assert first_entry[:6] == (1, "Zoë", "door", 1.5, "frame.jpg", (1, 2, 30, 40))
    assert (second_entry[:6], second_entry.whole) == ((3, 7, None, 3.0, "crop.jpg", None), True)
    assert gallery.identify(np.eye(8)[:3], 0.999) == ["Zoë", None, 7]


def test_format_1_opens_with_entries_ids_and_threshold(path):
    with Gallery(path, create_fake_embedder()) as gallery:
        check_stored_entries(gallery)
        assert (gallery.threshold, gallery.person_count) == (pytest.approx(0.6), 2)
        assert gallery.add(draw_embeddings(1), "Zoë") == [4]
        assert gallery.entry(4).person_id == gallery.entry(1).person_id


def test_format_1_backup_restored_under_an_open_gallery_is_migrated(gallery, path):
    gallery.add(np.eye(8)[0], "anna")
    shutil.copyfile(path, gallery.path)
    check_stored_entries(gallery)


def test_migration_infers_label_origins(path):
    blob = draw_embeddings(1).tobytes()
    rows = [(label, b"/in/anna/1.png", "whole", b"x", blob) for label in ("anna", "1", "Anna B")]
    insert_format_1_rows(path, [*rows, ("anna", b"/in/anna/\xff.png", None, b"x", blob)])
    with Gallery(path) as gallery:
        origins = [entry.label_origin for entry in gallery.entries()]
    assert origins[2:] == ["directory", "filename", "option", "program"]


def test_migrated_file_is_erasable_and_shrinks(path, tmp_path):
    blobs = [row.tobytes() for row in draw_embeddings(8000)]
    insert_format_1_rows(path, [("to-erase", b"source" * 20, None, None, blob) for blob in blobs])
    with Gallery(path) as gallery:
        assert [row.tobytes() for _, row in gallery.vectors()][2:] == blobs
        assert gallery.remove("to-erase") == 8000
        check_stored_entries(gallery)
        assert gallery.path.stat().st_size < 300_000
    file_bytes = read_all_files(tmp_path)
    assert not any(value in file_bytes for value in (b"to-erase", b"sourcesource", *blobs[::200]))


KILLED_MIGRATION_SCRIPT = """
import os, shutil, sys
from cdpm import Gallery
from cdpm.runtime.gallery.store import database, tables
database._PRAGMAS += ("cache_size = 2",)  # So that uncommitted pages reach the file.
points = [(tables.Tables, "insert_entries"), (tables.Tables, "save_revision")]
for index, (owner, name) in enumerate([*points, (database.Database, "_zero_side_files")]):
    if not os.fork():
        setattr(owner, name, lambda *_, **__: os.kill(os.getpid(), 9))
        Gallery(shutil.copy(sys.argv[1], f"{sys.argv[1]}-{index}"))
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -9
"""


def test_killed_migration_loses_nothing(path):
    blobs = [row.tobytes() for row in draw_embeddings(2500)]
    insert_format_1_rows(path, [(i % 7, None, None, None, blob) for i, blob in enumerate(blobs)])
    subprocess.check_call([sys.executable, "-W", "ignore", "-c", KILLED_MIGRATION_SCRIPT, path])
    for index in range(3):
        with Gallery(f"{path}-{index}") as gallery:
            check_stored_entries(gallery)
            assert [row.tobytes() for _, row in gallery.vectors()][2:] == blobs
            assert [entry.label for entry in gallery.entries()][2:] == [i % 7 for i in range(2500)]


def test_read_only_format_1_is_served_from_memory(path, tmp_path, monkeypatch):
    connect, contents = sqlite3.connect, read_all_files(tmp_path)
    monkeypatch.setattr(
        sqlite3, "connect", lambda name, **options: connect(name.replace("=rw", "=ro"), **options)
    )
    with Gallery(path) as gallery:
        check_stored_entries(gallery)
        with pytest.raises(CdpmError, match="readonly"):
            gallery.remove("Zoë")
        check_stored_entries(gallery)
    assert read_all_files(tmp_path) == contents


def test_newer_format_is_refused(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 3")
    with pytest.raises(CdpmError, match=r"version 3.*Upgrade cdpm"):
        Gallery(path)
