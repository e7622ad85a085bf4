"""Adaptation on synthetic embeddings, whose people are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdpm import CdpmError
from cdpm.runtime.linear_algebra import l2_normalize
from cdpm.training.adaptation.adapt import adapt_to_tracks
from cdpm.training.adaptation.linking import link_tracks, split_identity_switches
from cdpm.training.adaptation.tracks import TrackSet, average_by_index, renumber

DIMENSION = 96
IDENTITY = np.eye(DIMENSION, dtype=np.float32)


def create_tracks(visits, nuisance=1.0, crop_count=8, frame_spans=None):
    """Return a track for each (person, camera). The first 6 dimensions vary with the pose."""
    generator = np.random.default_rng(0)
    people, cameras = generator.normal(size=(2, 200, DIMENSION))
    rows = []
    for person, camera in visits:
        noise = 0.3 * generator.normal(size=(crop_count, DIMENSION))
        noise[:, :6] += nuisance * (3 * generator.normal(size=(crop_count, 6)))
        rows.append(people[person] + 1.5 * nuisance * cameras[camera] + noise)
    return TrackSet(
        l2_normalize(np.concatenate(rows, dtype=np.float32)),
        np.repeat(range(len(visits)), crop_count),
        renumber(np.array(visits)[:, 1]),
        np.full((len(visits), 2), np.nan) if frame_spans is None else np.array(frame_spans, float),
    )


def list_visits(people, cameras=(0, 1, 2)):
    return [(person, camera) for person in people for camera in cameras]


def compute_rank1(projection):
    """Rank-1 of 50 people whom no test adapts to, among all the crops of the other 49."""
    tracks = create_tracks(list_visits(range(150, 200), (0, 1)), crop_count=1)
    embeddings = l2_normalize(tracks.embeddings @ projection)
    scores = embeddings[::2] @ embeddings.T - 2 * np.eye(100)[::2]
    return np.mean(scores.argmax(1) == np.arange(1, 100, 2))


def find_linked_pairs(labels):
    return np.equal.outer(labels, labels)


@pytest.mark.parametrize(
    "visits",
    [
        list_visits(range(30)),
        [(person, camera) for person, camera in list_visits(range(30)) if camera != person % 3],
        [(person, person % 3) for person in range(45)],
        3 * list_visits(range(20)),
    ],
    ids=["every-camera", "one-camera-missing", "one-camera-each", "fragments"],
)
def test_projection_matches_new_people_across_cameras(visits):
    adaptation = adapt_to_tracks(create_tracks(visits))
    assert compute_rank1(IDENTITY) < 0.1
    assert compute_rank1(adaptation.projection) > 0.9
    assert adaptation.after.mean > adaptation.before.mean
    assert adaptation.person_count == pytest.approx(len({p for p, _ in visits}), rel=0.15)


def test_single_camera_improves_and_reports_no_cross_camera_score():
    adaptation = adapt_to_tracks(create_tracks(list_visits(range(40), [0]), nuisance=1.5))
    assert adaptation.before.across_cameras is None
    assert adaptation.after.within_camera > adaptation.before.within_camera + 5


def test_projection_is_rejected_when_parent_is_already_perfect():
    adaptation = adapt_to_tracks(create_tracks(list_visits(range(30)), nuisance=0))
    assert adaptation.before.mean == 100
    assert adaptation.projection is None


def test_links_are_the_true_people():
    visits = 2 * list_visits(range(20)) + [(person, 0) for person in range(20, 30)]
    people = link_tracks(create_tracks(visits, nuisance=0.2), IDENTITY)
    assert np.array_equal(find_linked_pairs(people), find_linked_pairs(np.array(visits)[:, 0]))


def test_simultaneous_tracks_stay_apart_however_alike():
    visits = [(0, 0), (0, 0), (1, 0), (1, 0), *list_visits(range(2, 30), [0])]
    spans = [(0, 10), (10, 20), *((100 * i, 100 * i + 50) for i in range(2, len(visits)))]
    people = link_tracks(create_tracks(visits, nuisance=0.2, frame_spans=spans), IDENTITY)
    assert people[0] != people[1]
    assert people[2] == people[3]


def test_track_is_cut_where_it_switches_person():
    tracks = create_tracks(list_visits(range(30), [0]), nuisance=0.2)
    joined = TrackSet(
        tracks.embeddings,
        (tracks.track_indices - 1).clip(0),
        tracks.camera_indices[1:],
        np.ones((29, 2)),
    )
    split = split_identity_switches(joined)
    assert np.array_equal(split.track_indices, tracks.track_indices)
    assert np.isnan(split.frame_spans[:, 0]).tolist() == [True, True] + [False] * 28


def test_threshold_from_simultaneous_tracks_holds_for_new_people():
    visits = list_visits(range(90), (0, 1))
    adaptation = adapt_to_tracks(create_tracks(visits, frame_spans=[(0, 9)] * len(visits)))
    new_tracks = create_tracks(list_visits(range(100, 200), [0]))
    means = l2_normalize(new_tracks.track_means @ adaptation.projection)
    impostor_scores = (means @ means.T)[np.triu_indices(100, 1)]
    assert adaptation.impostors_are_simultaneous
    assert 0.002 < np.mean(impostor_scores >= adaptation.threshold) < 0.02


def test_few_people_are_refused():
    with pytest.raises(CdpmError, match="24 tracks seem to show only 8 different people"):
        adapt_to_tracks(create_tracks(list_visits(range(8)), nuisance=0.2))


def test_tracks_of_one_crop_in_one_camera_are_refused():
    with pytest.raises(CdpmError, match="several crops of each track"):
        adapt_to_tracks(create_tracks(list_visits(range(30), [0]), crop_count=1))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=30))
def test_average_by_index_equals_masked_means(labels):
    indices = renumber(np.array(labels))
    rows = np.random.default_rng(0).random((len(labels), 3), np.float32)
    expected = [rows[indices == index].mean(0) for index in range(indices.max() + 1)]
    assert np.allclose(average_by_index(rows, indices), expected)
