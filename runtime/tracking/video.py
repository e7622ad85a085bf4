"""Decoding video files and network streams with PyAV."""

import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import StrPath
from cdpm.runtime.messages import quote_path
from cdpm.runtime.preprocess.frames import Box, Frame
from cdpm.runtime.preprocess.resize import Pixels

STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "tcp", "udp", "srt")
STREAM_TIMEOUT = 10.0
"""Seconds without data after which a stream counts as dropped."""
RECONNECT_INTERVAL = 1.0
DEFAULT_FRAME_RATE = 25.0
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]+):/+(?:.*@)?(?P<host>[\w.:\[\]-]*)", re.I | re.S)
_PLANAR_FORMATS = ("yuv420p", "yuvj420p")

logger = logging.getLogger("cdpm")


class VideoFrame(Frame):
    """A decoded frame, upright. Only the pixels that are asked for are converted to RGB."""

    def __init__(self, frame: av.VideoFrame, number: int, timestamp: float) -> None:
        self.number = number
        """From 1, as in MOT files."""
        self.timestamp = timestamp
        self._frame, self._quarter_turns = frame, round(frame.rotation / 90) % 4
        self._pixels: Pixels | None = None
        self._lock = threading.Lock()
        self.height, self.width = (frame.height, frame.width)[:: (-1) ** self._quarter_turns]

    def to_array(self) -> Pixels:
        """Return the whole frame as an (H, W, 3) RGB array."""
        with self._lock:  # The engine's threads crop in parallel.
            if self._pixels is None:
                pixels = np.asarray(self._frame.to_ndarray(format="rgb24"), np.uint8)
                self._pixels = np.rot90(pixels, self._quarter_turns)
            return self._pixels

    def crop(self, box: Box) -> Pixels:
        left, top, right, bottom = map(int, box)
        frame = self._frame
        is_planar = frame.format.name in _PLANAR_FORMATS and not (frame.width | frame.height) & 1
        if self._pixels is not None or self._quarter_turns or not is_planar:
            return self.to_array()[top:bottom, left:right].copy()
        # Chroma has half the resolution, so the region is extended to even coordinates.
        x0, y0, x1, y1 = left & ~1, top & ~1, (right + 1) & ~1, (bottom + 1) & ~1
        region = av.VideoFrame(x1 - x0, y1 - y0, frame.format.name)
        region.colorspace, region.color_range = frame.colorspace, frame.color_range
        for source, target, shift in zip(frame.planes, region.planes, (0, 1, 1), strict=True):
            rows, columns = slice(y0 >> shift, y1 >> shift), slice(x0 >> shift, x1 >> shift)
            _view_plane(target)[:, : target.width] = _view_plane(source)[rows, columns]
        converted = VideoReformatter().reformat(region, format="rgb24", threads=1).to_ndarray()
        return np.array(converted[top - y0 : bottom - y0, left - x0 : right - x0], np.uint8)


class Video:
    """A file or a stream. `description` and every message omit a URL's credentials and path."""

    def __init__(self, source: StrPath, start_time: float | None = None) -> None:
        url = None if os.path.exists(source) else _URL.match(str(source))
        self.path = None if url else Path(source).expanduser()
        self.description = f"{url['scheme']}://{url['host']}" if url else quote_path(source)
        self.default_name = url["host"] if url else Path(source).stem
        if url and (url["scheme"].lower() not in STREAM_SCHEMES or "://" not in url[0]):
            raise CdpmError(
                f"Video {self.description} is not a file, or a URL that starts with one of "
                f"{', '.join(f'{scheme}://' for scheme in STREAM_SCHEMES)}."
            )
        self._location = f"file:{self.path.absolute()}" if self.path else str(source)
        self.warnings: list[str] = []
        self.decoded_count = 0
        container = self._open()
        stream = _get_stream(container)
        self.frame_rate = float(stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE)
        self._duration = (container.duration or 0) / av.time_base
        if stream.duration and stream.time_base:
            self._duration = float(stream.duration * stream.time_base)
        self.is_live = self.path is None and not self._duration
        self.frame_count = stream.frames or round(self._duration * self.frame_rate) or None
        """An estimate from the header."""
        self._is_count_exact = bool(stream.frames) and container.format.name == "avi"
        self.start_time = self._find_start_time(container) if start_time is None else start_time
        # A stream keeps its connection. A file reopens, so that many files need one descriptor.
        self._container = None if self.path else container
        if self.path:
            container.close()

    def read_frames(
        self, stop_event: threading.Event | None = None, reconnect_timeout: float = 0.0
    ) -> Iterator[VideoFrame]:
        """Yield every frame. A dropped stream is reopened for up to `reconnect_timeout` seconds."""
        stop_event = stop_event or threading.Event()
        self.decoded_count, timestamp = 0, -np.inf
        container: InputContainer | None = self._container or self._open()
        self._container = None
        deadline = time.monotonic() + reconnect_timeout
        while container is not None:
            origin = None
            with container:
                for frame in self._decode(container):
                    if stop_event.is_set():
                        return
                    position = frame.time
                    if position is None:
                        position = self.decoded_count / self.frame_rate
                    if origin is None:
                        origin = (time.time() if self.is_live else self.start_time) - position
                    if origin + position <= timestamp:  # The timestamps repeat or restart.
                        origin = timestamp + 1 / self.frame_rate - position
                    self.decoded_count, timestamp = self.decoded_count + 1, origin + position
                    yield VideoFrame(frame, self.decoded_count, timestamp)
                    deadline = time.monotonic() + reconnect_timeout
            container = self._reconnect(stop_event, deadline) if self.is_live else None
        if not self.is_live:
            self._check_completeness(timestamp - self.start_time)

    def seek_frame(self, number: int) -> VideoFrame | None:
        """Decode from the key frame before frame `number`. Return `None` if that fails."""
        with suppress(av.FFmpegError, StopIteration):
            with self._open() as container:
                stream = _get_stream(container)
                stamps = [packet.pts for packet in container.demux(stream) if packet.size]
            with self._open() as container:
                first_stamp = next(self._decode(container)).pts
                if first_stamp is None or None in stamps or container.format.name == "avi":
                    return None  # An AVI has only decoding timestamps.
                ordered = sorted({s for s in stamps if s is not None and s >= first_stamp})
                if not 0 < number <= len(ordered):
                    return None
                container.seek(ordered[number - 1], stream=_get_stream(container))
                frame = next(f for f in self._decode(container) if f.pts == ordered[number - 1])
                return VideoFrame(frame, number, self.start_time + (frame.time or 0))
        return None

    def close(self) -> None:
        if self._container is not None:
            self._container.close()

    def _open(self) -> InputContainer:
        try:
            container = av.open(
                self._location,
                options=None if self.path else {"rtsp_transport": "tcp"},
                timeout=None if self.path else STREAM_TIMEOUT,
            )
        except av.FFmpegError as error:
            hint = "Check the address, the credentials and the network."
            if self.path:
                hint = "Check the path."
            if self.path and self.path.is_file() and not isinstance(error, PermissionError):
                hint = "It is not a video, or it was truncated before its index was written."
            # The original error contains the URL.
            raise CdpmError(
                f"Cannot open video {self.description}: {error.strerror}. {hint}"
            ) from None
        # FFmpeg's "tty" demuxer renders any .txt file as video.
        if not container.streams.video or container.format.name == "tty":
            container.close()
            raise CdpmError(f"{self.description} has no video stream. Pass a video file or a URL.")
        return container

    def _decode(self, container: InputContainer) -> Iterator[av.VideoFrame]:
        stream = _get_stream(container)
        if not stream.cctx.is_open:
            stream.cctx.thread_type = "AUTO"
        try:
            for packet in container.demux(stream):
                try:
                    yield from stream.decode(packet)
                except av.FFmpegError:
                    self._warn("has damaged frames, which were skipped")
        except av.FFmpegError as error:
            if not self.is_live:
                self._warn(f"could not be read to its end ({error.strerror})")
            with suppress(av.FFmpegError):
                yield from stream.decode(None)

    def _reconnect(self, stop_event: threading.Event, deadline: float) -> InputContainer | None:
        if not stop_event.is_set():
            self._warn(f"dropped after frame {self.decoded_count}")
        while time.monotonic() < deadline and not stop_event.wait(RECONNECT_INTERVAL):
            with suppress(CdpmError):
                return self._open()
        if not stop_event.is_set():
            self._warn("did not reconnect. The results cover the frames until then")
        return None

    def _check_completeness(self, decoded_seconds: float) -> None:
        if not self.decoded_count:
            raise CdpmError(f"Video {self.description} has no frame that can be decoded.")
        duration = self._duration
        if self._is_count_exact and self.frame_count:  # FFmpeg shortens a cut AVI's duration.
            duration = self.frame_count / self.frame_rate
        is_short = self.decoded_count < (self.frame_count or 0)
        if is_short and decoded_seconds + 2 / self.frame_rate < 0.97 * duration:
            self._warn(
                f"is truncated: it ends after {decoded_seconds:.1f} of {duration:.1f} seconds. "
                f"The results cover its first {self.decoded_count} frames"
            )

    def _find_start_time(self, container: InputContainer) -> float:
        with suppress(KeyError, ValueError):
            recorded = datetime.fromisoformat(container.metadata["creation_time"])
            if recorded.year > 1970:
                return recorded.replace(tzinfo=recorded.tzinfo or UTC).timestamp()
        return self.path.stat().st_mtime - self._duration if self.path else time.time()

    def _warn(self, problem: str) -> None:
        message = f"Video {self.description} {problem}."
        if message not in self.warnings:
            self.warnings = [*self.warnings[-19:], message]
            logger.warning("%s", message)


def read_frame(path: StrPath, frame_number: int) -> Pixels:
    """Return frame `frame_number` (from 1) of a video file as an upright (H, W, 3) RGB array."""
    video = Video(Path(path))
    frame = video.seek_frame(frame_number)
    frame = frame or next((f for f in video.read_frames() if f.number == frame_number), None)
    if frame is None:
        raise CdpmError(
            f"frame_number={frame_number} is not in {video.description}, "
            f"which has frames 1 to {video.decoded_count}."
        )
    return np.ascontiguousarray(frame.to_array())


def name_cameras(videos: Sequence[Video]) -> list[str]:
    """Return distinct names: each file's stem, with its directory or a number if stems repeat."""
    stems = [video.default_name.casefold() for video in videos]
    names: list[str] = []
    for video, stem in zip(videos, stems, strict=True):
        name = video.default_name
        if video.path is None:
            name = re.sub(r"[^\w.-]+", "-", name).strip("-")
        elif stems.count(stem) > 1:
            name = f"{video.path.absolute().parent.name}-{name}"
        name = name.encode(errors="replace").decode().lstrip(".") or "camera"
        while name.casefold() in map(str.casefold, names):
            name = f"{name}-{len(names) + 1}"
        names.append(name)
    return names


def _get_stream(container: InputContainer) -> av.VideoStream:
    stream = container.streams.best("video")
    return stream if isinstance(stream, av.VideoStream) else container.streams.video[0]


def _view_plane(plane: av.video.plane.VideoPlane) -> Pixels:
    return np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)
