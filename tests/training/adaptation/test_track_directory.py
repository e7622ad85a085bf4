"""Listing looks only at names, so empty files stand for the crops."""

import math

import pytest

from cdpm import CdpmError
from cdpm.training.adaptation import track_directory
from cdpm.training.adaptation.track_directory import list_tracks


@pytest.fixture
def crops(tmp_path):
    for track in range(12):
        directory = tmp_path / "crops" / ("Door" if track < 6 else "hall") / f"{track:03}"
        directory.mkdir(parents=True)
        for name in ("10.jpg", "9.JPG", "100.png", "Thumbs.db"):
            (directory / name).touch()
    (tmp_path / "crops" / "overview.png").touch()
    return tmp_path / "crops"


@pytest.mark.parametrize("has_wrapper", [False, True])
def test_tracks_are_in_time_order_with_their_frames(crops, has_wrapper):
    table = "Camera;Track;Start frame;End frame\r\ndoor;1;5;70\r\n"
    (crops / "Tracks.CSV").write_text(table, encoding="utf-16")
    tracks = list_tracks(crops.parent if has_wrapper else crops)
    assert len(tracks) == 12
    assert [path.name for path in tracks[0].paths] == ["9.JPG", "10.jpg", "100.png"]
    assert math.isnan(tracks[0].frame_span[0])
    assert tracks[1].frame_span == (5, 70)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("door,1,70,5", "line 2: start_frame='70'"),
        ("door,1,,5", "line 2"),
        ("yard,1,5,7", "No row"),
    ],
)
def test_wrong_table_names_the_cause(crops, row, message):
    (crops / "tracks.csv").write_text(f"camera,track,start_frame,end_frame\n{row}\n")
    with pytest.raises(CdpmError, match=message):
        list_tracks(crops)


def test_few_tracks_are_refused(crops):
    with pytest.raises(CdpmError, match=r"has 6 track directories.*at least 12"):
        list_tracks(crops / "hall")


def test_large_input_is_thinned_evenly(crops, monkeypatch):
    monkeypatch.setattr(track_directory, "MAX_CROP_COUNT", 24)
    assert [path.name for path in list_tracks(crops)[0].paths] == ["9.JPG", "100.png"]
