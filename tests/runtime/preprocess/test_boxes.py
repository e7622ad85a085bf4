"""The forms of boxes that `embed_boxes` accepts."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cdpm import CdpmError
from tests.runtime.preprocess.scene import BOXES, FRAME

SIZES = BOXES[:, 2:] - BOXES[:, :2]
LTWH = np.hstack([BOXES[:, :2], SIZES])
CXCYWH = np.hstack([BOXES[:, :2] + SIZES / 2, SIZES])


@pytest.fixture(scope="module")
def expected(embedder):
    crops = [FRAME[top:bottom, left:right] for left, top, right, bottom in BOXES]
    return embedder.embed(crops, color="bgr")


@pytest.mark.parametrize(
    ("boxes", "box_format"),
    [
        (BOXES + 0.4, "xyxy"),
        (BOXES.tolist(), "XYXY"),
        (BOXES.astype(np.uint8), "xyxy"),
        (tuple(map(tuple, BOXES)), "xyxy"),
        (LTWH, "ltwh"),
        (CXCYWH, "cxcywh"),
        (SimpleNamespace(xyxy=BOXES), "ltwh"),
    ],
)
def test_boxes_give_their_crops_embeddings(embedder, expected, boxes, box_format):
    actual = embedder.embed_boxes(FRAME, boxes, color="bgr", box_format=box_format)
    assert np.array_equal(actual, expected)
    assert np.array_equal(CXCYWH[:, 2:], SIZES)  # The argument is not converted in place.


def test_tensors_and_detectors_results_are_accepted(embedder, expected):
    torch, supervision = pytest.importorskip("torch"), pytest.importorskip("supervision")
    results = pytest.importorskip("ultralytics.engine.results")
    tensor = torch.tensor(BOXES, dtype=torch.float32, requires_grad=True)
    result = results.Results(FRAME, "", {0: "person"}, torch.hstack([tensor, tensor[:, :2] * 0]))
    for boxes in (tensor, list(tensor), result, result.boxes, supervision.Detections(BOXES)):
        assert np.array_equal(embedder.embed_boxes(FRAME, boxes, color="bgr"), expected)


@pytest.mark.parametrize("boxes", [[], np.empty((0, 4)), np.empty((0, 6))])
def test_no_boxes_give_no_rows(embedder, boxes):
    assert embedder.embed_boxes(FRAME, boxes, color="bgr").shape == (0, embedder.dim)


COORDINATES = st.integers(-50, 200) | st.sampled_from([-(10**12), 10**12])


@settings(max_examples=20)
@given(st.lists(st.tuples(*[COORDINATES] * 4), max_size=3))
def test_rows_stay_aligned_with_boxes(embedder, random_boxes):
    boxes = [*random_boxes[:1], *BOXES.tolist(), *random_boxes[1:]]
    embeddings = embedder.embed_boxes(FRAME, boxes, color="bgr")
    for (left, top, right, bottom), actual in zip(np.maximum(boxes, 0), embeddings, strict=True):
        crop = FRAME[top:bottom, left:right]
        expected = embedder.embed([crop], color="bgr")[0] if crop.size else 0 * actual
        assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("boxes", "box_format", "message"),
    [
        (LTWH, "xyxy", r'2 of 3 boxes are inverted.*box_format="ltwh"'),
        (CXCYWH[-1], "xyxy", "1 of 1 boxes are inverted"),
        (BOXES, "xywh", "'xywh'.*ltwh.*cxcywh"),
        (BOXES, None, "box_format is None"),
        ([[0.1, 0.2, 0.5, 0.9]], "xyxy", "normalised"),
        ([[0.6, 0.7, 0.1, 0.3]], "xyxy", "inverted"),
        ([[0.9, 0.8, 0.9, 0.9]], "ltwh", "normalised"),
        ([[1, 2, 30, 40, 0.9, 0]], "xyxy", r"boxes\[:, :4\]"),
        ([[1, 2, 30, 40], [1, 2, float("nan"), 4]], "xyxy", "Box 1"),
        ([[1, 2, 30, 40], [1, 2]], "xyxy", "array"),
        ([["a", "b", "c", "d"]], "xyxy", "boxes has dtype"),
        (None, "xyxy", "None"),
        (np.broadcast_to([0, 0, 4, 4], (10**9, 4)), "xyxy", "limit"),
    ],
)
def test_invalid_boxes_error_names_the_cause(embedder, boxes, box_format, message):
    with pytest.raises(CdpmError, match=message):
        embedder.embed_boxes(FRAME, boxes, color="bgr", box_format=box_format)
