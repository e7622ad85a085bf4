import numpy as np
import pytest

from cdpm import CdpmError
from cdpm.runtime.evaluation.samples import Sample
from cdpm.training.data.annotation import compute_mask_boundaries, read_annotations


def test_annotation_of_a_missing_crop_matches_no_other_crop(tmp_path):
    samples = [Sample(tmp_path / "data" / name, "", "") for name in ("anna/1.jpg", "bo/7.jpg")]
    (tmp_path / "b.csv").write_text("path,top,bottom\nanna/1.png,0,1\ngone/7.png,0,1\n")
    boundaries = read_annotations(tmp_path / "b.csv", samples).boundaries
    np.testing.assert_equal(boundaries, [[0, 1], [np.nan, np.nan]])
    with pytest.raises(CdpmError, match="none of the training crops"):
        read_annotations(tmp_path / "b.csv", samples[1:])


def test_part_is_missing_below_1280_pixels_at_384_by_128():
    mask = np.zeros((384, 128), np.uint8)
    mask[48:88, :32], mask[200:336, :40], mask[10:, 100:] = 13, 9, 5
    assert compute_mask_boundaries(mask) == (48 / 384, 336 / 384)
    mask[48, 0] = 0
    assert compute_mask_boundaries(mask) is None


def test_boundaries_from_a_spreadsheet(tmp_path):
    samples = [Sample(tmp_path / name, "", "") for name in ("anna/1.jpg", "bo/1.jpg", "bo/2.jpg")]
    (tmp_path / "b.csv").write_text("Path;Top;Bottom\nbo\\1.jpg;0,25;75%\nanna/1.jpg;;\n")
    annotations = read_annotations(tmp_path / "b.csv", samples)
    np.testing.assert_equal(annotations.boundaries, [[np.nan] * 2, [0.25, 0.75], [np.nan] * 2])
    assert annotations.is_annotated.tolist() == [True, True, False]
    (tmp_path / "b.csv").write_text("path,top,bottom\nbo/1.jpg,12,120\n")
    with pytest.raises(CdpmError, match=r"line 2.*fractions"):
        read_annotations(tmp_path / "b.csv", samples)
