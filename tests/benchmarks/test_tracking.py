"""The tracking benchmarks, on a short synthetic sequence."""

import numpy as np
import pytest
from PIL import Image

from cdpm.benchmarks.accuracy.sequences import score_tracks
from cdpm.benchmarks.demo import Walk, draw_frames
from cdpm.runtime.evaluation.mot_files import read_mot_file
from cdpm.runtime.synthetic import draw_person


@pytest.fixture(scope="module")
def sequence(tmp_path_factory):
    directory, rows = tmp_path_factory.mktemp("sequence"), []
    for name in ("img1", "det", "gt"):
        (directory / name).mkdir()
    frames = draw_frames([Walk(101, -1, 2)], size=(160, 120))
    for number, (pixels, boxes) in enumerate(frames, 1):
        Image.fromarray(pixels).save(directory / "img1" / f"{number:06}.jpg")
        rows += [[number, 1, x1, y1, x2 - x1, y2 - y1, 1] for x1, y1, x2, y2 in boxes.values()]
    for name in ("det", "gt"):
        np.savetxt(directory / name / f"{name}.txt", rows, "%g", ",")
    return directory


def test_a_switch_halfway_halves_idf1(sequence):
    rows = read_mot_file(sequence / "gt" / "gt.txt")
    rows[10:, 1] = 2
    assert score_tracks(sequence, rows) == {"idf1": 50, "switch_count": 1, "person_count": 2}


def test_tracking_scores_each_source_of_ids(cli, sequence):
    result = cli("measure", "tracking", "--sequence", sequence)
    assert [row["person_count"] for row in result["scores"].values()] == [1, 1, 1]
    assert result["scores"]["cdpm track"]["idf1"] == pytest.approx(200 * 19 / 39)
    assert result["seconds"]["track"] > result["seconds"]["decode"] > 0


def test_deep_sort_loads_its_own_embedder(cli, sequence):
    result = cli("measure", "deep-sort", "--sequence", sequence)
    assert result["cdpm"]["idf1"] == result["its own MobileNetV2"]["idf1"] > 90


def test_camera_links_counts_a_wrong_label_against_recall(cli, tmp_path):
    figures = {(1, 1): 101, (1, 2): 101, (2, 1): 102, (2, 2): 103}
    for (person, camera), figure in figures.items():
        for frame in range(4):
            draw_person(figure, frame).image.save(
                tmp_path / f"{person:04}{camera:04}{frame:04}.png"
            )
    result = cli("measure", "camera-links", "--data", tmp_path, "--concurrency", 2)
    assert result["2"] == pytest.approx({"precision": 100, "recall": 50, "f1": 200 / 3})
