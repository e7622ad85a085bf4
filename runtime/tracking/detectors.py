"""Person boxes from a MOT file, or from a YOLO-style or DETR-style ONNX model."""

import ast
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import supervision as sv
from numpy.typing import NDArray
from PIL import Image
from scipy.special import expit, softmax

from cdpm.runtime.backends.openvino import ov
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.mot_files import read_mot_file
from cdpm.runtime.messages import quote_path
from cdpm.runtime.tracking.video import VideoFrame

Detections = NDArray[np.float64]
"""(N, 5) rows of x1, y1, x2, y2 in the frame's pixels, and a confidence from 0 to 1."""

MIN_CONFIDENCE = 0.1
NMS_IOU = 0.7
YOLO_SIZE = 640
YOLO_STRIDES = (8, 16, 32)
DETR_PIXEL_COUNT = 480 * 854
"""The input area of a DETR with dynamic shapes: for 16:9, the smallest that it was trained on."""
IMAGENET_MEAN, IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class Detector(Protocol):
    def detect(self, frame: VideoFrame) -> Detections: ...


class FileDetector:
    """Replays the detections of a MOT file."""

    def __init__(self, path: Path) -> None:
        rows = read_mot_file(path)
        rows = rows[(rows[:, 4:6] > 0).all(1)]
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        if len(rows) and rows[0, 0] < 1:
            raise CdpmError(
                f"Detections {quote_path(path)} start at frame {rows[0, 0]:g}, but MOT files "
                "count frames from 1. Renumber the first column."
            )
        if len(rows) and rows[:, 2:6].max() <= 1.5:
            raise CdpmError(
                f"Detections {quote_path(path)} are normalized to 0 to 1. "
                "Write left, top, width and height in pixels."
            )
        self.path, self._frame_numbers = path, rows[:, 0].copy()
        self.last_frame_number = int(rows[:, 0].max(initial=0))
        corners = rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]
        self._detections = np.column_stack([*corners, _normalize_confidences(rows[:, 6])])

    def detect(self, frame: VideoFrame) -> Detections:
        start, end = np.searchsorted(self._frame_numbers, [frame.number, frame.number + 1])
        return self._detections[start:end]


def _normalize_confidences(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Keep probabilities. Replace scores on another scale with their ranks, from 0.45 to 1."""
    if np.isin(scores, (-1, 0)).all():  # Placeholders.
        return np.ones_like(scores)
    if scores.min() >= 0 and scores.max() <= 1:
        return scores
    return 0.45 + 0.55 * np.searchsorted(np.sort(scores), scores, side="right") / len(scores)


class OnnxDetector:
    """Runs an ONNX detector on the CPU. Its outputs for a blank image reveal its family."""

    def __init__(self, path: Path, person_class: int | None = None) -> None:
        self._path = path
        try:
            core = ov.Core()
            model = core.read_model(path)
            self._model = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
            self._image_input = next(i for i in self._model.inputs if _is_image(i.partial_shape))
            height, width = self._image_input.partial_shape[2:]
            is_static = height.is_static and width.is_static
            self._size = (width.get_length(), height.get_length()) if is_static else None
            size = self._size or (YOLO_SIZE, YOLO_SIZE)
            outputs = self._infer(np.zeros((*size[::-1], 3), np.float32))
        except (RuntimeError, StopIteration) as error:
            raise CdpmError(
                f"Cannot run detector {quote_path(path)}. Pass an ONNX file whose input is "
                "(1, 3, height, width); Ultralytics writes one with: yolo export format=onnx"
            ) from error
        self._decode, class_count = self._select_decoder(outputs, size)
        # The original DETR and its descendants use COCO's 91 category ids, where 0 is unused.
        self._has_coco_ids = self._decode == self._detect_detr and class_count in (91, 92)
        if person_class is None:
            person_class = _find_person_class(model, path, default=int(self._has_coco_ids))
        if not 0 <= person_class < class_count:
            raise CdpmError(
                f"--person-class {person_class} must be from 0 to {class_count - 1} for "
                f"detector {quote_path(path)}."
            )
        self._person_class = person_class

    def detect(self, frame: VideoFrame) -> Detections:
        rows = self._decode(Image.fromarray(frame.to_array()))
        rows = rows[(rows[:, 4] >= MIN_CONFIDENCE) & (rows[:, 2:4] > rows[:, :2]).all(1)]
        detections = sv.Detections(rows[:, :4], confidence=rows[:, 4])
        detections = detections.with_nms(NMS_IOU, class_agnostic=True)
        return np.column_stack([detections.xyxy, detections.confidence])

    def _select_decoder(
        self, outputs: list[np.ndarray], size: tuple[int, int]
    ) -> tuple[Callable[[Image.Image], Detections], float]:
        """Return the method that runs this family, and an upper bound on its class count."""
        shapes = [output.shape for output in outputs]
        ranks = [output.ndim for output in outputs]
        if ranks == [1, 2, 1]:  # Labels, boxes and scores.
            return self._detect_postprocessed, np.inf
        if (
            ranks[:2] == [2, 2]
            and shapes[0][0] == shapes[1][0]
            and 4 in (shapes[0][1], shapes[1][1])
        ):
            return self._detect_detr, outputs[shapes[0][1] == 4].shape[1]
        if ranks[0] != 2 or min(shapes[0]) < 5:
            raise CdpmError(
                f"Detector {quote_path(self._path)} has outputs of shapes {shapes} per image, "
                "which are neither YOLO's nor DETR's. Export it without NMS, or pass --detections."
            )
        cell_count = len(_list_grid_cells(size))
        self._is_transposed = shapes[0][1] >= cell_count
        rows = outputs[0].T if self._is_transposed else outputs[0]
        if len(rows) < cell_count and rows.shape[1] == 6:
            self._layout = "end-to-end"
            return self._detect_yolo, np.inf
        is_dense = len(rows) >= cell_count and not self._is_transposed
        if is_dense and len(rows) == cell_count and np.abs(rows[:, :2]).max() < 16:
            self._layout = "yolox"
        elif is_dense and (len(rows) >= 3 * cell_count or (rows[:, 4] == 1).all()):
            self._layout = "objectness"
        else:
            self._layout = "classes"
        return self._detect_yolo, rows.shape[1] - 4 - (self._layout != "classes")

    def _infer(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Return the outputs for an (H, W, 3) input, without their batch axis."""
        inputs: dict[Any, np.ndarray] = {}
        for port in self._model.inputs:
            shape = port.partial_shape
            if _is_image(shape):
                value = pixels.transpose(2, 0, 1)[None]
            elif len(shape) == 3:  # A DETR's pixel mask.
                sizes = zip(shape, (1, *pixels.shape[:2]), strict=True)
                value = np.ones([d.get_length() if d.is_static else size for d, size in sizes])
            else:  # RT-DETR's target size, by which it multiplies normalized boxes.
                value = np.ones((1, 2))
            inputs[port] = np.ascontiguousarray(value, port.element_type.to_dtype())
        return [output[0].astype(np.float64) for output in self._model(inputs).values()]

    def _detect_yolo(self, image: Image.Image) -> Detections:
        size = self._size or (YOLO_SIZE, YOLO_SIZE)
        scale = min(size[0] / image.width, size[1] / image.height)
        canvas = Image.new("RGB", size, (114, 114, 114))
        canvas.paste(_resize(image, (image.width * scale, image.height * scale)))
        pixels = np.asarray(canvas, np.float32)
        rows = self._infer(pixels[..., ::-1] if self._layout == "yolox" else pixels / 255)[0]
        rows = rows.T if self._is_transposed else rows
        if self._layout == "end-to-end":
            scores = rows[:, 4] * (rows[:, 5] == self._person_class)
        elif self._layout == "classes":
            scores = rows[:, 4 + self._person_class]
        else:
            scores = rows[:, 4] * rows[:, 5 + self._person_class]
        boxes = rows[:, :4]
        if self._layout == "yolox":  # Offsets from each cell, and log sizes, in strides.
            cells = _list_grid_cells(size)
            boxes = np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:])]) * cells[:, 2:]
        elif boxes.max() <= 2:
            boxes = boxes * np.tile(size, 2)
        if self._layout != "end-to-end":
            boxes = sv.xcycwh_to_xyxy(boxes)
        return np.column_stack([boxes / scale, scores])

    def _detect_detr(self, image: Image.Image) -> Detections:
        size: tuple[float, float] = self._size or (YOLO_SIZE, YOLO_SIZE)
        if self._has_coco_ids and self._size is None:
            scale = (DETR_PIXEL_COUNT / (image.width * image.height)) ** 0.5
            size = image.width * scale, image.height * scale
        pixels = np.asarray(_resize(image, size), np.float32) / 255
        if self._has_coco_ids:
            pixels = (pixels - IMAGENET_MEAN) / IMAGENET_STD
        first, second = self._infer(pixels)[:2]
        logits, boxes = (second, first) if first.shape[1] == 4 else (first, second)
        # Only the original DETR has a class for "no object", and so a softmax.
        scores = softmax(logits, axis=1) if logits.shape[1] == 92 else expit(logits)
        corners = sv.xcycwh_to_xyxy(boxes) * np.tile(image.size, 2)
        return np.column_stack([corners, scores[:, self._person_class]])

    def _detect_postprocessed(self, image: Image.Image) -> Detections:
        resized = _resize(image, self._size or (YOLO_SIZE, YOLO_SIZE))
        labels, boxes, scores = self._infer(np.asarray(resized, np.float32) / 255)
        corners = boxes * np.tile(image.size, 2)
        return np.column_stack([corners, scores * (labels == self._person_class)])


def _is_image(shape: Any) -> bool:
    return len(shape) == 4 and bool(shape[1].compatible(ov.Dimension(3)))


def _resize(image: Image.Image, size: tuple[float, float]) -> Image.Image:
    width, height = (max(round(length), 1) for length in size)
    return image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1.0)


def _list_grid_cells(size: tuple[int, int]) -> NDArray[np.int64]:
    """Return the column, row and stride of each anchor point of a YOLO with input `size`."""
    grids = [
        np.mgrid[: size[1] // stride, : size[0] // stride, stride : stride + 1].reshape(3, -1).T
        for stride in YOLO_STRIDES
    ]
    return np.vstack(grids)[:, [1, 0, 2]]


def _find_person_class(model: Any, path: Path, default: int) -> int:
    """Look up the person class in the names that Ultralytics stores in an exported model."""
    names: dict[int, str] = {}
    with suppress(RuntimeError, ValueError, SyntaxError, TypeError):
        names = dict(ast.literal_eval(model.get_rt_info(["framework", "names"]).astype(str)))
    matches = [i for i, name in names.items() if str(name).lower() in ("person", "pedestrian")]
    if len(names) > 1 and not matches:
        raise CdpmError(
            f"Detector {quote_path(path)} has no class named person. "
            f"Pass --person-class with one of {names}."
        )
    return matches[0] if matches else default
