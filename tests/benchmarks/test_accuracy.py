"""The accuracy measurements, on drawn people."""

import numpy as np
import pytest
from PIL import Image

from cdpm.benchmarks.accuracy import unseen_cameras
from cdpm.benchmarks.speed.scenes import draw_frame
from cdpm.runtime.synthetic import draw_person
from tests.runtime.evaluation.helpers import create_empty_files


def test_located_parts_beat_even_stripes_on_loose_boxes(cli, market, tmp_path):
    rows = []
    create_empty_files(tmp_path, "gt/gt.txt", *(f"img1/{n:06}.jpg" for n in range(1, 7)))
    for n in range(1, 7):
        boxes = {1: [50 + 9 * n, 150, 110 + 9 * n, 310], 2: [400 - 9 * n, 120, 470 - 9 * n, 300]}
        Image.fromarray(draw_frame((480, 640), boxes)[..., ::-1]).save(
            tmp_path / f"img1/{n:06}.jpg"
        )
        rows += [f"{n},{k},{x},{y},{u - x},{v - y},1" for k, (x, y, u, v) in boxes.items()]
    (tmp_path / "gt/gt.txt").write_text("\n".join(rows))
    result = cli("measure", "loose-boxes", "--sequence", tmp_path, "--data", market, "--people", 12)
    assert result["box_count"] == 4
    assert result["located_center_error"] < 0.9 * result["stripes_center_error"]
    assert result["stripes_loose_map"] < result["stripes_tight_map"]
    assert result["stripes_loose_map"] != result["located_loose_map"]


def test_precisions_agree_and_are_far_from_the_fp16_limit(cli, bundle, small_market):
    result = cli("measure", "precisions", bundle, "--data", small_market)
    assert len(result) == 4
    assert all(row["map"] == pytest.approx(result["fp32"]["map"], abs=5) for row in result.values())
    assert 1 < result["fp16"]["largest_fp16"] < 6000


def test_half_bodies_score_below_whole_ones(cli, bundle, market):
    result = cli("measure", "half-bodies", bundle, "--data", market)
    assert result["whole"]["map"] == pytest.approx(
        cli("eval", bundle, "--data", market)["map"], abs=0.5
    )
    assert result["top_half"]["map"] < result["whole"]["map"] - 5


def test_false_matches_stay_below_twice_the_rate(cli, bundle, market):
    result = cli(
        "measure", "false-matches", bundle, "--data", market, "--gallery-size", 2, "--trials", 4
    )
    assert result["color crops"]["false_matches"] <= 2
    assert result["color track means"]["false_matches"] <= 2
    assert result["color track means"]["recall"] > 10
    assert result["grayscale crops"]["false_matches"] <= 5


def test_unseen_camera_protocols_have_the_published_sizes(tmp_path, monkeypatch):
    create_empty_files(
        tmp_path,
        *(f"VIPeR/cam_{c}/{p:03}_45.bmp" for c in "ab" for p in range(632)),
        *(f"peta/PRID/{p + 1:04}_{c}.png" for c, n in (("a", 385), ("b", 749)) for p in range(n)),
        *(f"peta/GRID/{p + 1:04}_{c}_1.jpeg" for c, n in ((1, 1025), (2, 250)) for p in range(n)),
        *(f"peta/i-LID/{p + 1:04}_{shot:03}.jpg" for p in range(119) for shot in (1, 2, 3)),
    )
    sizes, compute_scores = [], unseen_cameras.compute_scores

    def record_sizes(*arguments):
        sizes.append((len(arguments[1]), len(arguments[3])))
        return compute_scores(*arguments)

    def embed_perfectly(paths):
        return np.eye(1026, dtype=np.float32)[[int(path.name.split("_")[0]) for path in paths]]

    monkeypatch.setattr(unseen_cameras, "compute_scores", record_sizes)
    monkeypatch.setattr(unseen_cameras, "SPLIT_COUNT", 1)
    models = {"perfect": embed_perfectly, "constant": lambda paths: np.ones((len(paths), 1))}
    result = unseen_cameras.measure_unseen_cameras(models, tmp_path, unseen_cameras.TEST_SETS)
    assert sizes[:4] == [(316, 316), (100, 649), (125, 900), (60, 60)]
    assert (result["perfect"]["mean_rank1"], result["constant"]["mean_rank1"]) == (100, 0)


def test_unseen_cameras_command_scores_the_named_sets(cli, bundle, tmp_path):
    (tmp_path / "ward").mkdir()
    for index in range(32):
        person, camera = divmod(index // 4, 2)
        draw_person(600 + person, index).image.save(
            tmp_path / f"ward/{person:04}{camera:04}{index:04}.png"
        )
    result = cli("measure", "unseen-cameras", bundle, "--data", tmp_path, "--sets", "ward")
    assert result["models"]["cdpm"].keys() == {"ward_rank1", "ward_map"}
    assert result["models"]["cdpm"]["ward_map"] > 70
    assert "no directory VIPeR" in cli(
        "measure", "unseen-cameras", bundle, "--data", tmp_path, fails=True
    )
