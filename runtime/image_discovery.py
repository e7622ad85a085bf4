"""Finding the image files in users' directories."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.files import StrPath
from cdpm.runtime.messages import quote_path

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif",
    ".ppm", ".pgm", ".pnm", ".jp2", ".avif", ".heic", ".heif",
}  # fmt: skip
IMAGE_NAME_PATTERN = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
"""Finds an image file's name in free text."""
_SYSTEM_DIRECTORIES = {
    "__macosx", "@eadir", "@recycle", "#recycle", "#snapshot", "$recycle.bin", "lost+found",
    "system volume information",
}  # fmt: skip
ROLES = ("train", "test", "query", "gallery")
SPLIT_DIRECTORIES = {role: role for role in ROLES} | dict.fromkeys(
    ("val", "valid", "validation"), "test"
)
"""The names of directories that split a data set, each with its role. They are not labels."""

ErrorHandler = Callable[[Path, CdpmError], None]


def is_system_entry(name: str) -> bool:
    """Return whether `name` is hidden, or belongs to an archiver, a NAS or a recycle bin."""
    return name.startswith(".") or name.lower() in _SYSTEM_DIRECTORIES


def find_images(directory: StrPath, on_error: ErrorHandler | None = None) -> list[Path]:
    """Return the image files in `directory` and its subdirectories, sorted.

    A subdirectory that cannot be listed is passed to `on_error`, or raises if that is `None`.
    """
    if not os.path.isdir(directory):
        raise CdpmError(f"Directory {quote_path(directory)} does not exist. Check the path.")

    def handle_error(cause: OSError) -> None:
        error = CdpmError(f"Cannot list {quote_path(cause.filename)}: {cause.strerror}.")
        if on_error is None:
            raise error from cause
        on_error(Path(cause.filename), error)

    image_paths: list[Path] = []
    pending_ancestors = {os.fspath(directory): {os.path.realpath(directory)}}
    for parent, directory_names, filenames in os.walk(
        directory, onerror=handle_error, followlinks=True
    ):
        ancestors = pending_ancestors.pop(parent)
        real_paths = {
            name: os.path.realpath(os.path.join(parent, name)) for name in directory_names
        }
        # A symbolic link to an ancestor would recurse forever.
        directory_names[:] = sorted(
            name
            for name in directory_names
            if not is_system_entry(name) and real_paths[name] not in ancestors
        )
        for name in directory_names:
            pending_ancestors[os.path.join(parent, name)] = ancestors | {real_paths[name]}
        image_paths += [
            Path(parent, name)
            for name in sorted(filenames)
            if os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES and not is_system_entry(name)
        ]
    return image_paths


def gather_images(sources: list[Path]) -> list[Path]:
    """Return the files in `sources`, and the images below the directories in `sources`."""
    image_paths: list[Path] = []
    for source in sources:
        if not source.exists():
            raise CdpmError(f"No image or directory {quote_path(source)}. Check the path.")
        image_paths += find_images(source) if source.is_dir() else [source]
    if not image_paths:
        source_list = ", ".join(map(quote_path, sources))
        raise CdpmError(f"No images in {source_list}. Give a directory of crops.")
    return image_paths


def list_subdirectories(directory: Path) -> dict[str, Path]:
    """Return the subdirectories of `directory` by lowercase name."""
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise CdpmError(f"Cannot list {quote_path(directory)}: {error.strerror}.") from error
    return {
        entry.name.lower(): Path(entry)
        for entry in entries
        if not is_system_entry(entry.name) and entry.is_dir()
    }
