"""Converting a path, encoded bytes, a PIL image or an array to three channels of uint8."""

import os
import threading
from typing import Any

import numpy as np
from PIL import Image

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import StrPath
from cdpm.runtime.preprocess.decoding import (
    EncodedImage,
    convert_to_rgb,
    decode_image,
    read_encoded_image,
    validate_image_size,
)
from cdpm.runtime.preprocess.resize import Pixels, resize_into

YUV_COLORS = ("i420", "nv12")
SINGLE_CHANNEL_COLORS = ("gray", *YUV_COLORS)
_COLOR_SYNONYMS = {"rgba": "rgb", "bgra": "bgr", "grey": "gray", "yuv420p": "i420"}
_lazy_load_lock = threading.RLock()
"""A PIL image decodes when it is first used, and two threads may hold the same one."""

type ImageLike = StrPath | bytes | Image.Image | Pixels


def load_image(image: Any, color: str | None = None) -> tuple[Pixels, bool]:
    """Return an upright (H, W, 3) view of `image`, and whether its channels are in BGR order."""
    if (encoded_image := read_if_encoded(image)) is not None:
        return decode_image(encoded_image), False
    if isinstance(image, Image.Image):
        return np.asarray(load_pillow_image(image)), False
    array = read_pixel_array(image, color)
    if color == "gray":
        return np.broadcast_to(np.atleast_3d(array), (*array.shape[:2], 3)), False
    return array[..., :3], color == "bgr"


def read_pixel_array(image: Any, color: str | None) -> Pixels:
    """Return an array or a tensor as a NumPy array, if it is one image in the format `color`."""
    if image is None:
        raise CdpmError(
            "The image is None. Check the result of the camera or file read before embedding."
        )
    array = as_array(image)
    if array.ndim < 2:
        raise CdpmError(
            f"Cannot use a {type(image).__name__} as an image. Give a path, encoded bytes "
            "(an open file's .read()), a PIL image, or an (H, W, 3) uint8 array."
        )
    validate_pixel_layout(array.shape, array.dtype, color)
    return array


def read_if_encoded(image: Any) -> EncodedImage | None:
    """Return the bytes of a path or of an encoded buffer, or `None` for any other `image`."""
    if isinstance(image, EncodedImage):
        return image
    if isinstance(image, str | os.PathLike):
        return read_encoded_image(image)
    return EncodedImage(bytes(image)) if is_byte_buffer(image) else None


def is_byte_buffer(value: Any) -> bool:
    """`cv2.imencode` returns its bytes as a 1-D uint8 array."""
    if isinstance(value, np.ndarray | memoryview):
        return value.ndim == 1 and value.itemsize == 1 and len(value) > 0
    return isinstance(value, bytes | bytearray)


def load_pillow_image(image: Image.Image) -> Image.Image:
    with _lazy_load_lock:
        return convert_to_rgb(image, getattr(image, "filename", "") or "The PIL image")


def read_crop(image: Any, input_size: tuple[int, int]) -> Pixels:
    """Return a file or PIL image as a model receives it: RGB, at (height, width) `input_size`."""
    output_buffer = np.empty((*input_size, 3), np.uint8)
    resize_into(*load_image(image), output_buffer)
    return output_buffer


def as_array(value: Any) -> np.ndarray:
    """Return a NumPy array for a list, an array, or a tensor on any device."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    try:
        if hasattr(value, "detach") and hasattr(value, "cpu"):  # An open file has `detach` too.
            value = value.detach().cpu()
            value = value.float() if "bfloat16" in str(value.dtype) else value
        elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy, pycuda
            value = value.get()
        elif hasattr(value, "copy_to_host"):  # Numba
            value = value.copy_to_host()
        elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            is_on_host = value.__dlpack_device__()[0] == 1
            return np.from_dlpack(value) if is_on_host else np.from_dlpack(value, device="cpu")
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise CdpmError(f"Cannot read this {type(value).__name__} as an array: {error}") from error


def parse_color(color: object) -> str | None:
    if color is None:
        return None
    name = str(color).lower()
    name = _COLOR_SYNONYMS.get(name, name)
    if name not in ("rgb", "bgr", *SINGLE_CHANNEL_COLORS):
        raise CdpmError(
            f'color is {color!r}. Give "bgr" (OpenCV\'s order), "rgb", "gray", "i420" or "nv12".'
        )
    return name


def validate_pixel_layout(shape: tuple[int, ...], dtype: object, color: str | None) -> None:
    """Raise unless an array of this `shape` and `dtype` is one image in the format `color`."""
    if dtype != np.uint8:
        raise CdpmError(
            f"The image's dtype is {dtype}, but uint8 from 0 to 255 is needed. "
            "Give the pixels as decoded: the model scales and normalises them itself."
        )
    channel_count = 1 if len(shape) == 2 else shape[-1]
    if len(shape) not in (2, 3) or channel_count not in (1, 3, 4):
        is_planar = len(shape) == 3 and shape[0] in (1, 3, 4)
        hint = "Move the channels last: transpose(1, 2, 0)." if is_planar else "Give one image."
        raise CdpmError(f"The image's shape is {shape}, but (H, W, 3) is needed. {hint}")
    validate_image_size(shape[0], shape[1], "The image")
    if channel_count == 1 and color not in SINGLE_CHANNEL_COLORS:
        raise CdpmError(
            f"The image's shape is {shape} and color is {color!r}, but an array with one channel "
            'may be grey or YUV 4:2:0. Give color="gray", "i420" or "nv12".'
        )
    if channel_count > 1 and color not in ("rgb", "bgr"):
        raise CdpmError(
            f"The image's shape is {shape} and color is {color!r}. An array with {channel_count} "
            'channels needs its colour order: color="bgr" if it came from OpenCV, or color="rgb".'
        )
    if color in YUV_COLORS and (shape[0] % 3 or shape[1] % 2):
        raise CdpmError(
            f"The image's shape is {shape}, but color={color!r} needs (H * 3 / 2, W) with even "
            "H and W: the luma plane, and the chroma below it."
        )


def _reset_lock_after_fork() -> None:
    global _lazy_load_lock
    _lazy_load_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock_after_fork)
