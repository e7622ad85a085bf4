"""Removing the crops that would inflate a score: trained people, and copies of other crops."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.metrics import Protocol, iterate_similarity_blocks
from cdpm.runtime.evaluation.provenance import compute_crop_digest, decode_trained_crops
from cdpm.runtime.evaluation.public_datasets import TERMS
from cdpm.runtime.evaluation.samples import REPORTED_SPLITS, Dataset, Sample, Split, parse_split
from cdpm.runtime.preprocess.images import read_crop

log = logging.getLogger("cdpm")
MIN_UNSEEN_PEOPLE = 10
THUMBNAIL_SIZE = (32, 16)
MAX_COPY_RMS_DIFFERENCE = 2.5
"""In 8-bit levels between two thumbnails. It admits a copy that was saved again as a JPEG."""


def get_trained_splits(embedder: Embedder, dataset: Dataset) -> list[Split]:
    """Return the random splits of `dataset` that the model was trained on."""
    origins = (origin.partition("/") for origin in embedder.trained_on)
    return [parse_split(split) for name, _, split in origins if split and name == dataset.name]


def select_test_splits(
    embedders: Sequence[Embedder], dataset: Dataset, requested_splits: Sequence[Split] | None = None
) -> list[Split]:
    """Return `requested_splits`, the models' split, or 1 to 10; none if `dataset` has no splits."""
    if dataset.split is None:
        return []
    trained_splits = [split for model in embedders for split in get_trained_splits(model, dataset)]
    return list(requested_splits or trained_splits[:1] or REPORTED_SPLITS)


def find_trained_people(embedder: Embedder, dataset: Dataset) -> set[str]:
    """Return the people of `dataset` with a file, or a public split, that the model trained on."""
    splits = get_trained_splits(embedder, dataset)
    if "all" in splits or ("cuhk03" in embedder.trained_on and dataset.name.startswith("cuhk03-")):
        return {sample.person for sample in dataset.all_samples}
    if other_splits := [split for split in splits if split != dataset.split]:
        raise CdpmError(
            f"The model was trained on split {other_splits[0]} of {dataset.name}, which has people "
            f"that split {dataset.split} tests. Give --split {other_splits[0]}."
        )
    digests = decode_trained_crops(embedder.trained_crops)
    # Users' data can have the same labels or layout, and so the same name, as the training data.
    is_original = dataset.terms in TERMS.values()
    origins = {dataset.origin}
    if dataset.train and not digests:  # Releases up to 0.5.0 gave this name to any Market layout.
        origins.add(f"cuhk03-{dataset.train[0].path.parent.parent.resolve().name.lower()}")
    is_named = not origins.isdisjoint(embedder.trained_on) and (is_original or not digests)
    people = {sample.person for sample in dataset.train} if is_named else set()
    for sample in dataset.all_samples if digests else ():
        if sample.person not in people and compute_crop_digest(sample.path) in digests:
            people.add(sample.person)
    return people


def exclude_people(samples: Sequence[Sample], trained_people: set[str]) -> list[Sample]:
    """Return `samples` without `trained_people`. Raise if that leaves too few people."""
    retained_samples = [sample for sample in samples if sample.person not in trained_people]
    if excluded_people := {sample.person for sample in samples} & trained_people:
        unseen_count = len(
            {sample.person for sample in retained_samples if not sample.is_distractor}
        )
        if unseen_count < MIN_UNSEEN_PEOPLE:
            raise CdpmError(
                f"The model was trained on {len(excluded_people)} of these people, such as "
                f"{min(excluded_people)!r}, which would inflate the result. Excluding them leaves "
                f"{unseen_count}. Give crops of at least {MIN_UNSEEN_PEOPLE} other people."
            )
        log.warning(
            "Excluding %d people whom the model was trained on, such as %r.",
            len(excluded_people),
            min(excluded_people),
        )
    return retained_samples


def find_copies(samples: Sequence[Sample]) -> set[Path]:
    """Return the files that show the same pixels as an earlier file of the same person."""
    paths_by_person: dict[str, dict[Path, None]] = defaultdict(dict)
    for sample in samples:
        paths_by_person[sample.person][sample.path] = None
    copy_paths = []
    for paths in map(list, paths_by_person.values()):
        if len(paths) > 1:
            thumbnails = np.stack([read_crop(path, THUMBNAIL_SIZE).ravel() for path in paths])
            copy_paths += [paths[index] for index in _find_repeated_rows(thumbnails)]
    if copy_paths:
        log.warning(
            "Excluding %d copies of other crops, such as %s.", len(copy_paths), copy_paths[0]
        )
    return set(copy_paths)


def _find_repeated_rows(thumbnails: np.ndarray) -> list[int]:
    pixels = thumbnails.astype(np.float32) - 128
    squared_norms = np.square(pixels).sum(axis=1)
    max_squared_distance = MAX_COPY_RMS_DIFFERENCE**2 * pixels.shape[1]
    rows = (row for block in iterate_similarity_blocks(pixels, pixels) for row in block)
    return [
        index
        for index, products in enumerate(rows)
        if (squared_norms[:index] - 2 * products[:index]).min(initial=np.inf)
        <= max_squared_distance - squared_norms[index]
    ]


def remove_leakage(dataset: Dataset, embedders: Sequence[Embedder]) -> Dataset:
    """Return `dataset` without the test crops that would inflate any of the models' scores."""
    trained_people = set().union(*(find_trained_people(model, dataset) for model in embedders))
    samples = exclude_people(dataset.query + dataset.gallery, trained_people)
    # A public cross-camera protocol fixes its crops, and ignores the query's own camera anyway.
    protocol = Protocol.select(dataset.query, dataset.gallery)
    is_fixed = dataset.is_public and protocol is Protocol.CROSS_CAMERA
    retained_paths = {sample.path for sample in samples} - (
        set() if is_fixed else find_copies(samples)
    )
    return replace(
        dataset,
        query=[sample for sample in dataset.query if sample.path in retained_paths],
        gallery=[sample for sample in dataset.gallery if sample.path in retained_paths],
    )
