import os
import unicodedata

import pytest
from PIL import Image

from cdpm import CdpmError
from cdpm.runtime.evaluation.crop_listing import get_source_root, list_crops
from cdpm.runtime.evaluation.labels import check_label_spellings
from tests.runtime.evaluation.helpers import create_empty_files, get_labels, get_people

MARKET = "{:04}_c{}s1_000451_03.jpg".format


@pytest.mark.parametrize(
    "expected",
    [
        {"anna.jpg": ("anna", ""), "bo/1.jpg": ("bo", ""), "cy/door/1.jpg": ("cy", "door")},
        {"anna/door/1.jpg": ("anna", "door"), "anna/yard/1.jpg": ("anna", "yard")},
        {"anna/1.jpg": ("anna", "")},
        {"val/1.jpg": ("val", ""), "bo/1.jpg": ("bo", "")},
        {"train/anna/1.jpg": ("anna", ""), "test/bo/door/1.jpg": ("bo", "door")},
        {"crops/anna/1.jpg": ("anna", ""), "crops/bo/1.jpg": ("bo", "")},
        {"photos/anna.jpg": ("anna", ""), "photos/bo.jpg": ("bo", "")},
        {"x/x/anna/1.jpg": ("anna", ""), "x/x/bo/1.jpg": ("bo", "")},
        {"march/anna/door/1.jpg": ("anna", "door"), "march/bo/door/1.jpg": ("bo", "door")},
        {"cam1/anna/1.jpg": ("anna", "cam1"), "cam2/anna/1.jpg": ("anna", "cam2")},
        {"door/anna/1.jpg": ("anna", "door"), "door/bo/1.jpg": ("bo", "door")},
        {"x/person_1/1.jpg": ("person_1", "x"), "y/person_1/1.jpg": ("person_1", "y")},
        {MARKET(2, 1): ("2", "1"), MARKET(7, 3): ("7", "3"), MARKET(0, 1): None, "x.jpg": None},
        {f"day/{MARKET(2, 1)}": ("2", "1"), f"day/{MARKET(7, 3)}": ("7", "3")},
        {f"anna/{MARKET(2, 1)}": ("anna", "1"), f"bo/{MARKET(7, 3)}": ("bo", "3")},
        {"0000/1.jpg": ("0000", ""), "-1/1.jpg": None, "Unknown/1.jpg": None},
        {f"0000/{MARKET(0, 1)}": None, f"0002/{MARKET(2, 1)}": ("0002", "1")},
        {"1204417.jpg": ("1204417", ""), "1204001.jpg": ("1204001", "")},
        {"Ann  X/1.jpg": ("Ann X", ""), "Ann X/1.jpg": ("Ann X", "")},
        {unicodedata.normalize("NFD", "Åsa/1.jpg"): ("Åsa", ""), "bo/1.jpg": ("bo", "")},
        {
            os.fsdecode(b"\xc0\xed/1.jpg"): (r"\xc0\xed", ""),
            os.fsdecode(b"\xc1\xee/1.jpg"): (r"\xc1\xee", ""),
        },
    ],
    ids=lambda expected: ascii(next(iter(expected))),
)
def test_labels_from_paths(tmp_path, expected):
    listing = list_crops(create_empty_files(tmp_path, *expected))
    actual = {sample.path: (sample.person, sample.camera) for sample in listing.samples}
    assert actual | dict.fromkeys(listing.skipped) == {tmp_path / k: v for k, v in expected.items()}


@pytest.mark.parametrize(
    ("filenames", "cause"),
    [
        (["Anna/1.jpg", "anna/2.jpg"], "'anna' differs from 'Anna'"),
        (["Anna.jpg", "anna/2.jpg"], "differs from"),
        (["anna/Door/1.jpg", "bo/door/1.jpg"], "'door' differs from 'Door'"),
        (["march/anna/1.jpg", "march/bo/1.jpg"], "may be one person's directory"),
        (["test/anna/1.jpg"], "may be one person's directory"),
        (["cam1/17/1.jpg", "cam2/17/1.jpg"], r"\{camera\}/\{person\}"),
        (["shop/anna/1.jpg", "shop/bo/1.jpg", "depot/cy/1.jpg"], "which level"),
        (["monday/1/1.jpg", "monday/2/1.jpg", "tracks.csv"], "ids are not people"),
        (["door/1.jpg", "yard/1.jpg"], "named like cameras"),
        (["-1/1.jpg"], "No crop"),
    ],
)
def test_ambiguous_directory_names_the_cause(tmp_path, filenames, cause):
    with pytest.raises(CdpmError, match=cause):
        list_crops(create_empty_files(tmp_path, *filenames))


def test_pattern_states_the_layout(tmp_path):
    create_empty_files(tmp_path, "train/cam1/17/1.jpg", "val/cam2/18/1.jpg", "cover.jpg")
    source = tmp_path / "{split}/{camera}/{person}"
    listing = list_crops(source)
    roles = {role: get_labels(samples) for role, samples in listing.samples_by_role.items()}
    assert roles == {"train": [("17", "cam1")], "test": [("18", "cam2")]}
    assert (listing.skipped, get_source_root(source)) == ([tmp_path / "cover.jpg"], tmp_path)
    assert get_labels(list_crops(tmp_path / "*/*/{person}").samples) == [("17", ""), ("18", "")]
    with pytest.raises(CdpmError, match=r"give \{person\} once"):
        list_crops(tmp_path / "{camera}")


def test_given_person_labels_every_crop(tmp_path):
    create_empty_files(tmp_path, "x/door/1.jpg", "X/2.jpg", MARKET(0, 1))
    assert sorted(get_labels(list_crops(tmp_path, "anna").samples)) == [("anna", "")] * 2 + [
        ("anna", "door")
    ]


@pytest.mark.parametrize("size", [(640, 480), (1080, 1920)])
def test_directory_of_frames_is_refused_unless_given_as_a_pattern(tmp_path, size):
    create_empty_files(tmp_path, "anna/1.jpg", "bo/1.jpg")
    Image.new("RGB", (128, 64)).save(tmp_path / "anna/1.jpg")
    assert get_people(list_crops(tmp_path).samples) == {"anna", "bo"}
    Image.new("RGB", size).save(tmp_path / "bo/1.jpg")
    with pytest.raises(CdpmError, match=f"whole frames.*{size[0]}x{size[1]}"):
        list_crops(tmp_path)
    assert len(list_crops(tmp_path / "{person}").samples) == 2


def test_known_labels_are_not_checked_against_each_other():
    check_label_spellings(["anna"], "person", "crops", known_labels=["anna", "Anna"])
    with pytest.raises(CdpmError, match="'ANNA' differs from 'anna'"):
        check_label_spellings(["ANNA"], "person", "crops", known_labels=["anna"])
