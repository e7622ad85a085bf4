"""Frames in each pixel format. Only a box's pixels are converted, never the whole frame."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from cdpm.runtime.preprocess.images import (
    YUV_COLORS,
    load_image,
    load_pillow_image,
    parse_color,
    read_if_encoded,
    read_pixel_array,
)
from cdpm.runtime.preprocess.resize import Pixels, copy_pixels, resize_into

type Box = Sequence[int]
"""Left, top, right and bottom: a non-empty row of `clip_boxes`."""

YUV_TO_RGB = np.array(
    [[1.164384, 1.164384, 1.164384], [0, -0.391762, 2.017232], [1.596027, -0.812968, 0]], np.float32
)
"""BT.601 with limited range, as in OpenCV's `cvtColor`: rgb = (yuv - YUV_OFFSET) @ YUV_TO_RGB."""
YUV_OFFSET = np.array([16, 128, 128], np.float32)


class Frame(ABC):
    height: int
    width: int

    @abstractmethod
    def crop(self, box: Box) -> Pixels:
        """Return a new (h, w, 3) RGB array with the pixels of `box`."""

    def resize_box(self, box: Box, output_buffer: Pixels) -> None:
        """Stretch `box` into the (H, W, 3) RGB `output_buffer`."""
        resize_into(self.crop(box), False, output_buffer)


class PackedFrame(Frame):
    def __init__(self, pixels: Pixels, is_bgr: bool) -> None:
        self._pixels, self._is_bgr = pixels, is_bgr
        self.height, self.width = pixels.shape[:2]

    def crop(self, box: Box) -> Pixels:
        pixels = _slice_box(self._pixels, box)
        return copy_pixels(pixels, self._is_bgr, np.empty(pixels.shape, np.uint8))

    def resize_box(self, box: Box, output_buffer: Pixels) -> None:
        resize_into(_slice_box(self._pixels, box), self._is_bgr, output_buffer)


class PillowFrame(Frame):
    """Converting a whole PIL image to an array would take longer than embedding a person."""

    def __init__(self, image: Image.Image) -> None:
        self._image = load_pillow_image(image)
        self.width, self.height = self._image.size

    def crop(self, box: Box) -> Pixels:
        left, top, right, bottom = map(int, box)
        # `Image.crop` would apply the host's `MAX_IMAGE_PIXELS` to the box.
        box_size, corners = (right - left, bottom - top), (left, top, right, bottom)
        return np.array(self._image.resize(box_size, Image.Resampling.NEAREST, corners))


class YuvFrame(Frame):
    """A (H * 3 / 2, W) array: the luma plane, then planar (I420) or interleaved (NV12) chroma."""

    def __init__(self, array: Pixels, color: str) -> None:
        self.height, self.width = array.shape[0] * 2 // 3, array.shape[1]
        array = array.reshape(array.shape[:2])
        self._luma, chroma = array[: self.height], array[self.height :]
        if color == "nv12":
            self._chroma_planes = [chroma[:, 0::2], chroma[:, 1::2]]
        else:
            self._chroma_planes = list(chroma.reshape(2, self.height // 2, self.width // 2))

    def crop(self, box: Box) -> Pixels:
        pixels = self._interleave_planes(box)
        return _convert_yuv_to_rgb(pixels, np.empty(pixels.shape, np.uint8))

    def resize_box(self, box: Box, output_buffer: Pixels) -> None:
        # Both steps are linear, so the conversion can run on the smaller image.
        resize_into(self._interleave_planes(box), False, output_buffer)
        _convert_yuv_to_rgb(output_buffer, output_buffer)

    def _interleave_planes(self, box: Box) -> Pixels:
        """Return (h, w, 3) YUV, in which each chroma sample fills its 2 x 2 pixels."""
        left, top, right, bottom = box
        chroma_box = left // 2, top // 2, (right + 1) // 2, (bottom + 1) // 2
        luma = _slice_box(self._luma, [2 * coordinate for coordinate in chroma_box])
        pixels = np.empty((*luma.shape, 3), np.uint8)
        for channel, plane in enumerate(self._chroma_planes, 1):
            pixels[::2, ::2, channel] = pixels[::2, 1::2, channel] = _slice_box(plane, chroma_box)
        pixels[1::2] = pixels[::2]
        pixels[..., 0] = luma
        return pixels[top % 2 :, left % 2 :][: bottom - top, : right - left]


def open_frame(image: Any, color: object = None) -> Frame:
    """Wrap a path, encoded bytes, a PIL image or an array. `color` applies to arrays only."""
    color = parse_color(color)
    if isinstance(image, Frame):
        return image
    if isinstance(image, Image.Image):
        return PillowFrame(image)
    if color in YUV_COLORS:
        if (encoded_image := read_if_encoded(image)) is None:
            return YuvFrame(read_pixel_array(image, color), color)
        image = encoded_image
    return PackedFrame(*load_image(image, color))


def _slice_box(pixels: Pixels, box: Box) -> Pixels:
    left, top, right, bottom = box
    return pixels[top:bottom, left:right]


def _convert_yuv_to_rgb(pixels: Pixels, output_buffer: Pixels) -> Pixels:
    rgb = pixels.astype(np.float32).reshape(-1, 3) @ YUV_TO_RGB
    rgb_rows = rgb.reshape(
        len(pixels), -1
    )  # Broadcasting over a last axis of 3 is ten times slower.
    rgb_rows += np.tile(0.5 - YUV_OFFSET @ YUV_TO_RGB, pixels.shape[1])
    output_buffer[...] = rgb.clip(0, 255, out=rgb).reshape(pixels.shape)
    return output_buffer
