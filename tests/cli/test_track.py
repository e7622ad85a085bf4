import csv
import json
import os
import shutil
import signal
from datetime import datetime

import numpy as np
import pytest

from cdpm import Gallery
from cdpm.__main__ import main
from cdpm.benchmarks.demo import Walk, write_clip
from cdpm.runtime.evaluation.mot_files import read_mot_file
from cdpm.runtime.tracking import video
from cdpm.runtime.tracking.detectors import FileDetector
from cdpm.runtime.tracking.records import TrackingResults
from cdpm.runtime.tracking.results import erase_person
from tests.runtime.tracking.rtsp_server import PASSWORD, serve_clips
from tests.runtime.tracking.test_detectors import FAMILIES, write_detector

SIZE = (320, 180)
DOOR_WALKS = [Walk(101, 0, 2), Walk(102, 1, 3, 0.2), Walk(101, 5, 7, 0.7, is_leftward=True)]
HALL_WALKS = [Walk(103, 0, 2), Walk(102, 1, 3, 0.9)]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    return [
        write_clip(directory / f"{name}.mp4", walks, size=SIZE)
        for name, walks in (("door", DOOR_WALKS), ("hall", HALL_WALKS))
    ]


def list_arguments(clips, output_directory, *options):
    detections = [clip.with_suffix(".txt") for clip in clips]
    arguments = ["track", *clips, "--out", output_directory, "--detections", *detections, *options]
    return list(map(str, arguments))


@pytest.fixture(scope="module")
def original_output(clips, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tracked")
    options = ["--annotate", "--start-time", "2026-03-01T09:00", "2026-03-01T09:01"]
    assert main(list_arguments(clips, directory, *options)) == 0
    return directory


@pytest.fixture
def output(original_output, tmp_path):
    return shutil.copytree(original_output, tmp_path / "results")


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def list_visitors(output):
    return [(row["person"], row["camera"]) for row in read_csv(output / "visits.csv")]


def test_outputs_follow_people_across_visits_and_cameras(output, clips):
    assert list_visitors(output) == [
        ("1", "door"),
        ("2", "door"),
        ("1", "door"),
        ("3", "hall"),
        ("2", "hall"),
    ]
    visit = read_csv(output / "visits.csv")[2]
    start_time = datetime(2026, 3, 1, 9).astimezone()
    offsets = [datetime.fromisoformat(visit[key]) - start_time for key in ("from", "to")]
    assert [offset.total_seconds() for offset in offsets] == pytest.approx([5.1, 6.9], abs=0.01)
    rows, given = read_mot_file(output / "door.txt"), read_mot_file(clips[0].with_suffix(".txt"))
    assert len(rows) == len(given) - 3  # ByteTrack confirms a track on its second frame.
    assert rows[-1] == pytest.approx([70, 1, *given[-1, 2:]], abs=0.01)
    assert len(list(video.Video(output / "door.annotated.mp4").read_frames())) == 70
    assert not (output / ".staging").exists()


def test_crops_are_private_and_laid_out_for_adapt(output):
    tracks = read_csv(output / "crops" / "tracks.csv")
    assert list(tracks[0].values())[::2] == ["door", "2"]
    assert list(tracks[0]) == ["camera", "track", "start_frame", "end_frame"]
    directories = {path.parent for path in output.glob("crops/*/*/*.jpg")}
    assert directories == {output / "crops" / row["camera"] / row["track"] for row in tracks}
    assert not any((output / name).stat().st_mode & 0o077 for name in ("crops", "report.html"))


def test_split_and_merge_rewrite_every_output(cli, output):
    original_text = (output / "door.txt").read_text()
    track_id = TrackingResults.load(output).group_tracks()[1][1].id
    assert cli("track", "--out", output, "--split", track_id)["person_count"] == 4
    assert list_visitors(output)[2] == ("4", "door")
    assert read_mot_file(output / "door.txt")[-1, 1] == 4
    assert 'id="person-4"' in (output / "report.html").read_text()
    assert cli("track", "--out", output, "--merge", 4, 1)["person_count"] == 3
    assert (output / "door.txt").read_text() == original_text
    assert "two or more" in cli("track", "--out", output, "--merge", 1, 9, fails=True)
    assert "not a track" in cli("track", "--out", output, "--split", 99, fails=True)


def test_erase_person_leaves_nothing_of_them(output):
    tracks = TrackingResults.load(output).group_tracks()[2]
    assert (erase_person(output, 2), erase_person(output, 2)) == (2, 0)
    assert list_visitors(output) == [("1", "door"), ("1", "door"), ("3", "hall")]
    assert not any((output / track.crop_directory).exists() for track in tracks)
    assert len(read_csv(output / "crops" / "tracks.csv")) == 3
    assert set(read_mot_file(output / "hall.txt")[:, 1]) == {3}
    assert "person-2" not in (output / "report.html").read_text()
    assert not list(output.glob("*.mp4"))


def test_a_gallery_keeps_ids_and_labels_between_runs(cli, clips, tmp_path):
    output, path = tmp_path / "results", tmp_path / "people.db"
    cli(*list_arguments(clips[:1], output, "--gallery", path))
    with Gallery(path) as gallery:
        gallery.rename_person(2, "=Anna")
        assert {entry.source for entry in gallery.entries()} == {str(clips[0])}
        assert gallery.get_output_directories() == [output]
    assert cli(*list_arguments(clips[1:], output, "--gallery", path))["labels"] == {"2": "=Anna"}
    visits = read_csv(output / "visits.csv")
    assert [(row["person"], row["label"]) for row in visits] == [("3", ""), ("2", "'=Anna")]
    assert not (output / "door.txt").exists()
    assert not (output / "crops" / "door").exists()
    track_id = TrackingResults.load(output).group_tracks()[2][0].id
    assert cli("track", "--out", output, "--split", track_id)["labels"] == {}
    cli("track", "--out", output, "--merge", 3, 4)
    with Gallery(path) as gallery:
        assert gallery.resolve_id(4) == 3


def test_an_empty_scene_gives_an_empty_report(cli, tmp_path):
    clip = write_clip(tmp_path / "empty.mp4", [], size=SIZE)
    assert cli(*list_arguments([clip], tmp_path / "results"))["person_count"] == 0
    assert (tmp_path / "results" / "empty.txt").read_text() == ""
    assert "Nobody was tracked" in (tmp_path / "results" / "report.html").read_text()


def test_a_detector_with_skipped_frames_fills_them_in(cli, tmp_path):
    clip = write_clip(tmp_path / "slow.mp4", [Walk(101, -3, 7)], size=SIZE)
    detector = write_detector(tmp_path / "yolo.onnx", FAMILIES["yolov8"])
    options = ["--detector", detector, "--fps", 5, "--duration", 1.1, "--camera", "gate"]
    assert cli("track", clip, "--out", tmp_path / "results", *options)["person_count"] == 1
    rows = read_mot_file(tmp_path / "results" / "gate.txt")
    assert rows[:, 0].tolist() == list(range(3, 12))
    assert np.count_nonzero(rows[:, 6]) == 5


@pytest.mark.parametrize(
    ("edit", "warning"),
    [
        (lambda rows: rows * [1, 1, 1, 1, 1, 1, 0.5], "no detection reached --min-confidence"),
        (lambda rows: rows * [1, 1, 4, 4, 4, 4, 1], "outside the frame"),
        (lambda rows: rows * [2, 1, 1, 1, 1, 1, 1], "the video ends at frame 30"),
        (lambda rows: np.c_[rows[:, :6], np.where(rows[:, 0] < 3, 0.9, 0.65)], "not counted"),
    ],
)
def test_unsuitable_detections_are_reported(cli, clips, tmp_path, edit, warning):
    clip = shutil.copy(clips[1], tmp_path / "hall.mp4")
    np.savetxt(clip.with_suffix(".txt"), edit(read_mot_file(clips[1].with_suffix(".txt"))))
    assert warning in " ".join(cli(*list_arguments([clip], tmp_path / "results"))["warnings"])


def test_inputs_and_other_files_are_never_overwritten(cli, clips, tmp_path):
    assert "is an input" in cli(*list_arguments(clips, clips[0].parent), fails=True)
    (tmp_path / "crops").mkdir()
    assert "did not write" in cli(*list_arguments(clips, tmp_path), fails=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--camera", "a"], "--camera has 1 values for 2 videos"),
        (["--camera", "a", "A"], "repeats a name"),
        (["--camera", "a", "../b"], "must be a file name"),
        (["--start-time", "noon", "noon"], "'noon' is not a time"),
        (["--min-confidence", "70"], "at most 1"),
        (["--merge", "1", "2"], "either videos"),
    ],
)
def test_invalid_options_are_refused(cli, clips, tmp_path, options, message):
    assert message in cli(*list_arguments(clips, tmp_path, *options), fails=True)


@pytest.mark.parametrize("signal_count", [1, 2])
def test_ctrl_c_keeps_the_work_so_far(clips, tmp_path, monkeypatch, signal_count):
    detect = FileDetector.detect

    def interrupt(detector, frame):
        for _ in range(signal_count if frame.number == 25 else 0):
            signal.raise_signal(signal.SIGINT)
        return detect(detector, frame)

    monkeypatch.setattr(FileDetector, "detect", interrupt)
    assert main(list_arguments(clips, tmp_path)) == 130
    assert list_visitors(tmp_path) == [("1", "door"), ("2", "door")]
    assert "partial" in (tmp_path / "report.html").read_text()


@pytest.mark.timeout(120)
def test_a_stream_reconnects_and_its_password_reaches_no_output(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(video, "RECONNECT_INTERVAL", 0.05)
    clip = write_clip(tmp_path / "clip.ts", [Walk(101, 0, 3)], size=SIZE)
    output, detections = tmp_path / "results", clip.with_suffix(".txt")
    with serve_clips([clip, clip]) as url:
        options = ["--out", output, "--gallery", output / "people.db", "--json"]
        options = list(map(str, [*options, "--reconnect-timeout", 1, "--detections", detections]))
        assert main(["track", url.replace("admin", "guest"), *options]) == 1
        assert main(["track", url, *options]) == 0
    stdout, stderr = capfd.readouterr()
    result = json.loads(stdout)
    assert (result["person_count"], result["cameras"][0]["frame_count"] > 50) == (1, True)
    assert "did not reconnect" in result["warnings"][-1]
    assert "401" in stderr
    files = [os.fsencode(p) + p.read_bytes() for p in output.rglob("*") if p.is_file()]
    assert PASSWORD.encode() not in b"".join([stdout.encode(), stderr.encode(), *files])


def test_demo_counts_its_figures(cli, tmp_path):
    result = cli("measure", "demo", "--out", tmp_path)
    assert (result["person_count"], result["visit_count"]) == (8, 13)


def test_a_failed_download_names_the_alternatives(cli, clips, tmp_path, monkeypatch):
    def fail_download(*_):
        raise ConnectionError

    monkeypatch.setenv("CDPM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    assert "pass --detections" in cli("track", clips[0], "--out", tmp_path / "out", fails=True)
