"""The one resize, for training, calibration and serving.

It stretches a crop with a bilinear filter that widens as the crop shrinks, so it does not alias.
Pillow defines the filter. `cykooz.resizer`, where it has a build, and otherwise NumPy's BLAS
compute it faster, to within two grey levels.
"""

import threading
from functools import cache
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from cdpm.runtime.preprocess.blas_resize import resize_with_blas
from cdpm.runtime.preprocess.private_pillow import import_pillow_module

Pixels = NDArray[np.uint8]
HAS_SIMD_RESIZER = find_spec("cykooz_resizer") is not None

if HAS_SIMD_RESIZER:
    import cykooz_resizer as simd

    _BILINEAR = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.bilinear))

    class _ThreadState(threading.local):
        def __init__(self) -> None:
            self.resizer = simd.Resizer()

    _thread_state = _ThreadState()


def resize_into(pixels: Pixels, swap_channels: bool, output_buffer: Pixels) -> None:
    """Fill the (H, W, 3) `output_buffer` from (h, w, 3) `pixels`, optionally from BGR to RGB."""
    if pixels.strides[2] < 0:
        # A view such as frame[..., ::-1]. Copying it pixel by pixel costs more than the resize.
        pixels, swap_channels = pixels[..., ::-1], not swap_channels
    if pixels.shape != output_buffer.shape:
        if not _is_packed(pixels):
            pixels = copy_pixels(pixels, False, np.empty(pixels.shape, np.uint8))
        height, width, _ = output_buffer.shape
        if HAS_SIMD_RESIZER:
            pixels = resize_with_simd(pixels, height, width)
        elif resize_with_blas(pixels, swap_channels, output_buffer):
            return
        else:
            pixels = resize_with_pillow(pixels, height, width)
    copy_pixels(pixels, swap_channels, output_buffer)


def resize_with_pillow(pixels: Pixels, height: int, width: int) -> Pixels:
    pillow = import_pillow_module("Image")
    return np.asarray(pillow.fromarray(pixels).resize((width, height), pillow.Resampling.BILINEAR))


def resize_with_simd(pixels: Pixels, height: int, width: int) -> Pixels:
    pixel_type = simd.PixelType.U8x3
    source = simd.ImageData(pixels.shape[1], pixels.shape[0], pixel_type, pixels.tobytes())
    destination = simd.ImageData(width, height, pixel_type)
    _thread_state.resizer.resize(source, destination, _BILINEAR)
    return np.frombuffer(destination.get_buffer(), np.uint8).reshape(height, width, 3)


def copy_pixels(pixels: Pixels, swap_channels: bool, output_buffer: Pixels) -> Pixels:
    """Copy (h, w, 3) `pixels` to `output_buffer` and return it, avoiding NumPy's 3-byte loops."""
    if _is_packed(pixels) and not swap_channels:
        output_buffer[...] = pixels
    elif swap_channels and pixels.flags.c_contiguous and output_buffer.flags.c_contiguous:
        # An XOR swap of bytes 0 and 2 of each pixel. Unlike strided copies, it is vectorised.
        source, destination = pixels.reshape(-1), output_buffer.reshape(-1)
        difference = source[:-2] ^ source[2:]
        difference &= _get_first_channel_mask(len(difference).bit_length())[: len(difference)]
        destination[...] = source
        destination[:-2] ^= difference
        destination[2:] ^= difference
    else:
        for channel in range(3):
            output_buffer[..., channel] = pixels[..., 2 - channel if swap_channels else channel]
    return output_buffer


def _is_packed(pixels: Pixels) -> bool:
    """False for a view of a grey, four-channel, planar or rotated frame."""
    return pixels.strides[1:] == (3, 1)


@cache
def _get_first_channel_mask(log2_byte_count: int) -> Pixels:
    return np.tile(np.array([255, 0, 0], np.uint8), (1 << log2_byte_count) // 3 + 1)
