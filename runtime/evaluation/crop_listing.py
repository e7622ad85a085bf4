"""The one reader of which person and camera each crop shows, for every command."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.directory_layouts import (
    CAMERA,
    PERSON,
    SPLIT,
    Directories,
    Layout,
    find_split_directories,
    infer_layout,
    is_wrapper_directory,
    parse_layout_pattern,
)
from cdpm.runtime.evaluation.frame_detection import check_images_are_crops
from cdpm.runtime.evaluation.label_tables import find_label_table, read_label_table
from cdpm.runtime.evaluation.labels import (
    DUKE_NAME,
    MARKET_NAME,
    MSMT_NAME,
    check_label_spellings,
    is_junk,
    normalize_label,
    parse_crop_name,
)
from cdpm.runtime.evaluation.public_datasets import read_public_dataset
from cdpm.runtime.evaluation.samples import Dataset, Sample, Split
from cdpm.runtime.files import StrPath
from cdpm.runtime.image_discovery import SPLIT_DIRECTORIES, ErrorHandler, find_images
from cdpm.runtime.messages import quote_path

log = logging.getLogger("cdpm")
STEM_ROLE = "stem"
"""The role of a file such as `anna.jpg`, whose only label is its stem. Data sets ignore it."""

Tree = dict[Path, Directories]
"""Each image, and the directories between the root and it."""


@dataclass(frozen=True)
class CropListing:
    samples_by_role: dict[str, list[Sample]]
    """A role is `train`, `test`, `query`, `gallery`, `STEM_ROLE`, or empty if there is no split."""
    label_source: Literal["table", "directory", "filename", "option"]
    skipped: list[Path] = field(default_factory=list)
    """Images of no identified person, such as those labelled -1."""
    public_dataset: Dataset | None = None

    @property
    def samples(self) -> list[Sample]:
        return list(dict.fromkeys(s for group in self.samples_by_role.values() for s in group))


def get_source_root(source: StrPath) -> Path:
    """Return the directory or table that `source` names, without any layout pattern."""
    return parse_layout_pattern(Path(source).expanduser())[0]


def list_crops(
    source: StrPath,
    person: str | None = None,
    on_error: ErrorHandler | None = None,
    *,
    split: Split | None = None,
) -> CropListing:
    """List the labelled crops of a directory, a CSV table or a pattern (`crops/{person}`).

    `person` labels every crop. `on_error` receives the directories that cannot be listed.
    A `split` says that `source` is a data set, which has several people, and seeds a random split.
    """
    root, layout = parse_layout_pattern(Path(source).expanduser())
    if not os.path.exists(root):
        raise CdpmError(
            f"{quote_path(root)} does not exist. Give a directory of crops or a CSV file."
        )
    if not root.is_dir():
        listing = CropListing(read_label_table(root), "table")
    elif not (paths := find_images(root, on_error)) and (layout or not find_label_table(root, 0)):
        raise CdpmError(f"No images in {quote_path(root)}. Give a directory of crops.")
    else:
        tree = {path: path.parts[len(root.parts) : -1] for path in paths}
        if layout:
            listing = _apply_pattern(tree, layout)
        elif person:
            listing = _read_cameras(tree)
        else:
            listing = _read_directory(root, tree, split)
    if listing.public_dataset:
        return listing
    listing = _assign_person(listing, normalize_label(person)) if person else _drop_junk(listing)
    samples = listing.samples
    if not samples:
        raise CdpmError(
            f"No crop in {quote_path(source)} shows an identified person. Check the labels."
        )
    check_label_spellings((sample.person for sample in samples), "person", root)
    check_label_spellings((sample.camera for sample in samples), "camera", root)
    if layout is None:
        check_images_are_crops(sample.path for sample in samples)
    return listing


def _read_directory(root: Path, tree: Tree, split: Split | None) -> CropListing:
    if table := find_label_table(root, len(tree)):
        listing = CropListing(read_label_table(table), "table")
        listed_paths = {os.path.abspath(sample.path) for sample in listing.samples}
        return replace(listing, skipped=[p for p in tree if os.path.abspath(p) not in listed_paths])
    if dataset := read_public_dataset(root, "all" if split is None else split):
        samples = [sample for sample in dataset.all_samples if not sample.is_distractor]
        skipped_paths = sorted(tree.keys() - {sample.path for sample in samples})
        return CropListing({"": samples}, "filename", skipped_paths, dataset)
    is_dataset = split is not None
    first_level_names = {directories[0] for directories in tree.values() if directories}
    if (
        len(first_level_names) == 1
        and (name := min(first_level_names)).lower() not in SPLIT_DIRECTORIES
    ):
        subtree = {path: directories[1:] for path, directories in tree.items() if directories}
        if (
            find_label_table(root / name, len(subtree))
            or read_public_dataset(root / name, "all")
            or (len(subtree) == len(tree) and _names_are_labels(tree))
            or is_wrapper_directory(root / name, set(subtree.values()), is_dataset)
        ):
            listing = _read_directory(root / name, subtree, split)
            return replace(listing, skipped=[*sorted(tree.keys() - subtree), *listing.skipped])
    splits = find_split_directories(root, set(tree.values()), is_dataset)
    roles, tree = _strip_splits(tree, splits)
    if (
        is_dataset
        and splits
        and (path := next((p for p in tree if tree[p] and not roles[p]), None))
    ):
        raise CdpmError(
            f"{quote_path(root / tree[path][0])} has images beside {' and '.join(sorted(splits))}. "
            "Move it into one of those directories, or out of the data set."
        )
    if _names_are_labels(tree):
        parsed_samples = {path: parse_crop_name(path) for path in tree}
        by_role = _group_by_role(
            (roles[path], sample) for path, sample in parsed_samples.items() if sample
        )
        return CropListing(by_role, "filename", [path for path in tree if not parsed_samples[path]])
    layout = infer_layout(root / SPLIT if splits else root, set(tree.values()))
    return _apply_layout(root, tree, roles, layout)


def _strip_splits(tree: Tree, splits: Iterable[str]) -> tuple[dict[Path, str], Tree]:
    """Return each image's role, and `tree` without the first-level directories in `splits`."""
    role_by_name = {name: SPLIT_DIRECTORIES[name] for name in splits}
    roles = {path: role_by_name.get("".join(tree[path][:1]).lower(), "") for path in tree}
    return roles, {path: tree[path][bool(role) :] for path, role in roles.items()}


def _names_are_labels(tree: Tree) -> bool:
    """Return whether file names in Market's style identify people, and no directory does."""
    parsed_samples = [sample for path in tree if (sample := parse_crop_name(path))]
    if 2 * len(parsed_samples) <= len(tree):
        return False
    people_by_directory = defaultdict(set)
    for sample in parsed_samples:
        people_by_directory[tree[sample.path][:1]].add(sample.person)
    if not any(tree.values()):
        return True
    # In a person's directory, `0001_c1_a.jpg` may start with a frame number. These forms do not.
    is_standard = any(
        p.match(parsed_samples[0].path.name) for p in (MARKET_NAME, DUKE_NAME, MSMT_NAME)
    )
    mixed_count = sum(len(people) > 1 for key, people in people_by_directory.items() if key)
    return is_standard and 2 * mixed_count > len(people_by_directory.keys() - {()})


def _apply_layout(root: Path, tree: Tree, roles: dict[Path, str], layout: Layout) -> CropListing:
    samples, skipped_paths = [], []
    has_directories = any(tree.values())
    for path, directories in tree.items():
        if sample := _read_levels(path, dict(zip(layout, directories, strict=False))):
            samples.append((roles[path], sample))
        elif directories:
            skipped_paths.append(path)
        elif has_directories and parse_crop_name(path):
            raise CdpmError(
                f"{quote_path(root)} has crops that are labelled by name, such as "
                f"{quote_path(path.name)}, and also directories of crops. Keep one kind."
            )
        else:
            samples.append((STEM_ROLE, Sample(path, normalize_label(path.stem), "")))
    return CropListing(
        _group_by_role(samples), "directory" if has_directories else "filename", skipped_paths
    )


def _apply_pattern(tree: Tree, layout: Layout) -> CropListing:
    samples, skipped_paths = [], []
    for path, directories in tree.items():
        levels = dict(zip(layout, directories, strict=False))
        role = SPLIT_DIRECTORIES.get(levels[SPLIT].lower()) if SPLIT in levels else ""
        if role is not None and (sample := _read_levels(path, levels)):
            samples.append((role, sample))
        else:
            skipped_paths.append(path)
    return CropListing(_group_by_role(samples), "directory", skipped_paths)


def _read_levels(path: Path, levels: dict[str, str]) -> Sample | None:
    if PERSON not in levels:
        return None
    camera = levels.get(CAMERA) or getattr(parse_crop_name(path), "camera", "")
    return Sample(path, normalize_label(levels[PERSON]), normalize_label(camera))


def _read_cameras(tree: Tree) -> CropListing:
    """List every image, for a person that the caller names. The second level is the camera."""
    first_level_names = {directories[0].lower() for directories in tree.values() if directories}
    splits = first_level_names & SPLIT_DIRECTORIES.keys()
    _, tree = _strip_splits(tree, splits if "train" in splits else splits - {"val", "test"})
    samples = [Sample(path, "", normalize_label("".join(tree[path][1:2]))) for path in tree]
    return CropListing({"": samples}, "option")


def _assign_person(listing: CropListing, person: str) -> CropListing:
    samples = [replace(sample, person=person) for sample in listing.samples]
    return CropListing({"": samples}, "option", listing.skipped)


def _drop_junk(listing: CropListing) -> CropListing:
    junk_paths = {sample.path for sample in listing.samples if is_junk(sample)}
    skipped = [*listing.skipped, *sorted(junk_paths)]
    if skipped:
        log.warning(
            "Skipping %d images of no identified person, such as %s.", len(skipped), skipped[0]
        )
    samples_by_role = {
        role: [sample for sample in samples if sample.path not in junk_paths]
        for role, samples in listing.samples_by_role.items()
    }
    return replace(listing, samples_by_role=samples_by_role, skipped=skipped)


def _group_by_role(samples: Iterable[tuple[str, Sample]]) -> dict[str, list[Sample]]:
    samples_by_role = defaultdict(list)
    for role, sample in samples:
        samples_by_role[role].append(sample)
    return dict(samples_by_role)
