"""The forms and pixel formats of frames."""

import numpy as np
import pytest
from PIL import Image

from cdpm.runtime.preprocess.frames import open_frame
from tests.runtime.preprocess.scene import BOXES, FRAME


class DlpackOnlyArray:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_every_form_of_a_frame_gives_the_same_crops(embedder, tmp_path):
    expected, rgb = embedder.embed_boxes(FRAME, BOXES, color="bgr"), FRAME[..., ::-1].copy()
    exif, path = Image.Exif(), tmp_path / "rotated.png"
    exif[0x0112] = 6
    Image.fromarray(np.rot90(rgb)).save(path, exif=exif)
    frames = (
        np.dstack([FRAME, FRAME[..., 0]]),
        np.moveaxis(np.moveaxis(FRAME, 2, 0).copy(), 0, 2),
        np.rot90(np.rot90(FRAME).copy(), -1),
        np.dstack([rgb, rgb[..., 0]])[..., 2::-1],
        DlpackOnlyArray(FRAME),
        Image.fromarray(rgb).convert("RGBA"),
        Image.open(path),
        path,
        path.read_bytes(),
        open_frame(FRAME, "bgr"),
    )
    left, top, right, bottom = BOXES[1]
    for frame in frames:
        assert np.array_equal(embedder.embed_boxes(frame, BOXES, color="bgr"), expected)
        assert np.array_equal(open_frame(frame, "bgr").crop(BOXES[1]), rgb[top:bottom, left:right])


@pytest.mark.parametrize("color", ["i420", "nv12"])
def test_yuv_frame_agrees_with_opencvs_conversion(embedder, color):
    cv2 = pytest.importorskip("cv2")
    yuv = cv2.cvtColor(FRAME, cv2.COLOR_BGR2YUV_I420)
    if color == "nv12":
        yuv[120:] = yuv[120:].reshape(2, -1).T.reshape(60, 160)
    rgb = cv2.cvtColor(yuv, getattr(cv2, f"COLOR_YUV2RGB_{color.upper()}"))
    for left, top, right, bottom in [*BOXES, (0, 0, 160, 120)]:
        crop = open_frame(yuv, color).crop((left, top, right, bottom))
        assert np.abs(crop - rgb[top:bottom, left:right].astype(int)).max() <= 1
    actual = [embedder.embed_boxes(yuv, BOXES, color=color), embedder.embed(yuv, color=color)]
    expected = embedder.embed_boxes(rgb, [*BOXES, (0, 0, 160, 120)], color="rgb")
    assert (np.vstack(actual) * expected).sum(1).min() > 0.99


def test_hosts_pixel_limit_does_not_apply_to_boxes(embedder, monkeypatch):
    expected = embedder.embed_boxes(FRAME, BOXES, color="rgb")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(embedder.embed_boxes(Image.fromarray(FRAME), BOXES), expected)
