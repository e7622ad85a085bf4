"""Decoding several videos on background threads, while the caller analyzes their frames."""

import queue
import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from cdpm.runtime.tracking.video import Video, VideoFrame

MAX_QUEUED_FRAMES = 8
POLL_INTERVAL = 0.1


@dataclass(frozen=True)
class ReadOptions:
    frame_rate: float | None = None
    """Skip frames beyond this many per second."""
    duration: float | None = None
    """Stop each video after this many seconds."""
    reconnect_timeout: float = 60.0
    may_drop_frames: bool = True
    """Whether a live stream skips frames while the caller is behind."""


def read_videos(
    videos: Sequence[Video], options: ReadOptions, stop_event: threading.Event
) -> Generator[tuple[int, VideoFrame]]:
    """Yield each frame with its video's index: files one after another, streams concurrently."""
    results: queue.SimpleQueue[tuple[int, VideoFrame] | Exception | None] = queue.SimpleQueue()
    slots = [threading.Semaphore(MAX_QUEUED_FRAMES) for _ in videos]
    done_event = threading.Event()

    def read_video(index: int) -> None:
        video, first_time, next_time = videos[index], None, 0.0
        for frame in video.read_frames(done_event, options.reconnect_timeout):
            first_time = frame.timestamp if first_time is None else first_time
            elapsed = frame.timestamp - first_time + 1e-3
            if options.duration is not None and elapsed >= options.duration:
                return
            if elapsed < next_time:
                continue
            if slots[index].acquire(blocking=not (video.is_live and options.may_drop_frames)):
                results.put((index, frame))
                if options.frame_rate is not None:
                    next_time = (int(elapsed * options.frame_rate) + 1) / options.frame_rate

    def read_in_order(indices: Sequence[int]) -> None:
        try:
            for index in indices:
                if not done_event.is_set():
                    read_video(index)
        except Exception as error:
            results.put(error)
        finally:
            results.put(None)

    groups = [[index] for index, video in enumerate(videos) if video.path is None]
    groups.append([index for index, video in enumerate(videos) if video.path is not None])
    threads = [threading.Thread(target=read_in_order, args=[g], daemon=True) for g in groups]
    for thread in threads:
        thread.start()
    try:
        running_count = len(threads)
        while running_count and not stop_event.is_set():
            try:
                result = results.get(timeout=POLL_INTERVAL)
            except queue.Empty:
                continue
            if isinstance(result, Exception):
                raise result
            if result is None:
                running_count -= 1
            else:
                slots[result[0]].release()
                yield result
    finally:
        done_event.set()
        for slot in slots:
            slot.release()
        for thread in threads:
            thread.join(timeout=1)  # A stalled stream is left to its own timeout.
