"""The commands index, search and gallery."""

import csv
import io
import shlex
import shutil
import sys
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest

from cdpm import Gallery
from cdpm.__main__ import main
from cdpm.benchmarks.demo import Walk, write_clip
from cdpm.cli import contact_sheet
from cdpm.cli.commands import index, search
from cdpm.runtime.tracking.records import TrackingResults
from tests.runtime.gallery.helpers import (
    PixelEmbedder,
    get_best_labels,
    save_crops,
    save_thresholds,
)

EMBEDDER = PixelEmbedder()
MARKUP = "=<script>alert(1) & $x"


@pytest.fixture
def run_command(cli, tmp_path, monkeypatch):
    """Run a command on the gallery `g.db`. The model `other` has another fingerprint."""
    monkeypatch.chdir(tmp_path)
    embedders = {None: EMBEDDER, "other": PixelEmbedder("other")}
    for command in (index, search):
        monkeypatch.setattr(command, "create_embedder", lambda options: embedders[options.model])
    return lambda *arguments, **options: cli(*arguments, "--gallery", "g.db", **options)


@pytest.fixture
def gallery(run_command, figures, tmp_path):
    """Anna (person 1) and Bo (2) from files, and a visitor (3) with a stored crop."""
    save_crops(figures[::5], tmp_path, "in/anna/1 in/anna/2 in/bo/door/1")
    run_command("index", "in")
    figures[20].save(png_buffer := io.BytesIO(), "PNG")
    with Gallery("g.db", EMBEDDER) as opened_gallery:
        time = datetime(2020, 5, 17, 14, 30)
        opened_gallery.add_person(
            EMBEDDER.embed([figures[20]]), camera="hall", time=time, crop=png_buffer.getvalue()
        )
        yield opened_gallery


def test_default_model_indexes_and_searches(cli, figures, tmp_path):
    save_crops(figures[::5], tmp_path, "in/anna/1 in/bo/1")
    assert cli("index", tmp_path / "in", "--gallery", tmp_path / "g.db")["total"] == 2
    arguments = tmp_path / "in/bo", "--gallery", tmp_path / "g.db", "--threshold", 0.95
    assert cli("search", *arguments)["results"][0]["label"] == "bo"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("index in --drop-missing", "applies only to --rebuild"),
        ("index --rebuild --label anna", "apply only to a DIR"),
        ("index in --model other", "--rebuild --gallery g.db"),
        ("search in --out in/anna/1.png", "would overwrite"),
        ("search in/bo --out in/bo/../anna/1.png", "would overwrite"),
        ("search in --out sheet.txt", "Use .png"),
        ("search in --camera dor", "cameras are: 'door', 'hall'"),
        ("search in --since 01/02/2020", "not a time"),
        ("gallery rename carl Carl", "no person with the label 'carl'"),
        ("gallery rename anna bo", "already has the label"),
        ("gallery split anna", "Select some but not all"),
        ("gallery split anna --entries 3", "has no entry 3"),
        ("gallery erase anna carl", "no person with the label 'carl'"),
        ("gallery erase anna --before 2020-01-01", "either PERSON or --before"),
        ("gallery export --out in", "is not empty"),
        ("gallery backup in/anna/1.png", "not a database"),
    ],
)
def test_invalid_command_changes_nothing(run_command, gallery, tmp_path, arguments, cause):
    paths = [gallery.path, tmp_path / "in/anna/1.png"]
    contents = [path.read_bytes() for path in paths]
    assert cause in run_command(*arguments.split(), fails=True)
    assert [path.read_bytes() for path in paths] == contents


def test_wrong_path_creates_no_gallery(run_command, figures, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "No images" in run_command("index", "empty", fails=True)
    assert "No gallery" in run_command(
        "search", save_crops(figures, tmp_path, "a") / "a.png", fails=True
    )
    assert not (tmp_path / "g.db").exists()


def test_rebuild_uses_the_mapping_in_the_bundle(run_command, gallery, monkeypatch, tmp_path):
    mappings = {}
    model = SimpleNamespace(load_parent_mappings=lambda: mappings)
    monkeypatch.setattr(index, "open_model", lambda _: model)
    gallery.add(np.eye(EMBEDDER.dim)[0], "seen live")
    assert "1 entries have no source" in run_command(
        "index", "--rebuild", "--model", "other", fails=True
    )
    mappings["pixels"] = np.eye(EMBEDDER.dim)[::-1]
    report = run_command("index", "--rebuild", "--model", "other")
    assert (report["rebuilt"], report["kept"]) == (4, 1)
    with Gallery("g.db") as rebuilt_gallery:
        assert get_best_labels(rebuilt_gallery, np.eye(EMBEDDER.dim)[-1]) == ["seen live"]
    assert "Give --model" in run_command("index", "--rebuild", "--drop-missing", fails=True)


@pytest.mark.parametrize(
    ("filters", "expected_ids"),
    [
        (["--camera", "door", "--camera", "hall"], {2, 3}),
        (["--since", "2020-05-17 14:30", "--before", "2020-05-18"], {3}),
        (["--since", "2020-05-17T14:31"], {1, 2}),
        (["--before", "1500000000"], set()),
    ],
)
def test_search_and_list_filter_by_camera_and_time(run_command, gallery, filters, expected_ids):
    (result,) = run_command("search", "in/bo", *filters)["results"]
    assert {match["person_id"] for match in result["matches"]} == expected_ids
    assert {
        person["id"] for person in run_command("gallery", "list", *filters)["people"]
    } == expected_ids


def test_search_applies_saved_threshold_and_escapes_labels(run_command, gallery, tmp_path):
    gallery.rename_person("bo", MARKUP)
    save_thresholds(gallery, {1: 0.99})
    (result,) = run_command("search", "in/bo", "-k", 3, "--out", "page.html")["results"]
    assert (result["label"], result["threshold"], len(result["matches"])) == (MARKUP, 0.99, 3)
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page
    assert (page.count("&lt;script&gt;"), page.count('src="data:')) == (1, 4)


@pytest.fixture
def tiles(monkeypatch):
    """The tiles of the first row of the sheet that `cdpm search --out` draws."""
    saved_tiles = []

    def save_sheet(rows, path):
        saved_tiles.extend(rows[0])
        contact_sheet.save_sheet(rows, path)

    monkeypatch.setattr(search, "save_sheet", save_sheet)
    return saved_tiles


def test_search_does_not_draw_an_overwritten_source(run_command, gallery, figures, tiles, tmp_path):
    shutil.copy("in/anna/1.png", "query.png")
    save_crops(figures[30:], tmp_path, "in/anna/1")
    run_command("search", "query.png", "--out", "sheet.png")
    assert [tile.image is None for tile in tiles] == [False, True, False, False, False]


def test_search_draws_the_frame_of_a_video(run_command, gallery, tiles, tmp_path, monkeypatch):
    (tmp_path / "door.mp4").write_bytes(b"video")
    frame = np.full((90, 160, 3), (0, 0, 255), np.uint8)
    frame[10:80, 20:50] = 255, 0, 0
    monkeypatch.setattr(search, "read_video_frame", lambda _, number: {12: frame}[number])
    source = {"source": "door.mp4", "frame": 12, "box": [20, 10, 50, 80]}
    gallery.add_person(np.ones(EMBEDDER.dim), camera="video", **source)
    run_command("search", "in/bo", "--camera", "video", "--out", "sheet.png")
    _, crop_tile, frame_tile = tiles
    assert crop_tile.draw().getpixel((40, 96)) == (255, 0, 0)
    assert frame_tile.draw().getpixel((300, 96)) == (0, 0, 255)
    assert "door.mp4, frame 12" in frame_tile.caption


def test_sheet_draws_accented_and_cyrillic_letters(tmp_path):
    def render_caption(caption):
        contact_sheet.save_sheet([[contact_sheet.Tile(None, caption)]], tmp_path / "sheet.png")
        return (tmp_path / "sheet.png").read_bytes()

    # A font without these letters draws the same box for each.
    assert len({render_caption(letter) for letter in ("é", "ë", "Ж", "ф", "\U000f0000")}) == 5
    assert render_caption("e\u0301") == render_caption("é")


def test_gallery_renames_merges_and_splits(run_command, gallery):
    assert run_command("gallery", "rename", 3, "2") == {"person_id": 3, "label": "2"}
    assert "Write id:2 or label:2" in run_command("gallery", "merge", 2, "anna", fails=True)
    assert run_command("gallery", "merge", "label:2", "anna")["merged_id"] == 3
    assert (
        run_command("gallery", "split", "id:3", "--camera", "hall", "--label", "carl")["person_id"]
        == 4
    )
    people = [(p["id"], p["label"], p["entry_count"]) for p in run_command("gallery")["people"]]
    assert people == [(1, "anna", 2), (2, "bo", 1), (4, "carl", 1)]


def test_gallery_exports_entries_embeddings_and_crops(run_command, gallery, figures, tmp_path):
    gallery.rename_person(3, MARKUP)
    assert run_command("gallery", "export", "bo", 3, "--out", "out")["image_count"] == 2
    rows = list(csv.DictReader((tmp_path / "out/entries.csv").read_text("utf-8-sig").splitlines()))
    assert [row["label"] for row in rows] == ["bo", f"'{MARKUP}"]
    embeddings = EMBEDDER.embed([tmp_path / "out" / row["image"] for row in rows])
    assert np.load("out/embeddings.npy") == pytest.approx(embeddings, abs=1e-6)
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


def test_erased_person_stays_out_until_cleared(run_command, cli, gallery, capsys):
    run_command("gallery", "backup", "backup.db")
    assert run_command("gallery", "erase", "anna")["erased"] == 2
    assert main(["index", "in", "--gallery", "g.db"]) == 0
    assert "Skipped 2 crops that were erased" in capsys.readouterr().out
    assert run_command("gallery", "clear-erased") == {"cleared": 2}
    assert run_command("index", "in")["added"] == 2
    assert run_command("gallery", "erase", "--before", "2100-01-01", "--keep-labeled") == {
        "erased": 1
    }
    assert cli("gallery", "--gallery", "backup.db", "list")["person_count"] == 3


def test_tracked_person_is_found_then_erased_from_the_outputs(cli, tmp_path, monkeypatch, capsys):
    def get_visitor_ids():
        with open("my out/visits.csv", encoding="utf-8") as file:
            return [row["person"] for row in csv.DictReader(file)]

    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "door.mp4", [Walk(101, 0, 2), Walk(102, 1, 3, 0.2)], size=(320, 180))
    option = "--gallery", "g.db"
    cli("track", "door.mp4", "--detections", "door.txt", "--out", "my out", *option)
    (track,) = TrackingResults.load(tmp_path / "my out").group_tracks()[1]
    crop_path = tmp_path / "my out" / track.crop_paths[0]
    report = cli("search", crop_path, "-k", 1, "--camera", "door", "--out", "page.html", *option)
    assert report["results"][0]["matches"][0]["person_id"] == 1
    assert "door.mp4, frame" in (tmp_path / "page.html").read_text()

    assert main(["gallery", "erase", "1", *option]) == 0
    assert sorted(get_visitor_ids()) == ["1", "2"]
    _, *suggested_arguments = shlex.split(capsys.readouterr().out.partition("run: ")[2])
    assert cli(*suggested_arguments)["erased_tracks"] == 1
    assert (get_visitor_ids(), crop_path.exists()) == (["2"], False)

    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True, readline=lambda: "y"))
    assert main(["gallery", "erase", "2", *option]) == 0
    assert get_visitor_ids() == []


def test_erase_skips_an_output_directory_with_another_gallerys_ids(run_command, gallery, tmp_path):
    gallery.write_backup("other.db")
    gallery.register_output_directory("out")
    TrackingResults([], [], gallery=bytes(tmp_path / "other.db")).save(tmp_path / "out")
    assert run_command("gallery", "erase", "anna", "--outputs")["output_directories"] == []
