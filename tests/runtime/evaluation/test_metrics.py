import numpy as np
import pytest

from cdpm import CdpmError
from cdpm.runtime.evaluation import metrics
from cdpm.runtime.evaluation.metrics import compute_scores
from tests.runtime.evaluation.helpers import create_clusters, create_samples


def test_worked_ranking():
    # In order of score: same camera (ignored), impostor, match, impostor, match.
    gallery = create_samples([1, 2, 1, 3, 1], [1, 1, 2, 2, 3])
    query = create_samples([1, 9], [1, 1], "q")
    scores = compute_scores(np.ones((2, 1)), query, np.arange(5.0, 0, -1)[:, None], gallery)
    assert (scores.cmc[:2].tolist(), scores.query_count) == ([0, 100], 1)
    assert scores.map == pytest.approx(100 * (1 / 2 + 2 / 4) / 2)


def test_impostor_wins_a_tie():
    samples = create_samples([1, 1, 2, 2], [1, 2, 1, 2])
    assert compute_scores(np.ones((4, 1)), samples, np.ones((4, 1)), samples).cmc[0] == 0


def test_unknown_camera_is_not_another_camera():
    gallery = create_samples([1, 2, 1], ["", "b", "b"])
    query = create_samples([1], ["a"], "q")
    scores = compute_scores(np.ones((1, 1)), query, np.array([[3.0], [2.0], [1.0]]), gallery)
    assert scores.map == 50


def test_single_camera_protocol_ignores_only_the_query_file():
    people = np.repeat(np.arange(5), 3)
    samples, embeddings = create_samples(people, [1] * 15), create_clusters(people, 0.1, 1)
    scores = compute_scores(embeddings, samples, embeddings, samples)
    assert (scores.protocol, scores.map) == ("single-camera", 100)
    with pytest.raises(CdpmError, match="nothing can be scored"):
        compute_scores(embeddings[::3], samples[::3], embeddings[::3], samples[::3])


def test_scores_equal_boxmot_evaluator(monkeypatch):
    from boxmot.reid.training.evaluator import evaluate_ranking

    monkeypatch.setattr(metrics, "MAX_BLOCK_SCORES", 5000)
    generator = np.random.default_rng(0)
    people, cameras = (np.split(generator.integers(n, size=700), [100]) for n in (90, 4))
    query, gallery = create_clusters(people[0], 1.2, 1), create_clusters(people[1], 1.2, 2)
    actual = compute_scores(
        query,
        create_samples(people[0], cameras[0], "q"),
        gallery,
        create_samples(people[1], cameras[1]),
    )
    expected_cmc, expected_map = evaluate_ranking(-query @ gallery.T, *people, *cameras)
    assert 10 < actual.map < 90
    assert actual.map == pytest.approx(100 * expected_map, abs=1e-4)
    assert actual.cmc == pytest.approx(100 * expected_cmc, abs=1e-4)
