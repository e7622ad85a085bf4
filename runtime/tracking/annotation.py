"""A copy of a video with each person's box and id drawn on it."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from tqdm import tqdm

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import write_atomically
from cdpm.runtime.messages import escape_control_characters, quote_path
from cdpm.runtime.tracking.tables import Rows
from cdpm.runtime.tracking.video import Video

TIME_BASE = Fraction(1, 90000)
FONT_PATH = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
"""Pillow's own font lacks accented and Cyrillic letters."""


def write_annotated_video(
    video: Video, rows: Rows, labels: Mapping[int, str], path: Path, frame_count: int
) -> None:
    """Write H.264 with the timestamps of `video`. `rows` are a MOT file's, in order of frame."""
    frames = tqdm(islice(video.read_frames(), frame_count), "Annotating", frame_count, unit="frame")
    try:
        with (
            write_atomically(path, private=True) as temporary_path,
            av.open(f"file:{temporary_path.absolute()}", "w", "mp4") as container,
        ):
            rate = Fraction(video.frame_rate).limit_denominator(1001)
            stream = container.add_stream("h264", rate, {"preset": "veryfast"})
            stream.time_base = stream.cctx.time_base = TIME_BASE
            for frame in frames:
                if frame.number == 1:  # 4:2:0 needs even dimensions.
                    stream.cctx.width, stream.cctx.height = frame.width & ~1, frame.height & ~1
                    font = ImageFont.truetype(FONT_PATH, max(frame.height // 36, 12))
                start, end = np.searchsorted(rows[:, 0], [frame.number, frame.number + 1])
                image = Image.fromarray(frame.to_array())
                _draw_people(image, rows[start:end], labels, font)
                annotated = av.VideoFrame.from_ndarray(np.asarray(image))
                annotated.pts = round((frame.timestamp - video.start_time) / TIME_BASE)
                annotated.time_base = TIME_BASE
                container.mux(stream.encode(annotated))
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise CdpmError(
            f"Cannot write {quote_path(path)}: {error.strerror}. The other outputs are complete."
        ) from error


def _draw_people(
    image: Image.Image, rows: Rows, labels: Mapping[int, str], font: ImageFont.FreeTypeFont
) -> None:
    draw = ImageDraw.Draw(image)
    for person_id, left, top, width, height in rows[:, 1:6].round().astype(int).tolist():
        color = f"hsl({person_id * 137 % 360}, 55%, 34%)"  # As in the report.
        draw.rectangle((left, top, left + width, top + height), None, color, int(font.size) // 6)
        text = f" {escape_control_characters(labels.get(person_id, person_id))} "
        position = max(left, 0), max(top - font.size * 1.2, 0)
        right = position[0] + draw.textlength(text, font)
        draw.rectangle((*position, right, position[1] + font.size * 1.2), color)
        draw.text(position, text, "white", font)
