"""The labels that indexing reads, and what an entry keeps when its file changes or moves."""

import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cdpm import CdpmError, Gallery
from cdpm.runtime.gallery.indexing import Listing, index_crops
from cdpm.runtime.gallery.store.tables import Tables
from tests.runtime.gallery.helpers import PixelEmbedder, save_crops

EMBEDDER = PixelEmbedder()


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path / "g.db", EMBEDDER) as opened_gallery:
        yield opened_gallery


@pytest.fixture
def save_figures(figures, tmp_path):
    return lambda crop_names, start=0: save_crops(figures[start:], tmp_path, crop_names)


@pytest.fixture
def move_path(tmp_path):
    def rename_path(old_name, new_name):
        (tmp_path / new_name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / old_name).rename(tmp_path / new_name)

    return rename_path


def run_index(gallery, name, label=None, relabel=False):
    listing = Listing(gallery.path.parent / name, label)
    return index_crops(gallery, EMBEDDER, listing, relabel=relabel)


def get_labels(gallery):
    """Return each entry's label by its relative source, which must be unique."""
    prefix = f"{gallery.path.parent}/"
    labels = {
        e.source.removeprefix(prefix).removesuffix(".png"): e.label for e in gallery.entries()
    }
    assert len(labels) == len(gallery)
    return labels


def add_from_program(gallery, labels):
    paths = [gallery.path.parent / f"{name}.png" for name in labels]
    gallery.add(EMBEDDER.embed(paths), list(labels.values()), source=paths, camera="gate")


def test_second_run_adds_only_new_files_and_reports_unusable_ones(gallery, save_figures, tmp_path):
    save_figures("in/anna/1 in/bo/door/1")
    (tmp_path / "in/anna/broken.jpg").write_text("no image")
    Image.new("RGB", (40, 90)).save(tmp_path / "in/anna/black.png")
    result = run_index(gallery, "in")
    assert (result.added, result.labels) == (2, ["anna", "bo"])
    assert sorted(Path(path).name for path in result.unreadable) == ["black.png", "broken.jpg"]
    save_figures("in/anna/1 in/carl", start=10)
    result = run_index(gallery, "in")
    assert (result.added, result.updated, result.known) == (1, 1, 1)
    cameras = {entry.label: entry.camera for entry in gallery.entries()}
    assert cameras == {"anna": None, "bo": "door", "carl": None}


@pytest.mark.parametrize(
    ("crop_names", "source", "expected"),
    [
        ("in/Train/anna/1 in/val/bo/door/1", "in", {("anna", None), ("bo", "door")}),
        ("in/0002_c1s1_000451_03 in/0007_c3s3_077419_03", "in", {("2", "1"), ("7", "3")}),
        ("in/x/anna/1 in/y/bo/1", "in/{camera}/{person}", {("anna", "x"), ("bo", "y")}),
    ],
)
def test_labels_come_from_the_shared_reader(gallery, save_figures, crop_names, source, expected):
    save_figures(crop_names)
    run_index(gallery, source)
    assert {(entry.label, entry.camera) for entry in gallery.entries()} == expected


def test_new_spelling_of_a_known_label_is_refused_unless_it_replaces_it(
    gallery, save_figures, move_path
):
    save_figures("in/anna/1 in/bo/1 new/Anna/2 new/carl/1")
    run_index(gallery, "in")
    with pytest.raises(CdpmError, match="'Anna' differs from 'anna'"):
        run_index(gallery, "new")
    move_path("in/anna", "in/Anna")
    assert run_index(gallery, "in").labels == ["Anna"]


@pytest.mark.parametrize(
    ("old_name", "label", "new_name", "source", "expected_label"),
    [
        ("in/1", "Anna B", "out/1", "out", "Anna B"),
        ("in/1", "Anna B", "out/IMG_1", "out", "Anna B"),
        ("in/1", "in", "in/front", "in", "in"),
        ("in/1", "in", "out/1", "out", "in"),
        ("in/anna/1", "Anna B", "out/anna/1", "out", "Anna B"),
        ("in/anna/1", "Anna B", "in/anna/door/1", "in/{person}/{camera}", "Anna B"),
        ("in/anna/1", "Anna B", "in/bo/1", "in", "bo"),
        ("in/anna/1", None, "out/anna/1", "out/anna", "anna"),
        ("in/anna/1", None, "in/bo", "in", "bo"),
        ("in/anna/1", None, "in/bo/1", "in/bo", "1"),
        ("in/in/1", None, "in/bo/1", "in/bo", "1"),
        ("in/anna", None, "in/bo", "in", "bo"),
        ("in/1", None, "out/in/1", "out", "in"),
    ],
)
def test_move_changes_label_only_if_the_path_names_another_person(
    gallery, save_figures, move_path, old_name, label, new_name, source, expected_label
):
    save_figures(old_name)
    run_index(gallery, "in", label)
    move_path(f"{old_name}.png", f"{new_name}.png")
    run_index(gallery, source)
    assert get_labels(gallery) == {new_name: expected_label}


@pytest.mark.parametrize("first_label", [None, "anna"])
def test_label_option_survives_overwriting_the_crop(gallery, save_figures, first_label):
    save_figures("in/anna in/2")
    run_index(gallery, "in", first_label)
    run_index(gallery, "in", "Anna B")
    save_figures("in/anna in/2", start=2)
    assert run_index(gallery, "in").updated == 2
    assert get_labels(gallery) == {"in/anna": "Anna B", "in/2": "Anna B"}


def test_program_label_does_not_survive_overwriting_the_crop(gallery, save_figures):
    save_figures("in/latest")
    add_from_program(gallery, {"in/latest": "anna"})
    save_figures("in/latest", start=9)
    run_index(gallery, "in")
    assert get_labels(gallery) == {"in/latest": "latest"}


def test_moved_directory_keeps_labels_although_its_old_path_is_reused(
    gallery, save_figures, move_path
):
    save_figures("in/1 in/2")
    run_index(gallery, "in", "Anna B")
    move_path("in", "archive")
    save_figures("in/1 in/3", start=10)
    assert run_index(gallery, "archive").updated == 2
    assert get_labels(gallery) == {"archive/1": "Anna B", "archive/2": "Anna B"}


def test_copied_directory_is_not_added_twice(gallery, save_figures, tmp_path):
    save_figures("in/1 in/2")
    run_index(gallery, "in", "Anna B")
    shutil.copytree(tmp_path / "in", tmp_path / "copy")
    assert run_index(gallery, "copy").added == 0
    assert get_labels(gallery) == {"copy/1": "Anna B", "copy/2": "Anna B"}


@pytest.mark.parametrize("copy_name", ["in/anna copy", "other/bo"])
def test_copy_under_another_label_is_reported_not_added(gallery, save_figures, tmp_path, copy_name):
    save_figures("in/anna/1")
    run_index(gallery, "in")
    shutil.copytree(tmp_path / "in/anna", tmp_path / copy_name)
    result = run_index(gallery, Path(copy_name).parent)
    assert result.duplicates == {f"{tmp_path}/{copy_name}/1.png": f"{tmp_path}/in/anna/1.png"}
    assert get_labels(gallery) == {"in/anna/1": "anna"}


def test_erased_crops_are_skipped_wherever_they_are_until_cleared(gallery, save_figures, move_path):
    save_figures("in/anna/1 in/anna/2 in/bo/1")
    run_index(gallery, "in")
    gallery.remove("anna")
    move_path("in/anna/2.png", "in/carl/3.png")
    result = run_index(gallery, "in")
    assert (result.added, len(result.erased), len(gallery)) == (0, 2, 1)
    assert gallery.clear_erased_digests() == 2
    assert run_index(gallery, "in").labels == ["anna", "carl"]


def test_rename_and_merge_survive_indexing_and_apply_to_new_crops(gallery, save_figures):
    save_figures("in/anna/1 in/ann/1 in/bo/1")
    run_index(gallery, "in")
    gallery.merge_people("ann", "anna")
    gallery.rename_person("anna", "Anna B")
    save_figures("in/anna/2 in/ann/1 in/ann/2 other/anna/1", start=10)
    assert run_index(gallery, "in").labels == ["Anna B"]
    assert run_index(gallery, "other").labels == ["anna"]
    entry_counts = {person.label: person.entry_count for person in gallery.people()}
    assert entry_counts == {"Anna B": 4, "bo": 1, "anna": 1}


@pytest.mark.parametrize(
    ("directory", "source", "expected_camera"),
    [
        ("out/anna/door", "out/anna/door", "door"),
        ("in/anna", "in", None),
        ("in/door", "in/{person}", None),
    ],
)
def test_camera_stays_while_the_file_is_in_its_directory(
    gallery, save_figures, move_path, directory, source, expected_camera
):
    save_figures("in/anna/door/1")
    run_index(gallery, "in/{person}/{camera}")
    move_path("in/anna/door/1.png", f"{directory}/1.png")
    run_index(gallery, source)
    assert [entry.camera for entry in gallery.entries()] == [expected_camera]


def test_crop_moved_out_of_a_directory_loses_its_label(gallery, save_figures, move_path):
    save_figures("in/anna/1 in/anna/2")
    run_index(gallery, "in/anna", "Anna B")
    move_path("in/anna/2.png", "in/bo/2.png")
    run_index(gallery, "in/bo")
    run_index(gallery, "in")
    assert get_labels(gallery) == {"in/anna/1": "Anna B", "in/bo/2": "bo"}


def test_another_directory_level_needs_relabel(gallery, save_figures):
    save_figures("in/anna/carl/1 in/bo/1")
    run_index(gallery, "in")
    with pytest.raises(CdpmError, match="as 'anna', and from this directory it would be 'carl'"):
        run_index(gallery, "in/anna")
    assert run_index(gallery, "in/bo").known == 1
    assert run_index(gallery, "in/anna", relabel=True).labels == ["carl"]


@pytest.mark.parametrize("new_names", ["in/b in/a in/c", "in/b in/c in/d", "out/a out/b out/c"])
@pytest.mark.parametrize("are_identical", [False, True])
def test_program_labels_follow_renamed_files(gallery, figures, tmp_path, new_names, are_identical):
    images = [figures[0]] * 3 if are_identical else figures
    save_crops(images, tmp_path, "in/a in/b in/c")
    add_from_program(gallery, {"in/b": 1, "in/c": 2, "in/a": 0})
    shutil.rmtree(tmp_path / "in")
    save_crops(images, tmp_path, new_names)
    assert run_index(gallery, Path(new_names.split()[0]).parent).added == 0
    assert {entry.camera for entry in gallery.entries()} == {"gate"}
    crop_names = new_names.split()
    if are_identical:  # Only their names tell identical files apart.
        crop_names.sort(key=lambda name: name[-1].replace("d", "a"))
    assert get_labels(gallery) == dict(zip(crop_names, range(3), strict=True))


def test_moved_frame_does_not_replace_a_person(gallery, figures, move_path, tmp_path):
    save_crops([figures[0].resize((130, 120))], tmp_path, "in/frame")
    add_from_program(gallery, {"in/frame": "anna"})
    move_path("in", "out")
    run_index(gallery, "out")
    assert get_labels(gallery) == {"in/frame": "anna", "out/frame": "frame"}


def test_failed_run_leaves_no_crop_under_two_labels(gallery, save_figures, move_path, monkeypatch):
    def raise_io_error(*_):
        raise sqlite3.OperationalError("disk I/O error")

    save_figures("in/anna/1")
    run_index(gallery, "in")
    move_path("in/anna", "in/bo")
    with monkeypatch.context() as patch:
        patch.setattr(Tables, "insert_entries", raise_io_error)
        with pytest.raises(CdpmError, match="disk I/O"):
            run_index(gallery, "in")
    assert get_labels(gallery) == {"in/anna/1": "anna"}
    run_index(gallery, "in")
    assert get_labels(gallery) == {"in/bo/1": "bo"}


NAMES = st.lists(st.sampled_from("12"), min_size=2, max_size=3).map("/".join)


@settings(max_examples=12)
@given(st.lists(st.lists(NAMES, min_size=4, max_size=4, unique=True), min_size=2, max_size=3))
def test_any_sequence_of_moves_equals_a_fresh_index(figures, layouts):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name).resolve()
        with Gallery(directory / "g.db", EMBEDDER) as gallery:
            for layout in layouts:
                shutil.rmtree(directory / "in", ignore_errors=True)
                save_crops(figures, directory / "in", " ".join(layout))
                run_index(gallery, "in/{person}")
                assert get_labels(gallery) == {f"in/{path}": path[0] for path in layout}
