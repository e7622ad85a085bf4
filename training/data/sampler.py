"""The choice of crops for each batch. It depends only on the seed and the batch's index."""

import numpy as np

from cdpm.training.data.training_set import UNLABELED, Indices, TrainingSet
from cdpm.training.recipe import Sampling


class BatchSampler:
    """Samples batches in groups of `sampling.per_person` crops of one person."""

    def __init__(self, training_set: TrainingSet, sampling: Sampling, seed: int) -> None:
        self._sampling, self._seed = sampling, seed
        indices = training_set.training_indices
        labels = training_set.labels[indices]
        # Each unlabelled crop counts as a person.
        person_keys = np.where(labels == UNLABELED, training_set.class_count + indices, labels)
        order = np.argsort(person_keys, kind="stable")
        self._crops_by_person = np.split(
            indices[order], np.flatnonzero(np.diff(person_keys[order])) + 1
        )
        self._dataset_indices = training_set.dataset_indices
        self._epoch, self._batches = 0, self._sample_epoch(0)
        self.batches_per_epoch = len(self._batches)

    def get_indices(self, batch_index: int) -> Indices:
        """Return the sample indices of batch `batch_index`, counted from the start of the run."""
        epoch, index_in_epoch = divmod(batch_index, self.batches_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._sample_epoch(epoch)
        indices: Indices = self._batches[index_in_epoch]
        return indices

    def _sample_epoch(self, epoch: int) -> Indices:
        """Return (batch_count, batch_size) sample indices."""
        sampling, generator = self._sampling, np.random.default_rng((self._seed, epoch))
        group_size = sampling.per_person
        shuffled_indices = [
            np.resize(generator.permutation(crops), -(-len(crops) // group_size) * group_size)
            for crops in self._crops_by_person
            for _ in range(sampling.repeat)
        ]
        groups = np.concatenate(shuffled_indices).reshape(-1, group_size)
        if sampling.balance or sampling.first_data_share:
            groups = generator.choice(groups, len(groups), p=self._compute_probabilities(groups))
        indices = generator.permutation(groups).ravel()
        return np.resize(indices, (max(1, len(indices) // sampling.batch), sampling.batch))

    def _compute_probabilities(self, groups: Indices) -> np.ndarray:
        """Return each group's probability under `balance` and `first_data_share`."""
        sampling = self._sampling
        crop_counts = np.array([len(crops) for crops in self._crops_by_person])
        group_counts = -(-crop_counts // sampling.per_person) * sampling.repeat
        weights = np.repeat(crop_counts ** (1 - sampling.balance) / group_counts, group_counts)
        is_first_dataset = self._dataset_indices[groups[:, 0]] == 0
        if sampling.first_data_share:
            weights[is_first_dataset] *= sampling.first_data_share / (
                weights[is_first_dataset].sum() or 1
            )
            weights[~is_first_dataset] *= (1 - sampling.first_data_share) / (
                weights[~is_first_dataset].sum() or 1
            )
        probabilities: np.ndarray = weights / weights.sum()
        return probabilities
