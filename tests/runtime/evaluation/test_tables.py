import csv
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdpm import CdpmError
from cdpm.runtime.evaluation.datasets import read_dataset
from cdpm.runtime.evaluation.mot_files import read_mot_file
from cdpm.runtime.evaluation.samples import Sample
from cdpm.runtime.evaluation.tables import read_table
from tests.runtime.evaluation.helpers import create_empty_files, get_labels, get_people

CLEAN_TABLE = "path,person,camera\ncrops/å 1.jpg,Åsa X,1\ncrops/b.jpg,007,2\n"


@pytest.mark.parametrize(
    "file_bytes",
    [
        *(CLEAN_TABLE.encode(name) for name in ("utf-8", "cp1252", "utf-16", "utf-16-le")),
        unicodedata.normalize("NFD", CLEAN_TABLE).encode(),
        CLEAN_TABLE.replace("person", "name").replace("Åsa X", "Åsa \xa0X").encode(),
        CLEAN_TABLE.replace("crops/b.jpg", "Crops/B.JPG").encode(),
        (CLEAN_TABLE + "crops/junk.jpg,-1,\n").encode(),
        "\ufeffsep=;\r\nPath;Person ID;Name;Cam\r\n"
        "crops\\å 1.jpg;Åsa X;x;1\r\n;;\r\n\r\ncrops\\b.jpg;007;x;2".encode(),
        "Our crops, March\n\ncamera\tnote\t person \tfile\n"
        '1\t"x,\ny"\tÅsa X\tcrops/å 1.jpg\n2\t\t007\t./crops/b.jpg\t\t\n'.encode(),
        '"path", "person", "camera"\r'
        '"crops/å 1.jpg", "Åsa X", "1"\r"crops/b.jpg", "007", "2"\r'.encode(),
    ],
)
def test_table_variants_give_the_same_samples(tmp_path, file_bytes):
    macos_name = unicodedata.normalize("NFD", "crops/å 1.jpg")
    create_empty_files(tmp_path, macos_name, "crops/b.jpg", "crops/junk.jpg")
    (tmp_path / "list.CSV").write_bytes(file_bytes)
    expected = [
        Sample(tmp_path / macos_name, "Åsa X", "1"),
        Sample(tmp_path / "crops/b.jpg", "007", "2"),
    ]
    assert read_dataset(tmp_path / "list.CSV").train == read_dataset(tmp_path).train == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.jpg,anna\nb.jpg,bo\n", "no header"),
        ("path,who\na.jpg,anna\nb.jpg,bo\n", "no header"),
        ("path,person\nc.jpg,anna\n", "line 2: no image"),
        ("path,person\na.jpg,\n", "line 2: the person is missing"),
        ("path,person\na.jpg,Doe, Jo\n", "line 2: more cells"),
        ("path,person\na.jpg,anna\nb.jpg,Anna\n", "'Anna' differs from 'anna'"),
        ("path,person\na.jpg,7\nb.jpg,007\n", "'007' differs from '7'"),
        ("path,person\na.jpg,anna\na.jpg,bo\n", "line 3.*other labels"),
        ("path,person,camera\na.jpg,anna,door\nb.jpg,bo,\n", "line 3: the camera is blank"),
        ('path,person\na.jpg,"anna\nb.jpg,bo\n', "line 2.*unmatched quote"),
        ('path,person\na.jpg,anna\nb.jpg,"bo', "line 3.*unmatched quote"),
        ('path,person\na.jpg,anna"\nb.jpg,bo\n', "line 2.*unmatched quote"),
        ('path,person,note\na.jpg,anna,"tall\nb.jpg,bo,\n', "line 2.*unmatched quote"),
        pytest.param(
            'path,person\na.jpg,"anna\n' + "b.jpg,bo\n" * 20000, "line 2.*quote", id="long"
        ),
        ("path,name,label\na.jpg,anna,1\n", "two columns for person"),
    ],
)
def test_invalid_table_names_the_cause(tmp_path, text, cause):
    (create_empty_files(tmp_path, "a.jpg", "b.jpg") / "list.csv").write_text(text)
    for source in (tmp_path / "list.csv", tmp_path):
        with pytest.raises(CdpmError, match=cause):
            read_dataset(source)


@pytest.mark.parametrize(
    "file_bytes",
    [
        "item;coût\ncaméra;120\n".encode("cp1252"),
        b'file,name\nbudget.xlsx,"Q1\n',
        b"file,comment\nanna/1.jpg,blurred\n",
        b"file,label\nanna/1.jpg,blurred\n",
        b"path,top,bottom\nanna/1.jpg,0,1\nbo/1.jpg,0,1\n",
        bytes(range(256)),
        b"",
    ],
)
def test_unrelated_table_is_ignored(tmp_path, file_bytes):
    (create_empty_files(tmp_path, "anna/1.jpg", "bo/1.jpg") / "notes.csv").write_bytes(file_bytes)
    assert get_people(read_dataset(tmp_path).train) == {"anna", "bo"}


def test_column_name_may_contain_an_underscore(tmp_path):
    (tmp_path / "tracks.csv").write_text("Start Frame\n7\n")
    assert read_table(tmp_path / "tracks.csv", ["start_frame"]) == [(2, {"start_frame": "7"})]


def test_table_in_a_wrapper_directory_overrides_directory_names(tmp_path):
    create_empty_files(tmp_path, "x/day/1.jpg", "x/day/2.jpg")
    (tmp_path / "x/list.csv").write_text("file,name\nday/1.jpg,anna\nday/2.jpg,bo\n")
    assert get_labels(read_dataset(tmp_path).train) == [("anna", ""), ("bo", "")]


@given(
    st.lists(st.text("aZ7 ,;|'åéü", min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_written_table_round_trips(tmp_path, people, delimiter, encoding):
    with open(tmp_path / "list.csv", "w", encoding=encoding, newline="") as file:
        rows = [("path", "person"), *(("a.jpg", person) for person in people)]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert [row["person"] for _, row in read_table(tmp_path / "list.csv", rows[0])] == people


@pytest.mark.parametrize(
    "file_bytes",
    [
        b"1,-1,10.5,20,30,40,0.9,-1,-1,-1\n2,3,-4,5,6,7,1,-1,-1,-1\n",
        b"\xef\xbb\xbf1, -1, 10.5, 20, 30, 40, 0.9\r\n\r\n2, 3, -4, 5, 6, 7\r\n",
        b"1 -1  10.5 20 30 40 9e-1\n 2 3 -4 5 6 7 1",
        b"Camera 2\nframe;id;x;y;w;h;conf\n1;-1;10,5;20;30;40;0,9\n;;;\n2;3;-4;5;6;7;\n",
        "1\t-1\t10,5\t20\t30\t40\t0,9\n2\t3\t-4\t5\t6\t7\t1\n".encode("utf-16"),
        b'"1","-1","10,5","20","30","40","0,9"\n# comment\n2.0,3.0,-4,5,6,7,1,\n',
    ],
)
def test_mot_file_variants_give_the_same_rows(tmp_path, file_bytes):
    (tmp_path / "det.txt").write_bytes(file_bytes)
    expected = [[1, -1, 10.5, 20, 30, 40, 0.9], [2, 3, -4, 5, 6, 7, 1]]
    np.testing.assert_equal(read_mot_file(tmp_path / "det.txt"), expected)
    np.testing.assert_equal(read_mot_file(tmp_path / "det.txt", 9)[:, 7:], -1)


def test_empty_mot_file_has_no_rows(tmp_path):
    assert read_mot_file(create_empty_files(tmp_path, "det.txt") / "det.txt").shape == (0, 7)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,1,2,3,4,5\n2,1,2,3\n", "line 2.*4 columns"),
        ("1,1,x,3,4,5\n", "line 1"),
        ("1,1,nan,3,4,5\n", "not finite"),
        ("0.5,1,2,3,4,5\n", "integers"),
        ("frame,id,x1,y1,x2,y2\n1,1,2,3,4,5\n", "corner"),
        ("path,person\na.jpg,anna\n", "no line of numbers"),
    ],
)
def test_invalid_mot_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "det.txt").write_text(text)
    with pytest.raises(CdpmError, match=cause):
        read_mot_file(tmp_path / "det.txt")
