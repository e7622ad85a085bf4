import shutil

import numpy as np
import pytest
from PIL import Image

from cdpm import Embedder, Gallery
from cdpm.__main__ import main
from cdpm.runtime.bundle import open_model
from cdpm.runtime.synthetic import draw_person

CAMERA_GAINS = {"door": (1, 1, 1), "hall": (1.15, 0.9, 0.7)}


def draw_in_camera(person, shot, camera):
    pixels = np.asarray(draw_person(person, shot).image) * CAMERA_GAINS[camera]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def tracks(tmp_path_factory):
    root = tmp_path_factory.mktemp("tracks")
    for offset, camera in enumerate(CAMERA_GAINS):
        for person in range(30):
            directory = root / camera / str((7 * person + offset) % 30)
            directory.mkdir(parents=True)
            for shot in range(4 * offset, 4 * offset + 4):
                draw_in_camera(700 + person, shot, camera).save(directory / f"{shot}.jpg")
    (root / "door" / "0" / "broken.jpg").write_bytes(b"not an image")
    return root


def test_adapted_bundle_is_better_resumes_and_keeps_the_gallery(
    bundle, tracks, cli, tmp_path, monkeypatch
):
    command = ["adapt", "--data", tracks, "--model", bundle, "--out", tmp_path / "adapted"]
    embed, embedded_counts = Embedder.embed, []

    def embed_until_interrupted(self, images, **options):
        embedded_counts.append(len(images))
        if len(embedded_counts) == 2:
            raise KeyboardInterrupt
        return embed(self, images, **options)

    with monkeypatch.context() as patch:
        patch.setattr("cdpm.training.adaptation.track_directory.CHUNK_SIZE", 200)
        patch.setattr(Embedder, "embed", embed_until_interrupted)
        assert main([str(argument) for argument in command]) == 130
        result = cli(*command)
    assert embedded_counts == [200, 41, 41]
    assert (result["adapted"], result["track_count"], result["crop_count"]) == (True, 60, 240)
    assert not list((tmp_path / "adapted").glob(".*/*.npy"))

    door, hall = (
        [draw_in_camera(p, 0, camera) for p in range(800, 840)] for camera in CAMERA_GAINS
    )
    parent, adapted = Embedder(bundle), Embedder(tmp_path / "adapted")
    mean_ranks = []
    for embedder in (parent, adapted):
        scores = embedder.embed(hall) @ embedder.embed(door).T
        mean_ranks.append((scores >= scores.diagonal()[:, None]).sum(1).mean())
    assert mean_ranks[1] < 0.8 * mean_ranks[0]

    with Gallery(tmp_path / "people.db", parent) as gallery:
        gallery.add(parent.embed(door), list(range(40)))
    cli("index", "--rebuild", "--gallery", tmp_path / "people.db", "--model", tmp_path / "adapted")
    with Gallery(tmp_path / "people.db", adapted) as gallery:
        best_matches = [matches[0] for matches in gallery.search(adapted.embed(door), k=1)]
    assert [match.label for match in best_matches] == list(range(40))
    assert min(match.score for match in best_matches) > 0.99

    # A second adaptation into the same directory must not strand the first one's gallery.
    fewer_tracks = shutil.copytree(tracks, tmp_path / "fewer", ignore=shutil.ignore_patterns("29"))
    cli("adapt", "--data", fewer_tracks, "--model", bundle, "--out", tmp_path / "adapted")
    assert adapted.identity in open_model(tmp_path / "adapted").load_parent_mappings()


def test_out_must_not_be_the_model(bundle, tracks, cli):
    error = cli("adapt", "--data", tracks, "--model", bundle, "--out", bundle, fails=True)
    assert "would replace --model" in error


def test_checkpoint_is_refused_with_the_export_command(bundle, tracks, cli, tmp_path):
    checkpoint = bundle.parent / "model.safetensors"
    error = cli("adapt", "--data", tracks, "--model", checkpoint, "--out", tmp_path, fails=True)
    assert f"cdpm export {checkpoint}" in error
