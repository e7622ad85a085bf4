"""Contact sheets of crops, such as ranked matches, as an image or a self-contained HTML file."""

import base64
import html
import importlib.util
import io
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import write_atomically
from cdpm.runtime.messages import escape_control_characters, quote_path
from cdpm.runtime.preprocess.images import load_image

TILE_HEIGHT, TILE_WIDTH, FRAME_WIDTH = 192, 80, 344
GAP, LINE_HEIGHT = 8, 13
MAX_IMAGE_SIDE = 65_500
"""JPEG's limit."""
GREEN, RED, GREY = "#1a9850", "#d73027", "#bbbbbb"
PART_COLOURS = ("#e41a1c", "#ff7f00", "#ffd92f", "#4daf4a", "#377eb8", "#984ea3")


@dataclass(frozen=True)
class Tile:
    image: object
    """A path, encoded bytes or a PIL image. `None`, or an unreadable one, is drawn blank."""
    caption: str = ""
    border: str = GREY
    parts: np.ndarray | None = None
    """(K, 2) tops and bottoms to mark, as fractions of the height."""
    width: int = TILE_WIDTH

    def draw(self) -> Image.Image:
        image_size = self.width, TILE_HEIGHT
        try:
            image = Image.fromarray(load_image(self.image)[0]).resize(image_size)
        except CdpmError:
            image = Image.new("RGB", image_size, "#eeeeee")
        canvas, right, bottom = ImageDraw.Draw(image), self.width - 1, TILE_HEIGHT - 1
        canvas.rectangle((0, 0, right, bottom), outline=self.border, width=3)
        for index, bounds in enumerate([] if self.parts is None else self.parts * bottom):
            inset = 5 + 4 * (index % 2)  # Adjacent parts may overlap.
            color = PART_COLOURS[index % len(PART_COLOURS)]
            canvas.rectangle((inset, bounds[0], right - inset, bounds[1]), outline=color, width=2)
        return image

    def get_caption_lines(self) -> list[str]:
        lines = unicodedata.normalize("NFC", self.caption).split("\n")
        return list(map(escape_control_characters, lines))


def create_frame_tile(pixels: np.ndarray, box: Sequence[int], caption: str, color: str) -> Tile:
    """Return a tile of a whole RGB frame, scaled down, with `box` outlined."""
    scale = min(TILE_HEIGHT / pixels.shape[0], FRAME_WIDTH / pixels.shape[1])
    width, height = (max(1, round(scale * side)) for side in pixels.shape[1::-1])
    image = Image.new("RGB", (max(width, TILE_WIDTH), TILE_HEIGHT), "white")
    image.paste(Image.fromarray(pixels).resize((width, height), reducing_gap=2))
    ImageDraw.Draw(image).rectangle([scale * value for value in box], outline="yellow", width=2)
    return Tile(image, caption, color, width=image.width)


def check_sheet_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".html", ".htm"):
        raise CdpmError(f"Cannot save a sheet as {quote_path(path)}. Use .png, .jpg or .html.")


def save_sheet(rows: Sequence[Sequence[Tile]], path: Path) -> None:
    """Write an image or an HTML page, according to the suffix of `path`."""
    check_sheet_path(path)
    with write_atomically(path, private=True) as temporary_path:
        if path.suffix.lower().startswith(".htm"):
            temporary_path.write_text(_render_page(rows), encoding="utf-8")
        else:
            _render_image(rows).save(temporary_path)


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    """Return Matplotlib's DejaVu Sans, without importing it. Pillow's own font is ASCII only."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec is not None and spec.origin is not None
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", 10)


def _render_image(rows: Sequence[Sequence[Tile]]) -> Image.Image:
    line_count = min(4, max(len(tile.get_caption_lines()) for row in rows for tile in row))
    row_height = TILE_HEIGHT + line_count * LINE_HEIGHT + GAP
    width = GAP + max(sum(tile.width + GAP for tile in row) for row in rows)
    if max(image_size := (width, GAP + row_height * len(rows))) > MAX_IMAGE_SIDE:
        raise CdpmError(
            f"A sheet of {image_size[0]} x {image_size[1]} pixels is too large. Save it as .html."
        )
    sheet = Image.new("RGB", image_size, "white")
    for row_index, row in enumerate(rows):
        left, top = GAP, GAP + row_index * row_height
        for tile in row:
            cell = Image.new("RGB", (tile.width, row_height - GAP), "white")
            cell.paste(tile.draw())
            for index, line in enumerate(tile.get_caption_lines()[:line_count]):
                position = 0, TILE_HEIGHT + 1 + index * LINE_HEIGHT
                ImageDraw.Draw(cell).text(position, line[:80], "black", _load_font())
            sheet.paste(cell, (left, top))
            left += tile.width + GAP
    return sheet


def _render_figure(tile: Tile) -> str:
    jpeg_buffer = io.BytesIO()
    tile.draw().save(jpeg_buffer, "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg_buffer.getvalue()).decode()}"
    caption = html.escape("\n".join(tile.get_caption_lines()))
    return f'<figure><img alt="" src="{url}"><figcaption>{caption}</figcaption></figure>'


def _render_page(rows: Sequence[Sequence[Tile]]) -> str:
    sections = "\n".join(f"<section>{''.join(map(_render_figure, row))}</section>" for row in rows)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>cdpm</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body {{ font: 13px sans-serif }} section {{ display: flex; flex-wrap: wrap; margin-bottom: 1em }}
figure {{ margin: 4px; width: min-content; min-width: 104px }}
figcaption {{ white-space: pre-line; overflow-wrap: anywhere }}
</style>
{sections}
</html>
"""
