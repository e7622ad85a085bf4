"""Each person's upper and lower boundary, from parsing masks (section III-A) or a CSV file."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.samples import Sample
from cdpm.runtime.evaluation.tables import parse_fraction, read_table, resolve_table_path
from cdpm.runtime.image_discovery import IMAGE_SUFFIXES, find_images
from cdpm.runtime.messages import quote_path
from cdpm.runtime.preprocess.decoding import open_image

SILHOUETTE_SIZE = (64, 32)
HEAD_CLASSES = (1, 2, 4, 13)
"""LIP's classes for hat, hair, sunglasses and face."""
LOWER_BODY_CLASSES = (8, 9, 10, 12, 16, 17, 18, 19)
"""LIP's classes for socks, trousers, jumpsuit, skirt, legs and shoes."""
MIN_AREA_FRACTION = 1280 / (384 * 128)
"""The paper's 1,280 pixels, as a fraction of its input."""


@dataclass(frozen=True)
class Annotations:
    boundaries: NDArray[np.float32]
    """(N, 2) tops and bottoms; NaN for a crop with a missing part, or with no annotation."""
    is_annotated: NDArray[np.bool_]
    """(N,): the crop has a mask or a CSV row, even if that shows a missing part."""
    silhouettes: NDArray[np.uint8] | None = None
    """(N, *SILHOUETTE_SIZE), 255 on the person."""


def compute_mask_boundaries(mask: NDArray[np.uint8]) -> tuple[float, float] | None:
    """Return the head's top and the lower body's bottom in [0, 1], or None if either is missing."""
    head_mask, lower_body_mask = np.isin(mask, HEAD_CLASSES), np.isin(mask, LOWER_BODY_CLASSES)
    if min(head_mask.mean(), lower_body_mask.mean()) < MIN_AREA_FRACTION:
        return None
    top, bottom = (
        np.flatnonzero(head_mask.any(1))[0],
        np.flatnonzero(lower_body_mask.any(1))[-1] + 1,
    )
    return (float(top / len(mask)), float(bottom / len(mask))) if top < bottom else None


def read_mask(path: Path) -> NDArray[np.uint8]:
    with open_image(path) as image:
        try:
            mask = np.asarray(image)
        except (OSError, SyntaxError) as error:
            raise CdpmError(f"Cannot decode mask {quote_path(path)}: {error}.") from error
    if mask.ndim == 3 and (mask[..., :3] == mask[..., :1]).all():
        mask = mask[..., 0]
    if mask.ndim != 2 or mask.max() > 19:
        raise CdpmError(
            f"{quote_path(path)} is not a parsing mask: its shape is {mask.shape} and its maximum "
            f"is {mask.max()}. Each pixel must be one LIP class, 0 to 19."
        )
    return mask


def read_annotations(source: Path, samples: Sequence[Sample]) -> Annotations:
    """Annotate `samples` from a directory of masks, or from a CSV of path, top and bottom."""
    boundaries = np.full((len(samples), 2), np.nan, np.float32)
    silhouettes = None
    if source.is_dir():
        silhouettes = np.zeros((len(samples), *SILHOUETTE_SIZE), np.uint8)
        matches = _match_paths(find_images(source), samples)
        for index, path in matches.items():
            mask = read_mask(path)
            boundaries[index] = compute_mask_boundaries(mask) or np.nan
            silhouette = Image.fromarray(np.uint8(255) * (mask > 0))
            silhouettes[index] = np.asarray(
                silhouette.resize(SILHOUETTE_SIZE[::-1], Image.Resampling.BOX)
            )
    else:
        boundaries_by_path = _read_boundary_table(source)
        matches = _match_paths(list(boundaries_by_path), samples)
        for index, path in matches.items():
            boundaries[index] = boundaries_by_path[path]
    if np.isnan(boundaries).all():
        raise CdpmError(
            f"{quote_path(source)} gives boundaries for none of the training crops, such as "
            f"{quote_path(samples[0].path)}. "
            "Name each annotation after its crop, and number the masks' classes as LIP does."
        )
    return Annotations(boundaries, np.isin(np.arange(len(samples)), list(matches)), silhouettes)


def _read_boundary_table(table_path: Path) -> dict[Path, tuple[float, float]]:
    boundaries_by_path = {}
    for line_number, row in read_table(table_path, ("path", "top", "bottom")):
        cells = row["top"], row["bottom"]
        try:
            top, bottom = (np.nan, np.nan) if not any(cells) else map(parse_fraction, cells)
            if any(cells) and not -0.5 <= top < bottom <= 1.5:
                raise ValueError
        except ValueError:
            raise CdpmError(
                f"{quote_path(table_path)}, line {line_number}: top and bottom are {cells}. Give "
                "fractions of "
                "the crop's height from 0 to 1, top first, or leave both empty."
            ) from None
        boundaries_by_path[resolve_table_path(table_path, row["path"])] = (top, bottom)
    return boundaries_by_path


def _match_paths(paths: Sequence[Path], samples: Sequence[Sample]) -> dict[int, Path]:
    """Map a sample's index to the annotation whose relative path is a suffix of the sample's.

    The directories that all annotations share count only if a suffix would match two samples.
    """
    indices_by_suffix = defaultdict(list)
    for index, sample in enumerate(samples):
        components = _split_path(sample.path)
        for start in range(len(components)):
            indices_by_suffix[components[start:]].append(index)
    split_paths = [_split_path(path) for path in paths]
    levels = zip(*(components[:-1] for components in split_paths), strict=False)
    prefix_length = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    matches = {}
    for path, components in zip(paths, split_paths, strict=True):
        candidates = (indices_by_suffix[components[i:]] for i in range(prefix_length, -1, -1))
        if indices := next((indices for indices in candidates if len(indices) < 2), None):
            matches[indices[0]] = path
    return matches


def _split_path(path: Path) -> tuple[str, ...]:
    """Return the lower-case components of `path`, without its suffix or a second image suffix."""
    stem = Path(os.path.abspath(path)).with_suffix("")
    stem = stem.with_suffix("") if stem.suffix.lower() in IMAGE_SUFFIXES else stem
    return tuple(component.lower() for component in stem.parts)
