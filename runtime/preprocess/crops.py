"""The crops of one call, as data: a back end resizes them on the host or on its device."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.preprocess.boxes import validate_crop_count
from cdpm.runtime.preprocess.frames import Frame, open_frame
from cdpm.runtime.preprocess.images import (
    SINGLE_CHANNEL_COLORS,
    is_byte_buffer,
    load_pillow_image,
    parse_color,
    read_if_encoded,
    read_pixel_array,
)
from cdpm.runtime.preprocess.resize import Pixels

MIN_SIDE = 8
MAX_HEIGHT_TO_WIDTH = 8
MAX_WIDTH_TO_HEIGHT = 4
MIN_CONTRAST = 4
"""In grey levels, between the means of a resized crop's blocks of 8 x 8 pixels."""
MAX_BUFFERED_BYTES = 1 << 26
"""How much of an iterator's images is copied before they are embedded."""


class Crops(ABC):
    """Several threads may write different indices at the same time."""

    has_content: NDArray[np.bool_]
    """For each crop. `write` clears it for a sliver, a flat colour or an unreadable image."""

    def __init__(self, crop_count: int) -> None:
        self.has_content = np.ones(crop_count, bool)

    def __len__(self) -> int:
        return len(self.has_content)

    @abstractmethod
    def write(self, index: int, output_buffer: Pixels) -> None:
        """Resize crop `index` into the (H, W, 3) RGB `output_buffer`."""


class ResizedCrops(Crops):
    """(N, H, W, 3) RGB images that already have the model's size."""

    def __init__(self, images: Pixels) -> None:
        super().__init__(len(images))
        self._images = images

    def write(self, index: int, output_buffer: Pixels) -> None:
        output_buffer[...] = self._images[index]


class BoxCrops(Crops):
    """A frame and its boxes: rows of `clip_boxes`, none of them a sliver."""

    def __init__(self, frame: Frame, boxes: list[list[int]]) -> None:
        super().__init__(len(boxes))
        self.frame, self.boxes = frame, boxes

    def write(self, index: int, output_buffer: Pixels) -> None:
        self.frame.resize_box(self.boxes[index], output_buffer)
        self.has_content[index] = has_contrast(output_buffer)


class ImageCrops(Crops):
    """Whole images, each decoded when it is written."""

    def __init__(
        self, images: Sequence[Any], color: str | None = None, collect_errors: bool = False
    ) -> None:
        super().__init__(len(images))
        self._images, self._color, self._collect_errors = images, color, collect_errors
        self.errors: dict[int, CdpmError] = {}
        """With `collect_errors`, the error of each unreadable image, by index."""

    def write(self, index: int, output_buffer: Pixels) -> None:
        image = self._images[index]
        try:
            if isinstance(image, CdpmError):
                raise image
            if isinstance(image, _ArraySnapshot):
                image = np.frombuffer(image.data, np.uint8).reshape(image.shape)
            frame = open_frame(image, self._color)
        except CdpmError as error:
            if not self._collect_errors:
                raise
            # The traceback would keep the file's bytes alive until the call ends.
            self.errors[index] = type(error)(*error.args)
            self.has_content[index], output_buffer[...] = False, 0
            return
        frame.resize_box((0, 0, frame.width, frame.height), output_buffer)
        is_usable = not is_degenerate_crop(frame.height, frame.width) and has_contrast(
            output_buffer
        )
        self.has_content[index] = is_usable


class _ArraySnapshot(NamedTuple):
    data: bytes
    shape: tuple[int, ...]


def is_degenerate_crop(height: int, width: int) -> bool:
    """Whether a crop is too small or too thin to show a person. True for an empty one."""
    return (
        min(height, width) < MIN_SIDE
        or height > MAX_HEIGHT_TO_WIDTH * width
        or width > MAX_WIDTH_TO_HEIGHT * height
    )


def has_contrast(pixels: Pixels) -> bool:
    """False if (H, W, 3) `pixels` are one flat colour, apart from sensor noise."""
    height, width = pixels.shape[0] // 8, pixels.shape[1] // 8
    samples = pixels[4::24, 4::12, 1].tobytes()
    if not height * width or max(samples) - min(samples) > 8 * MIN_CONTRAST:
        return True  # Nearly every crop returns here, after two microseconds.
    row_sums = pixels[: 8 * height, : 8 * width].reshape(height, 8, -1).sum(1, np.uint16)
    block_sums = row_sums.reshape(-1, 8, 3).sum(1)
    return bool(np.ptp(block_sums, axis=0).max() >= 64 * MIN_CONTRAST)


def split_images(images: Any, color: object, collect_errors: bool) -> Iterator[ImageCrops]:
    """Yield `embed`'s argument, one image or an iterable, in at least one group."""
    color = parse_color(color)
    if _is_single_image(images, color):
        yield ImageCrops([images], color, collect_errors)
        return
    if isinstance(images, Sized):
        validate_crop_count(len(images), "images")
    if isinstance(images, list | tuple) or hasattr(images, "ndim"):
        yield ImageCrops(list(images), color, collect_errors)
        return
    # A generator may overwrite its buffer or its file, so each item is copied as it arrives.
    snapshots: list[Any] = []
    buffered_bytes = 0
    for crop_count, image in enumerate(images, 1):
        validate_crop_count(crop_count, "images")
        snapshot, byte_count = _take_snapshot(image, color)
        if snapshots and isinstance(snapshot, tuple) and snapshot == snapshots[-1]:
            snapshot, byte_count = snapshots[-1], 0  # So `itertools.repeat` reaches the limit soon.
        snapshots.append(snapshot)
        buffered_bytes += byte_count
        if buffered_bytes > MAX_BUFFERED_BYTES:
            yield ImageCrops(snapshots, color, collect_errors)
            snapshots, buffered_bytes = [], 0
    yield ImageCrops(snapshots, color, collect_errors)


def _is_single_image(images: Any, color: str | None) -> bool:
    if isinstance(images, str | PathLike | Image.Image) or is_byte_buffer(images):
        return True
    dimension_count = getattr(images, "ndim", 1)
    if dimension_count == 3 and color in SINGLE_CHANNEL_COLORS:
        return images.shape[2] in (1, 3, 4)  # Otherwise a stack of 2-D images.
    is_file = hasattr(images, "read")
    return dimension_count in (0, 2, 3) or is_file or not isinstance(images, Iterable)


def _take_snapshot(image: Any, color: str | None) -> tuple[Any, int]:
    """Return an immutable copy of `image`, or its error, and the copy's size in bytes."""
    try:
        if (encoded_image := read_if_encoded(image)) is not None:
            return encoded_image, len(encoded_image.data)
        if isinstance(image, Image.Image):
            return load_pillow_image(image).copy(), 4 * image.width * image.height
        array = read_pixel_array(image, color)
        return _ArraySnapshot(array.tobytes(), array.shape), array.size
    except CdpmError as error:
        return type(error)(*error.args), 1 << 10
