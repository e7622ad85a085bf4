"""The crops of one or more data sets, with a class label for each."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cdpm.runtime.errors import CdpmError
from cdpm.runtime.evaluation.datasets import OWN_TERMS, NoLabelsError, read_dataset
from cdpm.runtime.evaluation.samples import Dataset, Sample, Split, select_evenly_spaced_indices
from cdpm.runtime.image_discovery import gather_images
from cdpm.runtime.messages import quote_path
from cdpm.training.recipe import Recipe

UNLABELED, HELD_OUT = -1, -2
MIN_HELD_OUT_PEOPLE = 5
"""A score on fewer people says little about the model."""
PEOPLE_PER_HELD_OUT_PERSON = 30

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class TrainingSet:
    samples: Sequence[Sample]
    dataset_indices: Indices
    """(N,): the data set of each sample."""
    labels: Indices
    """(N,): a class index, `UNLABELED` or `HELD_OUT`. No class spans two data sets."""
    class_count: int

    @cached_property
    def training_indices(self) -> Indices:
        return np.flatnonzero(self.labels != HELD_OUT)

    @cached_property
    def labeled_indices(self) -> Indices:
        return np.flatnonzero(self.labels >= 0)

    @cached_property
    def camera_names(self) -> tuple[str, ...]:
        return tuple(sorted({self.samples[index].camera for index in self.training_indices}))

    @cached_property
    def camera_indices(self) -> Indices:
        return np.searchsorted(self.camera_names, [sample.camera for sample in self.samples])

    @cached_property
    def class_dataset_indices(self) -> Indices:
        """(class_count,): the data set of each class."""
        indices = np.zeros(self.class_count, np.intp)
        indices[self.labels[self.labeled_indices]] = self.dataset_indices[self.labeled_indices]
        return indices

    def select_evenly(self, max_count: int, labeled_only: bool = False) -> Indices:
        """Return up to `max_count` evenly spaced indices of training samples."""
        indices = self.labeled_indices if labeled_only else self.training_indices
        return np.take(indices, select_evenly_spaced_indices(len(indices), max_count))

    def select_per_class(self, max_count: int) -> Indices:
        """Return up to `max_count` labelled indices, with equally many of each class."""
        indices = np.random.default_rng(0).permutation(self.labeled_indices)
        indices = indices[np.argsort(self.labels[indices], kind="stable")]
        labels = self.labels[indices]
        rank_in_class = np.arange(len(labels)) - np.searchsorted(labels, labels)
        return np.take(indices, np.argsort(rank_in_class, kind="stable")[:max_count])


def read_training_dataset(source: str, split: Split) -> Dataset:
    """Read a labelled data set, or else the images in `source` as an unlabelled one."""
    try:
        return read_dataset(source, split)
    except NoLabelsError:
        return read_unlabeled_dataset(source)


def read_unlabeled_dataset(source: str) -> Dataset:
    """Read every image below `source`, with an empty person name."""
    samples = [Sample(path, "", "") for path in gather_images([Path(source).expanduser()])]
    return Dataset("unlabeled", OWN_TERMS, samples, [], [])


def has_labels(dataset: Dataset) -> bool:
    return all(sample.person for sample in dataset.train)


def merge_datasets(datasets: Sequence[Dataset]) -> TrainingSet:
    """Concatenate the training splits. Equal person names in two data sets are two classes."""
    samples = [sample for dataset in datasets for sample in dataset.train]
    dataset_indices = np.repeat(range(len(datasets)), [len(dataset.train) for dataset in datasets])
    first_dataset_index: dict[str, int] = {}
    for sample, index in zip(samples, dataset_indices, strict=True):
        if first_dataset_index.setdefault(os.path.abspath(sample.path), index) != index:
            raise CdpmError(
                f"{quote_path(sample.path)} is in two of the data sets. Give each crop once."
            )
    labels, class_count = [], 0
    for dataset in datasets:
        if not has_labels(dataset):
            labels.append(np.full(len(dataset.train), UNLABELED))
            continue
        person_names, person_indices = np.unique(
            [s.person for s in dataset.train], return_inverse=True
        )
        if len(person_names) < 2:
            raise CdpmError(
                f"Data set {dataset.origin} has {len(person_names)} people in its training split. "
                "Give --data crops of at least two people."
            )
        labels.append(class_count + person_indices)
        class_count += len(person_names)
    return TrainingSet(samples, dataset_indices, np.concatenate(labels), class_count)


def hold_out_people(
    training_set: TrainingSet, recipe: Recipe, min_count: int = MIN_HELD_OUT_PEOPLE
) -> TrainingSet:
    """Label up to `sampling.hold_out` random people `HELD_OUT`; nobody if under `min_count`."""
    class_count = training_set.class_count
    held_out_count = min(recipe.sampling.hold_out, class_count // PEOPLE_PER_HELD_OUT_PERSON)
    if held_out_count < min_count:
        return training_set
    classes = np.random.default_rng(recipe.seed).permutation(class_count)[:held_out_count]
    labels = np.where(np.isin(training_set.labels, classes), HELD_OUT, training_set.labels)
    labels[labels >= 0] = np.unique(labels[labels >= 0], return_inverse=True)[1]
    return replace(training_set, labels=labels, class_count=class_count - held_out_count)
