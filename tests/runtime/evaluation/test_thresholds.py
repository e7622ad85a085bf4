"""Thresholds on simulated embeddings: a person's appearance, a camera's bias and a crop's noise."""

import numpy as np
import pytest

from cdpm import CdpmError
from cdpm.runtime.evaluation.decision_rule import ThresholdCalibration
from cdpm.runtime.evaluation.thresholds import calibrate_thresholds
from tests.runtime.evaluation.helpers import create_clusters, create_samples, normalize_rows

DIM, CAMERA_COUNT, SHOT_COUNT = 96, 2, 4
CAMERA_BIASES, GRAY_BIAS = np.split(np.random.default_rng(0).normal(size=(3, DIM)), [CAMERA_COUNT])


def simulate_crops(person_count, seed, is_gray=False):
    """Return (people, cameras, shots, DIM) unit embeddings."""
    generator = np.random.default_rng(seed)
    appearance = generator.normal(size=(person_count, 1, 1, DIM))
    noise = generator.normal(size=(person_count, CAMERA_COUNT, SHOT_COUNT, DIM))
    return normalize_rows(
        appearance + 0.5 * CAMERA_BIASES[:, None] + 0.6 * noise + is_gray * GRAY_BIAS
    )


def calibrate_simulated_crops(person_count, repeat_count=1):
    people, cameras, _ = np.indices((person_count, CAMERA_COUNT, SHOT_COUNT * repeat_count))
    color_embeddings, gray_embeddings = (
        simulate_crops(person_count, 1, is_gray).repeat(repeat_count, 2).reshape(-1, DIM)
        for is_gray in (False, True)
    )
    samples = create_samples(people.ravel(), cameras.ravel())
    return calibrate_thresholds(color_embeddings, samples, 0.01, {"grayscale": gray_embeddings})


@pytest.fixture(scope="module")
def calibration():
    return ThresholdCalibration.from_json(calibrate_simulated_crops(120).calibration.to_json())


def measure_false_matches(calibration, gallery_size, kind, is_gray=False, cross_camera=False):
    enrolled_embeddings, impostors = (simulate_crops(n, n, is_gray) for n in (2000, 1000))
    enrolled_embeddings, impostors = enrolled_embeddings[:, 0], impostors[:, int(cross_camera)]
    if kind == "track means":
        enrolled_embeddings, impostors = (
            normalize_rows(x.mean(1, keepdims=True)) for x in (enrolled_embeddings, impostors)
        )
    queries = impostors[:, 0]
    scores = (
        (enrolled_embeddings @ queries.T)
        .max(axis=1)
        .reshape(-1, gallery_size, len(queries))
        .max(axis=1)
    )
    return (scores >= calibration.compute_thresholds(queries, gallery_size, cross_camera)).mean()


@pytest.mark.parametrize("gallery_size", [1, 40, 2000])
@pytest.mark.parametrize("kind", ["crops", "track means"])
@pytest.mark.parametrize("condition", [{}, {"is_gray": True}, {"cross_camera": True}], ids=str)
def test_rate_holds_for_other_people(calibration, gallery_size, kind, condition):
    assert measure_false_matches(calibration, gallery_size, kind, **condition) <= 0.015


def test_threshold_keeps_recall_above_90_percent(calibration):
    assert measure_false_matches(calibration, 40, "track means") > 0.001
    tracks = normalize_rows(simulate_crops(200, 2).mean(2))
    thresholds = calibration.compute_thresholds(tracks[:, 0], 40)
    assert ((tracks[:, 0] * tracks[:, 1]).sum(1) >= thresholds).mean() > 0.9
    assert thresholds.mean() == pytest.approx(calibration.get_threshold(40), abs=0.01)


def test_color_threshold_alone_fails_in_grayscale(calibration):
    color_calibration = ThresholdCalibration(calibration.color)
    assert measure_false_matches(color_calibration, 40, "crops", is_gray=True) > 0.2


def test_other_cameras_get_a_lower_threshold(calibration):
    assert calibration.get_threshold(40, cross_camera=True) < calibration.get_threshold(40) - 0.05


def test_repeated_crops_do_not_change_the_threshold():
    single_threshold, repeated_threshold = (
        calibrate_simulated_crops(20, repeat_count).calibration.get_threshold(20)
        for repeat_count in (1, 5)
    )
    assert repeated_threshold == pytest.approx(single_threshold, abs=0.005)


def test_calibration_is_outgrown_where_nine_in_ten_are_missed():
    people, cameras, _ = np.indices((40, CAMERA_COUNT, SHOT_COUNT)).reshape(3, -1)
    result = calibrate_thresholds(
        create_clusters(people, 1.5, 1), create_samples(people, cameras), 0.01
    )
    gallery_size = result.calibration.max_useful_size
    miss_rate = result.scores.compute_miss_rate(
        result.calibration.get_threshold(gallery_size), True
    )
    assert miss_rate == pytest.approx(0.9, abs=0.03)
    assert (
        result.calibration.is_outgrown(gallery_size),
        result.calibration.is_outgrown(gallery_size + 1),
    ) == (
        False,
        True,
    )


def test_people_with_one_crop_each_are_refused():
    embeddings = simulate_crops(30, 1)[:, 0, 0]
    with pytest.raises(CdpmError, match="30 people, 0 of them with several"):
        calibrate_thresholds(embeddings, create_samples(range(30), [""] * 30), 0.01)


def test_table_of_gallery_format_1_still_counts_entries():
    calibration = ThresholdCalibration.from_json("[[1, 0.3], [4, 0.5], [8, 1.0]]")
    assert (calibration.counts_people, calibration.get_threshold(2)) == (False, pytest.approx(0.4))
    assert (calibration.is_outgrown(4), calibration.is_outgrown(8)) == (False, True)


@pytest.mark.parametrize("text", ["", "[]", "[[0, 0.5]]", '{"version": 3}'])
def test_invalid_calibration_is_refused(text):
    with pytest.raises(CdpmError, match="cdpm threshold again"):
        ThresholdCalibration.from_json(text)
