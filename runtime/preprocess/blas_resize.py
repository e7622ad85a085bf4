"""Pillow's bilinear filter as two banded matrix products, which NumPy's BLAS vectorises.

Each axis is cut into blocks of output pixels. A block reads one short window of input pixels, and
the windows are evenly spaced, so one `matmul` on a strided view computes all the blocks.
"""

import math
import threading
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 8
MAX_BLOCK_MULTIPLY_ADDS = 1 << 19
"""From this size OpenBLAS would use more threads, on cores that the engine is using."""
MAX_INPUT_VALUES = 1 << 21
_thread_state = threading.local()


class _AxisFilter(NamedTuple):
    """Block `i` reads the input pixels from `start + i * step`, which may be outside the image."""

    weights: NDArray[np.float32]
    start: int
    step: int


def resize_with_blas(
    pixels: NDArray[np.uint8], swap_channels: bool, output_buffer: NDArray[np.uint8]
) -> bool:
    """Fill `output_buffer`. Return False, and do nothing, if `pixels` is too large."""
    (input_height, input_width, _), (height, width, _) = pixels.shape, output_buffer.shape
    row_size = 3 * input_width
    if max(input_height, height) * row_size > MAX_INPUT_VALUES:
        return False
    # Wide crops take smaller blocks, to stay below MAX_BLOCK_MULTIPLY_ADDS.
    block_size = BLOCK_SIZE if input_width <= 256 else BLOCK_SIZE // 2
    vertical_filter = _compute_vertical_filter(input_height, height, block_size)
    horizontal_filter = _compute_horizontal_filter(input_width, width, block_size, swap_channels)
    block_costs = (
        vertical_filter.weights[0].size * row_size,
        horizontal_filter.weights[0].size * height,
    )
    if max(block_costs) >= MAX_BLOCK_MULTIPLY_ADDS:
        return False

    # The margins around both images have zero weight. They only need to be finite.
    row_block_count, _, window_height = vertical_filter.weights.shape
    column_block_count, window_size, _ = horizontal_filter.weights.shape
    margin = window_height * row_size + window_size
    resized_start = 2 * margin + pixels.size
    buffer = _get_buffer(resized_start + height * row_size + margin)
    buffer[margin : margin + pixels.size].reshape(pixels.shape)[...] = pixels

    def create_view(start: int, shape: tuple[int, int, int], step: int) -> NDArray[np.float32]:
        return np.ndarray(shape, np.float32, buffer, 4 * start, (4 * step, 4 * row_size, 4))

    if input_height == height:
        resized_start = margin
    else:
        shape = (row_block_count, window_height, row_size)
        windows = create_view(
            margin + vertical_filter.start * row_size, shape, vertical_filter.step * row_size
        )
        resized_rows = buffer[resized_start : resized_start + height * row_size]
        np.matmul(
            vertical_filter.weights,
            windows,
            out=resized_rows.reshape(row_block_count, -1, row_size),
        )
    if input_width == width and not swap_channels:
        output_pixels = buffer[resized_start : resized_start + height * row_size]
    else:
        shape = (column_block_count, height, window_size)
        windows = create_view(
            resized_start + 3 * horizontal_filter.start, shape, 3 * horizontal_filter.step
        )
        output_pixels = np.empty(
            (height, column_block_count, horizontal_filter.weights.shape[2]), np.float32
        )
        np.matmul(windows, horizontal_filter.weights, out=output_pixels.transpose(1, 0, 2))
    output_pixels += 0.5
    output_buffer[...] = output_pixels.reshape(output_buffer.shape)
    return True


@lru_cache(1024)
def _compute_vertical_filter(input_size: int, output_size: int, block_size: int) -> _AxisFilter:
    """The weights' shape is (blocks, block size, window size)."""
    block_size = math.gcd(block_size, output_size)
    block_count, scale = output_size // block_size, input_size / output_size
    radius, step = max(scale, 1.0), round(input_size / block_count)
    offsets = step * np.arange(block_count)[:, None]
    centers = (np.arange(output_size).reshape(block_count, -1) + 0.5) * scale - 0.5 - offsets
    start = math.floor(centers.min() - radius) + 1
    window = np.arange(start, math.ceil(centers.max() + radius), dtype=np.float32)
    weights = np.maximum(
        np.float32(radius) - abs(window - centers.astype(np.float32)[..., None]), 0
    )
    weights *= ((window >= -offsets) & (window < input_size - offsets))[:, None]
    weights /= weights.sum(2, keepdims=True)
    return _AxisFilter(np.asarray(weights, np.float32), start, step)


@lru_cache(1024)
def _compute_horizontal_filter(
    input_size: int, output_size: int, block_size: int, swap_channels: bool
) -> _AxisFilter:
    """The weights' shape is (blocks, 3 * window size, 3 * block size): channels are interleaved."""
    weights, start, step = _compute_vertical_filter(input_size, output_size, block_size)
    block_count, block_size, window_size = weights.shape
    interleaved_weights = np.zeros((block_count, 3 * window_size, 3 * block_size), np.float32)
    for channel in range(3):
        input_channel = 2 - channel if swap_channels else channel
        interleaved_weights[:, input_channel::3, channel::3] = weights.transpose(0, 2, 1)
    return _AxisFilter(interleaved_weights, start, step)


def _get_buffer(element_count: int) -> NDArray[np.float32]:
    """Return this thread's buffer. A new allocation for each crop would cost page faults."""
    if len(getattr(_thread_state, "buffer", ())) < element_count:
        _thread_state.buffer = np.zeros(element_count, np.float32)
    return _thread_state.buffer  # type: ignore[no-any-return]
