"""Saving a matplotlib chart."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import write_atomically
from cdpm.runtime.messages import quote_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def check_chart_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".svg", ".pdf"):
        raise CdpmError(
            f"Cannot save a chart as {quote_path(path)}. End the name in .png, .jpg, .svg or .pdf."
        )


@contextmanager
def create_chart(path: Path) -> Iterator["Axes"]:
    """Yield axes to draw on, and save them in the format that `path`'s suffix names."""
    from matplotlib import rc_context  # Slow to import, and most runs draw nothing.
    from matplotlib.figure import Figure

    check_chart_path(path)
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure((6.4, 4), dpi=130, layout="constrained")
        axes = figure.subplots()
        axes.grid(alpha=0.3)
        yield axes
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path)
