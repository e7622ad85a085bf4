"""Decoding image files, encoded bytes and PIL images to upright 8-bit RGB."""

import io
import os
import re
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from cdpm.runtime.errors import CdpmError, explain_missing_extra
from cdpm.runtime.files import StrPath
from cdpm.runtime.preprocess.private_pillow import MAX_PIXELS, import_pillow_module
from cdpm.runtime.preprocess.resize import Pixels

MAX_SIDE = 65_535
"""JPEG's own limit. A resize filter's memory grows with the side, whatever the pixel count."""
MAX_FILE_BYTES = 8 * MAX_PIXELS
_HEADER_BYTES = 1 << 16
_ORIENTATION_TAG = 0x0112
_MAX_12_BIT_VALUE = 4096
_16_BIT_COLOR_MODE = re.compile(r"(RGB.?|CMYK|LA);16[BLN]|'RGB', 65535")
# Only these reach Pillow, because some of its other readers start external programs.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "BMP": rb"BM",
    "GIF": rb"GIF8",
    "PPM": rb"P[1-6f]\s",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,6}avi[fs])",
    "HEIC": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "video": rb"....(?:ftyp|moov|mdat)|RIFF....AVI |\x1a\x45\xdf\xa3|FLV\x01|OggS|\x30\x26\xb2\x75"
    rb"|YUV4MPEG2|\0\0\x01[\xb3\xba]|\0\0\0\x01[\x09\x27\x40\x46\x67]|(?:....)?(?:G.{187,191}){2}G",
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), pattern) for name, pattern in _SIGNATURES.items()),
    re.DOTALL,
)


class EncodedImage(NamedTuple):
    data: bytes
    name: str = "The encoded image"
    """The subject of error messages."""


def read_encoded_image(path: StrPath) -> EncodedImage:
    """Read an image file. One in another format is refused after its first bytes."""
    name = os.path.expanduser(path)
    try:
        with open(name, "rb") as file:
            file_bytes = file.read(_HEADER_BYTES)
            _detect_format(EncodedImage(file_bytes, name))
            if len(file_bytes) == _HEADER_BYTES:
                if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                    raise _create_size_error(name)
                file_bytes += file.read()
    except FileNotFoundError as error:
        raise CdpmError(f"Image {name} does not exist. Check the path.") from error
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CdpmError(f"Cannot read image {name}: {reason}.") from error
    return EncodedImage(file_bytes, name)


def decode_image(encoded_image: EncodedImage) -> Pixels:
    """Return upright (H, W, 3) RGB pixels."""
    file_bytes, name = encoded_image
    # Pillow gives the same pixels, but spends longer on a crop's header than on its pixels.
    if (
        file_bytes.startswith(b"\xff\xd8")
        and b"Exif\0" not in file_bytes
        and b":Orientation" not in file_bytes
    ):
        try:
            height, width, color_space, _ = simplejpeg.decode_jpeg_header(file_bytes)
            validate_image_size(height, width, name)
            if color_space in ("YCbCr", "Gray"):
                return simplejpeg.decode_jpeg(file_bytes)  # type: ignore[no-any-return]
        except (ValueError, KeyError):
            pass  # Pillow reads more variants, and reports the damage in the others.
    return np.asarray(convert_to_rgb(_open_encoded_image(encoded_image), name))


def open_image(path: StrPath) -> Image.Image:
    """Open a file by its content, whatever its suffix, and keep its mode."""
    return _open_encoded_image(read_encoded_image(path))


def convert_to_rgb(image: Image.Image, name: object) -> Image.Image:
    """Return `image` loaded, upright and in 8-bit RGB. `name` is the subject of error messages."""
    validate_image_size(image.height, image.width, name)
    if image.mode == "F":
        raise CdpmError(
            f"{name} has mode F: floats with an unknown range. Save it with 8 or 16 bits."
        )
    tiles = getattr(image, "tile", ())
    if tiles and getattr(image, "fp", True) is None:
        raise CdpmError(f"{name} was closed before it was read. Embed it inside its `with` block.")
    if image.format == "JPEG2000":
        raise _create_jpeg_2000_error(name)
    try:
        # Pillow keeps the high byte of 16-bit colour, and only the undecoded tile records that.
        is_16_bit_color = bool(tiles and _16_BIT_COLOR_MODE.search(str(tiles[0][3])))
        image.load()
        if image.getexif().get(_ORIENTATION_TAG, 1) != 1:
            image = import_pillow_module("ImageOps").exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip these to 255 instead of scaling them.
            pixels = _scale_to_8_bits(np.asarray(image), name)
            image = import_pillow_module("Image").fromarray(pixels)
        elif image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        image = image if image.mode == "RGB" else image.convert("RGB")
        if is_16_bit_color and np.asarray(image).max() <= _MAX_12_BIT_VALUE >> 8:
            raise _create_bit_depth_error(name)
        return image
    except CdpmError:
        raise
    except Exception as error:  # Decoders raise many types, and each means a damaged file.
        raise _create_decoding_error(name, error) from error


def validate_image_size(height: int, width: int, name: object) -> None:
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise _create_size_error(f"{name} ({width}x{height})")
    if not height * width:
        raise CdpmError(
            f"{name} is empty ({width}x{height}). For boxes that may be empty, use embed_boxes."
        )


def _detect_format(encoded_image: EncodedImage) -> str:
    match = _SIGNATURE.match(encoded_image.data)
    if match is None or match.lastgroup is None:
        reason = "is damaged, or is not an image" if encoded_image.data else "has 0 bytes"
        raise CdpmError(
            f"{encoded_image.name} {reason}. The formats that can be decoded are JPEG, PNG, BMP, "
            "GIF, "
            "PPM, WebP, TIFF, AVIF and HEIC."
        )
    if match.lastgroup == "video":
        raise CdpmError(
            f"{encoded_image.name} is a video, not an image. Use cdpm track, or decode its frames "
            "and "
            "give each to embed_boxes."
        )
    if match.lastgroup == "JPEG2000":
        raise _create_jpeg_2000_error(encoded_image.name)
    return match.lastgroup


def _open_encoded_image(encoded_image: EncodedImage) -> Image.Image:
    image_format, pillow = _detect_format(encoded_image), import_pillow_module("Image")
    try:
        if image_format == "HEIC":
            return _decode_heic(encoded_image)
        return pillow.open(io.BytesIO(encoded_image.data), formats=[image_format])  # type: ignore[no-any-return]
    except CdpmError:
        raise
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise _create_size_error(encoded_image.name) from error
    except pillow.UnidentifiedImageError as error:
        raise _create_decoding_error(
            encoded_image.name, f"invalid {image_format} header"
        ) from error
    except Exception as error:  # Decoders raise many types, and each means a damaged file.
        raise _create_decoding_error(encoded_image.name, error) from error


def _decode_heic(encoded_image: EncodedImage) -> Image.Image:
    """libheif applies the file's rotation itself."""
    with explain_missing_extra(f"The HEIC image {encoded_image.name}", "heic"):
        import pillow_heif
    heif: Any = pillow_heif.open_heif(encoded_image.data)
    validate_image_size(heif.size[1], heif.size[0], encoded_image.name)
    return import_pillow_module("Image").fromarray(np.asarray(heif))  # type: ignore[no-any-return]


def _scale_to_8_bits(pixels: np.ndarray, name: object) -> Pixels:
    max_value = pixels.max()
    if 255 < max_value <= _MAX_12_BIT_VALUE:
        raise _create_bit_depth_error(name)
    return np.asarray(pixels.clip(0, 65535) >> (8 if max_value > 255 else 0), np.uint8)


def _create_bit_depth_error(name: object) -> CdpmError:
    return CdpmError(
        f"{name} has 16 bits but no value above {_MAX_12_BIT_VALUE}: 8 to 12-bit data, or almost "
        "black. Scale it to 8 or 16 bits."
    )


def _create_decoding_error(name: object, reason: object) -> CdpmError:
    return CdpmError(f"{name} cannot be decoded: {reason}. Replace the damaged file.")


def _create_jpeg_2000_error(name: object) -> CdpmError:
    return CdpmError(f"{name} is a JPEG 2000 image, which is not supported. Convert it to PNG.")


def _create_size_error(name: object) -> CdpmError:
    return CdpmError(
        f"{name} exceeds the limit of {MAX_PIXELS:,} pixels, {MAX_SIDE:,} on each side. "
        "Downscale or crop it."
    )
