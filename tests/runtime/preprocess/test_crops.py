"""The forms that `embed` accepts, and crops without content."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image

from cdpm import CdpmError
from cdpm.runtime.preprocess import boxes, crops


def test_path_bytes_pil_image_and_arrays_give_one_embedding(embedder, rgb, tmp_path):
    Image.fromarray(rgb).save(path := tmp_path / "a.png")
    expected, encoded_bytes = embedder.embed([path]), path.read_bytes()
    rgba = np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)])
    cases = [
        (str(path), None),
        (encoded_bytes, None),
        ([bytearray(encoded_bytes)], "i420"),  # `color` applies to arrays only.
        (memoryview(encoded_bytes), None),
        (np.frombuffer(encoded_bytes, np.uint8), None),
        ([Image.fromarray(rgb)], "bgr"),
        (iter([rgb]), "rgb"),
        (rgb, "RGB"),
        (rgb[None], "rgb"),
        ([rgb[..., ::-1]], "bgr"),
        ([rgb[..., ::-1].copy()], "bgr"),
        ([np.asfortranarray(rgb)], "rgb"),
        ([rgb.repeat(2, 1)[::-1].copy()[::-1, ::2]], "rgb"),
        ([rgba], "rgb"),
        ([rgba[..., [2, 1, 0, 3]]], "bgra"),
        (np.array([str(path)]), None),
    ]
    for images, color in cases:
        assert np.array_equal(embedder.embed(images, color=color), expected)


def test_torch_tensor_gives_the_arrays_embedding(embedder, rgb):
    tensor = pytest.importorskip("torch").tensor(rgb[None])
    assert np.array_equal(embedder.embed(tensor, color="rgb"), embedder.embed(rgb, color="rgb"))


def test_gray_array_gives_the_gray_images_embedding(embedder, rgb):
    image = Image.fromarray(rgb).convert("L")
    gray, expected = np.asarray(image), embedder.embed(image)
    for images in (gray, [gray], gray[..., None], gray[None]):
        assert np.array_equal(embedder.embed(images, color="gray"), expected)


def test_one_lazy_pil_image_may_appear_many_times_in_a_call(embedder, figures, tmp_path):
    figures[0].resize((600, 1200)).save(path := tmp_path / "a.png")
    assert np.array_equal(embedder.embed([Image.open(path)] * 8), embedder.embed([path] * 8))


@pytest.mark.parametrize("max_buffered_bytes", [1, 1 << 26])
@pytest.mark.parametrize("kind", ["array", "image", "path", "bytearray", "closed image"])
def test_generator_may_reuse_its_buffer(
    embedder, figures, tmp_path, monkeypatch, kind, max_buffered_bytes
):
    monkeypatch.setattr(crops, "MAX_BUFFERED_BYTES", max_buffered_bytes)
    array, image, encoded_bytes = np.array(figures[0]), figures[0].copy(), bytearray()
    path, sources = tmp_path / "frame.bmp", [figures[index] for index in (0, 5, 5, 10, 0)]

    def generate_images():
        for figure in sources:
            figure.save(path)
            array[...], encoded_bytes[:] = figure, path.read_bytes()
            image.paste(figure)
            with Image.open(path) as opened_image:
                yield {
                    "array": array,
                    "image": image,
                    "path": path,
                    "bytearray": encoded_bytes,
                }.get(kind, opened_image)

    actual = embedder.embed(generate_images(), color="rgb")
    assert actual == pytest.approx(embedder.embed(sources), abs=1e-5)


def test_endless_generator_is_refused_at_the_limit(embedder, rgb, monkeypatch):
    monkeypatch.setattr(boxes, "MAX_CROP_COUNT", 10_000)
    with pytest.raises(CdpmError, match=r"limit for one call is 10,000"):
        embedder.embed(itertools.repeat(rgb), color="rgb")


@pytest.mark.parametrize("container", [list, iter])
def test_on_error_reports_each_unreadable_image(embedder, figures, monkeypatch, container):
    monkeypatch.setattr(crops, "MAX_BUFFERED_BYTES", 40_000)
    images, errors = [figures[0], "missing.jpg", *figures[:2], b"\xff\xd8\xff", None], {}
    embeddings = embedder.embed(container(images), on_error=errors.__setitem__)
    assert list(errors) == np.flatnonzero(~embeddings.any(1)).tolist() == [1, 4, 5]
    assert "missing.jpg" in str(errors[1])
    with pytest.raises(CdpmError, match=r"missing\.jpg"):
        embedder.embed(container(images[:3]))


@pytest.mark.parametrize(
    ("create_image", "color", "message"),
    [
        (lambda rgb: rgb, None, "colour order"),
        (lambda rgb: rgb, "gray", "colour order"),
        (lambda rgb: rgb, "nv12", "colour order"),
        (lambda rgb: rgb, "hsv", "hsv"),
        (lambda rgb: rgb[..., 0], None, '"gray", "i420" or "nv12"'),
        (lambda rgb: rgb[..., 0], "bgr", '"gray", "i420" or "nv12"'),
        (lambda rgb: rgb[..., :1], "bgr", '"gray", "i420" or "nv12"'),
        (lambda rgb: rgb[..., 0], "i420", r"H \* 3 / 2"),
        (lambda rgb: rgb / 255, "rgb", "uint8"),
        (lambda rgb: rgb.astype(np.uint16), "rgb", "uint8"),
        (lambda rgb: rgb.transpose(2, 0, 1), "rgb", "channels last"),
        (lambda rgb: rgb[:0], "rgb", "empty"),
        (lambda rgb: None, "bgr", "camera or file read"),
        (lambda rgb: (True, rgb), "bgr", "tuple"),
        (lambda rgb: b"\xff\xd8\xff", "bgr", "decoded"),
        (lambda rgb: io.BytesIO(), "bgr", "BytesIO"),
        (lambda rgb: Image.new("F", (4, 4)), None, "floats"),
        (lambda rgb: Image.new("I;16", (4, 4), 1023), None, "12-bit"),
        (lambda rgb: "no/such.jpg", None, "no/such.jpg"),
        (lambda rgb: __file__, None, "test_crops.py"),
        (lambda rgb: ".", None, "directory"),
        (lambda rgb: np.broadcast_to(rgb[:1, :1], (20_000, 20_000, 3)), "rgb", "limit"),
        (lambda rgb: np.broadcast_to(rgb[:1, :1], (1, 60_000_000, 3)), "rgb", "each side"),
    ],
)
def test_invalid_image_error_names_the_cause(embedder, rgb, create_image, color, message):
    with pytest.raises(CdpmError, match=message):
        embedder.embed([create_image(rgb)], color=color)
    with pytest.raises(CdpmError, match=message):
        embedder.embed_boxes(create_image(rgb), [[0, 0, 4, 4]], color=color)


def test_crop_without_content_gives_zeros(embedder, rgb):
    noise = np.random.default_rng(0).integers(0, 7, rgb.shape, np.uint8)
    flat_colors = [0 * rgb, 0 * rgb + 255, 0 * rgb + np.uint8([0, 135, 0]), noise, noise + 120]
    slivers = [rgb[:, :4], rgb[:, 20:32], rgb[:4], rgb[40:52], rgb[60:67, 30:37]]
    usable_crops = [rgb, rgb // 12, rgb[:, 16:32], rgb[:32], rgb[::6, ::6]]
    embeddings = embedder.embed(flat_colors + slivers + usable_crops, color="rgb")
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx([0] * 10 + [1] * 5, abs=1e-5)


def test_box_without_content_gives_zeros(embedder, rgb):
    frame = np.hstack([rgb, 0 * rgb])
    frame_boxes = [[-60, 0, 4, 128], [0, 0, 64, 128], [64, 0, 128, 128], [0, 124, 64, 252]]
    embeddings = embedder.embed_boxes(frame, frame_boxes, color="rgb")
    assert embeddings.any(1).tolist() == [False, True, False, False]
