"""The score on the people whom a run holds out of training."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cdpm.runtime.evaluation.leakage import find_copies
from cdpm.runtime.evaluation.metrics import compute_scores
from cdpm.runtime.evaluation.provenance import compute_crop_digest, decode_trained_crops
from cdpm.runtime.evaluation.samples import Dataset
from cdpm.training.data.crop_store import CropStore
from cdpm.training.data.training_set import HELD_OUT, MIN_HELD_OUT_PEOPLE, Indices, TrainingSet
from cdpm.training.inference import embed_crops
from cdpm.training.models.checkpoint import Checkpoint
from cdpm.training.models.network import Network
from cdpm.training.run_record import HeldOutScore

log = logging.getLogger("cdpm")


def select_query_crops(
    training_set: TrainingSet, datasets: Sequence[Dataset], sources: Sequence[Checkpoint]
) -> list[list[int]]:
    """Return the crop indices of each held-out person who can be scored; none if too few can.

    Such a person has two distinct crops, and none of the `sources` has trained on them.
    """
    samples = training_set.samples
    indices: list[int] = np.flatnonzero(training_set.labels == HELD_OUT).tolist()
    copies = find_copies([samples[index] for index in indices])
    crops_by_person: dict[tuple[int, str], list[int]] = defaultdict(list)
    for index in indices:
        if samples[index].path not in copies:
            person = training_set.dataset_indices[index], samples[index].person
            crops_by_person[person].append(index)
    digests = set().union(*(decode_trained_crops(source.trained_crops) for source in sources))
    # Checkpoints before 0.6.0 record only the names of their data sets.
    origins = {name for source in sources if not source.trained_crops for name in source.trained_on}
    queries = [
        crops
        for (dataset_index, _), crops in crops_by_person.items()
        if len(crops) > 1
        and datasets[dataset_index].origin not in origins
        and digests.isdisjoint(compute_crop_digest(samples[index].path) for index in crops)
    ]
    if len(queries) >= MIN_HELD_OUT_PEOPLE:
        return queries
    if crops_by_person:
        log.warning(
            "There will be no held-out score: it needs %d people with two crops whom no --init or "
            "--teacher model has trained on, and there are %d.",
            MIN_HELD_OUT_PEOPLE,
            len(queries),
        )
    return []


def score_held_out(
    network: Network, crop_store: CropStore, queries: list[list[int]], distractor_indices: Indices
) -> HeldOutScore:
    """Rank each query crop among the queries and the distractors of its own data set."""
    training_set, query_indices = crop_store.training_set, np.concatenate(queries)
    indices = np.concatenate([query_indices, distractor_indices])
    dataset_indices = training_set.dataset_indices[indices]
    is_query = np.isin(indices, query_indices)
    embeddings = embed_crops(network, crop_store, indices, "scoring").cpu().numpy()
    scores = []
    for dataset_index in np.unique(dataset_indices[is_query]):
        is_gallery = dataset_indices == dataset_index
        query, gallery = (
            (embeddings[mask], [training_set.samples[index] for index in indices[mask]])
            for mask in (is_gallery & is_query, is_gallery)
        )
        scores.append(compute_scores(*query, *gallery))
    weights = [score.query_count for score in scores]
    rank1, mean_ap = np.average([(score.cmc[0], score.map) for score in scores], 0, weights)
    return HeldOutScore(float(rank1), float(mean_ap), len(queries))
