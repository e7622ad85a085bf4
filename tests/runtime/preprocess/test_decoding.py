"""Image files and encoded bytes, as cameras and phones write them."""

import io
import sys

import numpy as np
import pytest
from PIL import Image, ImageFile, PngImagePlugin

from cdpm import CdpmError
from cdpm.runtime.preprocess.images import load_image, read_crop
from tests.conftest import ROOT

SIZE = (128, 64)
HEIC_PATH = ROOT / "tests/figure.heic"


def encode_image(pixels, image_format, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, image_format, **options)
    return stream.getvalue()


@pytest.mark.parametrize("image_format", ["BMP", "TIFF", "WEBP", "PPM", "AVIF", "JPEG", "PNG"])
def test_format_is_detected_from_content(rgb, tmp_path, image_format):
    image_bytes = encode_image(rgb, image_format, lossless=True, quality=100, subsampling="4:4:4")
    (tmp_path / "misnamed.gif").write_bytes(image_bytes)
    for image in (tmp_path / "misnamed.gif", image_bytes):
        assert np.abs(read_crop(image, SIZE) - rgb.astype(int)).mean() < 1


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": "4:2:2"}])
def test_jpeg_pixels_equal_pillows(rgb, tmp_path, mode, options):
    Image.fromarray(rgb[:-3, :-5]).convert(mode).save(tmp_path / "a.jpg", **options)
    with Image.open(tmp_path / "a.jpg") as expected:
        assert np.array_equal(load_image(tmp_path / "a.jpg")[0], expected.convert("RGB"))


def test_heic_is_rotated_upright(rgb):
    """The file holds the first figure, rotated, with a tag that undoes the rotation."""
    pytest.importorskip("pillow_heif")
    assert np.abs(read_crop(HEIC_PATH, SIZE) - rgb.astype(int)).mean() < 4


def test_heic_without_its_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(CdpmError, match=r"figure\.heic.*\.\[heic\]"):
        load_image(HEIC_PATH)
    with pytest.raises(CdpmError, match="not an image"):
        load_image(b"some text")


@pytest.mark.parametrize("mode", ["RGBA", "CMYK", "P", "L", "LA", "1", "I;16", "I;16B", "I"])
def test_modes_and_bit_depths_convert_to_rgb(rgb, tmp_path, mode):
    if mode[0] == "I":
        gray = Image.fromarray(rgb).convert("L")
        dtype = {"I;16": "<u2", "I;16B": ">u2", "I": "<i4"}[mode]
        image_bytes = (np.asarray(gray, int) * 257).astype(dtype).tobytes()
        image, expected = Image.frombytes(mode, gray.size, image_bytes), gray.convert("RGB")
    else:
        image = Image.fromarray(rgb).convert(mode)
        expected = image.convert("RGB")
    image.save(tmp_path / "a.tiff")
    for source in (image, tmp_path / "a.tiff"):
        assert np.array_equal(read_crop(source, SIZE), expected)


@pytest.mark.parametrize("suffix", ["png", "tiff", "ppm"])
def test_16_bit_color_is_scaled_or_refused_if_ambiguous(rgb, tmp_path, suffix):
    cv2 = pytest.importorskip("cv2")
    path, bgr = str(tmp_path / f"a.{suffix}"), rgb[..., ::-1].astype(np.uint16)
    cv2.imwrite(path, bgr * 257)
    assert np.array_equal(read_crop(path, SIZE), rgb)
    for scale in (1, 4, 16):
        cv2.imwrite(path, bgr * scale)
        with pytest.raises(CdpmError, match="12-bit"):
            read_crop(path, SIZE)
    cv2.imwrite(path, rgb[..., ::-1] // 32)  # A dark 8-bit image is not ambiguous.
    assert np.array_equal(read_crop(path, SIZE), rgb // 32)


@pytest.mark.parametrize("suffix", ["jp2", "j2k"])
def test_jpeg_2000_is_refused(rgb, tmp_path, suffix):
    Image.fromarray(rgb).save(path := tmp_path / f"a.{suffix}")
    with Image.open(path) as opened_image:
        for image in (path, opened_image):
            with pytest.raises(CdpmError, match=r"JPEG 2000.*PNG"):
                load_image(image)


@pytest.mark.parametrize("suffix", ["mp4", "avi", "mkv", "mov", "ts", "flv", "h264", "mpg"])
def test_video_is_named_as_a_video(tmp_path, suffix):
    av = pytest.importorskip("av")
    with av.open(path := tmp_path / f"door.{suffix}", "w") as container:
        stream = container.add_stream(container.default_video_codec, rate=25, width=64, height=64)
        frame = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
        container.mux([*stream.encode(frame), *stream.encode()])
    with pytest.raises(CdpmError, match=r"door\.\w+ is a video.*cdpm track"):
        load_image(path)


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp", "jpg"])
@pytest.mark.parametrize(("tag", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied(rgb, tmp_path, suffix, tag, quarter_turns):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = tag
    options = {"quality": 100} if suffix == "jpg" else {"lossless": True}
    Image.fromarray(np.rot90(rgb, quarter_turns)).save(path, exif=exif, **options)
    with Image.open(path) as opened_image:
        for image in (path, opened_image):
            assert np.abs(read_crop(image, SIZE) - rgb.astype(int)).mean() < 3


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("size", ["12000 12000", "90000 90000", "1 60000000", "70000 1"])
def test_oversized_image_is_refused_from_its_header(size):
    with pytest.raises(CdpmError, match="limit"):
        load_image(f"P6 {size} 255 ".encode())


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP"])
def test_decoding_ignores_the_hosts_pillow_settings(rgb, monkeypatch, image_format):
    image_bytes = encode_image(rgb, image_format, exif=Image.Exif().tobytes())
    expected = np.asarray(Image.open(io.BytesIO(image_bytes)).convert("RGB"))
    monkeypatch.setattr(Image, "open", None)
    monkeypatch.setattr(Image, "OPEN", {})
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", None)
    assert np.array_equal(load_image(image_bytes)[0], expected)
    with pytest.raises(CdpmError, match="damaged"):
        load_image(image_bytes[: len(image_bytes) * 3 // 4])
    assert (Image.MAX_IMAGE_PIXELS, Image.OPEN) == (10, {})


@pytest.mark.parametrize("fraction", [0, 0.005, 0.6, 0.95])
def test_truncated_jpeg_is_refused(rgb, tmp_path, fraction):
    image_bytes = encode_image(rgb, "JPEG")
    (tmp_path / "cut.jpg").write_bytes(image_bytes[: int(fraction * len(image_bytes))])
    with pytest.raises(CdpmError, match=r"cut\.jpg"):
        load_image(tmp_path / "cut.jpg")


def test_home_directory_is_expanded(rgb, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Image.fromarray(rgb).save(tmp_path / "a.png")
    assert np.array_equal(load_image("~/a.png")[0], rgb)


def test_open_file_and_closed_image_are_refused(rgb):
    stream = io.BytesIO(encode_image(rgb, "PNG"))
    with pytest.raises(CdpmError, match=r"\.read\(\)"):
        load_image(stream)
    with Image.open(stream) as unread_image:
        pass
    with pytest.raises(CdpmError, match="closed"):
        load_image(unread_image)
