"""The examples, with the arguments that the docs show."""

import runpy
import sys

import pytest

from cdpm.benchmarks.demo import Walk, write_clip
from tests.conftest import ROOT


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, clip_name, people, *arguments):
        walks = [Walk(person, index, index + 2) for index, person in enumerate(people)]
        clip = write_clip(tmp_path / clip_name, walks, size=(240, 180))
        monkeypatch.setattr(sys, "argv", [name, *map(str, [clip, *arguments])])
        runpy.run_path(str(ROOT / "examples" / name))
        return capsys.readouterr().out.splitlines()

    return run


def test_deep_sort_example_prints_a_track_for_each_person(run_example):
    lines = run_example("track_video.py", "door.mp4", [101, 102])
    assert {line.split(",")[1] for line in lines} == {"1", "2"}
    assert lines[-1].startswith("30,")


def test_two_cameras_example_tells_strangers_in_same_named_files_apart(run_example, tmp_path):
    def list_names(clip_name, people):
        lines = run_example("two_cameras.py", clip_name, people, tmp_path / "people.db")
        return [line.partition(" is ")[2] for line in lines]

    assert list_names("monday/door.mp4", [101]) == ["person 1"]
    assert list_names("tuesday/door.mp4", [102]) == ["person 2"]
    assert list_names("hall.mp4", [103, 101]) == ["person 3", "person 1"]


def test_norfair_example_counts_a_returning_person_once(run_example):
    assert run_example("count_people.py", "door.mp4", [101, 102, 103, 101]) == ["3 people"]
