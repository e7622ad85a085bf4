"""Every implementation of the resize is compared with Pillow's."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from cdpm.runtime.preprocess import resize
from cdpm.runtime.preprocess.blas_resize import resize_with_blas
from cdpm.runtime.preprocess.images import read_crop

OUTPUT_SIZES = st.sampled_from([(192, 64), (256, 128), (128, 48), (50, 21)])


def create_case(height, width, output_size, swap_channels):
    """Return a strided view of noise, an output buffer, and Pillow's result."""
    frame = np.random.default_rng(height).integers(256, size=(height, width + 2, 3), dtype=np.uint8)
    pixels = frame[:, 1:-1]
    expected = Image.fromarray(pixels).resize(output_size[::-1], Image.Resampling.BILINEAR)
    expected = np.asarray(expected, int)[..., :: -1 if swap_channels else 1]
    return pixels, np.empty((*output_size, 3), np.uint8), expected


@pytest.mark.parametrize("use_simd", sorted({False, resize.HAS_SIMD_RESIZER}))
@given(st.integers(1, 500), st.integers(1, 300), OUTPUT_SIZES, st.booleans())
@example(1200, 700, (192, 64), True)
@example(192, 64, (192, 64), True)
def test_resize_agrees_with_pillow(use_simd, height, width, output_size, swap_channels):
    pixels, output_buffer, expected = create_case(height, width, output_size, swap_channels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resize, "HAS_SIMD_RESIZER", use_simd)
        resize.resize_into(pixels, swap_channels, output_buffer)
    assert np.abs(output_buffer - expected).max() <= 2


@given(st.integers(1, 700), st.integers(1, 250), st.booleans())
@example(192, 50, False)
@example(100, 64, False)
def test_blas_resizes_every_box_of_a_1080p_frame_itself(height, width, swap_channels):
    pixels, output_buffer, expected = create_case(height, width, (192, 64), swap_channels)
    assert resize_with_blas(pixels, swap_channels, output_buffer)
    assert np.abs(output_buffer - expected).max() <= 1


def test_downscaling_does_not_alias():
    checkerboard = np.zeros((900, 300, 3), np.uint8)
    checkerboard[::2, ::2] = checkerboard[1::2, 1::2] = 255
    assert np.abs(read_crop(Image.fromarray(checkerboard), (192, 64)) - 127.5).max() < 6
