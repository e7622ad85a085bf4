"""The types that every data set reader returns, and even subsampling of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.preprocess.images import read_crop

Split = int | Literal["all"]
"""The seed of a random split of the people. With `all`, every person is in the training set."""
TUNING_SPLIT = 0
REPORTED_SPLITS = range(1, 11)


class NoLabelsError(CdpmError):
    """A directory has images, but nothing in it says which person each one shows."""


@dataclass(frozen=True)
class Sample:
    path: Path
    person: str
    camera: str
    """Empty if the camera is unknown."""
    is_distractor: bool = False
    """An unidentified gallery crop, whose `person` is only a unique placeholder."""


@dataclass(frozen=True)
class Dataset:
    name: str
    terms: str
    train: list[Sample]
    query: list[Sample]
    gallery: list[Sample]
    split: Split | None = None
    """Set for a data set that is split at random."""
    multi_query: list[Sample] = field(default_factory=list)
    """More crops of each query's person and camera: Market's `gt_bbox`."""
    is_public: bool = False
    """It has a published protocol, which fixes the crops to score."""

    @property
    def all_samples(self) -> list[Sample]:
        return list(dict.fromkeys([*self.train, *self.query, *self.gallery]))

    @property
    def origin(self) -> str:
        """The entry that a model trained on this data set gets in `trained_on`."""
        return self.name if self.split is None else f"{self.name}/{self.split}"


def parse_split(text: str) -> Split:
    if text.lower() == "all":
        return "all"
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def select_evenly_spaced_indices(item_count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` indices, evenly spaced over `item_count` items."""
    return np.linspace(0, item_count - 1, min(item_count, max_count)).astype(np.intp)


def read_evenly_spaced_crops(
    paths: Sequence[Path], max_count: int, size: tuple[int, int]
) -> np.ndarray:
    """Return up to `max_count` of `paths` as (N, H, W, 3) RGB, where `size` is (H, W)."""
    indices = select_evenly_spaced_indices(len(paths), max_count)
    return np.stack([read_crop(paths[index], size) for index in indices])
