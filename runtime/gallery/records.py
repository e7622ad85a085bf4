"""The values that a gallery returns."""

from typing import Any, Literal, NamedTuple

type Label = str | int
LabelOrigin = Literal["program", "option", "directory", "filename", "table"]


class Match(NamedTuple):
    id: int
    """The entry's id."""
    label: Label | None
    score: float


class PersonMatch(NamedTuple):
    person_id: int
    label: Label | None
    score: float
    entry_id: int
    """The person's best entry, whose cosine is `score`."""


class Person(NamedTuple):
    id: int
    label: Label | None
    entry_count: int
    first_time: float
    last_time: float


class Entry(NamedTuple):
    id: int
    label: Label | None
    camera: str | None
    time: float
    """Unix time in seconds."""
    source: str | None
    box: tuple[int, int, int, int] | None = None
    """The person's corners, if `source` is a whole frame or a video."""
    digest: bytes | None = None
    """Of the contents of `source` when the entry was added, if it is a file."""
    whole: bool = False
    """Whether `source` was declared to be a crop."""
    person_id: int = 0
    frame: int | None = None
    """The frame number, from 1, if `source` is a video."""
    label_origin: LabelOrigin = "program"
    """Where the label came from: a program or `--label`, or what `cdpm index` read."""
    inferred_label: str | None = None
    """What `cdpm index` read. It differs from `label` after a rename or merge."""

    @property
    def is_crop_file(self) -> bool:
        """Whether the embedding may be that of the whole image file `source`."""
        return self.digest is not None and self.box is None and self.frame is None

    def for_json(self) -> dict[str, Any]:
        field_names = "id", "label", "camera", "time", "source", "box", "person_id", "frame"
        return {name: getattr(self, name) for name in field_names}
