"""Each family's output layout, in a graph that returns constants."""

import av
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from cdpm import CdpmError
from cdpm.runtime.tracking.detectors import FileDetector, OnnxDetector
from cdpm.runtime.tracking.video import VideoFrame

FRAME = VideoFrame(av.VideoFrame.from_ndarray(np.zeros((160, 320, 3), np.uint8)), 1, 0)
EXPECTED = [[80, 40, 120, 120, 0.9]]
CENTER_BOX = [50, 40, 20, 40]
"""In a 160 x 160 letterbox."""
NORMALIZED_BOX = [100 / 320, 0.5, 40 / 320, 0.5]
CELL_COUNT = 525


def write_detector(path, outputs, names=None):
    nodes = [helper.make_node("ReduceMin", ["images"], ["minimum"], keepdims=0)]
    nodes.append(helper.make_node("Sub", ["minimum", "minimum"], ["zero"]))
    nodes += [helper.make_node("Add", ["zero", f"c{i}"], [f"o{i}"]) for i in range(len(outputs))]
    graph = helper.make_graph(
        nodes,
        "detector",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, 160, 160])],
        [
            helper.make_tensor_value_info(f"o{i}", TensorProto.FLOAT, None)
            for i in range(len(outputs))
        ],
        [numpy_helper.from_array(np.float32([o]), f"c{i}") for i, o in enumerate(outputs)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"names": repr(names)} if names else {})
    onnx.save(model, path)
    return path


def pad(rows, shape, fill=0.0):
    padded_rows = np.full(shape, fill, float)
    for target, row in zip(padded_rows, rows, strict=False):
        target[: len(row)] = row
    return padded_rows


def create_detr_outputs(class_count, person_logits):
    return [pad([person_logits], (9, class_count), -20), pad([NORMALIZED_BOX], (9, 4))]


CAR = [100, 40, 30, 30, 0, 0.95]
FAMILIES = {
    "yolov8": [pad([[*CENTER_BOX, 0.9], [*CENTER_BOX, 0.8], CAR], (CELL_COUNT, 84)).T],
    "yolov5": [pad([[*CENTER_BOX, 0.9, 1], [100, 40, 30, 30, 1, 0, 1]], (3 * CELL_COUNT, 85))],
    "yolov5-one-class": [pad([[*CENTER_BOX, 0.9, 1]], (3 * CELL_COUNT, 6))],
    "yolo26": [pad([[40, 20, 60, 60, 0.9, 0], [90, 20, 130, 60, 0.9, 2]], (300, 6))],
    "yolox": [pad([[], [5.25, 5, np.log(2.5), np.log(5), 1, 0.9]], (CELL_COUNT, 85))],
    "detr": [
        pad([[-20, np.log(9), *[-20] * 89, 0]], (9, 92), -20),
        pad([NORMALIZED_BOX], (9, 4)),
    ],
    "rf-detr": create_detr_outputs(91, [-20, np.log(9)])[::-1],
    "rt-detr": create_detr_outputs(80, [np.log(9)]),
    "d-fine": [[0, 2], [[0.25, 0.25, 0.375, 0.75], [0.6, 0.1, 0.9, 0.5]], [0.9, 0.9]],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_person_in_frame_pixels(tmp_path, family):
    detector = OnnxDetector(write_detector(tmp_path / "model.onnx", FAMILIES[family]))
    assert detector.detect(FRAME) == pytest.approx(np.array(EXPECTED), abs=1e-3)


def test_the_person_class_is_found_by_name_or_given(tmp_path):
    outputs = [pad([[*CENTER_BOX, 0, 0.9]], (CELL_COUNT, 6)).T]
    path = write_detector(tmp_path / "named.onnx", outputs, {0: "helmet", 1: "Person"})
    assert len(OnnxDetector(path).detect(FRAME)) == 1
    path = write_detector(tmp_path / "other.onnx", outputs, {0: "helmet", 1: "worker"})
    assert len(OnnxDetector(path, person_class=1).detect(FRAME)) == 1
    for person_class in (None, 2):
        with pytest.raises(CdpmError, match="--person-class"):
            OnnxDetector(path, person_class)


def test_other_models_are_refused(tmp_path):
    with pytest.raises(CdpmError, match="neither YOLO's nor DETR's"):
        OnnxDetector(write_detector(tmp_path / "classifier.onnx", [np.zeros(1000)]))
    (tmp_path / "yolo.pt").write_bytes(b"PK\x03\x04")
    with pytest.raises(CdpmError, match="Pass an ONNX file"):
        OnnxDetector(tmp_path / "yolo.pt")


@pytest.mark.parametrize(
    ("scores", "expected"), [((0.2, 0.9), [0.2, 0.9]), ((-1, -1), [1, 1]), ((15, 90), [0.725, 1])]
)
def test_file_confidences_on_any_scale_become_probabilities(tmp_path, scores, expected):
    (tmp_path / "det.txt").write_text("".join(f"1 -1 5 5 20 50 {score}\n" for score in scores))
    assert FileDetector(tmp_path / "det.txt").detect(FRAME)[:, 4] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("line", "message"), [("0,-1,5,5,20,50,1", "from 1"), ("1,-1,.1,.1,.2,.5,1", "normalized")]
)
def test_files_in_other_conventions_are_refused(tmp_path, line, message):
    (tmp_path / "det.txt").write_text(line)
    with pytest.raises(CdpmError, match=message):
        FileDetector(tmp_path / "det.txt")
