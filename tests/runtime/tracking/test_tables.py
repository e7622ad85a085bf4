import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cdpm.runtime.tracking.records import CameraRecord
from cdpm.runtime.tracking.tables import interpolate_gaps, relabel_rows, write_mot_file

CAMERA = CameraRecord("door", 0, 10, 40, frame_rate=4)


def create_rows(*rows):
    return np.array([[frame, id_, left, 0, 40, 100, 0.9] for frame, id_, left in rows], float)


def test_only_short_and_plausible_gaps_are_interpolated():
    rows = interpolate_gaps(create_rows((1, 1, 0), (3, 1, 20), (30, 1, 20), (32, 1, 900)), CAMERA)
    assert rows[:, [0, 2, 6]].tolist() == [
        [1, 0, 0.9],
        [2, 10, 0],
        [3, 20, 0.9],
        [30, 20, 0.9],
        [32, 900, 0.9],
    ]


def test_relabel_rows_follows_a_cut_and_drops_other_rows():
    rows = create_rows((1, -1, 0), (1, 0, 0), (2, 0, 0), (3, 0, 0), (9, 0, 0), (2, 5, 0))
    assert relabel_rows(rows, [(0, 3, 4, 8), (0, 1, 2, 7)])[:, :2].tolist() == [
        [1, 7],
        [2, 7],
        [3, 8],
    ]


@given(st.sets(st.tuples(st.integers(1, 40), st.integers(1, 3))), st.integers(1, 9))
def test_a_mot_file_does_not_depend_on_its_chunks(tmp_path, keys, chunk_count):
    rows = create_rows(*((frame, id_, frame * id_) for frame, id_ in sorted(keys))).reshape(-1, 7)
    texts = []
    for chunks in ([rows], np.array_split(rows, chunk_count)):
        write_mot_file(tmp_path, CAMERA, chunks)
        texts.append((tmp_path / "door.txt").read_text())
    assert texts[0] == texts[1]
    assert texts[0].count("0.900") == len(keys)
