"""Implementations that higher layers provide to the runtime, through `pyproject.toml`."""

from typing import Any

from cdpm.runtime.errors import UnavailableError, explain_missing_extra

ENTRY_POINT_GROUP = "cdpm.plugins"


def load_plugin(name: str, task: str) -> Any:
    """Import the entry point `name`. `task` is the subject of the error if that is impossible."""
    from importlib.metadata import entry_points  # Slow to import, and a bundle needs no plugin.

    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        with explain_missing_extra(task, "train"):
            return entry_point.load()
    raise UnavailableError(
        f"{task} needs the entry point {name!r} of {ENTRY_POINT_GROUP!r}, which is not registered. "
        "In cdpm's checkout, run: pip install '.[train]'"
    )
