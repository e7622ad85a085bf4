import shutil
from fractions import Fraction

import av
import numpy as np
import pytest

from cdpm import CdpmError
from cdpm.runtime.tracking.video import Video, name_cameras, read_frame


def write_video(path, frames, milliseconds=None, rotation=0, options=None, colorspace=None):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("mjpeg" if path.suffix == ".avi" else "h264", 10)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = "yuvj420p" if path.suffix == ".avi" else "yuv420p"
        if milliseconds:
            stream.cctx.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        if colorspace:
            stream.cctx.colorspace = colorspace
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            if milliseconds:
                frame.pts, frame.time_base = milliseconds[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def draw_noise(frame_count):
    blocks = np.random.default_rng(0).integers(0, 256, (frame_count, 6, 8, 3), np.uint8)
    return blocks.repeat(8, 1).repeat(8, 2)


@pytest.mark.parametrize("rotation", [90, -90, 180])
def test_rotated_video_is_upright_as_in_opencv(tmp_path, rotation):
    import cv2

    path = write_video(tmp_path / "phone.mp4", draw_noise(1), rotation=rotation)
    expected = cv2.VideoCapture(str(path)).read()[1][..., ::-1].astype(int)
    (frame,) = Video(path).read_frames()
    assert (frame.height, frame.width) == ((48, 64) if rotation == 180 else (64, 48))
    assert np.abs(frame.crop((3, 5, 30, 40)) - expected[5:40, 3:30]).mean() < 4


@pytest.mark.parametrize(("name", "colorspace"), [("a.mp4", None), ("a.mp4", 1), ("a.avi", None)])
def test_crop_equals_a_slice_of_the_converted_frame(tmp_path, name, colorspace):
    path = write_video(tmp_path / name, draw_noise(1), colorspace=colorspace)
    (frame,) = Video(path).read_frames()
    boxes = [(3, 5, 30, 41), (0, 0, 64, 48), (63, 47, 64, 48)]
    for crop, (left, top, right, bottom) in zip(list(map(frame.crop, boxes)), boxes, strict=True):
        assert np.abs(crop.astype(int) - frame.to_array()[top:bottom, left:right]).mean() < 2


def test_timestamps_follow_a_variable_frame_rate(tmp_path):
    path = write_video(tmp_path / "a.mkv", draw_noise(4), [0, 40, 1000, 3500])
    video = Video(path, start_time=100)
    assert [frame.timestamp for frame in video.read_frames()] == [100, 100.04, 101, 103.5]
    assert not video.warnings


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts", ".h264"])
def test_read_frame_equals_sequential_decoding(tmp_path, suffix):
    path = write_video(tmp_path / f"a{suffix}", draw_noise(30))
    video = Video(path)
    expected = [frame.to_array() for frame in video.read_frames()]
    assert (len(expected), video.warnings) == (30, [])
    for number in (1, 17, 30):
        assert np.array_equal(read_frame(path, number), expected[number - 1])
    with pytest.raises(CdpmError, match="frames 1 to 30"):
        read_frame(path, 31)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", None), ("a.avi", None)]
)
def test_a_truncated_file_gives_its_frames_and_a_warning(tmp_path, name, options):
    path = write_video(tmp_path / name, draw_noise(60), options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    video = Video(path)
    assert 10 < len(list(video.read_frames())) < 40
    assert "is truncated" in video.warnings[-1]


def test_unreadable_files_are_refused_with_their_cause(tmp_path):
    path = write_video(tmp_path / "cut.mp4", draw_noise(9))
    path.write_bytes(path.read_bytes()[:2000])
    (tmp_path / "boxes.txt").write_text("1,-1,10,10,50,90,1\n" * 200)
    causes = {"cut.mp4": "truncated", "boxes.txt": "no.* video", "missing.mp4": "Check the path"}
    for name, cause in causes.items():
        with pytest.raises(CdpmError, match=cause):
            Video(tmp_path / name)


@pytest.mark.parametrize("url", ["rtps://admin:secret@127.0.0.1/a", "rtsp:/admin:secret@127.0.0.1"])
def test_a_mistyped_url_is_refused_without_its_password(url):
    with pytest.raises(CdpmError, match="not a file, or a URL") as error:
        Video(url)
    assert "secret" not in str(error.value)


def test_cameras_with_one_stem_get_distinct_names(tmp_path):
    source = write_video(tmp_path / "rtsp:hall.mp4", draw_noise(1))
    for directory in ("monday", "tuesday"):
        (tmp_path / directory).mkdir()
        shutil.copy(source, tmp_path / directory / "door.mp4")
    paths = [source, *sorted(tmp_path.glob("*/door.mp4")), tmp_path / "tuesday" / "door.mp4"]
    names = name_cameras(list(map(Video, paths)))
    assert names == ["rtsp:hall", "monday-door", "tuesday-door", "tuesday-door-4"]
