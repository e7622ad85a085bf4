"""Data sets for training and evaluation: samples of path, person and camera, in three roles."""

import logging

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.crop_listing import STEM_ROLE, CropListing, list_crops
from cdpm.runtime.evaluation.public_datasets import (
    OWN_TERMS,
    PUBLIC_DATASET_NAMES,
    compute_own_dataset_name,
    get_market_style_terms,
)
from cdpm.runtime.evaluation.samples import TUNING_SPLIT, Dataset, NoLabelsError, Split
from cdpm.runtime.files import StrPath
from cdpm.runtime.image_discovery import ROLES
from cdpm.runtime.messages import quote_path

__all__ = ["OWN_TERMS", "PUBLIC_DATASET_NAMES", "NoLabelsError", "read_dataset"]

log = logging.getLogger("cdpm")


def read_dataset(source: StrPath, split: Split = TUNING_SPLIT) -> Dataset:
    """Read a directory, a CSV table or a layout pattern. `split` seeds a random split."""
    listing = list_crops(source, split=split)
    dataset = listing.public_dataset or _build_own_dataset(source, listing)
    if split != TUNING_SPLIT and dataset.split is None:
        log.warning("%s is not split at random, so --split %s has no effect.", source, split)
    return dataset


def _build_own_dataset(source: StrPath, listing: CropListing) -> Dataset:
    """Crops without a role train, and also test if no crop has a test role.

    Each `test` crop is both a query and a gallery crop.
    """
    samples_by_role = listing.samples_by_role
    unassigned_samples, train, test, query, gallery = (
        samples_by_role.get(role, []) for role in ("", *ROLES)
    )
    train = train + unassigned_samples
    samples = train + test + query + gallery
    if not samples:
        raise NoLabelsError(
            f"The images in {quote_path(source)} have no labels. Give one directory for each "
            "person, a CSV table of path and person, or a public data set (see docs/data.md)."
        )
    if len(people := {sample.person for sample in samples}) == 1:
        raise CdpmError(
            f"{quote_path(source)} has only one person, {people.pop()!r}. Give the directory that "
            "has a subdirectory for each person."
        )
    if ignored_samples := samples_by_role.get(STEM_ROLE):
        log.warning(
            "Skipping %d images in no person's directory, such as %s.",
            len(ignored_samples),
            ignored_samples[0].path,
        )
    test = test if test or query or gallery else train
    terms = get_market_style_terms(samples)
    return Dataset(compute_own_dataset_name(train), terms, train, query + test, gallery + test)
