"""Whether an entry keeps its label and camera when its file is listed with other ones."""

from dataclasses import dataclass
from pathlib import Path

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.labels import normalize_label
from cdpm.runtime.gallery.file_changes import FileChanges
from cdpm.runtime.gallery.records import Entry, LabelOrigin
from cdpm.runtime.messages import quote_path


@dataclass(frozen=True)
class ListedCrop:
    path: Path
    label: str
    camera: str | None
    label_origin: LabelOrigin
    is_stem: bool
    """Whether the label is only the file's stem, which may not name a person, as in `1.jpg`."""


def keeps_label(entry: Entry, crop: ListedCrop, changes: FileChanges) -> bool:
    """Return whether `entry` stays with its person, although its file is now listed as `crop`.

    A label that was read from a path follows the path. One that was assigned stays, unless the
    file was sorted into another directory.
    """
    if crop.label in (str(entry.label), entry.inferred_label):
        return True
    old_path = Path(entry.source or "")
    old_directories, new_directories = get_directory_names(old_path), get_directory_names(crop.path)
    is_same_directory = False
    if crop.label_origin == "directory":
        directory = find_named_directory(crop.path, crop.label)
        depth = len(crop.path.parts) - len(directory.parts)
        is_same_directory = old_directories[-depth:][0] == crop.label or old_path.is_relative_to(
            directory
        )
    inferred_label = entry.inferred_label or ""
    if entry.label != entry.inferred_label:  # From a program, `--label`, a rename or a merge.
        if crop.label_origin == "directory":
            return is_same_directory
        return (
            not crop.is_stem
            or old_directories[-1] == new_directories[-1]
            or not changes.was_moved_from_active_directory(entry)
        )
    if entry.label_origin != "directory":
        return crop.is_stem and old_path.name == crop.path.name
    # Counted, because a distant ancestor may have the same name.
    if new_directories.count(inferred_label) < old_directories.count(inferred_label):
        return False
    if is_same_directory:
        raise CdpmError(
            f"{quote_path(crop.path)} is in the gallery as {entry.label!r}, and from this "
            f"directory it would be {crop.label!r}. Nothing was changed. Pass the directory with "
            "one subdirectory for each person, and --relabel if the gallery is wrong."
        )
    return crop.is_stem


def get_retained_camera(entry: Entry, path: Path, is_same_person: bool) -> str | None:
    """A camera that was read from the path stays while the file is in that camera's directory."""
    if entry.camera not in get_directory_names(Path(entry.source or "")):
        return entry.camera
    return entry.camera if is_same_person and entry.camera in get_directory_names(path) else None


def get_directory_names(path: Path) -> list[str]:
    return list(map(normalize_label, path.parts[:-1]))


def find_named_directory(path: Path, label: str) -> Path:
    """Return the nearest ancestor of `path` that is called `label`, or else its parent."""
    return next((p for p in path.parents if normalize_label(p.name) == label), path.parent)
