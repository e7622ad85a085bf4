import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cdpm import CdpmError, Embedder, Gallery, ReIdentifier
from cdpm.benchmarks.speed.scenes import draw_frame
from cdpm.runtime.evaluation.decision_rule import ThresholdCalibration
from cdpm.runtime.tracking import people
from cdpm.runtime.tracking.tracklets import Tracklet, assess_views
from tests.runtime.tracking.helpers import FakeEmbedder, draw_codes

FRAME_SHAPE = (160, 420)
START_TIME = 1.7e9


class Camera:
    """Plays people at 10 frames per second."""

    def __init__(self, reidentifier, name=None, timestamp=START_TIME):
        self.reidentifier, self.name, self.timestamp = reidentifier, name, timestamp

    def show(self, tracks, frame_count=6, pose=0):
        """Show `tracks`, a dict of track id to person, and return the last frame's person ids."""
        boxes = [[30 + 70 * slot, 10, 80 + 70 * slot, 150] for slot in range(len(tracks))]
        codes = {(person, pose): box for person, box in zip(tracks.values(), boxes, strict=True)}
        frame = draw_codes(FRAME_SHAPE, codes)
        for _ in range(frame_count):
            self.timestamp += 0.1
            person_ids = self.reidentifier.update(
                frame, boxes, list(tracks), color="rgb", camera=self.name, timestamp=self.timestamp
            )
        return person_ids.tolist()

    def wait(self, seconds=30):
        self.timestamp += seconds
        self.show({}, 1)


@pytest.fixture
def fake_embedder():
    return FakeEmbedder()


@pytest.fixture
def camera(fake_embedder):
    return Camera(ReIdentifier(fake_embedder))


@pytest.fixture
def stored(fake_embedder, tmp_path):
    with Gallery(tmp_path / "people.db", fake_embedder) as gallery:
        yield gallery


def test_a_track_is_undecided_until_it_has_several_samples(camera):
    assert camera.show({7: 1}, 1) == [-1]
    assert camera.show({7: 1}, 2) == [1]


@pytest.mark.parametrize("scores", [(0.0, 0.6), (0.3, 0.8), (0.7, 0.95)])
def test_returning_people_keep_their_ids_on_any_score_scale(scores):
    reidentifier = ReIdentifier(FakeEmbedder(*scores))
    door, hall = Camera(reidentifier, "door"), Camera(reidentifier, "hall")
    assert door.show({1: 10, 2: 20}) == [1, 2]
    door.wait()
    assert door.show({3: 30, 4: 10}, pose=1) == [3, 1]
    assert hall.show({1: 20, 2: 40}, pose=2) == [2, 4]


def test_simultaneous_lookalikes_get_two_ids(camera):
    frame = np.tile(draw_codes((160, 100), {(1, 0): [30, 10, 80, 150]}), (1, 2, 1))
    boxes = [[30, 10, 80, 150], [130, 10, 180, 150]]
    for _ in range(40):
        person_ids = camera.reidentifier.update(frame, boxes, ["a", "b"], color="rgb")
    camera.reidentifier.flush()
    assert sorted(map(camera.reidentifier.resolve_id, person_ids)) == [1, 2]


def test_simultaneous_tracks_teach_that_strangers_score_high():
    camera = Camera(ReIdentifier(FakeEmbedder(0.6, 0.95, prior_score=0.1)))
    camera.show({track: track for track in range(1, 6)})
    camera.wait()
    assert camera.show({6: 6, 7: 2}, pose=1) == [6, 2]


def test_tracks_that_swap_people_are_cut(camera):
    assert camera.show({1: 10, 2: 20}, 20) == [1, 2]
    assert camera.show({1: 20, 2: 10}, 12, pose=1) == [2, 1]
    assert camera.show({1: 30, 2: 10}, 12, pose=1) == [3, 1]


def test_consistent_track_splits_on_switch_to_similar_identity():
    camera = Camera(ReIdentifier(FakeEmbedder(0.42, 0.95, prior_score=0.2)))
    assert camera.show({1: 10}, 20) == [1]
    assert camera.show({1: 20}, 12) == [2]


def test_one_bad_crop_does_not_cut_a_track(fake_embedder):
    tracklets = []
    camera = Camera(ReIdentifier(fake_embedder, on_tracklet=tracklets.append))
    for person, frame_count in ((10, 3), (20, 1), (10, 10)):
        assert camera.show({1: person}, frame_count) == [1]
    camera.reidentifier.close()
    assert len(tracklets) == 1


def test_an_id_is_merged_when_later_views_match_an_earlier_person(fake_embedder, camera):
    camera.show({1: 10})
    camera.wait()
    get_embedding = fake_embedder.get_embedding
    poor_view = 0.35 * get_embedding(10, 0) + 0.94 * get_embedding(99, 0, impostor_score=0)
    fake_embedder.get_embedding = lambda *_: poor_view
    assert camera.show({2: 10}, 3) == [2]
    better_view = (poor_view + get_embedding(10, 0)) / 1.65
    fake_embedder.get_embedding = lambda *_: better_view
    assert camera.show({2: 10}, 30) == [1]
    assert camera.reidentifier.resolve_id(2) == 1


def test_a_steady_track_is_rarely_embedded(fake_embedder, camera):
    camera.show({1: 10}, 200)
    assert 20 < fake_embedder.box_count < 50


def test_a_reused_track_id_is_a_new_track(camera):
    camera.show({1: 10})
    camera.timestamp += 3600
    assert camera.show({1: 20}, 1) == [-1]
    assert camera.show({1: 20}) == [2]


def test_occluded_truncated_and_small_views_have_lower_quality():
    boxes = [
        [50, 0, 110, 150],
        [70, 30, 130, 180],
        [0, 0, 20, 150],
        [200, 0, 220, 50],
        [9, 9, 9, 9],
    ]
    occluded_quality, whole_quality, *poor_qualities, empty_quality = assess_views(
        np.array(boxes), 400
    )[0]
    assert whole_quality > 0.85
    assert 0 < max(occluded_quality, *poor_qualities) < 0.7
    assert empty_quality == 0


def test_untracked_duplicates_do_not_delay_a_decision(camera):
    boxes = [[30, 10, 80, 150], [28, 8, 82, 158]]
    frame = draw_codes(FRAME_SHAPE, {(1, 0): boxes[0]})
    results = [camera.reidentifier.update(frame, boxes, [1, -1], color="rgb") for _ in range(5)]
    assert results[-1].tolist() == [1, -1]


def test_untracked_empty_and_off_frame_boxes_get_no_id(camera):
    boxes = [[30, 10, 80, 150], [500, 0, 550, 99], [200, 10, 250, 150], *[[100, 10, 150, 150]] * 2]
    frame = draw_codes(FRAME_SHAPE, {(1, 0): boxes[0], (2, 0): boxes[3]})
    for _ in range(40):
        result = camera.reidentifier.update(
            frame, boxes, np.array([5.0, 6, 7, -1, -1]), color="rgb"
        )
    assert result.dtype == np.int64
    assert result.tolist() == [1, -1, -1, -1, -1]
    assert camera.reidentifier.update(frame, [], None, color="rgb").shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"track_ids": [1]}, "track_ids has 1 ids, but boxes has 2"),
        ({"track_ids": [0, 0]}, "the id 0 2 times"),
        ({"track_ids": [0.9, 0.8]}, "the value 0.9"),
        ({"track_ids": 3}, "track_ids=3"),
        ({"timestamp": 1.7e12}, "not milliseconds"),
        ({"timestamp": float("nan")}, "time=nan"),
        ({"color": None}, "color"),
        ({"boxes": np.tile([0, 0, 9, 9], (2001, 1))}, "limit of 2,000"),
    ],
)
def test_invalid_arguments_are_refused(camera, arguments, message):
    defaults = {"boxes": [[0, 0, 9, 9]] * 2, "track_ids": [1, 2], "color": "rgb"}
    with pytest.raises(CdpmError, match=message):
        camera.reidentifier.update(draw_codes(FRAME_SHAPE, {}), **defaults | arguments)


@settings(max_examples=25)
@given(st.lists(st.dictionaries(st.integers(0, 3), st.integers(1, 3)), max_size=12), st.randoms())
def test_no_id_is_twice_in_a_frame_even_after_merges(scenes, random):
    camera, history = Camera(ReIdentifier(FakeEmbedder())), []
    for tracks in scenes:
        history += [camera.show(tracks, 1) for _ in range(random.choice([1, 4, 9]))]
    camera.reidentifier.close()
    for person_ids in history:
        resolved_ids = [camera.reidentifier.resolve_id(i) for i in person_ids if i >= 0]
        assert len(resolved_ids) == len(set(resolved_ids))


def test_memory_is_bounded(monkeypatch, camera):
    monkeypatch.setattr(people, "MAX_CACHED_TEMPLATES", 20)
    monkeypatch.setattr(people, "COHORT_SIZE", 10)
    gc.collect()
    initial_count = sum(type(item) is Tracklet for item in gc.get_objects())
    for track in range(1, 120):
        camera.show({track: track}, 3)
        camera.wait(3)
    assert sum(type(item) is Tracklet for item in gc.get_objects()) - initial_count <= 30


@pytest.mark.timeout(60)
def test_threads_share_one_reidentifier(fake_embedder, stored):
    reidentifier, barrier = ReIdentifier(fake_embedder, stored), threading.Barrier(4)

    def play(name):
        barrier.wait()
        return Camera(reidentifier, name).show({1: 10, 2: 20, 3: 50 + name}, 20)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(play, range(4)))
    assert len({tuple(result[:2]) for result in results}) == 1
    assert stored.person_count == 6


def test_ids_last_across_restarts_and_open_galleries(fake_embedder, stored):
    with Gallery(stored.path, fake_embedder) as second_gallery:
        hall = Camera(ReIdentifier(fake_embedder, second_gallery), "hall")
        with ReIdentifier(fake_embedder, stored) as reidentifier:
            assert Camera(reidentifier, "door").show({1: 10, 2: 20}) == [1, 2]
            assert hall.show({1: 30, 2: 20}, pose=1) == [3, 2]
    door = Camera(ReIdentifier(fake_embedder, stored), "door")
    assert door.show({1: 40, 2: 30, 3: 10}, pose=2) == [4, 3, 1]


def test_flush_decides_and_stores_a_short_track(fake_embedder, stored):
    camera = Camera(ReIdentifier(fake_embedder, stored))
    assert camera.show({1: 10}, 1) == [-1]
    camera.reidentifier.flush()
    assert (stored.person_count, camera.show({1: 10}, 1)) == (1, [1])
    camera.reidentifier.close()
    assert len(stored) == 1
    with pytest.raises(CdpmError, match="closed"):
        camera.show({1: 10})


def test_enrolled_people_get_labels_and_outlive_visitors(fake_embedder, stored):
    stored.add(fake_embedder.get_embedding(10, 5), "Anna", time=START_TIME - 1e6)
    reidentifier = ReIdentifier(fake_embedder, stored, visitor_ttl=timedelta(hours=1))
    camera = Camera(reidentifier)
    anna_id, visitor_id = camera.show({1: 10, 2: 20})
    assert [reidentifier.get_label(i) for i in (anna_id, visitor_id, -1)] == ["Anna", None, None]
    camera.wait(7200)
    assert [entry.label for entry in stored.entries()] == ["Anna"]
    assert camera.show({3: 10, 4: 20}) == [anna_id, visitor_id + 1]


def test_visitors_expire_without_a_gallery_but_not_while_visible(fake_embedder):
    camera = Camera(ReIdentifier(fake_embedder, visitor_ttl=5))
    camera.show({1: 10, 2: 20})
    camera.show({1: 10}, 70)
    camera.wait(3)
    assert camera.show({3: 10, 4: 20}) == [1, 3]


def test_erasures_and_merges_in_the_gallery_take_effect(fake_embedder, stored):
    camera = Camera(ReIdentifier(fake_embedder, stored))
    camera.show({1: 10, 2: 20, 3: 30})
    stored.remove_person(1)
    camera.wait()
    assert not stored.has_person(1)
    stored.merge_people(3, 2)
    assert camera.show({4: 10, 5: 30}) == [4, 2]


@pytest.mark.parametrize(("threshold", "expected_ids"), [(0.95, [2]), (0.5, [1])])
def test_a_saved_threshold_decides(fake_embedder, stored, threshold, expected_ids):
    stored.save_calibration(ThresholdCalibration.from_thresholds({1: threshold}))
    camera = Camera(ReIdentifier(fake_embedder, stored))
    camera.show({1: 10})
    camera.wait()
    assert camera.show({2: 10}, pose=1) == expected_ids


def test_a_late_match_adds_no_entry_to_an_enrolled_person(fake_embedder, stored):
    enrollment = fake_embedder.get_embedding(10, 0)
    entry_ids = stored.add(enrollment, "Anna")
    camera = Camera(ReIdentifier(fake_embedder, stored))
    poor_view = 0.35 * enrollment + 0.94 * fake_embedder.get_embedding(99, 0, impostor_score=0)
    camera.reidentifier.baselines.get_statistics(None)  # Estimates the prior before the patch.
    fake_embedder.get_embedding = lambda *_: poor_view
    assert camera.show({1: 10}, 3) == [2]
    fake_embedder.get_embedding = lambda *_: (poor_view + enrollment) / 1.65
    assert camera.show({1: 10}, 30) == [1]
    camera.reidentifier.close()
    assert [entry.id for entry in stored.entries()] == entry_ids
    assert camera.reidentifier.resolve_id(2) == 1


@pytest.mark.parametrize("counts_people", [True, False])
def test_visitors_do_not_raise_the_saved_threshold_of_enrolled_people(
    fake_embedder, stored, counts_people
):
    stored.add(fake_embedder.get_embedding(10, 5), "Anna")
    for person in range(20, 28):
        stored.add_person(fake_embedder.get_embedding(person, 5))
    stored.save_calibration(ThresholdCalibration.from_thresholds({1: 0.6, 4: 1}, counts_people))
    with pytest.warns(UserWarning, match="visitors are matched without it"):
        assert Camera(ReIdentifier(fake_embedder, stored)).show({1: 10, 2: 20}) == [1, 2]


def test_ids_persist_across_model_change(bundle, cli, tmp_path):
    def identify(embedder, boxes):
        frame = draw_frame((200, 320), boxes)
        with (
            Gallery(tmp_path / "g.db", embedder) as gallery,
            ReIdentifier(embedder, gallery) as live,
        ):
            arguments = frame, list(boxes.values()), range(len(boxes))
            return [live.update(*arguments, color="bgr") for _ in range(8)][-1].tolist()

    left, right = [40, 20, 104, 180], [200, 20, 264, 180]
    assert identify(Embedder(bundle), {101: left, 102: right}) == [1, 2]
    cli("index", "--rebuild", "--gallery", tmp_path / "g.db", "--model", "default")
    assert identify(Embedder(), {102: left, 101: right}) == [2, 1]
