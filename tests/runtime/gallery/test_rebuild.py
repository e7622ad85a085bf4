import io
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from cdpm import CdpmError, Embedder, Gallery
from cdpm.runtime.gallery.mapping import fit_embedding_mapping
from cdpm.runtime.gallery.rebuild import rebuild_gallery
from cdpm.runtime.gallery.sources import compute_digest
from cdpm.runtime.synthetic import draw_person
from tests.runtime.gallery.helpers import (
    STORED_DIRECTORY,
    PixelEmbedder,
    create_fake_embedder,
    get_best_labels,
    read_all_files,
    save_crops,
    save_thresholds,
)

OLD_EMBEDDER, NEW_EMBEDDER = PixelEmbedder("old"), PixelEmbedder("new", height=6)


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path / "gallery/g.db", OLD_EMBEDDER) as opened_gallery:
        yield opened_gallery


def get_reasons(entries):
    return {entry.label: reason for entry, reason in entries.items()}


def test_rebuild_embeds_files_boxes_video_frames_and_stored_crops(gallery, figures, tmp_path):
    images = [figure.resize((40, 100)) for figure in figures[:20:5]]
    frame, boxes = np.hstack([np.array(i) for i in images]), [[40, 0, 80, 100], [80, 0, 120, 100]]
    save_crops([images[0], Image.fromarray(frame)], tmp_path, "crop frame")
    (tmp_path / "door.mp4").write_bytes(b"video")
    images[3].save(png_buffer := io.BytesIO(), "PNG")
    embeddings = OLD_EMBEDDER.embed(images)
    gallery.add(embeddings[0], 0, source=tmp_path / "crop.png")
    gallery.add(embeddings[1], 1, source=tmp_path / "frame.png", box=boxes[0])
    gallery.add(embeddings[2], 2, source=tmp_path / "door.mp4", box=boxes[1], frame=7)
    gallery.add(embeddings[3], 3, crop=png_buffer.getvalue())
    save_thresholds(gallery, {1: 0.5})
    entries = list(gallery.entries())
    result = rebuild_gallery(gallery, NEW_EMBEDDER, read_frame=lambda _, number: {7: frame}[number])
    assert (result.embedded_count, list(gallery.entries())) == (4, entries)
    assert gallery.identify(NEW_EMBEDDER.embed(images), 0.9999) == [0, 1, 2, 3]
    assert gallery.threshold is None
    assert embeddings[0].tobytes() not in read_all_files(gallery.path.parent)


def test_entries_without_an_image_stop_a_rebuild_unless_dropped(gallery, figures, tmp_path):
    wide_image = figures[0].resize((130, 120))
    save_crops([wide_image, wide_image, *figures], tmp_path, "whole wide gone changed")
    for name in ("whole", "wide", "gone", "changed"):
        box = "whole" if name == "whole" else None
        gallery.add(np.ones(OLD_EMBEDDER.dim), name, source=tmp_path / f"{name}.png", box=box)
    gallery.add(np.ones(OLD_EMBEDDER.dim), "seen live")
    (tmp_path / "gone.png").unlink()
    save_crops(figures[9:], tmp_path, "changed")
    contents = gallery.path.read_bytes()
    assert get_reasons(rebuild_gallery(gallery, NEW_EMBEDDER).missing) == {
        "wide": "it has no box, and its file is wide or shows several people",
        "gone": "its file does not exist",
        "changed": "its file has changed",
        "seen live": "it was added without an image file",
    }
    assert gallery.path.read_bytes() == contents
    assert len(rebuild_gallery(gallery, NEW_EMBEDDER, drop_missing=True).missing) == 4
    assert [person.label for person in gallery.people()] == ["whole"]
    assert b"seen live" not in read_all_files(gallery.path.parent)


def test_mapping_keeps_entries_without_an_image_but_not_the_threshold(gallery, figures):
    gallery.add(OLD_EMBEDDER.embed(figures[:4]), range(4))
    save_thresholds(gallery, {1: 0.5})
    mapping = fit_embedding_mapping(
        OLD_EMBEDDER.embed(figures[4:]), NEW_EMBEDDER.embed(figures[4:])
    )
    assert len(rebuild_gallery(gallery, NEW_EMBEDDER, mapping=mapping).kept) == 4
    assert get_best_labels(gallery, NEW_EMBEDDER.embed(figures[:4])) == [0, 1, 2, 3]
    assert not gallery.has_thresholds


def test_open_gallery_sees_a_rebuild_with_the_same_model(gallery, figures, tmp_path):
    save_crops(figures, tmp_path, "anna")
    gallery.add(
        OLD_EMBEDDER.embed(figures[5:7]), ["anna", "bo"], source=[tmp_path / "anna.png", None]
    )
    save_thresholds(gallery, {1: 0.999})
    queries = OLD_EMBEDDER.embed([figures[0], figures[6]])
    assert gallery.identify(queries) == [None, "bo"]
    with Gallery(gallery.path) as other_gallery:
        rebuild_gallery(other_gallery, OLD_EMBEDDER)
    assert gallery.identify(queries) == ["anna", "bo"]


def test_rebuild_finishes_while_entries_are_added_and_erased(gallery, figures, tmp_path):
    paths = sorted(save_crops(figures, tmp_path, "0 1 2").glob("*.png"))
    gallery.add(OLD_EMBEDDER.embed(paths[:2]), [0, 1], source=paths[:2])

    class BusyEmbedder(PixelEmbedder):
        def embed(self, images, **options):
            if paths[0] in images:
                gallery.add(OLD_EMBEDDER.embed(paths[2:]), 2, source=paths[2])
                gallery.remove(0)
            return super().embed(images, **options)

    with Gallery(gallery.path) as other_gallery:
        rebuild_gallery(other_gallery, BusyEmbedder("new", height=6))
        assert other_gallery.identify(NEW_EMBEDDER.embed(paths), 0.9999) == [None, 1, 2]
    with pytest.raises(CdpmError, match="another model"):
        gallery.add(np.ones(OLD_EMBEDDER.dim), "too late")


def test_rebuild_repairs_a_damaged_format_1_embedding_from_its_source(figures, tmp_path):
    path = shutil.copy(STORED_DIRECTORY / "version-1.gallery", tmp_path)
    source = save_crops(figures, tmp_path, "crop") / "crop.png"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE entries SET vector = x'00'")
        update_query = "UPDATE entries SET source = ?, digest = ? WHERE id = 3"
        connection.execute(update_query, (bytes(source), compute_digest(source)))
    with Gallery(path) as gallery:
        with pytest.raises(CdpmError, match="entry 1 is damaged"):
            gallery.search(np.ones(8))
        assert list(
            get_reasons(rebuild_gallery(gallery, NEW_EMBEDDER, mapping=np.eye(8, 72)).missing)
        ) == ["Zoë"]
        rebuild_gallery(gallery, NEW_EMBEDDER, drop_missing=True)
        assert gallery.identify(NEW_EMBEDDER.embed([source]), 0.9999) == [7]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_early_default_gallery_rebuilds_from_its_sources(release, figures, cli, tmp_path):
    """The stored galleries hold `draw_person(p, p)` for eight people, with no source files."""
    path = shutil.copy(STORED_DIRECTORY / f"default-{release}.gallery", tmp_path)
    with Gallery(path) as gallery:
        former_embedder = create_fake_embedder(gallery.dim, gallery.identity)
    source = save_crops(figures, tmp_path, "anna") / "anna.png"
    with Gallery(path, former_embedder) as gallery:
        gallery.add(np.ones(former_embedder.dim), "anna", source=source)
    with pytest.raises(CdpmError, match=rf"former default.*{release}.*cdpm index --rebuild"):
        Gallery(path, OLD_EMBEDDER)
    report = cli("index", "--rebuild", "--drop-missing", "--gallery", path)
    assert (report["rebuilt"], len(report["missing"]), report["thresholds_dropped"]) == (1, 8, True)


def test_default_gallery_of_0_5_0_rebuilds_with_every_entry(cli, tmp_path):
    path = shutil.copy(STORED_DIRECTORY / "default-0.5.0.gallery", tmp_path)
    with Gallery(path) as gallery:
        entries, fingerprint = list(gallery.entries()), gallery.identity
    assert cli("index", "--rebuild", "--gallery", path)["kept"] == 8
    with Embedder() as embedder, Gallery(path, embedder) as gallery:
        assert list(gallery.entries()) == entries
        assert gallery.has_thresholds == (fingerprint == embedder.identity)
        queries = embedder.embed([draw_person(person, person).image for person in range(8)])
        assert get_best_labels(gallery, queries) == list(range(8))
